"""The launcher on one node: how fast it starts workers, and what it costs while they run."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from statistics import median

from benchmarks.processes import Running, running
from benchmarks.programs import IDISTRUN, MPICH, OPEN_MPI, OPEN_MPI_ON_ONE_NODE, TORCHRUN
from benchmarks.results import Table, figure, ratio
from benchmarks.rounds import medians_in_turn, seconds_of

# Shell text: says on stderr that a point of interest is reached, and goes on when it is sent a line.
PAUSE = "{ echo pause >&2; read -r line; }"


def launchers(workers: int) -> dict[str, list[str]]:
    return {
        "idistrun": [IDISTRUN, f"--nproc-per-node={workers}"],
        "MPICH's `mpiexec`": [MPICH, "-n", str(workers)],
        "Open MPI's `mpiexec`": [*OPEN_MPI_ON_ONE_NODE, "-n", str(workers)],
        "torchrun": [TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={workers}", "--no-python"],
    }


def seconds_to_start(command: list[str]) -> float:
    """After workers that exit at once, an MPI's mpiexec now and then never ends, or dies of SIGPIPE."""
    for _ in range(4 if command[0] in (OPEN_MPI[0], MPICH) else 0):
        try:
            return seconds_of(command, limit=15)
        except (TimeoutError, RuntimeError) as error:
            print(f"{error}Trying again.", file=sys.stderr)
    return seconds_of(command, limit=60)


def typical_seconds(command: list[str]) -> float:
    """A run of a few milliseconds is repeated, since the first finds the caches as another contender left them."""
    times = [seconds_to_start(command)]
    while sum(times) < 0.3:
        times.append(seconds_to_start(command))
    return median(times)


def memory_of(launcher: list[str], workers: int) -> str:
    with running([*launcher, "sh", "-c", "echo up; exec sleep 1000"], stderr=subprocess.DEVNULL) as job:
        for _ in range(workers):
            job.read_line()
        return f"{figure(job.megabytes('VmHWM'))} MB ({figure(job.megabytes('Pss', 'smaps_rollup'))})"


def start_up(rounds: int) -> Iterator[Table]:
    rows = []
    for workers in (8, 256):
        commands = launchers(workers)
        contenders = {name: partial(typical_seconds, [*words, "true"]) for name, words in commands.items()}
        ours, *peers = medians_in_turn(rounds, contenders).values()
        times = [f"{figure(peer * 1000)} ms ({ratio(peer, ours)})" for peer in peers]
        rows.append([f"{workers} workers: time", f"{figure(ours * 1000)} ms", *times])
        sizes = [memory_of(words, workers) for words in commands.values()]
        rows.append([f"{workers} workers: peak resident memory (PSS)", *sizes])
    yield Table("start-up", ["", *launchers(1)], rows)


def start_up_limits(rounds: int) -> Iterator[Table]:
    true = shutil.which("true") or "true"  # and not the shell's own
    ours, mpich = ([*launchers(8)[name], true] for name in ("idistrun", "MPICH's `mpiexec`"))
    shell = ["sh", "-c", f"for rank in 0 1 2 3 4 5 6 7; do {true} & done; wait"]

    def row(name: str, peer: list[str]) -> list[str]:
        contenders = {"ours": partial(seconds_to_start, ours), "peer": partial(seconds_to_start, peer)}
        own, theirs = medians_in_turn(20 * rounds, contenders).values()
        return [name, f"{figure(own * 1000)} ms", f"{figure(theirs * 1000)} ms", ratio(theirs, own)]

    rows = [row("Idle cores, against a shell that only forks", shell)]
    with ExitStack() as load:
        for core in os.sched_getaffinity(0):
            load.enter_context(running(["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]))
        rows.append(row("Busy cores, against MPICH's `mpiexec`", mpich))
    yield Table("start-up-limits", ["8 workers", "idistrun", "Peer", "Ratio"], rows)


def job_of(options: str, script: str, stdout: int = subprocess.DEVNULL) -> AbstractContextManager[Running]:
    return running([IDISTRUN, "--quiet", *options.split(), "sh", "-c", script], stdout, subprocess.PIPE)


def await_pause(job: Running) -> None:
    while not job.read_line().endswith("pause"):
        pass


def quiet_workers() -> str:
    with job_of("--nproc-per-node 256", "[ $RANK != 255 ] || echo pause >&2; exec sleep 1000") as job:
        await_pause(job)
        time.sleep(1)
        before = job.cpu_seconds()
        time.sleep(10)
        return f"{(job.cpu_seconds() - before) * 1e6:.0f} µs of CPU; {figure(job.megabytes('VmRSS'))} MB resident"


def relay_gigabyte(options: str, source: str) -> tuple[float, float]:
    """The seconds, and the launcher's peak in megabytes."""
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(["wc", "-c"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader,
    ):
        assert reader.stdin
        all_done = f"until [ $(ls '{folder}' | wc -l) = 8 ]; do sleep 0.01; done"
        script = f"{source} | head -c 125000000; touch '{folder}'/$RANK; [ $RANK != 0 ] || {{ {all_done}; {PAUSE}; }}"
        began = time.perf_counter()
        with job_of(f"--nproc-per-node 8 {options}", script, reader.stdin.fileno()) as job:
            await_pause(job)
            seconds, peak = time.perf_counter() - began, job.megabytes("VmHWM")
            job.write_line()
            job.expect_success()
        if (relayed := int(reader.communicate()[0])) < 10**9:
            raise RuntimeError(f"only {relayed} bytes of the workers' output arrived")
    return seconds, peak


def heavy_output(rounds: int, options: str, source: str) -> str:
    times, peaks = zip(*(relay_gigabyte(options, source) for _ in range(rounds)), strict=True)
    return f"{figure(median(times))} s; {figure(max(peaks))} MB at the peak"


def many_restarts() -> str:
    settle = 0.2
    pauses = f"case $IDIST_GENERATION in 10|1010) sleep {settle}; {PAUSE};; esac"
    options = "--nproc-per-node 4 --max-restarts 1010 --restart-backoff 0"
    with job_of(options, f"[ $RANK = 0 ] || exec sleep 1000; {pauses}; exit 1") as job:
        times, states = [], []
        for _ in range(2):
            await_pause(job)
            times.append(time.perf_counter())
            states.append(
                f"{job.megabytes('RssAnon') * 1000:.0f} kB of private memory and {job.descriptors()} descriptors"
            )
            job.write_line()
    return f"{figure(times[1] - times[0] - settle)} ms each; {states[0]} before, {states[1]} after"


def load(rounds: int) -> Iterator[Table]:
    lines = "yes $(printf %079d 0)"
    rows = [
        ["256 quiet workers, for 10 s", quiet_workers()],
        ["1 GB of 80-byte lines from 8 workers, into a pipe", heavy_output(rounds, "", lines)],
        ["The same with `--tag-output`", heavy_output(rounds, "--tag-output", lines)],
        ["1 GB with no line ends", heavy_output(rounds, "", "cat /dev/zero")],
        ["1,000 restarts of 4 shell workers", many_restarts()],
    ]
    yield Table("load", ["Work", "Result"], rows)
