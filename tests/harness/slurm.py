"""A real SLURM on a cluster's nodes, with all of its state in the test's folder."""

import os
import shutil

from .cluster import SYSTEM_PATH
from .process import wait_until


class Slurm:
    @staticmethod
    def obstacle():
        """Why this machine cannot run SLURM, or None."""
        for program in ["munged", "slurmctld", "slurmd", "srun"]:
            if not shutil.which(program, path=SYSTEM_PATH):
                return f"SLURM needs the program '{program}'"
        return None if os.geteuid() == 0 else "SLURM's daemons need root"

    def __init__(self, cluster):
        """The first node also runs the controller."""
        self._cluster = cluster
        self._daemons = []
        self._state = state = cluster.folder / "slurm"
        self.head = cluster.nodes[0]
        names = ",".join(node.name for node in cluster.nodes)
        cluster.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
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
                SchedulerParameters=sched_interval=1
                SelectType=select/cons_tres
                SelectTypeParameters=CR_CPU
                JobAcctGatherType=jobacct_gather/none
                SlurmdParameters=config_overrides
                NodeName={names} CPUs=4
                PartitionName=all Nodes=ALL Default=YES State=UP
                """,
            )
        )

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
