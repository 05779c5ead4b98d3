"""A real Slurm, with a node on each of some Hosts and its controller on the last of them."""

import contextlib
import subprocess
import time
from pathlib import Path

from hosts import Hosts

PATIENCE_SECONDS = 60


class Slurm:
    def __init__(self, stack: contextlib.ExitStack, hosts: Hosts, folder: Path) -> None:
        self.hosts, self.folder = hosts, folder
        self.head = hosts.count - 1
        names = [f"node{host}" for host in range(hosts.count)]
        # On each host, Debian has the host's own name stand for 127.0.1.1.
        for host in range(hosts.count):
            addresses = [hosts.address(other) for other in range(hosts.count)]
            addresses[host] = "127.0.1.1"
            (folder / f"spool-node{host}").mkdir()
            lines = [f"{address} {name}" for address, name in zip(addresses, names, strict=True)]
            (folder / f"hosts{host}").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        settings = f"""
            ClusterName=bench SlurmctldHost=node{self.head}({hosts.address(self.head)}) SlurmUser=root
            AuthType=auth/none CredType=cred/none ProctrackType=proctrack/linuxproc TaskPlugin=task/none
            MpiDefault=none SlurmdTimeout=10 SlurmdParameters=config_overrides MailProg=/bin/true
            StateSaveLocation={folder} SlurmdSpoolDir={folder}/spool-%n TmpFS={folder}/spool-%n
            SlurmctldPidFile={folder}/controller.pid SlurmdPidFile={folder}/%n.pid
            SlurmctldLogFile={folder}/controller.log SlurmdLogFile={folder}/%n.log"""
        nodes = [f"NodeName=node{host} NodeAddr={hosts.address(host)} CPUs=2" for host in range(self.head)]
        partition = "PartitionName=all Nodes=ALL Default=YES"
        (folder / "slurm.conf").write_text("\n".join([*settings.split(), *nodes, partition, ""]))
        # Version 2 would want a daemon's own group, and nothing here uses any.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for host in reversed(range(hosts.count)):
            daemon = ["slurmctld", "-D"] if host == self.head else ["slurmd", "-D", "-N", names[host]]
            process = stack.enter_context(subprocess.Popen(self.on(host) + daemon, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.output_of("sinfo --noheader --format %D:%t").strip() != f"{self.head}:idle":
            if time.monotonic() > deadline:
                raise RuntimeError((folder / "controller.log").read_text())
            time.sleep(0.2)

    def on(self, host: int) -> list[str]:
        """What runs a command there, under the host's own name."""
        script = f'hostname node{host} && mount --bind "$0" /etc/hosts && exec "$@"'
        own_name = ["unshare", "--uts", "sh", "-c", script, str(self.folder / f"hosts{host}")]
        return [*self.hosts.on(host), f"SLURM_CONF={self.folder / 'slurm.conf'}", *own_name]

    def output_of(self, command: str) -> str:
        full = self.on(self.head) + command.split()
        return subprocess.run(full, capture_output=True, text=True, check=False).stdout
