"""Measures training on parameter servers: accuracy, backup workers and failover."""

import argparse
import contextlib
import functools
import json
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from job import WatchedJob, medians, output_of, print_table, run_parts, watched

# A delayed worker is stopped for this long, over and over, and runs for a tenth of that in between.
DELAY_SECONDS = 0.05
TIMED_SECONDS = 4


def accuracy(options: argparse.Namespace) -> None:
    rows = []
    for flags in ["sync", "ps-sync", "ps-async", "ps-async --compress bf16", "ps-async --compress topk:0.01"]:
        with tempfile.TemporaryDirectory() as folder:
            launch = [options.shoal, "launch", "-n", "3", "--ps", "0" if flags == "sync" else "2", "--"]
            train = [
                "train",
                "mlp",
                "--data",
                options.data,
                "--out",
                folder,
                "--epochs",
                "5",
                "--shards",
                "3",
            ]
            output_of([*launch, options.shoal, *train, "--strategy", *flags.split()])
            run = json.loads(Path(folder, "summary.json").read_text())
        ages = run.get("staleness", [1])
        mean_age = sum(age * count for age, count in enumerate(ages)) / sum(ages)
        rows.append([f"`{flags}`", f"{mean_age:.1f}", f"{run['val_loss']:.4f}", f"{run['val_accuracy']:.3f}"])
    print_table(["mlp, 5 epochs, 3 workers", "Mean staleness", "Loss", "Accuracy"], rows)


@contextlib.contextmanager
def training(options: argparse.Namespace, workers: int, flags: str) -> Iterator[WatchedJob]:
    train = ["mlp", "--data", options.data, "--epochs", "100", "--snapshot-every", "5000", *flags.split()]
    with watched(options.shoal, ["-n", str(workers), "--ps", "2"], train) as job:
        yield job


def backups(options: argparse.Namespace) -> None:
    def steps_a_second(spare: int, delayed: bool) -> float:
        with training(options, 4, f"--strategy ps-sync --backups {spare}") as job:
            victim = job.process("Rank 3")
            job.await_steps(50)
            first, start = job.steps(), time.monotonic()
            while time.monotonic() - start < TIMED_SECONDS:
                os.kill(victim, signal.SIGSTOP if delayed else signal.SIGCONT)
                time.sleep(DELAY_SECONDS)
                os.kill(victim, signal.SIGCONT)
                time.sleep(DELAY_SECONDS / 10)
            return (job.steps() - first) / (time.monotonic() - start)

    cases = {"No delay": (0, False), "One delayed": (0, True), "One delayed, `--backups 1`": (1, True)}
    speeds = medians(options.rounds, [functools.partial(steps_a_second, *case) for case in cases.values()])
    rows = [
        [name, f"{speed:.0f}", f"{speed / speeds[0]:.0%}"] for name, speed in zip(cases, speeds, strict=True)
    ]
    print_table(["mlp, `ps-sync`, 4 workers", "Steps a second", "Of the undelayed speed"], rows)


def failover(options: argparse.Namespace) -> None:
    def pause_after(server: int) -> float:
        with training(options, 3, "--strategy ps-async --replicas 2") as job:
            return job.pause_after(job.process(f"Server {server}"), signal.SIGKILL, under_way=3)

    print_table(
        ["`--replicas 2`", "Longest pause, s"],
        [["A server killed", f"{max(map(pause_after, range(2))):.2f}"]],
    )


if __name__ == "__main__":
    run_parts(__doc__, [accuracy, backups, failover])
