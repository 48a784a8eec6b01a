"""A real SLURM on a cluster's nodes, with all of its state in the test's folder."""

import os
import re
import shlex
import shutil
import stat
from dataclasses import dataclass

import pytest

from .cluster import SYSTEM_PATH
from .process import wait_until, without_greetings

NO_BINDING = "srun: cluster configuration lacks support for cpu binding\n"


@dataclass(frozen=True)
class Hardware:
    """What a node pretends to have. `gpus` has the type of each GPU."""

    sockets: int = 1
    cores: int = 4
    threads: int = 1
    gpus: tuple[str, ...] = ()


class Slurm:
    @staticmethod
    def why_unavailable():
        """Why this machine cannot run SLURM, or None."""
        for program in ["munged", "slurmctld", "slurmd", "srun"]:
            if not shutil.which(program, path=SYSTEM_PATH):
                return f"SLURM needs the program '{program}'"
        return None if os.geteuid() == 0 else "SLURM's daemons need root"

    def __init__(self, cluster, hardware=None):
        """The first node also runs the controller. `hardware` is by node name, and makes memory a resource too."""
        if reason := self.why_unavailable():
            pytest.skip(reason)
        self._cluster = cluster
        self._daemons = []
        self._state = state = cluster.folder / "slurm"
        self.head = cluster.nodes[0]
        cluster.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
        self._equip({node: (hardware or {}).get(node.name, Hardware()) for node in cluster.nodes})
        cluster.environment["SLURM_CONF"] = str(
            cluster.write(
                "slurm/slurm.conf",
                f"""
                ClusterName=test
                SlurmctldHost={self.head.name}
                SlurmUser=root
                AuthInfo=socket={state}/munge
                StateSaveLocation={state}
                SlurmctldPidFile={state}/controller.pid
                SlurmdPidFile={state}/%n.pid
                SlurmdSpoolDir={state}/%n
                MailProg=/bin/true
                MpiDefault=none
                ProctrackType=proctrack/linuxproc
                TaskPlugin=task/none
                SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
                SelectType=select/cons_tres
                SelectTypeParameters={"CR_Core_Memory" if hardware else "CR_CPU"}
                DefMemPerCPU=10
                GresTypes=gpu,nic
                JobAcctGatherType=jobacct_gather/none
                SlurmdParameters=config_overrides
                Include {state}/nodes.conf
                PartitionName=all Nodes=ALL Default=YES State=UP
                """,
            )
        )

    def _equip(self, hardware):
        nodes, devices = [], []
        for node, has in hardware.items():
            shape = f"Sockets={has.sockets} CoresPerSocket={has.cores} ThreadsPerCore={has.threads}"
            nodes.append(f"NodeName={node.name} {shape} RealMemory=1000")
            if not has.gpus:
                continue
            nodes[-1] += " Gres=nic:1" + "".join(f",gpu:{k}:{has.gpus.count(k)}" for k in dict.fromkeys(has.gpus))
            devices.append(f"NodeName={node.name} Name=nic File={self._device(f'{node.name}-nic0')}")
            for i, kind in enumerate(has.gpus):
                devices.append(f"NodeName={node.name} Name=gpu Type={kind} File={self._device(f'{node.name}-gpu{i}')}")
            # The launcher counts AMD's GPUs in sysfs, so these need no driver. It must not find a real one first.
            node.namespaces.configure(
                """
                mount -t tmpfs devices /sys/class
                for i in $(seq "$1"); do
                    mkdir -p /sys/class/kfd/kfd/topology/nodes/$i
                    echo $i > /sys/class/kfd/kfd/topology/nodes/$i/gpu_id
                done
                """,
                len(has.gpus),
            )
            self._cluster.environment["LD_LIBRARY_PATH"] = str(self._cluster.write("slurm/lib/libcuda.so.1", "").parent)
        self._cluster.write("slurm/nodes.conf", "".join(f"{line}\n" for line in nodes))
        self._cluster.write("slurm/gres.conf", "".join(f"{line}\n" for line in devices))

    def _device(self, name):
        os.mknod(self._state / name, stat.S_IFCHR, os.stat(os.devnull).st_rdev)
        return self._state / name

    def __enter__(self):
        state = self._state
        self.head.run("mungekey", "--create", f"--keyfile={state}/key")
        files = [f"--{name}-file={state}/{name}" for name in ("key", "pid", "seed")]
        self._daemons.append(self.head.start("munged", "--foreground", "--force", f"--socket={state}/munge", *files))
        wait_until((state / "munge").exists, "munge listens")
        self._daemons.append(self.head.start("slurmctld", "-D", "-c"))
        self._daemons[-1].wait_for("Running as primary controller")
        self._daemons += [node.start("slurmd", "-D") for node in self._cluster.nodes]
        idle = f"idle {len(self._cluster.nodes)}\n"
        wait_until(lambda: self.head.run("sinfo", "-h", "-o", "%t %D", code=None).out == idle, "all nodes are idle")
        return self

    def __exit__(self, *_):
        self.head.run("scancel", "--user=root", code=None)
        wait_until(lambda: not self.head.run("squeue", "-h").out, "SLURM has no jobs")
        for daemon in reversed(self._daemons):
            daemon.signal()
            daemon.wait(None)


def start_batch(cluster, head, *arguments):
    output = cluster.write("out", "")
    return head.run("sbatch", "--parsable", f"--output={output}", *arguments).out.strip(), output


def end_of(head, job):
    """The job's last state and its exit code, as SLURM has them."""
    wait_until(lambda: not head.run("squeue", "-h").out, "the job has ended")
    facts = dict(re.findall(r"(\w+)=(\S+)", head.run("scontrol", "show", "job", job).out))
    return facts["JobState"], facts["ExitCode"]


def run_batch(cluster, head, *arguments):
    job, output = start_batch(cluster, head, *arguments)
    state, code = end_of(head, job)
    return without_greetings(output.read_text()).replace(NO_BINDING, ""), state, code


def wrapped(*command):
    return "--wrap=" + shlex.join(map(str, command))
