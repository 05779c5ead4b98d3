"""TensorFlow's side of session_compare.py: `serve ADDRESS`, or `exchange TARGET ELEMENTS` as sessions.cpp."""

import json
import statistics
import sys
import time

import numpy as np
import tensorflow as tf

WARM_UP_STEPS = 3


def exchange(target: str, elements: int) -> None:
    with tf.Graph().as_default(), tf.device("/job:ps/task:0"):
        variable = tf.Variable(tf.zeros([elements]))
        change = tf.compat.v1.placeholder(tf.float32, [elements])
        push = variable.assign_add(change, read_value=False)
        session = tf.compat.v1.Session(target)
        session.run(variable.initializer)
    ones = np.ones(elements, np.float32)
    times: list[float] = []
    while len(times) < WARM_UP_STEPS + 5 or sum(times[WARM_UP_STEPS:]) < 2:
        start = time.perf_counter()
        session.run(variable)
        session.run(push, {change: ones})
        times.append(time.perf_counter() - start)
    print(json.dumps({"ms": 1e3 * statistics.median(times[WARM_UP_STEPS:])}))


if sys.argv[1] == "serve":
    tf.distribute.Server({"ps": [sys.argv[2]]}).join()
else:
    exchange(sys.argv[2], int(sys.argv[3]))
