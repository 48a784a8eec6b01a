"""Keeps one training run in an idistrun.State: whether it can be kept, at which steps, and where it goes on from."""

from __future__ import annotations

import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch

from idistrun._generators import read_generators, restore_generators
from idistrun._stop import largest_of_ranks
from idistrun.callbacks._position import rank_and_size
from idistrun.state.errors import RankLostError, StateError, StateLost
from idistrun.state.state import State

SHARE_OF_TIME = 0.02
NEVER = 1 << 40  # steps

_run_numbers = itertools.count(1)
# A checksum of the weights of each run that this process has finished. Runs are named only by their order, so a script
# that skips the runs that are done would be given another run's commit.
_finished: list[str] = []


def check_interval(commit_every: int | None) -> int | None:
    if commit_every is not None and (not isinstance(commit_every, int) or commit_every < 0):
        raise ValueError(f"commit_every is {commit_every!r}; give a number of steps, 0 for no commits, or None")
    return commit_every


def obstacle_in(objects: Iterable[Any]) -> str | None:
    """What keeps the state_dicts of these from being all of a rank's state."""
    if int(os.environ.get("WORLD_SIZE", 1)) != rank_and_size()[1]:
        return "ranks that are not in one process group"
    for each in objects:
        parts = list(each.modules()) if isinstance(each, torch.nn.Module) else [each]
        for kind in map(type, parts):
            if kind.__module__.startswith("deepspeed") or kind.__name__ == "FullyShardedDataParallel":
                return kind.__name__
        if hasattr(each, "consolidate_state_dict"):
            return "a sharded optimizer"
        for parameter in each.parameters() if isinstance(each, torch.nn.Module) else ():
            if (name := type(parameter).__name__) not in ("Parameter", "DTensor"):
                return f"parameters of the type {name}"
            if parameter.device.type not in ("cpu", "cuda", "xpu"):
                return f"parameters on the device {parameter.device.type}"
    return None


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    # A progress bar may have the line.
    bars = sys.modules.get("tqdm")
    with bars.tqdm.external_write_mode(sys.stderr) if bars else nullcontext():
        print(f"idistrun: {text}\n", end="", file=sys.stderr, flush=True)


class _Run:
    """Holds what State restores, since the disk may have something newer."""

    def __init__(self, capture: Callable[[], Any]) -> None:
        self.capture = capture
        self.loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"after": list(_finished), "run": self.capture()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loaded = state_dict


class Commits:
    """All ranks must make the same calls."""

    def __init__(self, capture: Callable[[], Any], every: int | None) -> None:
        self.run, self.every = _Run(capture), every
        self.state: State | None = None
        self.was_lost = False
        self.steps = 0  # since the last commit
        self.interval = every or 1
        self.since = time.monotonic()

    def begin(self, obstacle: Callable[[], str | None], step: int, has_checkpoint: bool) -> Any:
        """Returns what `capture` returned at the last commit, unless the run is past that already, at `step`."""
        try:
            state = None if self.every == 0 else self._open(has_checkpoint)
        except StateError as error:
            # As in a container, where the job can do without.
            if not isinstance(error.__cause__, OSError):
                raise
            largest_of_ranks(True)
            _say(f"warning: {error}")
            return None
        if not state or not state.is_kept:
            return None
        loaded, self.run.loaded = self.run.loaded, None
        reason = obstacle()
        if largest_of_ranks(bool(reason)):
            _say(f"cannot keep the training state in memory with {reason or 'this setup'}; restarts need a checkpoint")
            return None
        self.state, self.since = state, time.monotonic()
        if loaded and largest_of_ranks(loaded["run"] is None or loaded["after"] != _finished):
            _say(f"the commit of step {state.step} is of a finished or another run; going on from step {step}")
        elif loaded and not largest_of_ranks(state.step < step):
            _say(f"resumed at step {state.step} from {'memory' if state.restored_from == 'memory' else '--state-dir'}")
            return loaded["run"]
        elif self.was_lost:
            _say(f"warning: the training state in memory is lost; resumed at step {step} from the checkpoint")
        elif has_checkpoint:
            _say(f"resumed at step {step} from the checkpoint")
        return None

    def after_step(self, step: int) -> None:
        if not self.state:
            return
        self.steps += 1
        if self.steps < self.interval:
            return
        # What the device has yet to do is the step's cost.
        for device in (torch.cuda, torch.xpu):
            if device.is_initialized():
                device.synchronize()
        start = time.monotonic()
        if not self._commit(step):
            interval = NEVER
        elif self.every:
            interval = self.every
        else:
            step_time = max(start - self.since, 1e-6) / self.steps
            interval = math.ceil((time.monotonic() - start) / (SHARE_OF_TIME * step_time))
        self.interval, self.steps, self.since = largest_of_ranks(interval), 0, time.monotonic()

    def finish(self, step: int, objects: Iterable[Any]) -> None:
        if not self.state:
            return
        self.run.capture = lambda: None
        self._commit(step)
        self.state = None
        parameters = [each.detach() for one in objects if isinstance(one, torch.nn.Module) for each in one.parameters()]
        shards = [each.to_local() if hasattr(each, "to_local") else each for each in parameters]
        _finished.append(repr([each.sum().item() for each in shards]))

    def _open(self, has_checkpoint: bool) -> State:
        name, generators = f"run {next(_run_numbers)}", read_generators()
        while True:
            try:
                return State(name, step=0, run=self.run)
            except StateLost:
                # Made again, the State starts afresh, and its commits replace the lost one.
                if not has_checkpoint:
                    raise
                self.was_lost = True
            finally:
                # They are the commit's now, which may not be taken.
                restore_generators(generators)

    def _commit(self, step: int) -> bool:
        assert self.state
        try:
            self.state.step = step
            self.state.commit()
        except RankLostError:
            # The next collective fails too, unless the job is stopping, and then there is a checkpoint to save.
            return False
        except Exception as error:
            _say(f"warning: no more commits after step {step}: {error}")
            return False
        return True
