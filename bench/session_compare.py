"""Times remote sessions against TensorFlow's gRPC runtime, and the automatic placer, on two cores.

TensorFlow's server listens on every interface, so run this where there is only loopback.
"""

import functools
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from input_compare import run, start_on_two_cores
from job import medians, print_table, running

TENSORFLOW = (sys.executable, str(Path(__file__).with_name("session_tensorflow.py")))


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def exchange_ms(client: tuple[str, ...], address: str, elements: int) -> float:
    return run(*client, "exchange", f"grpc://{address}", str(elements))["ms"]


def exchanges(binaries: Path, cluster: Path, rounds: int) -> None:
    ours, theirs = free_address(), free_address()
    cluster.write_text(json.dumps({"ps": [ours]}))
    serve = [str(binaries / "shoal"), "server", "--cluster", str(cluster), "--job", "ps", "--task", "0"]
    sides = [((str(binaries / "sessions"),), ours), (TENSORFLOW, theirs)]
    rows = []
    quiet = subprocess.DEVNULL
    with running(serve, stderr=quiet), running([*TENSORFLOW, "serve", theirs], stderr=quiet):
        for title, elements in [("A scalar", 1), ("100 MB", 25_000_000)]:
            shoal, peer = medians(rounds, [functools.partial(exchange_ms, *side, elements) for side in sides])
            rows.append([title, f"{shoal:.3g}", f"{peer:.3g}", f"{peer / shoal:.1f}x"])
    print_table(["A pull and a push", "Shoal, ms", "TensorFlow, ms", "Ratio"], rows)


def main() -> None:
    arguments = start_on_two_cores(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        exchanges(arguments.bin, Path(folder, "cluster.json"), arguments.rounds)
    turns = [run(arguments.bin / "sessions", "branches") for _ in range(arguments.rounds)]
    turns.sort(key=lambda turn: turn["single_ms"] / turn["placed_ms"])
    single, placed = (turns[len(turns) // 2][key] for key in ("single_ms", "placed_ms"))
    print_table(
        ["Automatic placement", "One device, ms", "Two, ms", "Gain"],
        [["Two branches", f"{single:.1f}", f"{placed:.1f}", f"{single / placed:.2f}x"]],
    )


if __name__ == "__main__":
    main()
