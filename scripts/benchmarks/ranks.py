"""Runs programs that print as idist-bench does, with each rank pinned alike whatever starts it."""

import os
import statistics
from collections.abc import Mapping, Sequence
from functools import partial

from benchmarks.programs import IDISTRUN, MPICH, OPEN_MPI_ON_ONE_NODE, ROOT
from benchmarks.rounds import output_of, samples_in_turn

CORES = sorted(os.sched_getaffinity(0))[:2]
RANK = "${RANK:-${PMI_RANK:-$OMPI_COMM_WORLD_RANK}}"
PIN = ["sh", "-c", f'exec taskset -c $(({RANK} % 2 ? {CORES[-1]} : {CORES[0]})) "$@"', "pin"]
VARIABLES = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "runtime" / "python")}


def under_idistrun(ranks: int, *command: str) -> list[str]:
    return [IDISTRUN, f"--nproc-per-node={ranks}", *PIN, *command]


def under_mpich(ranks: int, *command: str) -> list[str]:
    return [MPICH, "-n", str(ranks), *PIN, *command]


def under_open_mpi(ranks: int, *command: str) -> list[str]:
    return [*OPEN_MPI_ON_ONE_NODE, "-n", str(ranks), *PIN, *command]


def microseconds(rounds: int, commands: Mapping[str, Sequence[str]]) -> dict[str, list[float]]:
    """For each command, and each line that it prints, the geometric mean over the rounds.

    A virtual machine's cores may share a die in one run and not in the next. A median would pick one of those two
    speeds for each contender, and not the same one for all.
    """

    def medians(command: Sequence[str]) -> list[float]:
        return [float(line.split()[1]) for line in output_of(command, VARIABLES).splitlines()]

    samples = samples_in_turn(rounds, {name: partial(medians, command) for name, command in commands.items()})
    return {name: list(map(statistics.geometric_mean, zip(*runs, strict=True))) for name, runs in samples.items()}


def size_text(size: int) -> str:
    unit = next(power for power in (2, 1, 0) if size >= 1024**power)
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"
