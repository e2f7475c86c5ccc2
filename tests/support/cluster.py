"""A real Slurm of one node, on loopback, with its own key, socket, folders and ports."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from harness import wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
# A requeued job waits for its old credential to expire.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName={host} NodeAddr={address} CPUs=4 RealMemory=1000 Gres=gpu:1
PartitionName=main Nodes=ALL Default=YES
PartitionName=harsh Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
PartitionName=closed Nodes=ALL State=DOWN Hidden=YES
"""


def slurm(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def queue():
    """The ids of the jobs that wait or run."""
    return sorted(slurm("squeue", "--all", "--array", "--noheader", "--format=%i").split())


def show(job):
    return dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", job)))


def cancel_all():
    if jobs := queue():
        slurm("scancel", *jobs)
    wait_until(lambda: not queue())


def reach_the_time_limit(job):
    """Slurm looks at the clock every 30 s, and then warns a job that has less than its margin left."""
    restarts = show(job)["Restarts"]
    slurm("scontrol", "update", f"JobId={job}", "EndTime=now+70")
    wait_until(lambda: show(job)["Restarts"] != restarts)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")


def preempt(job):
    """An urgent job takes the whole node."""
    slurm("sbatch", "--wait", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running_cluster():
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    if not all(shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
        pytest.skip("needs Slurm: apt-get install slurmctld slurmd slurm-client munge")
    if os.geteuid():
        pytest.skip("needs root, to start slurmd")
    host = socket.gethostname().partition(".")[0]
    if not (address := socket.gethostbyname(host)).startswith("127."):  # Slurm listens on that address
        pytest.skip(f"needs the name {host} to stand for a loopback address in /etc/hosts")
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))  # short, as it holds sockets
        patch = cleanup.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SQUEUE", "SCANCEL"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", path)
        (folder / "slurm.conf").write_text(
            CONFIG.format(folder=folder, host=host, address=address, ports=free_ports(2))
        )
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")  # Slurm only counts it and names it
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "munge.key").chmod(0o600)
        (folder / "state").mkdir()
        (folder / "spool").mkdir()

        def start(*command):  # pytest shows a daemon's output if a test fails
            daemon = cleanup.enter_context(subprocess.Popen(command))
            cleanup.callback(daemon.terminate)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout, 60)
        sockets = [each for child in psutil.Process().children() for each in child.net_connections()]
        assert [each.laddr.ip[:4] for each in sockets if each.status == "LISTEN"] == ["127.", "127."]
        cleanup.callback(cancel_all)
        yield
