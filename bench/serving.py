"""Measures sweeps and serving, and checks the event files with TensorBoard."""

import argparse
import contextlib
import functools
import gzip
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from job import TIMEOUT_SECONDS, medians, output_of, print_table, run_parts, running

PIXELS = 28 * 28
LOAD_SECONDS = 5
SOAK_REQUESTS = 100_000
SWEEP = Path(__file__).parent.parent / "examples" / "sweep.toml"
WRK_SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = '%s'
function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


@dataclass(order=True)
class Load:
    rate: float
    requests: int
    p50_ms: float
    p99_ms: float
    errors: int


def request_for(options: argparse.Namespace, count: int) -> str:
    pixels = gzip.decompress(Path(options.data, "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    return json.dumps({"instances": [list(pixels[i * PIXELS : (i + 1) * PIXELS]) for i in range(count)]})


def post(url: str, body: str) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, body.encode(), timeout=TIMEOUT_SECONDS) as answer:
        return json.load(answer)


def wrk(options: argparse.Namespace, url: str, connections: int) -> Load:
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(WRK_SCRIPT % request_for(options, 1), file=script, flush=True)
        output = output_of(["wrk", "-t1", f"-c{connections}", f"-d{LOAD_SECONDS}s", "-s", script.name, url])
    requests, duration, p50, p99, errors = map(float, output.splitlines()[-1].split())
    return Load(1e6 * requests / duration, int(requests), p50 / 1e3, p99 / 1e3, int(errors))


@contextlib.contextmanager
def trained(options: argparse.Namespace, seed: int = 0) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as run:
        flags = ["--out", run, "--epochs", "1", "--eval-every", "100", "--seed", str(seed)]
        output_of([options.shoal, "train", "mlp", "--data", options.data, *flags])
        yield run


@contextlib.contextmanager
def served(options: argparse.Namespace, *arguments: str) -> Iterator[tuple[subprocess.Popen[str], str]]:
    command = [options.shoal, "serve", *arguments, "--port", "0"]
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        yield server, next(server.stdout or iter([])).strip() + ":predict"


@contextlib.contextmanager
def served_by_peer(options: argparse.Namespace, run: str, workers: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--port", str(port), "--workers", str(workers), "--no-access-log", "--log-level", "error"]
    command = [sys.executable, "-m", "uvicorn", "serve_torch:app", *flags]
    variables = {**os.environ, "WEIGHTS": f"{run}/model.safetensors"}
    url, deadline = f"http://127.0.0.1:{port}/v1/models/model:predict", time.monotonic() + TIMEOUT_SECONDS
    with running(command, cwd=Path(__file__).parent, env=variables, start_new_session=True) as server:
        try:
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    post(url, request_for(options, 1))
                    break
                time.sleep(0.1)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def sweep(options: argparse.Namespace) -> None:
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "sweep.toml")
        data = f"data = {json.dumps(str(Path(options.data).resolve()))}"
        file.write_text(re.sub(r"^data = .*", lambda _: data, SWEEP.read_text(), flags=re.MULTILINE))
        sweeps = []

        def seconds_on(count: int) -> float:
            sweeps.append(tempfile.mkdtemp(dir=folder))
            pinned = ["taskset", "-c", ",".join(map(str, cores[:count]))]
            start = time.monotonic()
            output_of([*pinned, options.shoal, "sweep", str(file), "--out", sweeps[-1]])
            return time.monotonic() - start

        one, two = medians(options.rounds, [functools.partial(seconds_on, count) for count in (1, 2)])
        boards = {Path(out, "leaderboard.csv").read_text() for out in sweeps}
        evaluate = [options.shoal, "eval", sweeps[-1], "--best", "3", "--data", options.data, "--json"]
        mean, vote = (json.loads(output_of([*evaluate, "--combine", how])) for how in ("mean", "vote"))
    print_table(
        ["12 trials", "1 core, s", "2 cores, s", "Ratio", "Same leaderboard"],
        [["mlp", f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}x", "yes" if len(boards) == 1 else "no"]],
    )
    names = ["The best trial", "The second", "The third", "Their mean", "Their vote"]
    print_table(
        ["On the test set", "Accuracy"],
        [
            [name, f"{run['accuracy']:.4f}"]
            for name, run in zip(names, [*mean["members"], mean, vote], strict=True)
        ],
    )


def rate(options: argparse.Namespace) -> None:
    with trained(options) as run, contextlib.ExitStack() as stack:
        urls = {"Shoal": stack.enter_context(served(options, run))[1]}
        for workers in (1, 2):
            urls[f"FastAPI, `--workers {workers}`"] = stack.enter_context(
                served_by_peer(options, run, workers)
            )
        images = f"{options.data}/t10k-images-idx3-ubyte.gz"
        lines = output_of([options.shoal, "predict", run, "--data", images]).splitlines()[1:1001]
        wanted = [(int(line.split(",")[0]), float(line.split(",")[1])) for line in lines]
        differences = {}
        for name, url in urls.items():
            rows = post(url, request_for(options, len(wanted)))["predictions"]
            differences[name] = max(
                abs(row[label] - value) for row, (label, value) in zip(rows, wanted, strict=True)
            )
            wrk(options, url, 64)
        table = []
        for connections in (1, 64):
            turns = [[wrk(options, url, connections) for url in urls.values()] for _ in range(options.rounds)]
            loads = [sorted(column)[len(column) // 2] for column in zip(*turns, strict=True)]
            table += [
                [
                    name,
                    str(connections),
                    f"{load.rate:,.0f}",
                    f"{load.rate / max(loads[1:]).rate:.1f}x",
                    f"{load.p50_ms:.2f}",
                    f"{load.p99_ms:.2f}",
                    str(load.errors),
                    f"{differences[name]:.0e}",
                ]
                for name, load in zip(urls, loads, strict=True)
            ]
    heads = [
        "Connections",
        "Requests/s",
        "To the best peer",
        "p50, ms",
        "p99, ms",
        "Errors",
        "Off `predict` by",
    ]
    print_table(["Server", *heads], table)


def soak(options: argparse.Namespace) -> None:
    with trained(options) as run, served(options, run) as (server, url):
        rows: list[list[str]] = []
        requests = errors = 0
        while len(rows) < 4 or requests < 2 * SOAK_REQUESTS:
            load = wrk(options, url, 64)
            requests, errors = requests + load.requests, errors + load.errors
            pages = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1])
            rows.append([f"{requests:,}", str(errors), f"{pages * os.sysconf('SC_PAGESIZE') / 2**20:.1f}"])
    print_table(["Requests", "Errors", "Resident, MiB"], rows)


def member_loss(options: argparse.Namespace) -> None:
    rows = []
    with trained(options) as one, trained(options, 1) as two, trained(options, 2) as three:
        for name, number in (("None", "0"), ("Killed", "KILL"), ("Frozen", "STOP")):
            with served(options, one, two, three, "--between-graph") as (server, url):
                member = next(server.stderr or iter([])).split()[-1].rstrip(".")
                with running(["sh", "-c", f"sleep {LOAD_SECONDS / 3}; kill -{number} {int(member)}"]):
                    load = wrk(options, url, 64)
            rows.append(
                [name, f"{load.requests:,}", str(load.errors), f"{load.p50_ms:.1f}", f"{load.p99_ms:.1f}"]
            )
    print_table(["Of 3 members, one is", "Requests", "Errors", "p50, ms", "p99, ms"], rows)


def events(options: argparse.Namespace) -> None:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with trained(options) as run:
        # Steps that a resume takes again have to show once.
        max(Path(run, "checkpoints").iterdir()).unlink()
        output_of([options.shoal, "train", "--resume", "--out", run])
        logged = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
        reader = EventAccumulator(run).Reload()
    rows = []
    for tag, key in (
        ("train/loss", "loss"),
        ("validation/loss", "val_loss"),
        ("validation/accuracy", "val_accuracy"),
    ):
        wanted = {line["step"]: line[key] for line in logged if key in line}
        read = reader.Scalars(tag)
        if len(read) != len({event.step for event in read}) or wanted.keys() - {event.step for event in read}:
            raise RuntimeError(f"TensorBoard reads other steps of {tag} than metrics.jsonl has")
        off = max(abs(event.value - wanted[event.step]) for event in read if event.step in wanted)
        rows.append([tag, str(len(read)), f"{off:.0e}"])
    print_table(["TensorBoard reads", "Points", "Off metrics.jsonl by"], rows)


if __name__ == "__main__":
    run_parts(__doc__, [sweep, rate, soak, member_loss, events])
