"""Hosts for benchmarks: network namespaces on one bridge. They take root."""

import contextlib
import os
import secrets
import subprocess


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


class Hosts:
    def __init__(self, stack: contextlib.ExitStack, count: int) -> None:
        self.count = count
        self.token = secrets.token_hex(16)
        self.hub = f"shoal-bench-{os.getpid()}-hub"
        self.names = [f"shoal-bench-{os.getpid()}-{host}" for host in range(count)]
        for name in [self.hub, *self.names]:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {self.hub} link add bridge0 up type bridge")
        for host, name in enumerate(self.names):
            run(f"ip -n {self.hub} link add port{host} type veth peer name eth0 netns {name}")
            self.plug(host)
            run(f"ip -n {name} address add {self.address(host)}/24 dev eth0")
            for link in ("lo", "eth0"):
                run(f"ip -n {name} link set {link} up")

    @staticmethod
    def address(host: int) -> str:
        return f"10.77.0.{host + 1}"

    def on(self, host: int) -> list[str]:
        """What runs a command there, with the hosts' token."""
        return ["ip", "netns", "exec", self.names[host], "env", f"SHOAL_TOKEN={self.token}"]

    def launch(self, host: int, shoal: str, flags: str = "-n 1") -> list[str]:
        """That host's launcher of a job on all hosts, up to its program."""
        meeting = f"--nodes {self.count} --coordinator {self.address(0)}:7000"
        return [*self.on(host), shoal, "launch", *flags.split(), *meeting.split(), "--"]

    def plug(self, host: int) -> None:
        run(f"ip -n {self.hub} link set port{host} master bridge0 up")

    def unplug(self, host: int) -> None:
        run(f"ip -n {self.hub} link set port{host} nomaster")

    def limit_links(self, bits_per_second: float) -> None:
        """Limits what each host sends, and what it receives."""
        shaping = f"root tbf rate {bits_per_second:.0f}bit burst 256kb limit 8mb"
        for host, name in enumerate(self.names):
            run(f"tc -n {name} qdisc replace dev eth0 {shaping}")
            if self.count > 2:
                run(f"tc -n {self.hub} qdisc replace dev port{host} {shaping}")
