"""What keeping the state costs, and what it saves after a fault, beside torchrun with a disk and beside torchft."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.nodes import namespace_nodes
from benchmarks.preload import FRESH_STORE, TORCHRUN_AT_ITS_BEST
from benchmarks.preload import VARIABLES as PYTHON_VARIABLES
from benchmarks.programs import IDIST_BENCH, IDISTRUN, PYTHON, TORCHFT, WORKERS
from benchmarks.ranks import PAIR, VARIABLES, Place, microseconds
from benchmarks.results import Result, Table, figure
from benchmarks.rounds import output_of

FAULT_EVERY_S = 10
QUIET_S = 1  # before each fault, which gives the speed of an unbroken job
TORCHFT_PACKAGES = ["torchft==0.2.*", "opentelemetry-sdk==1.39.*"]


def restartable(place: Place, *command: str) -> list[str]:
    return ["env", "PET_MAX_RESTARTS=1", *place.under_idistrun(*command)]


def commit_cost(rounds: int) -> Iterator[Result]:
    with namespace_nodes(2) as nodes:
        places: dict[str, Place] = {"one node": PAIR, "two nodes": nodes}
        rows = []
        for model, title in (("mlp", "MLP"), ("resnet18", "ResNet-18")):
            for where, place in places.items():
                commands = {
                    operation: restartable(place, IDIST_BENCH, operation, f"--model={model}", "--seconds=1")
                    for operation in ("ddp_step", "commit")
                }
                (step,), (commit,) = microseconds(rounds, commands).values()
                cells = [f"{figure(each / 1000)} ms" for each in (step, commit)]
                rows.append([f"{title}, {where}", *cells, f"{commit / step:.1%}"])
    yield Table("commit-cost", ["C++, 2 ranks", "Step", "Commit", "Share"], rows)


def large_state(_rounds: int) -> Iterator[Result]:
    rows = []
    with namespace_nodes(2) as nodes, tempfile.TemporaryDirectory() as folder:
        places: dict[str, Place] = {"one node": PAIR, "two nodes": nodes}
        for kind in ("replicated", "sharded"):
            for where, place in places.items():
                output = output_of(restartable(place, PYTHON, str(WORKERS / "large_state.py"), kind, folder), VARIABLES)
                commit, save, restore = (f"{figure(float(each) * 1000)} ms" for each in output.split())
                rows.append([f"{kind.capitalize()}, {where}", commit, restore, save])
    yield Table("large-state", ["1 GB, Python, 2 ranks", "Commit", "Restore", "`torch.save` and `fsync`"], rows)


class Step(NamedTuple):
    pid: int
    number: int
    ranks: int
    time: float


def read_steps(folder: str) -> list[Step]:
    path = Path(folder, "steps")
    lines = [line.split() for line in (path.read_text() if path.exists() else "").split("\n")[:-1]]
    return sorted((Step(int(a), int(b), int(c), float(d)) for a, b, c, d in lines), key=lambda step: step.time)


def first_new_step(steps: Sequence[Step], kill: float) -> Step | None:
    """At full size, by a new process, and beyond where the job had been."""
    before = [step for step in steps if step.time <= kill]
    old, reached = {step.pid for step in before}, max((step.number for step in before), default=0)
    return next((step for step in steps if step.pid not in old and step.ranks == 2 and step.number > reached), None)


def work_done(steps: Sequence[Step], start: float, end: float) -> float:
    """In steps of both ranks. One that is done again counts once."""
    firsts = {step.number: step for step in reversed(steps)}
    return sum(step.ranks / 2 for step in firsts.values() if start < step.time <= end)


def under_faults(commands: Sequence[Sequence[str]], way: str, faults: int, variables: dict[str, str]) -> list[float]:
    """The median time from a kill to a new step, the share of an unbroken job's steps, and those a second."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as jobs:
        errors = jobs.enter_context(Path(folder, "errors").open("w"))
        for command in commands:
            line = (
                [*command, str(WORKERS / "recovering.py"), way, folder] if "--max-restarts=99" in command else command
            )
            env = VARIABLES | PYTHON_VARIABLES | variables
            job = jobs.enter_context(subprocess.Popen(line, stdout=errors, stderr=errors, env=env))
            jobs.callback(job.terminate)

        def await_recovery(kill: float) -> Step:
            while not (step := first_new_step(read_steps(folder), kill)):
                if time.monotonic() > max(kill, began) + 200:
                    raise RuntimeError(f"{way} does not train:\n{Path(folder, 'errors').read_text()[-3000:]}")
                time.sleep(1)
            return step

        began = time.monotonic()
        due, kills = await_recovery(0).time + FAULT_EVERY_S / 2, []
        for _ in range(faults):
            victim = max(step.pid for step in read_steps(folder))
            time.sleep(max(due - time.monotonic(), 0))
            kills.append(time.monotonic())
            os.kill(victim, signal.SIGKILL)
            time.sleep(FAULT_EVERY_S / 2)
            due = max(kills[-1] + FAULT_EVERY_S, await_recovery(kills[-1]).time + 2 * QUIET_S)
        time.sleep(max(due - time.monotonic(), 0))
        steps = read_steps(folder)
        delays = [await_recovery(kill).time - kill for kill in kills]
    rate = statistics.mean(work_done(steps, kill - QUIET_S, kill) / QUIET_S for kill in [*kills, due])
    return [statistics.median(delays), work_done(steps, kills[0], due) / (rate * (due - kills[0])), rate]


def install_torchft() -> None:
    if not (TORCHFT / "bin" / "torchft_lighthouse").exists():
        print(f"Installing torchft into {TORCHFT}", file=sys.stderr)
        output_of([PYTHON, "-m", "venv", "--clear", "--system-site-packages", str(TORCHFT)])
        output_of([str(TORCHFT / "bin" / "pip"), "install", *TORCHFT_PACKAGES])


def recovery(rounds: int) -> Iterator[Result]:
    install_torchft()
    pair = ["--max-restarts=99", "--nproc-per-node=2"]
    torchrun = [*TORCHRUN_AT_ITS_BEST, "--max-restarts=99"]
    with namespace_nodes(1) as place:
        lighthouse = [str(TORCHFT / "bin" / "torchft_lighthouse"), "--min_replicas=1", "--bind=127.0.0.1:29510"]
        replicas = [[*torchrun, f"--master-port={port}"] for port in (29600, 29601)]
        of_torchft = {"PYTHON_EXEC": str(TORCHFT / "bin" / "python"), "TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510"}
        contenders: dict[str, tuple[list[list[str]], str, dict[str, str]]] = {
            "torchft": ([lighthouse, *replicas], "torchft", of_torchft | FRESH_STORE),
            "torchrun, saving every 100 steps": ([[*torchrun, "--nproc-per-node=2"]], "disk", FRESH_STORE),
            "idistrun": ([[IDISTRUN, *pair]], "state", {}),
            "idistrun `--preload`": ([[IDISTRUN, "--preload=torch,torch._dynamo", *pair]], "state", {}),
        }
        enter = place.nodes[0].namespaces.enter
        found = {
            name: under_faults([[*enter, *each] for each in commands], way, rounds, variables)
            for name, (commands, way, variables) in contenders.items()
        }
    rows = [
        [name, figure(rate), f"{figure(delay * 1000)} ms", f"{figure(found['torchft'][0] / delay)}x", f"{share:.0%}"]
        for name, (delay, share, rate) in found.items()
    ]
    yield Table("recovery", ["", "Steps a second", "Kill to new step", "Against torchft", "Share of steps done"], rows)
