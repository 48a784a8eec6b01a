"""Trains on four namespace nodes through seeded faults, and checks that none of them harmed the job."""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from checker import BrokenPromiseError, Checker, CommitChecker, require
from harness import BIN, IDISTRUN, PYTHON, Cluster
from harness.jobs import agent_of, state_buffers, status_of
from harness.library import PACKAGE
from harness.process import TIMEOUT

HOSTS = ["n1", "n2", "n3", "n4"]
BATCH_SIZE = 480  # which three and four ranks divide
STEPS_PER_EPOCH = 60_000 // BATCH_SIZE
SOUND_ACCURACY = 0.8
GROWTH_LIMIT_KB = 8192
NODE_TIMEOUT_S = 3
SHORT_BREAK_S = 0.7
# Of committer.py: two commits, each with a rank's part and a copy of its neighbour's.
BUFFERS_AT_REST = 4
# How long the faults take depends on the machine, so a file holds the number of epochs, and the last fault sets it.
WORKER = 'echo "starting generation $IDIST_GENERATION" >&2; exec "$@" --epochs "$(cat epochs)"'


class Job:
    """With `data`, it is the train example, which commits and saves. Without, it is committer.py, with no disk."""

    def __init__(self, cluster: Any, data: Path | None, hang_timeout: str | None) -> None:
        self.folder: Path = cluster.folder
        self.checker = Checker(self.folder) if data else CommitChecker(self.folder)
        self.trains = data is not None
        self.nodes = dict(zip(HOSTS, cluster.add_nodes(*HOSTS), strict=True))
        self.launchers: dict[str, Any] = {}
        self.detects_hangs = hang_timeout is not None
        self._options = ["--nnodes=2:4", "--rdzv-endpoint=" + ",".join(f"{host}:29400" for host in HOSTS)]
        self._options += ["--rdzv-id=chaos", "--rdzv-conf=last_call_timeout=1", "--max-restarts=100000"]
        self._options += [f"--node-timeout={NODE_TIMEOUT_S}", "--shutdown-timeout=1"]
        self._options += [f"--hang-timeout={hang_timeout}"] if hang_timeout else []
        self._train = [BIN / "train", f"--data={data}", "--model=mlp", f"--batch_size={BATCH_SIZE}", "--lr=0.05"]
        self._train += ["--checkpoint_every=10", "--validate_every=0", "--log_every=0"]
        if not data:
            self._train = [PYTHON, Path(__file__).with_name("committer.py")]
        self.set_epochs(1_000_000 if data else 1_000_000_000)

    def set_epochs(self, epochs: int) -> None:
        (self.folder / "epochs").write_text(str(epochs))

    def launch(self, host: str) -> None:
        command = [IDISTRUN, *self._options, f"--events={host}.events", "sh", "-c", WORKER, "sh", *self._train]
        with (self.folder / f"{host}.log").open("ab") as log:
            variables = PACKAGE | {"OMP_NUM_THREADS": 1}
            self.launchers[host] = self.nodes[host].start(*command, stdout=log, stderr=log, env=variables)

    def watch_until(self, condition: Callable[[], bool], what: str, ends: bool = False) -> None:
        deadline = time.monotonic() + TIMEOUT
        while True:
            self.checker.look()
            for host, launcher in self.launchers.items():
                require(launcher.code in (None, 0 if ends else None), f"{host}'s launcher returned {launcher.code}")
            if condition():
                return
            require(time.monotonic() < deadline, f"gave up waiting until {what}")
            time.sleep(0.02)

    def watch_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.watch_until(lambda: time.monotonic() >= end, "the time has passed")

    def wait_for_training(self, nodes: int, after: int = -1) -> None:
        checker = self.checker
        self.watch_until(lambda: checker.number > after and checker.trains_on(nodes), f"{nodes} nodes train")


def send(number: signal.Signals, *pids: int) -> None:
    for pid in pids:
        os.kill(pid, number)


