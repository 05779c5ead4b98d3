"""Measures what matters between processes: overlap, balancing, recovery and compression.

Each part runs two or three workers on two cores, and prints a Markdown table.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hosts import Hosts

TIMEOUT_SECONDS = 1200
HEARTBEAT_TIMEOUT_SECONDS = 3
ONE_BUCKET = str(2**40)
# The f32 gradients of gpt-small, which is what each of two workers sends in a step.
GPT_SMALL_BYTES = 4 * 10_770_816


def output_of(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=TIMEOUT_SECONDS).stdout


@contextlib.contextmanager
def running(command: list[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    for row in [heads, ["---"] + ["--:"] * (len(heads) - 1), *rows]:
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def medians(rounds: int, trials: list[Callable[[], float]]) -> list[float]:
    """The trials take turns, so that a slow spell of the machine falls on all of them."""
    results = [[trial() for trial in trials] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


class WatchedJob:
    """A launcher of `shoal train`, whose progress shows in its run folder."""

    def __init__(self, launcher: subprocess.Popen[str], folder: str) -> None:
        self.launcher = launcher
        self.metrics = Path(folder, "metrics.jsonl")

    def process(self, name: str) -> int:
        starts = (re.search(rf"{name} is process (\d+)", line) for line in self.launcher.stderr or [])
        return int(next(filter(None, starts))[1])

    def steps(self) -> int:
        return self.metrics.read_bytes().count(b"\n") if self.metrics.exists() else 0

    def await_steps(self, count: int) -> None:
        goal, deadline = self.steps() + count, time.monotonic() + TIMEOUT_SECONDS
        while self.steps() < goal:
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("the job stopped")
            time.sleep(0.002)

    def pause_after(self, victim: int, number: int, under_way: int) -> float:
        """From the signal until two more steps are done than may have been under way."""
        self.await_steps(50)
        start = time.monotonic()
        os.kill(victim, number)
        self.await_steps(under_way + 2)
        return time.monotonic() - start


@contextlib.contextmanager
def watched(shoal: str, launch: list[str], train: list[str]) -> Iterator[WatchedJob]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        command = [shoal, "launch", *launch, "--", shoal, "train", *train, "--out", folder]
        with running(command, stderr=subprocess.PIPE) as launcher:
            yield WatchedJob(launcher, folder)


def bench_between(hosts: Hosts, shoal: str, bits_per_second: float, arguments: list[str]) -> Any:
    """With one worker on each of two hosts, and each direction of the link limited to that rate."""
    hosts.limit_links(bits_per_second)
    commands = [
        ["taskset", "-c", str(core), *hosts.launch(host, shoal), shoal, "bench", *arguments, "--json"]
        for host, core in enumerate(sorted(os.sched_getaffinity(0))[:2])
    ]
    with running(commands[1], stderr=subprocess.DEVNULL):
        return json.loads(output_of(commands[0]))


def overlap(options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        hosts = Hosts(stack, 2)

        def step_ms(rate: float, *flags: str) -> float:
            return float(bench_between(hosts, options.shoal, rate, ["gpt-small", *flags])["step_ms"])

        fast = 10**11
        rate = 8 * GPT_SMALL_BYTES / (step_ms(fast) / 1e3)
        free, serial, overlapped = medians(
            options.rounds,
            [
                lambda: step_ms(fast),
                lambda: step_ms(rate, "--bucket-bytes", ONE_BUCKET),
                lambda: step_ms(rate),
            ],
        )
    hidden = (serial - overlapped) / (serial - free)
    print_table(
        ["gpt-small", "Fast link, ms", "One bucket, ms", "Buckets, ms", "Hidden"],
        [[f"{rate / 1e6:.0f} Mbit/s", f"{free:.0f}", f"{serial:.0f}", f"{overlapped:.0f}", f"{hidden:.0%}"]],
    )


def balancing(options: argparse.Namespace) -> None:
    def step_ms(balance: str) -> float:
        bench = ["bench", "gpt-tiny", "--batch", "48", "--shards", "12", f"--balance={balance}", "--json"]
        command = [options.shoal, "launch", "-n", "2", "--", options.shoal, *bench, "--seconds", "5"]
        return float(json.loads(output_of(command))["step_ms"])

    # A busy process on the second worker's core takes half of it.
    core = sorted(os.sched_getaffinity(0))[1]
    with running(["taskset", "-c", str(core), sys.executable, "-c", "while True: pass"]):
        even, balanced = medians(options.rounds, [lambda: step_ms("false"), lambda: step_ms("true")])
    print_table(
        ["gpt-tiny", "Even, ms", "Balanced, ms", "Gain"],
        [
            [
                "12 shards, one worker at half speed",
                f"{even:.0f}",
                f"{balanced:.0f}",
                f"{even / balanced:.2f}x",
            ]
        ],
    )


def recovery(options: argparse.Namespace) -> None:
    def pause_after(number: int, rank: int) -> float:
        launch = ["-n", "3", "--timeout", str(HEARTBEAT_TIMEOUT_SECONDS)]
        with watched(options.shoal, launch, ["mlp", "--data", options.data, "--shards", "6"]) as job:
            return job.pause_after(job.process(f"Rank {rank}"), number, under_way=1)

    rows = [
        [name, f"{max(pause_after(number, rank) for rank in range(3)):.2f}"]
        for name, number in [
            ("Killed", signal.SIGKILL),
            (f"Frozen, --timeout {HEARTBEAT_TIMEOUT_SECONDS}", signal.SIGSTOP),
        ]
    ]
    print_table(["One of 3 workers on mlp", "Longest pause, s"], rows)


def compression(options: argparse.Namespace) -> None:
    def summary(flags: str) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            train = ["train", "mlp", "--data", options.data, "--out", folder, "--epochs", "5", *flags.split()]
            output_of([options.shoal, "launch", "-n", "2", "--", options.shoal, *train])
            return json.loads(Path(folder, "summary.json").read_text())

    choices = [f"--compress {kind}" for kind in ["none", "fp16", "bf16", "topk:0.01", "powersgd:4"]]
    choices += ["--strategy local", "--strategy local --outer-lr 0.7 --outer-momentum 0.5"]
    runs = {flags: summary(flags) for flags in choices}
    plain = runs[choices[0]]["bytes_sent"]
    print_table(
        ["mlp, 5 epochs, 2 workers", "Sent, MB", "Fewer bytes", "Accuracy"],
        [
            [
                f"`{flags}`",
                f"{run['bytes_sent'] / 1e6:,.0f}",
                f"{plain / run['bytes_sent']:.1f}x",
                f"{run['val_accuracy']:.3f}",
            ]
            for flags, run in runs.items()
        ],
    )


def run_parts(
    description: str,
    choices: list[Callable[[argparse.Namespace], None]],
    with_namespaces: Sequence[str] = (),
    extra: argparse.ArgumentParser | None = None,
) -> None:
    parts = {part.__name__: part for part in choices}
    parser = argparse.ArgumentParser(description=description, parents=[extra] if extra else [])
    parser.add_argument("--shoal", default="build/release/bin/shoal")
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each timing (default: 3)")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        parser.error("this takes two cores")
    if (rooted := [name for name in options.parts if name in with_namespaces]) and os.geteuid() != 0:
        parser.error(f"{rooted[0]} makes network namespaces, which takes root. Leave it out with --parts")
    os.sched_setaffinity(0, cores[:2])
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    run_parts(__doc__, [overlap, balancing, recovery, compression], with_namespaces=["overlap"])
