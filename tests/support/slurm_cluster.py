"""A Slurm of two nodes, for tests: private files, and daemons that listen on loopback only."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PATH = f"{os.environ['PATH']}:/usr/sbin"  # read before conftest.py hides Slurm


def why_unavailable():
    for program in ("slurmctld", "slurmd", "sbatch", "munged"):
        if not shutil.which(program, path=PATH):
            return f"{program} is not installed"
    if os.geteuid() != 0:
        return "slurmd must run as root"
    # Slurm binds to the address of the host's name.
    entries = [line.split("#")[0].split() for line in Path("/etc/hosts").read_text().splitlines()]
    addresses = [entry[0] for entry in entries if socket.gethostname() in entry[1:]]
    if addresses[:1] != ["127.0.0.1"]:
        return "/etc/hosts does not map this host's name to 127.0.0.1"
    return None


NODES = ("one", "two")
AS_A_USER = 'cd /; exec runuser -u nobody -- "$real" "$@"'  # nothing is hidden from root


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.socket()) for _ in range(count)]
        for listener in listeners:
            listener.bind(("127.0.0.1", 0))
        return [listener.getsockname()[1] for listener in listeners]


def wait_for(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


def stand_in(folder, program, lines):
    """`lines` of shell come first, and may call the real one as "$real"."""
    real = shutil.which(program, path=PATH)
    draft = folder / "draft"
    draft.write_text(f'#!/bin/sh\nreal={real}\n{lines}\nexec "$real" "$@"\n')
    draft.chmod(0o755)
    draft.replace(folder / program)


class Cluster:
    def __init__(self, folder):
        self.folder, self.daemons = folder, {}
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{folder / 'bin'}:{PATH}"}

    def ask(self, *command):
        """The words that a Slurm command prints."""
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        return done.stdout.split()

    def with_stand_ins(self, folder):
        """The environment in which the programs that `stand_in` puts in `folder` come first."""
        folder.mkdir(parents=True)
        return self.env | {"PATH": f"{folder}:{self.env['PATH']}"}

    def configure(self):
        folder, host = self.folder, socket.gethostname().split(".")[0]
        controller, *ports = _free_ports(1 + len(NODES))
        settings = {
            "ClusterName": "test",
            "SlurmUser": "root",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": controller,
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "AuthInfo": f"socket={folder / 'munge.socket'}",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool/%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "slurmd-%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU_Memory",
            "GresTypes": "gpu",
            "DefMemPerCPU": 500,
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "SlurmdParameters": "config_overrides",
            "PrivateData": "partitions",  # from all but root
            "MailProg": "/bin/true",
            "MinJobAge": 3600,
            "KillWait": 10,
            "SlurmdTimeout": 15,
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "CANCEL",
            "JobAcctGatherType": "jobacct_gather/linux",
            "JobAcctGatherFrequency": 1,
            "JobAcctGatherParams": "OverMemoryKill,NoShared",
        }
        node = f"NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000 MemSpecLimit=2000"
        lines = [f"{key}={value}" for key, value in settings.items()]
        lines += [
            f"NodeName={name} {node} Port={port} Gres=gpu:1"
            for name, port in zip(NODES, ports, strict=True)
        ]
        lines += [
            "PartitionName=test Nodes=ALL Default=YES",
            "PartitionName=short Nodes=ALL MaxTime=2",
            "PartitionName=small Nodes=ALL MaxMemPerNode=1400",
            "PartitionName=tiny Nodes=ALL MaxMemPerNode=100",
            "PartitionName=wide Nodes=ALL MinNodes=2",
            "PartitionName=unseen Nodes=ALL Hidden=YES",
            "PartitionName=urgent Nodes=ALL PriorityTier=10 PreemptMode=OFF",
        ]
        (folder / "slurm.conf").write_text("\n".join([*lines, ""]))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")  # only to be counted
        for name in ("state", "bin", *(f"spool/{name}" for name in NODES)):
            (folder / name).mkdir(parents=True)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        # For rules other than ours, Snakemake calls srun without SLURM_CONF.
        restore = f"export SLURM_CONF={shlex.quote(self.env['SLURM_CONF'])}"
        (folder / "bin/srun").write_text(
            f'#!/bin/sh\n{restore}\nexec {shutil.which("srun", path=PATH)} "$@"\n'
        )
        (folder / "bin/srun").chmod(0o755)

    @contextlib.contextmanager
    def daemon(self, *command):
        with (self.folder / f"{command[0]}.log").open("a") as log:
            process = subprocess.Popen(command, env=os.environ | self.env, stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()


@contextlib.contextmanager
def running_cluster():
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("QSWEEP_REQUIRE_SLURM") else pytest.skip)(reason)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        cluster = Cluster(folder)
        cluster.configure()
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = ["munged", "-F", "--origin=127.0.0.1", f"--socket={folder}/munge.socket", *files]
        stack.enter_context(cluster.daemon(*munge))
        wait_for((folder / "munge.socket").exists, "munged")
        stack.enter_context(cluster.daemon("slurmctld", "-D"))
        wait_for(lambda: "UP" in cluster.ask("scontrol", "ping"), "slurmctld")
        for name in NODES:
            cluster.daemons[name] = stack.enter_context(cluster.daemon("slurmd", "-D", "-N", name))
        wait_for(lambda: set(cluster.ask("sinfo", "-h", "-o", "%T")) == {"idle"}, "idle nodes")
        try:
            yield cluster
        finally:
            for job in cluster.ask("squeue", "-h", "-a", "-o", "%A"):
                cluster.ask("scancel", job)
            wait_for(
                lambda: not cluster.ask("squeue", "-h", "-a", "-t", "PD,R"), "the queue to empty"
            )
