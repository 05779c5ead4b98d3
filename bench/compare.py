"""Times Shoal and its peers on the same cores or GPU, and prints a Markdown table for each workload.

Contestants take turns, each in a new process, so that a slow spell of the machine falls on all of them.
A figure is the median over the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from workloads import ON_CPU, ON_GPU, WORKLOADS, Imported, Linreg, UserModel, uses_bf16

HERE = Path(__file__).resolve().parent
PEERS = ["jax-jit", "jax-pmap", "torch-eager", "torch-compile", "torch-ddp"]
GPU_PEERS = ["jax-jit", "torch-eager", "torch-compile"]
# Shoal with a process for each core, as PyTorch's DDP has.
PROCESSES = "shoal-processes"
# Shoal with TF32, which the peers use on a GPU. Its own default is exact f32.
WITH_TF32 = "shoal-tf32"
# The JAX program of the same name, on the Python module.
FROM_PYTHON = "shoal-pmap"
# PyTorch's own loop and optimizer, around torch.compile(backend="shoal").
AS_BACKEND = "shoal-backend"
# An imported model races against the framework that it is written for.
OWN_PEERS = {"torch": ["torch-eager", "torch-compile"], "jax": ["jax-jit"]}
TIMEOUT_SECONDS = 1200
# The peers free and allocate in every step. These keep glibc from returning that memory to the kernel.
PEER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(4 * 10**9),
    "MALLOC_TRIM_THRESHOLD_": str(4 * 10**9),
    "MALLOC_TOP_PAD_": str(256 * 2**20),
}

Figures = dict[str, float]


def run_json(command: list[str], environment: dict[str, str]) -> Any:
    """The JSON object that ends the command's output."""
    output = subprocess.run(
        command,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=TIMEOUT_SECONDS,
    ).stdout
    return json.loads(output[output.rfind("\n{") + 1 :])


def run_once(contestant: str, workload: str, options: argparse.Namespace) -> Any:
    arguments = [workload, "--devices", str(options.devices)]
    sizes = WORKLOADS[workload]
    tf32 = {"SHOAL_GPU_TF32": str(int(contestant == WITH_TF32))}
    if isinstance(sizes, Imported):
        environment = {"SHOAL_CPU_DEVICES": str(options.devices)} | tf32
        environment |= {} if contestant == "shoal" or options.gpu else PEER_ENVIRONMENT
        mode = "shoal" if contestant == WITH_TF32 else contestant
        return run_json(
            [sys.executable, str(HERE / "imported.py"), mode, *arguments, *["--gpu"] * options.gpu],
            environment,
        )
    if contestant == "shoal" and isinstance(WORKLOADS[workload], UserModel):
        return run_json(
            [str(options.bin / "user_models"), workload], {"SHOAL_CPU_DEVICES": str(options.devices)}
        )
    shoal = str(options.bin / "shoal")
    if contestant in ("shoal", WITH_TF32):
        arguments += ["--dtype", "bf16", "--batch", str(sizes.batch)] * uses_bf16(sizes)
        return run_json([shoal, "bench", *arguments, "--json"], tf32)
    if contestant == PROCESSES:
        return run_json(
            [shoal, "launch", "-n", str(options.devices), "--", shoal, "bench", workload, "--json"], {}
        )
    arguments += ["--gpu"] * options.gpu
    framework, mode = contestant.split("-")
    environment = {} if contestant == FROM_PYTHON or options.gpu else PEER_ENVIRONMENT
    return run_json([sys.executable, str(HERE / f"peer_{framework}.py"), mode, *arguments], environment)


def contestants(workload: str, options: argparse.Namespace) -> list[str]:
    peers: list[str] = options.peers
    if isinstance(sizes := WORKLOADS[workload], Imported):
        own = [peer for peer in peers if peer in OWN_PEERS[sizes.framework]]
        second = WITH_TF32 if options.gpu else AS_BACKEND
        return ["shoal", *[second] * (sizes.framework == "torch" and not sizes.bf16), *own]
    if options.gpu:
        in_f32 = not uses_bf16(WORKLOADS[workload])
        return ["shoal", *[WITH_TF32] * in_f32, *(peer for peer in peers if peer in GPU_PEERS)]
    only_jax = isinstance(WORKLOADS[workload], UserModel)
    races_ddp = "torch-ddp" in peers and not isinstance(WORKLOADS[workload], UserModel | Linreg)
    return [
        "shoal",
        FROM_PYTHON,
        *[PROCESSES] * races_ddp,
        *(peer for peer in peers if peer.startswith("jax") or not only_jax),
    ]


