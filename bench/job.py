"""Measures what matters between processes: overlap, balancing, recovery and compression.

Each part runs two or three workers on two cores, and prints a Markdown table.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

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


class TwoHosts:
    """Two network namespaces with a link between them."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.names = [f"shoal-bench-{os.getpid()}-{host}" for host in range(2)]
        for name in self.names:
            output_of(["ip", "netns", "add", name])
            stack.callback(output_of, ["ip", "netns", "delete", name])
        self.run(0, f"ip link add eth0 type veth peer name eth0 netns {self.names[1]}")
        for host in range(2):
            self.run(host, f"ip address add 10.77.0.{host + 1}/24 dev eth0")
            self.run(host, "ip link set eth0 up")
            self.run(host, "ip link set lo up")

    def on(self, host: int) -> list[str]:
        return ["ip", "netns", "exec", self.names[host]]

    def run(self, host: int, command: str) -> None:
        output_of(self.on(host) + command.split())

    def bench(self, shoal: str, bits_per_second: float, arguments: list[str]) -> Any:
        """With one worker on each host, and each direction of the link limited to that rate."""
        token = f"SHOAL_TOKEN={secrets.token_hex(16)}"
        commands = []
        for host, core in enumerate(sorted(os.sched_getaffinity(0))[:2]):
            self.run(
                host,
                f"tc qdisc replace dev eth0 root tbf rate {bits_per_second:.0f}bit burst 256kb limit 8mb",
            )
            launch = [shoal, "launch", "-n", "1", "--nodes", "2", "--coordinator", "10.77.0.1:7000", "--"]
            pinned = ["env", token, "taskset", "-c", str(core)]
            commands.append([*self.on(host), *pinned, *launch, shoal, "bench", *arguments, "--json"])
        with running(commands[1], stderr=subprocess.DEVNULL):
            return json.loads(output_of(commands[0]))

    def step_ms(self, shoal: str, bits_per_second: float, arguments: list[str]) -> float:
        return float(self.bench(shoal, bits_per_second, arguments)["step_ms"])


def overlap(options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        hosts = TwoHosts(stack)
        fast = 10**11
        rate = 8 * GPT_SMALL_BYTES / (hosts.step_ms(options.shoal, fast, ["gpt-small"]) / 1e3)
        free, serial, overlapped = medians(
            options.rounds,
            [
                lambda: hosts.step_ms(options.shoal, fast, ["gpt-small"]),
                lambda: hosts.step_ms(options.shoal, rate, ["gpt-small", "--bucket-bytes", ONE_BUCKET]),
                lambda: hosts.step_ms(options.shoal, rate, ["gpt-small"]),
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
    description: str, choices: list[Callable[[argparse.Namespace], None]], with_namespaces: str = ""
) -> None:
    parts = {part.__name__: part for part in choices}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--shoal", default="build/release/bin/shoal")
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each timing (default: 3)")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        parser.error("this takes two cores")
    if with_namespaces in options.parts and os.geteuid() != 0:
        parser.error(
            f"{with_namespaces} makes network namespaces, which takes root. Leave it out with --parts"
        )
    os.sched_setaffinity(0, cores[:2])
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    run_parts(__doc__, [overlap, balancing, recovery, compression], with_namespaces="overlap")
