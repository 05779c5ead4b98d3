"""Runs jobs as on a cluster: under real launchers, through faults, with many workers, and on slow links.

Hosts are network namespaces. Each part prints a Markdown table, and fails if any bits differ.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from hosts import Hosts
from job import TIMEOUT_SECONDS, medians, output_of, print_table, run_parts, running
from slurm import Slurm

ROOT = Path(__file__).resolve().parent.parent
OPEN_MPI = "mpirun.openmpi --allow-run-as-root --mca oob_tcp_if_include lo --mca btl self,vader"
MPICH = "env UCX_TLS=self,sm mpirun.mpich -hosts 127.0.0.1"


@contextlib.contextmanager
def scratch() -> Iterator[tuple[contextlib.ExitStack, Path]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield stack, Path(folder)


def program(options: argparse.Namespace, name: str) -> str:
    return str(Path(options.shoal).resolve().with_name(name))


def check_bits(run: Path, reference: Path) -> str:
    if (run / "model.safetensors").read_bytes() != (reference / "model.safetensors").read_bytes():
        raise RuntimeError(f"{run.name} has other weights than one process")
    return "Same bits"


def wait_until(condition: Callable[[], object], what: str, log: Path) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"waited in vain for {what}:\n{log.read_text()[-6000:]}")
        time.sleep(0.005)


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


class SupervisedJob:
    """A launcher with one worker on each host, which is started again when it ends, as Kubernetes does it."""

    def __init__(
        self, stack: contextlib.ExitStack, hosts: Hosts, folder: Path, command: Callable[[int], list[str]]
    ) -> None:
        self.hosts, self.folder, self.command = hosts, folder, command
        self.log = folder / "log"
        self.log.touch()
        self.read_to = 0
        self.launchers = [self.start(host) for host in range(hosts.count)]
        stack.callback(self.end)
        self.await_steps(20)

    def start(self, host: int) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            return subprocess.Popen(self.command(host), cwd=self.folder, stdout=log, stderr=log)

    def end(self) -> None:
        for launcher in self.launchers:
            launcher.kill()
            launcher.wait()

    def supervise(self) -> None:
        for host, launcher in enumerate(self.launchers):
            if launcher.poll() is not None:
                self.launchers[host] = self.start(host)

    def worker(self, host: int) -> int:
        """The launcher's youngest child. Its other one guards against orphans."""
        launcher = self.launchers[host].pid
        return int(Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()[-1])

    def news(self) -> str:
        with self.log.open() as log:
            log.seek(self.read_to)
            return log.read()

    def await_group(self, workers: int) -> None:
        def has_formed() -> bool:
            self.supervise()
            return re.findall(r"(\d+) workers? go", self.news())[-1:] == [str(workers)]

        wait_until(has_formed, f"{workers} workers", self.log)

    def step(self) -> int:
        metrics = self.folder / "run/metrics.jsonl"
        if not size_of(metrics):
            return 0
        with metrics.open("rb") as lines:
            lines.seek(max(size_of(metrics) - 1000, 0))
            return int([b"0", *re.findall(rb'"step": ?(\d+),', lines.read())][-1])

    def await_steps(self, count: int) -> None:
        goal = self.step() + count
        wait_until(lambda: self.step() >= goal, "steps", self.log)

    def harm(self, host: int, fault: str) -> float:
        """Returns once the host is back. Gives the seconds until the others had taken two steps more."""
        self.read_to = size_of(self.log)
        victims = [self.worker(host)] + ([self.launchers[host].pid] if fault.endswith("host") else [])
        start = time.monotonic()
        if fault == "cut off":
            self.hosts.unplug(host)
        else:
            for victim in reversed(victims):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGKILL if fault.startswith("kill") else signal.SIGSTOP)
        if not fault.startswith("kill"):
            self.await_group(self.hosts.count - 1)
        elif fault == "kill host":
            self.launchers[host].wait()
            self.supervise()
        self.await_steps(3)
        pause = time.monotonic() - start
        if fault == "cut off":
            self.hosts.plug(host)
        for victim in victims if fault.startswith("freeze") else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, signal.SIGCONT)
        self.await_group(self.hosts.count)
        self.await_steps(3)
        return pause

    def coordinator(self, last: int) -> int:
        moves = re.findall(r"coordinator is now at [\d.]+\.(\d+):", self.news())
        return int(moves[-1]) - 1 if moves else last


