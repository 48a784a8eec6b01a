"""A training step in C++ and in Python, on Gloo and on shm, and what the progress stamps add to it."""

from collections.abc import Iterator

from benchmarks.programs import IDIST_BENCH, PYTHON, WORKERS
from benchmarks.ranks import VARIABLES, microseconds, size_text, under_idistrun, under_mpich
from benchmarks.results import Result, Table, figure, ratio
from benchmarks.rounds import output_of

PYTHON_SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20]
# The MLP's gradients fill two buckets. Each is stamped as it starts, and at the start and end of the wait for it.
STAMPS_A_STEP = 6


def in_python(backend: str, *work: str) -> list[str]:
    if backend == "shm":
        output_of([PYTHON, "-m", "idistrun.torch"], VARIABLES)
    return under_idistrun(2, PYTHON, str(WORKERS / "timed_calls.py"), backend, *work)


def ddp_step(rounds: int) -> Iterator[Result]:
    step = [IDIST_BENCH, "ddp_step", "--seconds=2"]
    times = microseconds(
        rounds,
        {
            "Python, Gloo": in_python("gloo", "ddp_step"),
            "Python, `shm`": in_python("shm", "ddp_step"),
            "C++, Gloo": under_idistrun(2, *step, "--backend=gloo"),
            "C++, `shm`": under_idistrun(2, *step, "--backend=shm"),
            "C++, one rank alone": under_idistrun(1, *step),
        },
    )
    (peer,) = times["Python, Gloo"]
    rows = [[name, f"{figure(own / 1000)} ms", ratio(peer, own)] for name, (own,) in times.items()]
    yield Table("ddp-step", ["DDP in", "Step", "Ratio"], rows)

    # A rank stamps only under idistrun. One alone waits for nobody, which leaves nothing to hide the cost behind.
    barrier = [IDIST_BENCH, "barrier", "--backend=shm"]
    calls = microseconds(rounds, {"with": under_idistrun(1, *barrier), "without": under_mpich(1, *barrier)})
    (stamped,), (bare,), (whole_step,) = calls["with"], calls["without"], times["C++, `shm`"]
    cells = [f"{figure(value * 1000)} ns" for value in (stamped, bare)]
    share = f"{100 * STAMPS_A_STEP * (stamped - bare) / whole_step:.4f}%"
    yield Table("stamps", ["A call, stamped", "Unstamped", "Share of the C++ step"], [[*cells, share]])


def python_backend(rounds: int) -> Iterator[Result]:
    times = microseconds(rounds, {name: in_python(name, *map(str, PYTHON_SIZES)) for name in ("gloo", "shm")})
    rows = [
        [size_text(size), figure(peer), figure(own), ratio(peer, own)]
        for size, peer, own in zip(PYTHON_SIZES, times["gloo"], times["shm"], strict=True)
    ]
    yield Table("python-all-reduce", ["Size", "Gloo", "`shm`", "Ratio"], rows)
