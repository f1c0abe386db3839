"""A real Slurm of one node, on the loopback address and without accounting. It needs root."""

import os
import secrets
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=16000
PartitionName=main Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2
"""


def until(condition, seconds=90):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return value


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def running(cpus=2):
    """Yield the variables under which Slurm's commands reach this cluster, and no other."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        (folder / "key").write_bytes(secrets.token_bytes(128))
        (folder / "key").chmod(0o600)
        host = socket.gethostname().partition(".")[0]
        config = CONFIG.format(host=host, ports=free_ports(2), folder=folder, cpus=cpus)
        (folder / "slurm.conf").write_text(config)
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        environment = os.environ | variables

        def serve(*command):
            log = stack.enter_context(open(folder / f"{command[0]}.log", "w"))
            daemon = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def ask(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

        files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        serve("munged", "--foreground", *(f"--{k}={folder / name}" for k, name in files.items()))
        until((folder / "munge.socket").exists)
        serve("slurmctld", "-D")
        serve("slurmd", "-D", "-N", "node")
        until(lambda: "idle" in ask("sinfo", "--noheader"))
        try:
            yield variables
        finally:
            ask("scancel", "--user=root")
            until(lambda: not ask("squeue", "--noheader"))