class Fault:
    """What can be done to one node. Each method returns once the job has taken it and the damage is undone."""

    def __init__(self, job: Job, host: str) -> None:
        self._job = job
        self._host = host
        self._generation = job.checker.number
        self._worker = job.checker.latest.worker_on(host)
        self._guardian: int = job.launchers[host].pid
        self._agent: int = agent_of(job.launchers[host])

    def kill_worker(self) -> None:
        send(signal.SIGKILL, self._worker.pid)
        self._wait_for_next(len(HOSTS))

    def kill_restoring(self) -> None:
        """The second kill falls while the next generation starts, and its parts are on their way."""
        checker = self._job.checker
        send(signal.SIGKILL, self._worker.pid)
        self._job.watch_until(
            lambda: checker.number > self._generation and len(checker.latest.workers) == len(HOSTS), "it has restarted"
        )
        self._generation = checker.number
        self._job.watch_for(self._generation % 8 / 50)
        with contextlib.suppress(ProcessLookupError):
            send(signal.SIGKILL, checker.latest.worker_on(self._host).pid)
        self._wait_for_next(len(HOSTS))

    def kill_newcomer(self) -> None:
        """A node is lost, and once more while it fetches its parts."""
        checker = self._job.checker
        self._end_launcher(signal.SIGKILL, self._agent)
        self._job.watch_until(lambda: checker.latest.nodes == len(HOSTS), "it has come back")
        self._generation = checker.number
        self._end_launcher(signal.SIGKILL, agent_of(self._job.launchers[self._host]))

    def kill_agent(self) -> None:
        self._end_launcher(signal.SIGKILL, self._agent)

    def kill_launcher(self) -> None:
        self._end_launcher(signal.SIGKILL, self._guardian)

    def leave(self) -> None:
        self._end_launcher(signal.SIGTERM, self._guardian)

    def freeze_worker(self) -> None:
        if not self._job.detects_hangs:
            return self._freeze_briefly(self._worker.pid)
        send(signal.SIGSTOP, self._worker.pid)
        self._wait_for_next(len(HOSTS))

    def freeze_agent(self) -> None:
        send(signal.SIGSTOP, self._agent)  # which its guardian undoes
        self._job.watch_for(2 * SHORT_BREAK_S)

    def freeze_node(self) -> None:
        self._worker.excused = True
        self._freeze(self._worker.pid, self._agent, self._guardian)

    def freeze_briefly(self) -> None:
        self._freeze_briefly(self._worker.pid, self._agent, self._guardian)

    def cut_off(self) -> None:
        self._job.nodes[self._host].cut_off()
        self._wait_for_next(len(HOSTS) - 1)
        self._job.nodes[self._host].reconnect()

    def cut_briefly(self) -> None:
        self._job.nodes[self._host].cut_off()
        self._job.watch_for(SHORT_BREAK_S)
        self._job.nodes[self._host].reconnect()

    def _wait_for_next(self, nodes: int) -> None:
        self._job.wait_for_training(nodes, after=self._generation)

    def _end_launcher(self, number: signal.Signals, pid: int) -> None:
        launcher = self._job.launchers.pop(self._host)
        send(number, pid)
        self._wait_for_next(len(HOSTS) - 1)
        launcher.wait(None)
        self._job.launch(self._host)

    def _freeze(self, *pids: int) -> None:
        self._worker.logged_late = True
        send(signal.SIGSTOP, *pids)
        self._wait_for_next(len(HOSTS) - 1)
        send(signal.SIGCONT, *pids)
        self._job.watch_until(lambda: self._worker.gone, f"{self._host} has ended its old worker")

    def _freeze_briefly(self, *pids: int) -> None:
        send(signal.SIGSTOP, *pids)
        self._job.watch_for(SHORT_BREAK_S)
        send(signal.SIGCONT, *pids)


KINDS = [name for name in vars(Fault) if not name.startswith("_")]


def schedule(count: int, seed: int, kinds: list[str]) -> list[tuple[str, int]]:
    """Pairs of kind and victim, where victim 0 is the coordinator of the moment. Each round has every kind once."""
    chance = random.Random(seed)
    order: list[str] = []
    while len(order) < count - 1:
        order += chance.sample(kinds, len(kinds))
    return [(kind, chance.choice([0, 0, 0, 1, 2, 3])) for kind in order[: count - 1]]


def inflict(job: Job, kind: str, victim: int) -> str:
    """Returns when all nodes train again, with a line that says what happened."""
    checker = job.checker
    coordinator, generation = checker.latest.coordinator, checker.number
    host = sorted(HOSTS, key=lambda host: host != coordinator)[victim]
    print(f"{kind} on {host}{' (coordinator)' if victim == 0 else ''}: ", end="", flush=True)
    getattr(Fault(job, host), kind)()
    saved = checker.saved
    job.watch_until(lambda: checker.trains_on(len(HOSTS)) and checker.saved > saved, "all nodes train again")
    if not job.trains:
        launchers = job.launchers.values()
        job.watch_until(
            lambda: all(len(state_buffers(each)) == BUFFERS_AT_REST for each in launchers), "memory is free"
        )
    return f"generation {generation} to {checker.number}, step {checker.saved}"