def through_faults(
    options: argparse.Namespace, count: int, timeout: int, faults: list[tuple[int, str]]
) -> None:
    """A host of -1 is the coordinator's."""
    train = [program(options, "test_worker"), "train", "save=500", "validate=0", "resume=1"]
    pauses: dict[str, list[float]] = collections.defaultdict(list)
    with scratch() as (stack, folder):
        hosts = Hosts(stack, count)
        flags = f"-n 1 --restarts {len(faults)} --timeout {timeout}"
        job = SupervisedJob(
            stack, hosts, folder, lambda host: hosts.launch(host, program(options, "shoal"), flags) + train
        )
        coordinator = 0
        for host, fault in faults:
            is_coordinator = host in {-1, coordinator}
            name = fault.capitalize() + (
                ", the coordinator's" if is_coordinator and fault[-6:] != "worker" else ""
            )
            pauses[name].append(job.harm(coordinator if host < 0 else host, fault))
            coordinator = job.coordinator(coordinator)
        if "Resuming" in re.sub(r"Resuming run after step 0", "", job.log.read_text()):
            raise RuntimeError(f"the job went back to a checkpoint:\n{job.log.read_text()[-6000:]}")
        (folder / "stop").touch()
        for launcher in job.launchers:
            launcher.wait(TIMEOUT_SECONDS)
        (folder / "stop").unlink()
        steps = json.loads((folder / "run/summary.json").read_text())["steps"]
        subprocess.run([*train, "out=alone", f"steps={steps}"], cwd=folder, check=True, capture_output=True)
        result = check_bits(folder / "run", folder / "alone")
    rows = [
        [name, str(len(times)), f"{sorted(times)[len(times) // 2]:.2f}", f"{max(times):.2f}"]
        for name, times in sorted(pauses.items())
    ]
    print_table(
        [
            f"{count} hosts, --timeout {timeout}, {steps:,} steps: {result}",
            "Faults",
            "Median pause, s",
            "Longest",
        ],
        rows,
    )


def hosts_in_turn(options: argparse.Namespace) -> None:
    through_faults(
        options, 3, 2, [(host, fault) for fault in ("kill host", "cut off") for host in (-1, 0, 1, 2)]
    )


def soak(options: argparse.Namespace) -> None:
    draw = random.Random(0)
    kinds = draw.choices(
        ["kill worker", "kill host", "freeze worker", "freeze host"], [9, 9, 1, 1], k=options.faults
    )
    through_faults(options, 4, 1, [(draw.randrange(4), kind) for kind in kinds])


def efficiency(options: argparse.Namespace) -> None:
    shoal, period, periods = program(options, "shoal"), 15, 4
    train = [
        shoal,
        "train",
        "mlp",
        "--data",
        options.data,
        "--shards",
        "4",
        "--epochs",
        "1000",
        "--out",
        "run",
    ]

    def steps(kills: bool) -> float:
        with scratch() as (stack, folder):
            hosts = Hosts(stack, 4)
            job = SupervisedJob(
                stack,
                hosts,
                folder,
                lambda host: [*hosts.launch(host, shoal), *train, "--log-every", "1", "--resume"],
            )
            first, start, coordinator = job.step(), time.monotonic(), 0
            for done in range(periods):
                if kills:
                    job.harm(coordinator, "kill host")
                    coordinator = job.coordinator(coordinator)
                time.sleep(max(start + (done + 1) * period - time.monotonic(), 0))
            return job.step() - first

    calm, harmed = medians(options.rounds, [lambda: steps(False), lambda: steps(True)])
    print_table(
        [f"mlp on 4 hosts for {period * periods} s", "Undisturbed steps", "Steps", "Efficiency"],
        [
            [
                f"The coordinator's host is killed every {period} s",
                f"{calm:,.0f}",
                f"{harmed:,.0f}",
                f"{harmed / calm:.0%}",
            ]
        ],
    )


