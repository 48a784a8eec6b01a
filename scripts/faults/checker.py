"""Follows a job from outside, through its event logs, processes and checkpoints, and holds it to its promises."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.process import is_alive


class BrokenPromiseError(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise BrokenPromiseError(otherwise)


@dataclass
class Worker:
    host: str
    pid: int
    started: float
    ended: float | None = None
    gone: bool = False
    # A frozen agent logs the exit only when it thaws.
    logged_late: bool = False
    # Its whole node was frozen, so that nothing could end it before the others went on.
    excused: bool = False


@dataclass
class Generation:
    nodes: int
    coordinator: str
    restarts: int
    saved_before: int
    saved_when_seen: int
    workers: dict[int, Worker] = field(default_factory=dict)

    def worker_on(self, host: str) -> Worker:
        return next(worker for worker in self.workers.values() if worker.host == host)


class Checker:
    def __init__(self, folder: Path) -> None:
        self.generations: dict[int, Generation] = {}
        self.saved = 0
        self._folder = folder
        self._read: dict[Path, int] = {}

    @property
    def number(self) -> int:
        return max(self.generations, default=-1)

    @property
    def latest(self) -> Generation:
        return self.generations[self.number]

    def trains_on(self, nodes: int) -> bool:
        """Whether the latest generation has that many nodes, and has saved a checkpoint of its own."""
        if not self.generations or not self.latest.nodes == len(self.latest.workers) == nodes:
            return False
        return self.saved > self.latest.saved_when_seen and not any(w.gone for w in self.latest.workers.values())

    def look(self) -> None:
        # A generation that shows up now had not begun at the last look, and its forerunner has saved all it will.
        events = [event for log in self._folder.glob("*.events") for event in self._new_events(log)]
        saved_before = self.saved
        self._look_at_saves()
        for event in events:
            self._hear(event, saved_before)
        self._look_at_processes()

    def conclude(self) -> int:
        """The checks that need whole logs. Returns how many generations resumed."""
        self.look()
        for number, generation in self.generations.items():
            later = [w.started for n, g in self.generations.items() if n > number for w in g.workers.values()]
            for rank, worker in generation.workers.items():
                overlaps = worker.ended is not None and any(start < worker.ended for start in later)
                require(
                    worker.logged_late or not overlaps, f"rank {rank} of generation {number} outlived its generation"
                )

        resumed = 0
        for log in self._folder.glob("*.log"):
            for part in re.split(r"(?m)^starting generation ", log.read_text(errors="replace"))[1:]:
                # An indented line is a report's quotation.
                if found := re.search(r"(?m)^\S.* resumed at step (\d+)", part):
                    number, resumed = int(part.split()[0]), resumed + 1
                    saved = self._saved_before(number)
                    require("is torn" not in part, f"generation {number} got parts of different commits")
                    require(int(found[1]) >= saved, f"generation {number} went back, though step {saved} was saved")
        return resumed

    def _saved_before(self, number: int) -> int:
        return self.generations[number].saved_before

    def _new_events(self, log: Path) -> list[dict[str, Any]]:
        with log.open("rb") as file:
            file.seek(self._read.get(log, 0))
            lines = file.read().split(b"\n")[:-1]
        self._read[log] = self._read.get(log, 0) + sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]

    def _hear(self, event: dict[str, Any], saved_before: int) -> None:
        number = event.get("generation", -1)
        if event["event"] == "generation":
            told = Generation(event["nodes"], event["coordinator"], event["restarts"], saved_before, self.saved)
            known = self.generations.setdefault(number, told)
            same = (known.nodes, known.coordinator) == (told.nodes, told.coordinator)
            require(same, f"there are two generations numbered {number}: {known} and {told}")
        elif event["event"] == "start":
            workers = self.generations[number].workers
            require(event["rank"] not in workers, f"rank {event['rank']} of generation {number} was started twice")
            workers[event["rank"]] = Worker(event["host"], event["pid"], event["time"])
        elif event["event"] == "exit":
            self.generations[number].workers[event["rank"]].ended = event["time"]

    def _look_at_saves(self) -> None:
        names = [path.name for path in self._folder.glob("output/checkpoint_*")]
        discarded = [name for name in names if name.endswith((".corrupt", ".superseded"))]
        require(not discarded, f"checkpoints were set aside: {discarded}")
        saved = max((int(found[1]) for name in names if (found := re.fullmatch(r"\w+_(\d+)\.pt", name))), default=0)
        require(saved >= self.saved, f"the checkpoint of step {self.saved} is gone; the last is of step {saved}")
        self.saved = saved

    def _look_at_processes(self) -> None:
        """This also covers the workers of a killed agent, whose end no log tells."""
        newest = max((number for number, each in self.generations.items() if each.workers), default=-1)
        for number, generation in self.generations.items():
            for rank, worker in generation.workers.items():
                worker.gone = worker.gone or not is_alive(worker.pid)
                allowed = worker.gone or worker.excused or number == newest
                require(allowed, f"rank {rank} of generation {number} lives beside generation {newest}")


class CommitChecker(Checker):
    """For committer.py, whose ranks each write down the last commit that has returned."""

    def _counted_in(self, number: int) -> int:
        files = [self._folder / f"returned.{number}.{rank}" for rank in range(self.generations[number].nodes)]
        return min(int.from_bytes(file.read_bytes(), "little") if file.exists() else 0 for file in files)

    def _look_at_saves(self) -> None:
        self.saved = max([self.saved, *map(self._counted_in, sorted(self.generations)[-2:])])

    @cached_property
    def _counted(self) -> dict[int, int]:
        return {number: self._counted_in(number) for number in self.generations}

    def _saved_before(self, number: int) -> int:
        return max((step for earlier, step in self._counted.items() if earlier < number), default=0)
