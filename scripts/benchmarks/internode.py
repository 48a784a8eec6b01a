"""The shm backend between nodes, beside Open MPI, MPICH and Gloo on the same TCP path."""

from collections.abc import Iterator

from benchmarks.collectives import RUNS_A_ROUND, SIZES, against_mpi, contenders, faster_mpi, mean_ratio, own_program
from benchmarks.nodes import namespace_nodes
from benchmarks.programs import BUILD
from benchmarks.ranks import microseconds, size_text
from benchmarks.results import Result, Table, figure, ratio
from benchmarks.rounds import output_of

OTHERS = "reduce broadcast all_gather reduce_scatter gather scatter all_to_all ping_pong barrier"
SLOW_BITS_A_SECOND = 10**9


def all_reduce(rounds: int) -> Iterator[Result]:
    with namespace_nodes(2) as nodes:
        commands = contenders(nodes, "all_reduce", SIZES)
        times = microseconds(rounds * RUNS_A_ROUND, commands)
        times |= microseconds(
            rounds, {"Gloo": nodes.under_idistrun(*own_program("all_reduce", SIZES, "--backend=gloo"))}
        )
    best, names = faster_mpi(times), ("Gloo", "Open MPI", "MPICH", "shm")
    rows = [
        [size_text(size), *(figure(times[name][i]) for name in names), ratio(best[i], times["shm"][i])]
        for i, size in enumerate(SIZES)
    ]
    rows.append(["Geometric mean", "", "", "", "", mean_ratio(best, times["shm"])])
    yield Table("two-nodes", ["Size", "Gloo", "Open MPI", "MPICH", "`shm`", "Ratio"], rows)


def others(rounds: int) -> Iterator[Result]:
    with namespace_nodes(2) as nodes:
        yield from against_mpi("two-nodes-others", nodes, OTHERS.split(), rounds)


def more_nodes(rounds: int) -> Iterator[Result]:
    sizes, rows = SIZES[:5], []
    for count, ranks_each in ((2, 2), (3, 1), (4, 1), (8, 1)):
        with namespace_nodes(count, ranks_each) as nodes:
            commands = contenders(nodes, "all_reduce", sizes)
            del commands["MPICH"]  # It never yields its core.
            own, peer = microseconds(rounds, commands).values()
        cells = [f"{figure(ours)} ({ratio(theirs, ours)})" for ours, theirs in zip(own, peer, strict=True)]
        rows.append([str(count), str(ranks_each), *cells, mean_ratio(peer, own)])
    yield Table("more-nodes", ["Nodes", "Ranks on each", *map(size_text, sizes), "Geometric mean"], rows)


def slow_link(rounds: int) -> Iterator[Result]:
    size, rows = 8 << 20, []
    for operation, count, ranks_each in (
        ("all_reduce", 2, 1),
        ("all_reduce", 2, 2),
        ("all_reduce", 3, 1),
        ("broadcast", 3, 1),
    ):
        with namespace_nodes(count, ranks_each) as nodes:
            for node in nodes.nodes:
                node.limit_rate(f"{SLOW_BITS_A_SECOND}bit")
            ((took,),) = microseconds(rounds, {"shm": nodes.under_idistrun(*own_program(operation, [size]))}).values()
        # The least that the busiest node can send.
        bits = 8 * size * (2 * (count - 1) / count if operation == "all_reduce" else 1)
        share = bits / (took / 1e6) / SLOW_BITS_A_SECOND
        rows.append([f"`{operation}`", str(count), str(ranks_each), f"{figure(took / 1000)} ms", f"{share:.0%}"])
    yield Table("slow-link", ["Operation", "Nodes", "Ranks on each", "Time", "Share of the link's rate"], rows)


def schedules(_rounds: int) -> Iterator[Result]:
    counts = ["2", "3", "8", "100", "1024"]
    rows = []
    for operation, size in (
        ("all_reduce", 8),
        ("all_reduce", 4 << 20),
        ("reduce_scatter", 4 << 20),
        ("all_gather", 4 << 20),
        ("broadcast", 8),
        ("broadcast", 4 << 20),
    ):
        lines = output_of([str(BUILD / "test-bin" / "count_schedules"), operation, str(size), *counts]).splitlines()
        cells = [f"{rounds}; {int(sent):,}" for rounds, sent in map(str.split, lines)]
        rows.append([f"`{operation}`, {size_text(size)}", *cells])
    yield Table("schedules", ["Rounds; bytes", *(f"{int(count):,} nodes" for count in counts)], rows)