def scale(options: argparse.Namespace) -> None:
    train = [
        program(options, "test_worker"),
        "train",
        "examples=1024",
        "batch=256",
        "shards=128",
        "steps=12",
        "validate=0",
    ]
    rows = []
    with scratch() as (_, folder):
        subprocess.run([*train, "out=alone"], cwd=folder, check=True, capture_output=True)
        for count, each in [(4, 4), (16, 8)]:
            with contextlib.ExitStack() as stack, (folder / f"{count}.log").open("w+") as log:
                hosts = Hosts(stack, count)
                commands = [
                    hosts.launch(host, program(options, "shoal"), f"-n {each}") for host in range(count)
                ]
                arguments = [*train, f"out={count}", "traffic=1"]
                for launcher in [
                    stack.enter_context(running(command + arguments, cwd=folder, stderr=log))
                    for command in commands
                ]:
                    launcher.wait(TIMEOUT_SECONDS)
                log.seek(0)
                figures = [
                    (int(a), int(b))
                    for a, b in re.findall(r"(\d+) connections and (\d+) messages", log.read())
                ]
            most = [str(max(column)) for column in zip(*figures, strict=True)]
            rows.append(
                [f"{len(figures)} on {count} hosts", *most, check_bits(folder / str(count), folder / "alone")]
            )
    print_table(["Workers", "Most connections", "Most messages a step", "Against one process"], rows)


def bandwidth(options: argparse.Namespace) -> None:
    count, megabytes, rate = 4, 43, 200e6
    with contextlib.ExitStack() as stack:
        hosts = Hosts(stack, count)
        hosts.limit_links(rate)
        commands = [
            [*hosts.launch(host, options.shoal), program(options, "job_parts"), "sum", str(megabytes)]
            for host in range(count)
        ]
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        launchers = [stack.enter_context(running(command, **quiet)) for command in commands]
        seconds = float("".join(launcher.communicate(timeout=TIMEOUT_SECONDS)[0] for launcher in launchers))
    least = 2 * (count - 1) / count * megabytes * 8e6 / rate
    print_table(
        [f"A sum among {count} hosts", "Seconds", "At the link's rate", "Ratio"],
        [
            [
                f"{megabytes} MB at {rate / 1e6:.0f} Mbit/s",
                f"{seconds:.2f}",
                f"{least:.2f}",
                f"{seconds / least:.2f}",
            ]
        ],
    )


def transports(options: argparse.Namespace) -> None:
    def step_ms(launcher: str, devices: int) -> Callable[[], float]:
        bench = f"{launcher} {options.shoal} bench mlp --shards 2 --devices {devices} --threads 1 --json"
        return lambda: float(json.loads(output_of(bench.split()))["step_ms"])

    trials = {
        "Two threads": step_ms("", 2),
        "Two processes over Gloo": step_ms(f"{options.shoal} launch -n 2 --", 1),
        "Over Open MPI": step_ms(f"env SHOAL_TRANSPORT=mpi {OPEN_MPI} -n 2", 1),
        "Over MPICH": step_ms(f"env SHOAL_TRANSPORT=mpi {MPICH} -bind-to core -n 2", 1),
    }
    times = medians(options.rounds, list(trials.values()))
    print_table(
        ["mlp", "Step, ms", "Ratio"],
        [[name, f"{ms:.2f}", f"{ms / times[0]:.2f}"] for name, ms in zip(trials, times, strict=True)],
    )


def checkpoint(options: argparse.Namespace) -> None:
    with scratch() as (_, folder):
        (folder / "text.txt").write_text(
            "".join(random.Random(0).choices([chr(32 + i) for i in range(65)], k=100_000))
        )
        pause, copy = map(
            float, output_of([program(options, "job_parts"), "checkpoint", str(folder)]).split()
        )
    print_table(
        ["Checkpoint", "Pause, ms", "One copy, ms", "Ratio"],
        [["gpt-small", f"{pause:.1f}", f"{copy:.1f}", f"{pause / copy:.2f}"]],
    )


