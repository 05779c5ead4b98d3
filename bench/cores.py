"""What can be measured of many cores on a few: a step's parallelism, the instructions of a collective, and
one shard on two cores."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def output_of(command: list[str | Path], folder: str | None = None) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=folder)
    return result.stdout + result.stderr


def number_after(label: str, text: str) -> float:
    return float(re.findall(rf"{label}\s*([\d,.]*\d)", text)[-1].replace(",", ""))


def parallelism(programs: Path) -> None:
    print("| With the default shards | Parallelism |\n|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        commands: dict[str, list[str | Path]] = {"gpt-small": [programs / "shoal", "bench", "gpt-small"]}
        for model in ("llama", "resnet18"):
            commands[model] = [sys.executable, HERE / "imported.py", "shoal", model]
        for model, command in commands.items():
            profile = output_of([*command, "--profile", "--seconds", "8"], folder)
            print(f"| {model} | {number_after('Parallelism:', profile):.0f} |", flush=True)


def instructions_of_collective(programs: Path, devices: int, elements: int) -> float:
    """The difference between two numbers of rounds leaves out starting and compiling."""
    callgrind: list[str | Path] = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null"]
    few, many = (
        number_after(
            "Collected :",
            output_of([*callgrind, programs / "collectives", str(devices), str(elements), str(rounds)]),
        )
        for rounds in (10, 60)
    )
    return (many - few) / 50


def collectives(programs: Path) -> None:
    print("\n| Elements | Instructions among 16 devices | Among 128 | Ratio |\n|--:|--:|--:|--:|")
    for elements in (1, 16384):
        small, large = (instructions_of_collective(programs, count, elements) for count in (16, 128))
        print(f"| {elements} | {small:,.0f} | {large:,.0f} | {large / small:.1f} |", flush=True)


def one_shard(programs: Path, rounds: int) -> None:
    def step_ms(threads: int) -> float:
        flags = ["--shards", "1", "--devices", "1", "--threads", str(threads), "--json"]
        return float(json.loads(output_of([programs / "shoal", "bench", "gpt-small", *flags]))["step_ms"])

    ratio = statistics.median(step_ms(1) / step_ms(2) for _ in range(rounds))
    print(f"\nOne shard of gpt-small on two cores is {ratio:.2f}x as fast as on one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/release/bin"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["SHOAL_PLATFORM"] = "cpu"
    programs = options.bin.resolve()
    parallelism(programs)
    collectives(programs)
    one_shard(programs, options.rounds)


if __name__ == "__main__":
    main()
