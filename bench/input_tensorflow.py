"""TensorFlow's side of input_compare.py. It reads the files that Shoal wrote, and prints one JSON object."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import tensorflow as tf

COLUMNS = 20
BATCH_SIZES = (1024, 4096)
CORES = len(os.sched_getaffinity(0))


def decode(kind: str, records: Any) -> Any:
    if kind == "csv":
        return tuple(tf.io.decode_csv(records, [0.0] * COLUMNS + [tf.constant(0, tf.int64)]))
    x = (
        tf.io.FixedLenFeature([COLUMNS], tf.float32)
        if kind == "floats"
        else tf.io.FixedLenFeature([], tf.string)
    )
    parsed = tf.io.parse_example(records, {"x": x, "label": tf.io.FixedLenFeature([], tf.int64)})
    return parsed["x"] if kind == "floats" else tf.io.decode_raw(parsed["x"], tf.uint8), parsed["label"]


def pipelines(kind: str, folder: Path, size: int) -> list[Any]:
    """Decoding in parallel over files, as on Shoal's side, and over batches."""
    files = tf.data.Dataset.list_files(f"{folder}/*.{kind}", shuffle=False)

    def batches(file: Any) -> Any:
        records = tf.data.TextLineDataset(file).skip(1) if kind == "csv" else tf.data.TFRecordDataset(file)
        return records.batch(size)

    def decoded(file: Any) -> Any:
        return batches(file).map(lambda records: decode(kind, records))

    return [
        files.interleave(decoded, cycle_length=CORES, num_parallel_calls=CORES),
        files.flat_map(batches).map(lambda records: decode(kind, records), num_parallel_calls=CORES),
    ]


def read_once(dataset: Any) -> tuple[float, int]:
    """The loop stays in the runtime, so that Python costs nothing per batch."""
    start = time.perf_counter()
    labels = dataset.prefetch(4).reduce(
        tf.constant(0, tf.int64), lambda total, batch: total + tf.reduce_sum(batch[-1])
    )
    return time.perf_counter() - start, int(labels)


def prepare(folder: Path) -> None:
    """Checks Shoal's compressed files, and writes a folder of images with Fashion-MNIST's sizes."""
    for compression in ("GZIP", "ZLIB"):
        (record,) = tf.data.TFRecordDataset(f"{folder}/sample.{compression}", compression)
        features = tf.train.Example.FromString(record.numpy()).features.feature
        if (list(features["x"].float_list.value), list(features["label"].int64_list.value)) != ([1.5], [-7]):
            sys.exit(f"TensorFlow reads Shoal's {compression} file as {features}")
    pixels = tf.cast(tf.random.stateless_uniform([20_000, 28, 28, 1], (0, 0), maxval=256), tf.uint8)
    for number, content in enumerate(tf.io.encode_png(pixels).numpy()):
        file = folder / "png" / str(number % 10) / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


def main() -> None:
    kind, folder = sys.argv[1], Path(sys.argv[2])
    if kind == "prepare":
        prepare(folder)
        print("{}")
        return
    seconds, labels = min(
        read_once(dataset) for size in BATCH_SIZES for dataset in pipelines(kind, folder, size)
    )
    print(json.dumps({"seconds": seconds, "labels": labels}))


if __name__ == "__main__":
    main()
