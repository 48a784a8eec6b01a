"""Measures the launcher under load, and prints the figures of docs/performance.md. Run it through scripts/bench."""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

IDISTRUN = str(Path(__file__).resolve().parent.parent / "build" / "bin" / "idistrun")
TORCHRUN = str(Path(sys.executable).parent / "torchrun")
MPIEXEC = str(Path(sys.executable).parent / "mpiexec")


class Job:
    """A job whose worker 0 prints a line at each point of interest, and goes on when it is sent one."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process

    def await_pause(self) -> None:
        assert self.process.stderr
        while not (line := self.process.stderr.readline()).endswith(b"pause\n"):
            if not line:
                raise RuntimeError(f"the job ended early, with code {self.process.wait()}")

    def resume(self) -> None:
        assert self.process.stdin
        self.process.stdin.write(b"\n")

    def launcher_pids(self) -> list[int]:
        guardian = self.process.pid
        return [guardian, int(Path(f"/proc/{guardian}/task/{guardian}/children").read_text())]

    def total(self, *fields: str) -> int:
        """Sums fields of /proc/PID/status over the guardian and the agent."""
        texts = [Path(f"/proc/{pid}/status").read_text() for pid in self.launcher_pids()]
        return sum(int(n) for text in texts for field in fields for n in re.findall(rf"^{field}:\s*(\d+)", text, re.M))

    def cpu_nanoseconds(self) -> int:
        tasks = [task for pid in self.launcher_pids() for task in Path(f"/proc/{pid}/task").iterdir()]
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)

    def descriptors(self) -> int:
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in self.launcher_pids())


PAUSE = "{ echo pause >&2; read -r line; }"


@contextmanager
def running(options: str, script: str, stdout: int = subprocess.DEVNULL) -> Iterator[Job]:
    command = [IDISTRUN, "--quiet", *options.split(), "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, stderr=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Job(process)
        finally:
            process.terminate()


def start_up(rounds: int) -> Iterator[str]:
    for workers in (8, 256):
        commands = {
            "idistrun": [IDISTRUN, f"--nproc-per-node={workers}", "true"],
            "MPICH's mpiexec": [MPIEXEC, "-n", str(workers), "true"],
            "torchrun": [TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={workers}", "--no-python", "true"],
        }
        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(rounds):
            for name, command in commands.items():
                began = time.perf_counter()
                subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True)
                seconds[name].append(time.perf_counter() - began)
        medians = {name: statistics.median(times) for name, times in seconds.items()}
        figures = [f"{name} {t * 1000:.0f} ms ({t / medians['idistrun']:.1f}x)" for name, t in medians.items()]
        yield f"start and reap {workers} workers: {', '.join(figures)}"


def quiet_workers(_rounds: int) -> Iterator[str]:
    with running("--nproc-per-node 256", "[ $RANK != 255 ] || echo pause >&2; exec sleep 1000") as job:
        job.await_pause()
        time.sleep(1)
        before = job.cpu_nanoseconds()
        time.sleep(10)
        used = (job.cpu_nanoseconds() - before) / 1000
        yield f"256 quiet workers: {used:.0f} µs of CPU in 10 s, {job.total('VmRSS') / 1000:.1f} MB resident"


def heavy_output(_rounds: int) -> Iterator[str]:
    lines = "yes $(printf %079d 0)"
    for name, options, source in [
        ("80-byte lines", "", lines),
        ("80-byte lines, with --tag-output", "--tag-output", lines),
        ("no line ends", "", "cat /dev/zero"),
    ]:
        with (
            tempfile.TemporaryDirectory() as folder,
            subprocess.Popen(["wc", "-c"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader,
        ):
            assert reader.stdin
            all_done = f"until [ $(ls {folder} | wc -l) = 8 ]; do sleep 0.01; done"
            script = f"{source} | head -c 125000000; touch {folder}/$RANK; [ $RANK != 0 ] || {{ {all_done}; {PAUSE}; }}"
            began = time.perf_counter()
            with running(f"--nproc-per-node 8 {options}", script, reader.stdin.fileno()) as job:
                job.await_pause()
                seconds, peak = time.perf_counter() - began, job.total("VmHWM")
                job.resume()
                job.process.wait()
            relayed = int(reader.communicate()[0])
        yield f"8 workers, {name}: {relayed / 1e9:.2f} GB in {seconds:.1f} s, peak {peak / 1000:.1f} MB resident"


def many_restarts(_rounds: int) -> Iterator[str]:
    script = f"[ $RANK = 0 ] || exec sleep 1000; case $IDIST_GENERATION in 10|1010) sleep 0.2; {PAUSE};; esac; exit 1"
    with running("--nproc-per-node 4 --max-restarts 1010", script) as job:
        samples = []
        for _ in range(2):
            job.await_pause()
            samples.append((time.perf_counter(), job.total("RssAnon"), job.descriptors()))
            job.resume()
    (began, *before), (ended, *after) = samples
    yield (
        f"1,000 restarts of 4 workers: {ended - began:.1f} ms each; private memory {before[0]} -> {after[0]} kB; "
        f"descriptors {before[1]} -> {after[1]}"
    )


def main() -> None:
    benchmarks: list[Callable[[int], Iterator[str]]] = [start_up, quiet_workers, heavy_output, many_restarts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=[benchmark.__name__ for benchmark in benchmarks])
    arguments = parser.parse_args()
    if not shutil.which(IDISTRUN):
        sys.exit("run scripts/build first")
    for benchmark in benchmarks:
        if arguments.only in (None, benchmark.__name__):
            for line in benchmark(arguments.rounds):
                print(line, flush=True)


if __name__ == "__main__":
    main()