def agents_kilobytes(job: Job) -> int:
    return max(int(status_of(agent_of(each), "RssAnon")) for each in job.launchers.values())


def finish(job: Job) -> float | None:
    """The last fault, a killed worker, starts the generation that trains to the end. Returns the accuracy."""
    job.set_epochs(job.checker.saved // STEPS_PER_EPOCH + 3 if job.trains else job.checker.saved + 100)
    send(signal.SIGKILL, job.checker.latest.workers[0].pid)
    job.watch_until(lambda: all(each.code == 0 for each in job.launchers.values()), "the job has ended", ends=True)
    if not job.trains:
        return None
    return float(json.loads((job.folder / "output/run.json").read_text())["result"]["accuracy"])


def run(cluster: Any, arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    job = Job(cluster, None if arguments.no_disk else arguments.data.resolve(), arguments.hang_timeout)
    for host in HOSTS:
        job.launch(host)
    job.wait_for_training(len(HOSTS))

    kilobytes = [agents_kilobytes(job)]
    taken: dict[str, list[tuple[float, int]]] = {}
    for index, (kind, victim) in enumerate(schedule(arguments.faults, arguments.seed, arguments.kinds), 1):
        print(f"{index:3}  ", end="")
        start, generation = time.monotonic(), job.checker.number
        outcome = inflict(job, kind, victim)
        taken.setdefault(kind, []).append((time.monotonic() - start, job.checker.number - generation))
        kilobytes.append(agents_kilobytes(job))
        print(f"{outcome}, {taken[kind][-1][0]:.1f} s", flush=True)
    print(f"{arguments.faults:3}  kill_worker, and on to the end", flush=True)
    accuracy = finish(job)
    resumed = job.checker.conclude()
    require(max(kilobytes) - kilobytes[0] < GROWTH_LIMIT_KB, f"an agent has grown to {max(kilobytes)} kB")
    require(accuracy is None or accuracy >= SOUND_ACCURACY, f"the accuracy is {accuracy}, below {SOUND_ACCURACY}")
    require(resumed > 0, "no generation resumed")
    require(not (leaked := cluster.processes()), f"processes are left: {leaked}")

    print(f"\n{'fault':<16}{'count':>6}{'new generations':>17}{'median s':>10}{'longest s':>11}")
    for kind, rows in sorted(taken.items()):
        seconds, generations = zip(*rows, strict=True)
        print(f"{kind:<16}{len(rows):6}{sum(generations):17}{statistics.median(seconds):10.1f}{max(seconds):11.1f}")
    print(
        f"\npassed: faults={arguments.faults} generations={len(job.checker.generations)} resumed={resumed} "
        f"restarts={job.checker.latest.restarts} steps={job.checker.saved} accuracy={accuracy} "
        f"agent_kb={kilobytes[0]},{max(kilobytes)},{kilobytes[-1]} seconds={time.monotonic() - began:.0f}"
    )


def main() -> int:
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with Fashion-MNIST")
    parser.add_argument("--no-disk", action="store_true", help="run a worker that only commits, and saves nothing")
    parser.add_argument("--faults", type=int, default=100, help="how many; default: 100")
    parser.add_argument("--seed", type=int, default=1, help="chooses their order and victims; default: 1")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--hang-timeout", metavar="S", help="leave frozen workers to this option of idistrun")
    parser.add_argument("--folder", type=Path, help="a new folder for logs and checkpoints; default: a temporary one")
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error("--faults must be 1 or more")
    if reason := Cluster.why_unavailable():
        parser.error(reason)
    folder = (arguments.folder or Path(tempfile.mkdtemp(prefix="idist-chaos-"))).resolve()
    try:
        folder.mkdir(parents=True, exist_ok=arguments.folder is None)
    except OSError as error:
        parser.error(f"--folder {folder}: {error.strerror}; name one that can be made")

    print(f"seed {arguments.seed}; logs and checkpoints are in {folder}", flush=True)
    with Cluster(folder) as cluster:
        try:
            run(cluster, arguments)
        except (BrokenPromiseError, KeyboardInterrupt) as error:
            print(f"\nfailed with seed {arguments.seed}: {str(error) or 'interrupted'}; see {folder}", file=sys.stderr)
            cluster.kill_all()
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
