"""Times Shoal's input pipelines against tf.data on two cores, and training's waits and memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CORES = 2
PIPELINES = {
    "csv": "CSV, 20 floats and a label",
    "floats": "TFRecord, 20 floats and a label",
    "images": "TFRecord, 784 bytes and a label",
}


def run(*command: str | Path) -> dict[str, float]:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    figures: dict[str, float] = json.loads(done.stdout)
    return figures


def peak_mebibytes(*command: str | Path) -> float:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return usage.ru_maxrss / 1024


def megabytes(folder: Path, pattern: str) -> float:
    return sum(file.stat().st_size for file in folder.glob(pattern)) / 1e6


def report(binaries: Path, folder: Path, rounds: int) -> None:
    shoal = binaries / "input_pipelines"
    tensorflow = (sys.executable, Path(__file__).with_name("input_tensorflow.py"))
    run(shoal, "write", folder)
    run(*tensorflow, "prepare", folder)

    print("| Input | MB | Shoal, MB/s | tf.data, MB/s | Ratio |\n|---|--:|--:|--:|--:|")
    for kind, title in PIPELINES.items():
        turns = [(run(shoal, kind, folder), run(*tensorflow, kind, folder)) for _ in range(rounds)]
        if len({side["labels"] for turn in turns for side in turn}) != 1:
            sys.exit(f"Shoal and TensorFlow read different labels: {turns}")
        size = megabytes(folder, f"*.{kind}")
        ours, theirs = (size / statistics.median(turn[side]["seconds"] for turn in turns) for side in (0, 1))
        print(f"| {title} | {size:.0f} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.1f} |", flush=True)

    cnn = run(shoal, "cnn", folder / "png")
    print(f"\nAfter {cnn['decoding_s']:.2f} s of decoding, the cnn waits {cnn['waiting']:.2%} of the time.")
    for number, pattern in enumerate(("0.csv", "*.csv")):
        flags = (
            "--data",
            folder / pattern,
            "--target",
            "label",
            "--epochs",
            "1",
            "--out",
            folder / f"run-{number}",
        )
        peak = peak_mebibytes(binaries / "shoal", "train", "linear", *flags)
        print(
            f"An epoch over {megabytes(folder, pattern):.0f} MB of CSV peaks at {peak:.1f} MiB.", flush=True
        )


def start_on_two_cores(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--bin", type=Path, required=True, help="the folder with shoal and the benchmarks")
    parser.add_argument("--rounds", type=int, default=3)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    return parser.parse_args()


def main() -> None:
    arguments = start_on_two_cores(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        report(arguments.bin, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
