"""A short Python job and a restart, under torchrun, and under idistrun with and without --preload."""

import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from benchmarks.programs import FRAMEWORKS, IDISTRUN, PYTHON, TORCHRUN, WORKERS
from benchmarks.results import Result, Table, figure, ratio
from benchmarks.rounds import medians_in_turn, output_of, samples_in_turn

SCRIPT = str(WORKERS / "first_collective.py")

# The static rendezvous has no waits, and the address spares a look-up of names.
TORCHRUN_AT_ITS_BEST = [TORCHRUN, "--local-addr=127.0.0.1", "--monitor-interval=0.01"]

VARIABLES = {"PYTHON_EXEC": PYTHON, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
# A restart under torchrun can fail on the last generation's keys, unless each generation has a store of its own.
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

HEADING = ["Work", "torchrun", "idistrun", "idistrun `--preload`", "Against torchrun"]


def whole_job(command: Sequence[str], ranks: int) -> float:
    began = time.perf_counter()
    lines = output_of(command, os.environ | VARIABLES).splitlines()
    seconds = time.perf_counter() - began
    if len(lines) != ranks:
        raise RuntimeError(f"{' '.join(command)} printed {lines}")
    return seconds


def restart(command: Sequence[str], ranks: int, python: str = PYTHON) -> float:
    """From the kill of the last rank until every rank of the next generation has said its line."""
    variables = os.environ | VARIABLES | {"PYTHON_EXEC": python} | (FRESH_STORE if command[0] == TORCHRUN else {})
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=variables, text=True
        ) as job,
    ):

        def await_generation(restarts: int) -> list[list[str]]:
            assert job.stdout
            said = [job.stdout.readline().split() for _ in range(ranks)]
            if any(words[:1] != [str(restarts)] for words in said):
                errors.seek(0)
                raise RuntimeError(f"{' '.join(command)} printed {said}:\n{errors.read()}")
            return said

        try:
            victim = max(await_generation(0), key=lambda words: int(words[1]))
            time.sleep(0.5)
            killed = time.monotonic()
            os.kill(int(victim[2]), signal.SIGKILL)
            return max(float(words[3]) for words in await_generation(1)) - killed
        finally:
            job.terminate()


def compare(
    rounds: int, measure: Callable[[Sequence[str], int], float], ranks: int, modules: str, arguments: Sequence[str]
) -> list[str]:
    launchers: Mapping[str, list[str]] = {
        "torchrun": TORCHRUN_AT_ITS_BEST,
        "fresh": [IDISTRUN],
        "forked": [IDISTRUN, f"--preload={modules}"],
    }
    job = [f"--nproc-per-node={ranks}", "--max-restarts=1", SCRIPT, *arguments]
    seconds = medians_in_turn(rounds, {name: partial(measure, [*on, *job], ranks) for name, on in launchers.items()})
    return [*(f"{figure(each * 1000)} ms" for each in seconds.values()), ratio(seconds["torchrun"], seconds["forked"])]


def python_job(rounds: int) -> Iterator[Result]:
    row = ["4 ranks: init, one all_reduce, exit", *compare(rounds, whole_job, 4, "torch", [])]
    yield Table("python-job", HEADING, [row])


def python_restart(rounds: int) -> Iterator[Result]:
    figures = compare(rounds, restart, 2, "torch", ["--until-killed"])
    yield Table("python-restart", HEADING, [["2 ranks: from kill -9 to the next first collective", *figures]])


def optimizer_restart(rounds: int) -> Iterator[Result]:
    figures = compare(rounds, restart, 2, "torch,torch._dynamo", ["--until-killed", "--optimizer"])
    yield Table("optimizer-restart", HEADING, [["The same with a step of SGD before it", *figures]])


def trainer_restart(rounds: int) -> Iterator[Result]:
    python = os.environ.get("IDIST_FRAMEWORKS_PYTHON", str(FRAMEWORKS / "bin" / "python"))
    if not os.path.exists(python):
        raise RuntimeError(f"{python} is missing; scripts/test-frameworks installs it")
    launchers = {
        "torchrun": TORCHRUN_AT_ITS_BEST,
        "idistrun": [IDISTRUN],
        "`--preload auto`": [IDISTRUN, "--preload=auto"],
        "`--preload torch,transformers,datasets`": [IDISTRUN, "--preload=torch,transformers,datasets"],
    }
    with tempfile.TemporaryDirectory() as folder:
        job = ["--nproc-per-node=2", "--max-restarts=1", str(WORKERS / "trainer_job.py"), folder]
        samples = samples_in_turn(
            rounds, {name: partial(restart, [*on, *job], 2, python) for name, on in launchers.items()}
        )
    rows = []
    for name, seconds in samples.items():
        middle, least, most = (figure(pick(seconds) * 1000) for pick in (statistics.median, min, max))
        gain = ratio(statistics.median(samples["torchrun"]), statistics.median(seconds))
        rows.append([name, f"{middle} ms", f"{least} to {most} ms", "" if name == "torchrun" else gain])
    yield Table("trainer-restart", ["Launcher", "Median", "Range", "Against torchrun"], rows)