def launchers(options: argparse.Namespace) -> None:
    shoal = program(options, "shoal")
    # The settings are those of the example for sbatch.
    train = f"{shoal} train mlp --data {options.data} --shards 8 --resume --out"
    rows: list[list[str]] = []
    with scratch() as (stack, folder):
        os.environ["PATH"] += f":{Path(shoal).parent}"

        def compare(
            name: str,
            command: list[str],
            fault: Callable[[Path], None] | None = None,
            steps: str = "--steps 200",
        ) -> None:
            run, log = folder / str(len(rows)), folder / "log"
            alone = folder / f"alone{steps.replace(' ', '')}"
            output_of([*train.split(), str(alone), *steps.split()])
            with (
                log.open("w") as output,
                running(
                    [*command, str(run), *steps.split()], stdout=output, stderr=output, cwd=folder
                ) as job,
            ):
                if fault:
                    wait_until(lambda: size_of(run / "metrics.jsonl") > 0, "the first steps", log)
                    fault(run)
                job.wait(TIMEOUT_SECONDS)
            if not (run / "summary.json").exists():
                raise RuntimeError(f"{name} failed:\n{log.read_text()}")
            summary = json.loads((run / "summary.json").read_text())
            rows.append([name, str(summary["workers"]), str(summary["recoveries"]), check_bits(run, alone)])

        for name, mpirun in [("Open MPI", f"{OPEN_MPI} --oversubscribe"), ("MPICH", MPICH)]:
            for transport in ("gloo", "mpi"):
                compare(
                    f"{name}, over {transport}",
                    f"env SHOAL_TRANSPORT={transport} {mpirun} -n 3 {train}".split(),
                )

        def kill_rank_0(_: Path) -> None:
            os.kill(int((folder / "rank0").read_text()), signal.SIGKILL)

        torchrun = (
            f"{options.torchrun} --nproc-per-node 3 --max-restarts 1 --master-addr 127.0.0.1 --no-python"
        )
        # torchrun would take a dollar sign among the arguments for a macro of its own.
        (folder / "note_process").write_text('echo $$ > "rank$RANK" && exec "$@"')
        noting = ["sh", "note_process"]
        compare(
            "torchrun, with a restart",
            [*torchrun.split(), *noting, *train.split()],
            kill_rank_0,
            "--steps 2000",
        )

        hosts = Hosts(stack, 4)
        slurm = Slurm(stack, hosts, folder)
        head = slurm.on(slurm.head)
        compare("srun on 3 nodes", [*head, "srun", "--nodes", "3", *train.split()])

        over_mpi = "env SHOAL_TRANSPORT=mpi srun --nodes 3"
        for name, start_up in [("Open MPI", "pmix"), ("MPICH", "pmi2")]:
            compare(f"srun on 3 nodes, over {name}", [*head, *f"{over_mpi} --mpi={start_up} {train}".split()])

        def lose_last_node(_: Path) -> None:
            hosts.unplug(2)
            for process in output_of(["ip", "netns", "pids", hosts.names[2]]).split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(process), signal.SIGKILL)

        script = ROOT / "examples/cluster/train.sbatch"
        sbatch = [
            *head,
            "env",
            "SHOAL_TIMEOUT=5",
            "sbatch",
            "--wait",
            "--nodes",
            "3",
            str(script),
            options.data,
        ]
        compare(
            "The sbatch example, which loses the coordinator's node", sbatch, lose_last_node, "--steps 2000"
        )
    print_table(["Launcher", "Workers at the end", "Recoveries", "Against one process"], rows)


if __name__ == "__main__":
    extra = argparse.ArgumentParser(add_help=False)
    extra.add_argument("--faults", type=int, default=1000, help="of the soak (default: 1000)")
    extra.add_argument("--torchrun", default=str(ROOT / ".cache/venv/bench/bin/torchrun"))
    parts: list[Callable[[argparse.Namespace], None]] = [
        launchers,
        hosts_in_turn,
        soak,
        efficiency,
        scale,
        bandwidth,
        transports,
        checkpoint,
    ]
    run_parts(__doc__, parts, with_namespaces=[part.__name__ for part in parts[:6]], extra=extra)
