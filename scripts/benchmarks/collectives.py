"""The shm backend's collectives beside Open MPI, MPICH and Gloo."""

import functools
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

from benchmarks.processes import free_port
from benchmarks.programs import BUILD, ENVIRONMENT, IDIST_BENCH, PEERS, ROOT
from benchmarks.ranks import PAIR, VARIABLES, OneNode, Place, microseconds, size_text
from benchmarks.results import Plot, Result, Table, figure, ratio
from benchmarks.rounds import medians_in_turn, output_of

SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]
SECONDS = "0.1"
# Short calls depend most on where the cores lie, so they get many short runs.
RUNS_A_ROUND = 3


@functools.cache
def mpi_peer(prefix: Path) -> str:
    program = BUILD / f"mpi_peer_{prefix.name}"
    mpi = [f"-I{prefix}/include", f"{prefix}/lib/libmpi.so", f"-Wl,-rpath,{prefix}/lib"]
    source = ROOT / "apps/bench/mpi_peer.cpp"
    output_of([f"{ENVIRONMENT}/bin/g++", "-std=c++20", "-O3", f"-I{ROOT}", str(source), *mpi, "-o", str(program)])
    return str(program)


def own_program(operation: str, sizes: Sequence[int], *options: str) -> list[str]:
    return [IDIST_BENCH, operation, "--sizes", ",".join(map(str, sizes)), "--seconds", SECONDS, *options]


def contenders(place: Place, operation: str, sizes: Sequence[int]) -> dict[str, list[str]]:
    arguments = [operation, SECONDS, *map(str, sizes)]
    return {
        "shm": place.under_idistrun(*own_program(operation, sizes, "--backend=shm")),
        "Open MPI": place.under_open_mpi(mpi_peer(PEERS), *arguments),
        "MPICH": place.under_mpich(mpi_peer(ENVIRONMENT), *arguments),
    }


def faster_mpi(times: dict[str, list[float]]) -> list[float]:
    return list(map(min, times["Open MPI"], times["MPICH"]))


def mean_ratio(peer: Sequence[float], own: Sequence[float]) -> str:
    return ratio(statistics.geometric_mean(peer), statistics.geometric_mean(own))


def all_reduce(rounds: int) -> Iterator[Result]:
    commands = contenders(PAIR, "all_reduce", SIZES)
    commands["shm, shared tensors"] = PAIR.under_idistrun(
        *own_program("all_reduce", SIZES, "--backend=shm", "--shared")
    )
    commands["Gloo"] = PAIR.under_idistrun(*own_program("all_reduce", SIZES, "--backend=gloo"))
    times = microseconds(rounds * RUNS_A_ROUND, commands)
    best, plain, shared = faster_mpi(times), times["shm"], times["shm, shared tensors"]
    rows = [
        [
            size_text(size),
            *(figure(times[name][i]) for name in ("Gloo", "Open MPI", "MPICH")),
            *(figure(plain[i]), ratio(best[i], plain[i]), figure(shared[i]), ratio(best[i], shared[i])),
        ]
        for i, size in enumerate(SIZES)
    ]
    rows.append(["Geometric mean", "", "", "", "", mean_ratio(best, plain), "", mean_ratio(best, shared)])
    heading = ["Size", "Gloo", "Open MPI", "MPICH", "`shm`", "Ratio", "`shm`, shared tensors", "Ratio"]
    yield Table("all-reduce", heading, rows)
    yield Plot("all-reduce", "size", "µs for each all_reduce, 2 ranks", SIZES, list(map(size_text, SIZES)), times)


def against_mpi(name: str, place: Place, operations: Sequence[str], runs: int) -> Iterator[Result]:
    rows, lines = [], {}
    for operation in operations:
        sizes = SIZES[:1] if operation == "barrier" else SIZES
        times = microseconds(runs, contenders(place, operation, sizes))
        pairs = list(zip(faster_mpi(times), times["shm"], strict=True))
        cells = [f"{figure(own)} ({ratio(peer, own)})" for peer, own in pairs]
        rows.append(
            [f"`{operation}`", *cells, *[""] * (len(SIZES) - len(cells)), mean_ratio(faster_mpi(times), times["shm"])]
        )
        if sizes == SIZES:
            lines[operation] = [peer / own for peer, own in pairs]
    ticks = list(map(size_text, SIZES))
    yield Table(name, ["Operation", *ticks, "Geometric mean"], rows)
    yield Plot(name, "size", "times as fast as the faster MPI", SIZES, ticks, lines)


def others(rounds: int) -> Iterator[Result]:
    operations = ["broadcast", "all_gather", "reduce_scatter", "all_to_all", "ping_pong", "barrier"]
    return against_mpi("collectives", PAIR, operations, rounds * RUNS_A_ROUND)


def crowded(rounds: int) -> Iterator[Result]:
    sizes = SIZES[:5]
    # MPICH never yields its core, and would take seconds for each larger call.
    commands = contenders(OneNode(4), "all_reduce", sizes) | {
        "MPICH": contenders(OneNode(4), "all_reduce", sizes[:2])["MPICH"]
    }
    times = microseconds(rounds * RUNS_A_ROUND, commands)
    rows = [
        [size_text(size), figure(mpich) if mpich else "", figure(peer), figure(own), ratio(peer, own)]
        for size, mpich, peer, own in zip_longest(sizes, times["MPICH"], times["Open MPI"], times["shm"])
    ]
    yield Table("crowded", ["Size", "MPICH", "Open MPI", "`shm`", "Ratio to Open MPI"], rows)


def seconds_to_notice_a_kill(backend: str) -> float:
    """With no launcher, which would end the survivor before it could notice."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [IDIST_BENCH, "all_reduce", f"--backend={backend}", "--sizes", ",".join(["1M"] * 100), "--seconds=0.1"]
    with ExitStack() as stack:
        ranks = []
        for rank in range(2):
            variables = VARIABLES | job | {"RANK": str(rank)}
            ranks.append(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        lines = ranks[0].stdout
        assert lines
        next(line for line in lines if line.split()[:1] == [b"1048576"])
        began = time.perf_counter()
        ranks[1].kill()
        next(line for line in lines if b"failed on rank 0" in line)
        return time.perf_counter() - began


def dead_peer(rounds: int) -> Iterator[Result]:
    seconds = medians_in_turn(
        rounds * RUNS_A_ROUND, {name: functools.partial(seconds_to_notice_a_kill, name) for name in ("gloo", "shm")}
    )
    cells = [f"{figure(seconds[name] * 1000)} ms" for name in ("gloo", "shm")]
    yield Table("dead-peer", ["Gloo", "`shm`", "Ratio"], [[*cells, ratio(seconds["gloo"], seconds["shm"])]])