def race(workload: str, options: argparse.Namespace) -> dict[str, Figures]:
    """The figures of the contestants that finished every round."""
    runs: dict[str, list[Figures]] = {contestant: [] for contestant in contestants(workload, options)}
    for number in range(1, options.rounds + 1):
        for contestant in list(runs):
            label = f"{workload}, round {number} of {options.rounds}, {contestant}"
            try:
                runs[contestant].append(run_once(contestant, workload, options))
                print(f"{label}: {runs[contestant][-1]['step_ms']:.4g} ms", file=sys.stderr)
            except (subprocess.SubprocessError, json.JSONDecodeError) as error:
                print(f"{label} failed: {error}", file=sys.stderr)
                del runs[contestant]
    names = ["step_ms", "first_step_s", "peak_device_bytes" if options.gpu else "peak_rss_mib"]
    return {
        contestant: {name: statistics.median(run[name] for run in results) for name in names}
        for contestant, results in runs.items()
    }


def print_table(workload: str, results: dict[str, Figures], peak_gflops: float | None) -> None:
    print(f"\n| {workload} | Step, ms | Against Shoal | Share of peak | First step, s | Peak memory, MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    flops = WORKLOADS[workload].flops()
    for contestant, figures in sorted(results.items(), key=lambda item: item[1]["step_ms"]):
        step_ms, first_step_s = figures["step_ms"], figures["first_step_s"]
        peak_mib = figures.get("peak_rss_mib") or figures["peak_device_bytes"] / 2**20
        ratio = f"{step_ms / results['shoal']['step_ms']:.2f}x" if "shoal" in results else ""
        share = f"{flops / (step_ms * 1e6) / peak_gflops:.0%}" if flops and peak_gflops else ""
        print(f"| {contestant} | {step_ms:.4g} | {ratio} | {share} | {first_step_s:.2f} | {peak_mib:.0f} |")
    if PROCESSES in results and "torch-ddp" in results:
        lead = results["torch-ddp"]["step_ms"] / results[PROCESSES]["step_ms"]
        print(f"\nWith a process for each core, Shoal is {lead:.2f}x as fast as torch-ddp.")
    if FROM_PYTHON in results and "jax-pmap" in results:
        lead = results["jax-pmap"]["step_ms"] / results[FROM_PYTHON]["step_ms"]
        print(f"\nFrom Python, Shoal is {lead:.2f}x as fast as jax-pmap on the same program.")
    if AS_BACKEND in results and "torch-eager" in results:
        lead = results["torch-eager"]["step_ms"] / results[AS_BACKEND]["step_ms"]
        print(f"\nAs the back end of torch.compile, Shoal is {lead:.2f}x as fast as torch-eager.")
    sys.stdout.flush()


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), os.uname().machine
    )


def version_of(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "is not installed"


def take_cores(cores: list[int], programs: Path) -> float:
    """Keeps every contestant to them, and gives their FMA peak in GFLOP/s."""
    os.sched_setaffinity(0, cores)
    os.environ["SHOAL_PLATFORM"] = "cpu"
    peak = run_json([str(programs / "fma_peak"), str(len(cores))], {})
    print(f"{processor_name()}, {len(cores)} cores: {peak['gflops']} GFLOP/s with {peak['instructions']}")
    return float(peak["gflops"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin", type=Path, default=Path("build/release/bin"), help="holds shoal, user_models and fma_peak"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--devices", type=int, default=2, help="cores for each contestant (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contestant (default: 3)")
    parser.add_argument("--gpu", action="store_true", help="race on the first GPU instead")
    options = parser.parse_args()
    if options.gpu:
        options.devices = 1
        chosen = [WORKLOADS[name] for name in options.workloads or ()]
        if any(isinstance(each, Imported) and each.framework == "jax" for each in chosen):
            parser.error("the models from JAX race only on the CPU. Leave them out, or --gpu")

    cores = sorted(os.sched_getaffinity(0))
    if not 1 <= options.devices <= len(cores):
        parser.error(f"--devices is {options.devices}. Choose from 1 to {len(cores)}, the cores available")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}. Make it at least 1")

    if options.gpu:
        subprocess.run([options.bin / "shoal", "devices", "--devices", "gpu:0"], check=True)
    peak_gflops = None if options.gpu else take_cores(cores[: options.devices], options.bin)
    frameworks = sorted({peer.split("-")[0] for peer in options.peers})
    print(", ".join(f"{name} {version_of(name)}" for name in frameworks))

    complete = True
    for workload in options.workloads or (ON_GPU if options.gpu else ON_CPU):
        results = race(workload, options)
        print_table(workload, results, peak_gflops)
        complete &= list(results) == contestants(workload, options)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
