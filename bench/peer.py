"""What the scripts of the peers share: their command line, their data and their clock."""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable

import numpy as np

from workloads import (
    CLASSES,
    IMAGE_SIDE,
    VOCABULARY,
    WORKLOADS,
    Cnn,
    Gpt,
    Linreg,
    Mlp,
    Rotary,
    ScanLstm,
    Workload,
)


def parse_options(modes: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Times a training step, and prints the result as JSON.")
    parser.add_argument("mode", choices=modes)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--devices", type=int, default=2, help="replicas, or threads of a single replica")
    parser.add_argument("--seconds", type=float, default=2, help="how long to measure")
    parser.add_argument("--gpu", action="store_true", help="run on the first GPU")
    parser.add_argument("--profile", action="store_true", help="print where Shoal's time goes")
    return parser.parse_args()


def make_batch(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets. Images have their channel last."""
    random = np.random.default_rng(0)
    match workload:
        case Linreg(batch):
            x = random.standard_normal((batch, 1), np.float32)
            return x, 2 * x - 1
        case Gpt(batch, context=context) | Rotary(batch, context=context) | ScanLstm(batch, context=context):
            text = random.integers(
                workload.vocabulary if isinstance(workload, Gpt) else VOCABULARY, size=(batch, context + 1)
            )
            return np.ascontiguousarray(text[:, :-1]), np.ascontiguousarray(text[:, 1:])
        case Mlp(batch) | Cnn(batch):
            images = random.random((batch, IMAGE_SIDE, IMAGE_SIDE, 1), np.float32)
            labels = random.integers(CLASSES, size=batch)
            return (images if isinstance(workload, Cnn) else images.reshape(batch, -1)), labels
        case _:
            raise SystemExit("This workload is run by imported.py.")


def peak_rss_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(step: Callable[[], None], seconds: float, agree: Callable[[int], int] = int) -> dict[str, float]:
    """Times the first step, and then about `seconds` of steady ones. `agree` gives all ranks one count."""

    def durations(count: int) -> list[float]:
        marks = [time.perf_counter()]
        for _ in range(count):
            step()
            marks.append(time.perf_counter())
        return list(np.diff(marks))

    first, *warm_up = durations(5)
    steady = durations(agree(max(5, int(seconds / statistics.median(warm_up)))))
    return {
        "step_ms": 1e3 * statistics.median(steady),
        "first_step_s": first,
        "peak_rss_mib": peak_rss_mib(),
    }


def report(result: dict[str, float]) -> None:
    print(json.dumps(result), flush=True)
