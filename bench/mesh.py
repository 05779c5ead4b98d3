"""Measures meshes: their speed, their memory, the planner's errors, and a large model."""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hosts import Hosts
from job import bench_between, medians, output_of, print_table, run_parts
from workloads import Gpt

MIB = 2**20
ONE_CORE = "--devices 1 --threads 1"
# A model with its flags, and the bits a second between two hosts. Without those it runs in one process.
LAYOUTS = [
    ("gpt-small --mesh data=2 --shards 2", 0),
    ("gpt-small --mesh data=2 --shards 8 --remat", 0),
    ("gpt-small --mesh data=2 --shards 2 --zero parameters", 0),
    ("gpt-small --mesh tensor=2 --shards 1", 0),
    ("gpt-small --mesh pipe=2 --shards 8", 0),
    ("gpt-small --mesh data=2 --shards 2", 200_000_000),
    ("gpt-small --mesh tensor=2 --shards 1", 1_000_000_000),
    ("gpt-small --mesh pipe=2 --shards 8", 200_000_000),
]


def figures(options: argparse.Namespace, command: str) -> Any:
    return json.loads(output_of([options.shoal, *command.split(), "--json"]))


def speed(options: argparse.Namespace) -> None:
    def step_ms(flags: str) -> float:
        return float(figures(options, f"bench {flags}")["step_ms"])

    rows = []
    for model, meshes in {"gpt-small": ["tensor=2", "pipe=2 --shards 8"], "lstm": ["pipe=2"]}.items():
        choices = [ONE_CORE, *(f"--mesh {mesh}" for mesh in meshes)]
        times = medians(options.rounds, [functools.partial(step_ms, f"{model} {flags}") for flags in choices])
        for flags, time in zip(choices, times, strict=True):
            rows.append([f"`{model} {flags}`", f"{time:,.0f}", f"{times[0] / time:.2f}x"])
    print_table(["`shoal bench`", "Step, ms", "Against one core"], rows)


def memory(options: argparse.Namespace) -> None:
    def peak(flags: str) -> int:
        return int(
            figures(options, f"bench gpt-small --layers 8 --heads 8 --context 32 {flags}")[
                "peak_device_bytes"
            ]
        )

    unsplit = peak("--devices 1")
    cap = f"--device-memory {unsplit * 35 // 100}"
    try:
        alone = f"{peak(f'--devices 1 {cap}') / MIB:.0f}"
    except subprocess.CalledProcessError as error:
        alone = "Refused" if "What would fit" in error.stderr else error.stderr
    rows = [["One device, no cap", f"{unsplit / MIB:.0f}", "100%"], ["One device", alone, ""]]
    for mesh in ["tensor=4", "pipe=4", "tensor=2,pipe=2", "data=4 --zero parameters"]:
        held = peak(f"--mesh {mesh} {cap}")
        rows.append([f"`--mesh {mesh}`", f"{held / MIB:.0f}", f"{held / unsplit:.0%}"])
    print_table(["Under a cap of 35%", "Fullest device, MiB", "Of the unsplit model"], rows)


def planner(options: argparse.Namespace) -> None:
    def compare(hosts: Hosts, flags: str, rate: int) -> list[str]:
        network = f"--hosts 2 --bandwidth {rate // 10**6}Mbit" if rate else ""
        planned, measured = [], []
        for _ in range(options.rounds):
            planned.append(figures(options, f"plan {flags} --devices 2 --threads 1 {network}"))
            measured.append(
                bench_between(hosts, options.shoal, rate, flags.split())
                if rate
                else figures(options, f"bench {flags}")
            )

        def cells(planned_name: str, measured_name: str, unit: int) -> list[str]:
            forecast = statistics.median(run[planned_name] for run in planned) / unit
            actual = statistics.median(run[measured_name] for run in measured) / unit
            return [f"{forecast:,.0f}", f"{actual:,.0f}", f"{forecast / actual - 1:+.0%}"]

        link = f"{rate / 1e6:,.0f} Mbit/s" if rate else ""
        return [
            f"`{flags}`",
            link,
            *cells("total_bytes", "peak_device_bytes", MIB),
            *cells("step_ms", "step_ms", 1),
        ]

    with contextlib.ExitStack() as stack:
        hosts = Hosts(stack, 2)
        rows = [compare(hosts, flags, rate) for flags, rate in LAYOUTS]
    print_table(
        ["Layout", "Link", "Planned, MiB", "Measured", "Error", "Planned, ms", "Measured", "Error"], rows
    )


def large(options: argparse.Namespace) -> None:
    model, steps = Gpt(batch=24, layers=24, heads=16, width=1024, context=1024), 2
    flags = f"gpt-300m --batch {model.batch} --shards 8 --mesh tensor=2 --device-memory 8GiB"
    peak = json.loads(output_of([str(Path(options.shoal).with_name("fma_peak")), "2"]))["gflops"]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        # The manual is the text. It is kept short, since a tenth of it validates.
        text, run = Path(folder, "text.txt"), Path(folder, "run")
        pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
        text.write_text("".join(page.read_text() for page in pages)[:20_000])
        command = [
            options.shoal,
            "train",
            *flags.split(),
            f"--steps={steps}",
            f"--data={text}",
            f"--out={run}",
        ]
        _, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, options.shoal, command), 0)
        if status != 0:
            raise RuntimeError("the training failed")
        summary = json.loads((run / "summary.json").read_text())
    seconds = sum(summary[f"{part}_seconds"] for part in ["input", "compute", "waiting"]) / steps
    share = model.flops() / seconds / 1e9 / peak
    print_table(
        ["`shoal train`", "Step, s", f"Share of {peak:.0f} GFLOP/s", "Peak memory, GiB"],
        [[f"`{flags}`", f"{seconds:.0f}", f"{share:.0%}", f"{usage.ru_maxrss / MIB:.1f}"]],
    )


if __name__ == "__main__":
    run_parts(__doc__, [speed, memory, planner, large], with_namespaces=["planner"])
