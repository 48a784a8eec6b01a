"""How long an Open MPI program takes to start and end under idistrun, and under its own mpiexec."""

from collections.abc import Iterator
from functools import partial

from benchmarks.collectives import mpi_peer
from benchmarks.launcher import launchers
from benchmarks.nodes import namespace_nodes
from benchmarks.programs import PEERS
from benchmarks.results import Table, figure, ratio
from benchmarks.rounds import medians_in_turn, seconds_of


def start(rounds: int) -> Iterator[Table]:
    program = [mpi_peer(PEERS), "barrier", "0"]  # with no sizes, it measures nothing

    def row(name: str, transports: str, ours: list[str], peer: list[str]) -> list[str]:
        ours = ["env", "OMPI_MCA_pml=ob1", f"OMPI_MCA_btl={transports}", *ours]
        contenders = {"ours": partial(seconds_of, ours, 60), "peer": partial(seconds_of, peer, 60)}
        own, theirs = medians_in_turn(4 * rounds, contenders).values()
        return [name, f"{figure(own * 1000)} ms", f"{figure(theirs * 1000)} ms", ratio(theirs, own)]

    rows = []
    for ranks in (2, 8):
        ours, peer = ([*launchers(ranks)[name], *program] for name in ("idistrun", "Open MPI's `mpiexec`"))
        rows.append(row(f"{ranks} on one node", "self,sm", ours, peer))
    with namespace_nodes(2, 2) as nodes:
        ours, peer = nodes.under_idistrun(*program), nodes.under_open_mpi(*program)
        rows.append(row("2 on each of two nodes", "self,sm,tcp", ours, peer))
    yield Table("mpi-start", ["Ranks", "idistrun", "Open MPI's `mpiexec`", "Ratio"], rows)
