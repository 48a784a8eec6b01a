"""A training step in C++ and in Python, on Gloo and on shm, what the progress stamps add to it, and its memory."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.nodes import namespace_nodes
from benchmarks.programs import BUILD, IDIST_BENCH, IDISTRUN, PYTHON, WORKERS
from benchmarks.ranks import ALONE, PAIR, VARIABLES, Place, microseconds, size_text
from benchmarks.results import Result, Table, figure, ratio
from benchmarks.rounds import output_of, samples_in_turn

PYTHON_SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20]
# The MLP's gradients fill two buckets. Each is stamped as it starts, and at the start and end of the wait for it.
STAMPS_A_STEP = 6


def in_python(place: Place, backend: str, *work: str) -> list[str]:
    if backend == "shm":
        output_of([PYTHON, "-m", "idistrun.torch"], VARIABLES)
    return place.under_idistrun(PYTHON, str(WORKERS / "timed_calls.py"), backend, *work)


def ddp_step(rounds: int) -> Iterator[Result]:
    step = [IDIST_BENCH, "ddp_step", "--seconds=2"]
    # Each is a job of its own, and the slower one counts, as it does in a job of two.
    lone_ranks = PAIR.under_idistrun("env", "RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "LOCAL_WORLD_SIZE=1", *step)
    commands = {"lone": ["bash", "-o", "pipefail", "-c", '"$@" | sort -gk 2 | tail -n 1', "slower", *lone_ranks]}
    with namespace_nodes(2) as nodes:
        places: dict[str, Place] = {"One node": PAIR, "Two nodes": nodes}
        for where, place in places.items():
            for backend in ("gloo", "shm"):
                commands[f"{where}, Python, {backend}"] = in_python(place, backend, "ddp_step")
                commands[f"{where}, C++, {backend}"] = place.under_idistrun(*step, f"--backend={backend}")
        times = {name: time for name, (time,) in microseconds(rounds, commands).items()}
    rows = []
    for name in (f"{where}, {language}" for where in places for language in ("Python", "C++")):
        gloo, own = times[f"{name}, gloo"], times[f"{name}, shm"]
        share = f"{times['lone'] / own:.0%}" if "C++" in name else ""
        rows.append([name, f"{figure(gloo / 1000)} ms", f"{figure(own / 1000)} ms", ratio(gloo, own), share])
    rows.append(["Two lone ranks, C++", "", f"{figure(times['lone'] / 1000)} ms", "", "100%"])
    yield Table("ddp-step", ["", "Gloo", "`shm`", "Ratio", "Speed of lone ranks"], rows)

    # A rank stamps only under idistrun. One alone waits for nobody, which leaves nothing to hide the cost behind.
    barrier = [IDIST_BENCH, "barrier", "--backend=shm"]
    calls = microseconds(rounds, {"with": ALONE.under_idistrun(*barrier), "without": ALONE.under_mpich(*barrier)})
    (stamped,), (bare,), whole_step = calls["with"], calls["without"], times["One node, C++, shm"]
    cells = [f"{figure(value * 1000)} ns" for value in (stamped, bare)]
    share = f"{100 * STAMPS_A_STEP * (stamped - bare) / whole_step:.4f}%"
    yield Table("stamps", ["A call, stamped", "Unstamped", "Share of the C++ step"], [[*cells, share]])


def memory(rounds: int) -> Iterator[Result]:
    def measure(ranks: int, optimizer: str, save: str) -> tuple[float, float]:
        scenario = [str(BUILD / "test-bin" / "training_test"), "scenario", "memory", optimizer, save]
        with tempfile.TemporaryDirectory() as folder:
            # The second run resumes.
            command = ["env", "--chdir", folder, IDISTRUN, f"--nproc-per-node={ranks}", *scenario]
            reports = [json.loads(line) for _ in range(2) for line in output_of(command, VARIABLES).splitlines()]
        return max(each["peak_mib"] for each in reports), statistics.median(each["stall_ms"] for each in reports)

    samples = samples_in_turn(
        rounds,
        {
            "One rank, which never saves": partial(measure, 1, "whole", "never"),
            "Four ranks, `save`": partial(measure, 4, "whole", "save"),
            "Four ranks, `shard`, `save`": partial(measure, 4, "shard", "save"),
            "Four ranks, `shard`, `save_async`": partial(measure, 4, "shard", "save_async"),
        },
    )
    peaks = {name: max(peak for peak, _ in runs) for name, runs in samples.items()}
    alone = next(iter(peaks.values()))
    rows = []
    for name, runs in samples.items():
        stall = "" if "never" in name else f"{figure(statistics.median(stall for _, stall in runs))} ms"
        rows.append([name, f"{peaks[name]:.0f} MiB", f"{peaks[name] / alone:.0%}", stall])
    yield Table("memory", ["", "Peak of any rank", "Of one rank's", "Training waits for"], rows)


def python_backend(rounds: int) -> Iterator[Result]:
    times = microseconds(rounds, {name: in_python(PAIR, name, *map(str, PYTHON_SIZES)) for name in ("gloo", "shm")})
    rows = [
        [size_text(size), figure(peer), figure(own), ratio(peer, own)]
        for size, peer, own in zip(PYTHON_SIZES, times["gloo"], times["shm"], strict=True)
    ]
    yield Table("python-all-reduce", ["Size", "Gloo", "`shm`", "Ratio"], rows)
