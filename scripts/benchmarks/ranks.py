"""Runs programs that print as idist-bench does, with each rank pinned alike whatever starts it."""

import os
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

from benchmarks.programs import IDISTRUN, MPICH, OPEN_MPI_ON_ONE_NODE, ROOT
from benchmarks.rounds import output_of, samples_in_turn

CORES = sorted(os.sched_getaffinity(0))[:2]
RANK = "${RANK:-${PMI_RANK:-$OMPI_COMM_WORLD_RANK}}"
PIN = ["sh", "-c", f'exec taskset -c $(({RANK} % 2 ? {CORES[-1]} : {CORES[0]})) "$@"', "pin"]
VARIABLES = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "runtime" / "python")}


class Place(Protocol):
    """Where ranks run. Each method gives the command that starts them all."""

    def under_idistrun(self, *command: str) -> list[str]: ...
    def under_mpich(self, *command: str) -> list[str]: ...
    def under_open_mpi(self, *command: str) -> list[str]: ...


class OneNode:
    def __init__(self, ranks: int) -> None:
        self.ranks = str(ranks)

    def under_idistrun(self, *command: str) -> list[str]:
        return [IDISTRUN, f"--nproc-per-node={self.ranks}", *PIN, *command]

    def under_mpich(self, *command: str) -> list[str]:
        return [MPICH, "-n", self.ranks, *PIN, *command]

    def under_open_mpi(self, *command: str) -> list[str]:
        return [*OPEN_MPI_ON_ONE_NODE, "-n", self.ranks, *PIN, *command]


ALONE, PAIR = OneNode(1), OneNode(2)


def microseconds(rounds: int, commands: Mapping[str, Sequence[str]]) -> dict[str, list[float]]:
    """For each command, and each line that it prints, the geometric mean of the middle half of the rounds.

    A virtual machine's cores may share a die in one run and not in the next. A median would pick one of those two
    speeds for each contender, and not the same one for all. Now and then the host even runs both on one core.
    """

    def medians(command: Sequence[str]) -> list[float]:
        return [float(line.split()[1]) for line in output_of(command, VARIABLES).splitlines()]

    def typical(times: Sequence[float]) -> float:
        quarter = (len(times) + 1) // 4
        return statistics.geometric_mean(sorted(times)[quarter : len(times) - quarter])

    samples = samples_in_turn(rounds, {name: partial(medians, command) for name, command in commands.items()})
    return {name: list(map(typical, zip(*runs, strict=True))) for name, runs in samples.items()}


def size_text(size: int) -> str:
    unit = next(power for power in (2, 1, 0) if size >= 1024**power)
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"
