"""Commands that run ranks on nodes made of network namespaces, all over the same TCP path."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from harness import Cluster

from benchmarks.programs import IDISTRUN, MPICH, OPEN_MPI
from benchmarks.ranks import PIN


class Nodes:
    def __init__(self, cluster: Cluster, count: int, ranks_each: int) -> None:
        self.nodes = cluster.add_nodes(*(f"n{number}" for number in range(1, count + 1)))
        # shm avoids BBR by itself. Where that is the system's choice, the peers would lose by it.
        for node in self.nodes:
            node.namespaces.configure("echo reno > /proc/sys/net/ipv4/tcp_congestion_control")
        self.ranks_each = ranks_each
        self.shell = str(cluster.remote_shell())
        self.hosts = ",".join(f"{node.name}:{ranks_each}" for node in self.nodes)
        self.ranks = str(count * ranks_each)

    def under_idistrun(self, *command: str) -> list[str]:
        """A failure on any node fails the first, whose exit code this returns."""
        options = [f"--nnodes={len(self.nodes)}", f"--nproc-per-node={self.ranks_each}", "--master-addr=n1"]
        first, *others = (
            shlex.join([*node.namespaces.enter, IDISTRUN, *options, "--trust-network", f"--node-rank={rank}", *PIN])
            for rank, node in enumerate(self.nodes)
        )
        script = "".join(f'{line} "$@" & ' for line in others) + f'{first} "$@"; code=$?; wait; exit $code'
        return ["sh", "-c", script, "nodes", *command]

    def under_mpich(self, *command: str) -> list[str]:
        options = ["-launcher", "rsh", "-launcher-exec", self.shell, "-iface", "eth0", "-hosts", self.hosts]
        # UCX would find that the nodes share a kernel, and use shared memory between them.
        options += ["-genv", "UCX_TLS", "tcp,self", "-genv", "UCX_NET_DEVICES", "eth0"]
        return [*self.nodes[0].namespaces.enter, MPICH, *options, "-n", self.ranks, *PIN, *command]

    def under_open_mpi(self, *command: str) -> list[str]:
        options = ["--mca", "btl", "self,sm,tcp", "--mca", "plm_rsh_agent", self.shell, "--host", self.hosts]
        options += ["--prtemca", "plm_ssh_no_tree_spawn", "1"]
        # It cannot know that nodes share their cores, and would spin through whole time slices.
        options += ["--mca", "mpi_yield_when_idle", str(int(int(self.ranks) > 2))]
        return [*self.nodes[0].namespaces.enter, *OPEN_MPI, *options, "-n", self.ranks, *PIN, *command]


@contextmanager
def namespace_nodes(count: int, ranks_each: int = 1) -> Iterator[Nodes]:
    if obstacle := Cluster.why_unavailable():
        raise SystemExit(f"this benchmark needs nodes; {obstacle}")
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        yield Nodes(cluster, count, ranks_each)
