"""For ignite's Engine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from ignite.engine import Events
from ignite.handlers import Checkpoint, DiskSaver

from idistrun import _stop
from idistrun._heartbeat import end_heartbeats, heartbeat, section
from idistrun.callbacks._commits import Commits, check_interval, obstacle_in
from idistrun.callbacks._hooks import wrapped
from idistrun.callbacks._position import Position
from idistrun.callbacks._trainable import read_trainable, restore_trainable
from idistrun.state.instances import instances_of

NUMBERS_EVERY = 50  # iterations, since a number from a GPU is worth waiting for only now and then


def _leaves(tree: Any) -> list[Any]:
    if hasattr(tree, "state_dict"):
        return [tree]
    return [leaf for each in (tree.values() if isinstance(tree, Mapping) else tree) for leaf in _leaves(each)]


def _length(data: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(data)
    return None


def _name_loaders(data: Any) -> dict[str, Any]:
    """An evaluator is given its loader only when it runs, so the others are sought, and named after their settings."""
    named = {"train": data}
    for each in instances_of("torch.utils.data.DataLoader"):
        if each is not data:
            name = f"{type(each.dataset).__name__} {_length(each.dataset)} {each.batch_size} {each.num_workers}"
            while name in named:
                name += "'"
            named[name] = each
    return named


class IgniteHandler:
    """Sends heartbeats, and commits the engine and `to_save` if the job can restart. On a stop request, it saves them
    to `path`, and exits with 75.

    `to_save` is as ignite's Checkpoint takes it. With `stop_every`, it stops only after a multiple of that many
    iterations, as a step that accumulates gradients needs. `commit_every` is in optimizer steps: 0 is never, and None
    as often as costs 2% of the time.
    """

    def __init__(
        self,
        to_save: Mapping[str, Any],
        path: str | os.PathLike[str] = "preempted.pt",
        checkpoint_timeout: float | timedelta | None = None,
        stop_every: int = 1,
        commit_every: int | None = None,
    ) -> None:
        self.to_save, self.path = dict(to_save), os.path.abspath(path)
        self.checkpoint_timeout, self.stop_every = checkpoint_timeout, stop_every
        self.commit_every = check_interval(commit_every)
        self._loaders: dict[str, Any] = {}
        self._position = Position(self._loaders.copy)
        self._commits: Commits | None = None
        self._training = ExitStack()
        self._loaded: dict[str, Any] | None = None
        self._epoch, self._epoch_start = 0, 0  # the latter is an iteration
        self._has_begun = self._has_optimizer = self._has_stepped = False

    def attach(self, engine: Any, *evaluators: Any, resume: bool = False) -> None:
        """The evaluators' iterations count as heartbeats. With `resume`, it goes on from `path`, if that exists."""
        if all(each is not engine for each in self.to_save.values()):
            self.to_save["trainer"] = engine
        if resume and os.path.exists(self.path):
            self._load(torch.load(self.path, map_location="cpu"))
        # No event tells of every way in which a run can end.
        engine.run = partial(self._run, engine.run)
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        # By then, all handlers of the last iteration and of its epoch have run.
        engine.add_event_handler(Events.GET_BATCH_STARTED, self._before_batch)
        engine.add_event_handler(Events.DATALOADER_STOP_ITERATION, self._between_passes)
        engine.add_event_handler(Events.TERMINATE_SINGLE_EPOCH, self._abandon_pass)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)
        engine.add_event_handler(Events.COMPLETED, self._complete)
        for evaluator in evaluators:
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._after_evaluation_step)

    def state_dict(self, gather: bool = True) -> dict[str, Any]:
        own = {
            "epoch": self._epoch,
            "epoch_start": self._epoch_start,
            "trainable": read_trainable(_leaves(self.to_save)),
        }
        return self._position.save(gather) | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._position.load(state_dict)
        self._epoch, self._epoch_start = state_dict["epoch"], state_dict["epoch_start"]
        restore_trainable(_leaves(self.to_save), state_dict["trainable"])

    def _run(self, run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._training:
            self._training.callback(end_heartbeats)
            self._training.enter_context(_stop.listening())
            optimizers = [each for each in _leaves(self.to_save) if isinstance(each, torch.optim.Optimizer)]
            self._has_optimizer = bool(optimizers)
            for each in optimizers:
                self._training.enter_context(each.register_step_post_hook(self._note_step))
            return run(*arguments, **options)

    def _note_step(self, *_: Any) -> None:
        self._has_stepped = True

    def _start(self, engine: Any) -> None:
        state = engine.state
        if state.dataloader is None:
            raise ValueError("IgniteHandler saves between two batches; give the engine data, such as range(steps)")
        self._has_begun = False
        self._loaders.clear()
        self._loaders.update(_name_loaders(state.dataloader))
        self._training.enter_context(wrapped(engine, "_setup_engine", self._make_first_iterator))
        self._commits = Commits(self._capture, self.commit_every)
        if commit := self._commits.begin(
            partial(obstacle_in, _leaves(self.to_save)), state.iteration, state.iteration > 0
        ):
            max_epochs = state.max_epochs
            self._load(commit)
            state.max_epochs = max_epochs
        if self._loaded:
            # ignite would work these out from the iteration, which fails once an epoch has been cut short.
            state.epoch, engine._init_iter = self._epoch - 1, state.iteration - self._epoch_start

    def _start_epoch(self, engine: Any) -> None:
        if not self._loaded:
            self._epoch, self._epoch_start = engine.state.epoch, engine.state.iteration

    def _make_first_iterator(self, setup: Callable[[], None]) -> None:
        if not self._loaded:
            self._position.begin_pass()
        setup()

    def _before_batch(self, engine: Any) -> None:
        if self._loaded:
            self._resume(engine)
        elif not self._has_begun:
            self._position.note_iterator()
        # A pass that is over need not be replayed, but its sampler may yet draw as it ends.
        elif self._position.batches != _length(engine.state.dataloader):
            self._stop_or_commit(engine)
        self._has_begun = True

    def _between_passes(self, engine: Any) -> None:
        is_due = self._position.batches == _length(engine.state.dataloader)
        self._position.begin_pass()
        if is_due:
            self._stop_or_commit(engine)

    def _abandon_pass(self, engine: Any, **_: Any) -> None:
        self._position.begin_pass()

    def _after_iteration(self, engine: Any) -> None:
        self._position.batches += 1
        state, numbers = engine.state, {}
        if state.iteration % NUMBERS_EVERY == 1:
            numbers = {
                **(state.output if isinstance(state.output, Mapping) else {"output": state.output}),
                **state.metrics,
            }
        heartbeat(state.iteration, **{str(name): value for name, value in numbers.items() if name != "step"})

    def _after_evaluation_step(self) -> None:
        if self._has_begun:
            heartbeat()

    def _complete(self, engine: Any) -> None:
        if self._commits:
            self._commits.finish(engine.state.iteration, _leaves(self.to_save))
        self._has_begun = False
        self._loaders.clear()
        self._training.close()

    def _stop_or_commit(self, engine: Any) -> None:
        # No commit holds gradients that are still being accumulated.
        has_stepped, self._has_stepped = self._has_stepped or not self._has_optimizer, False
        if engine.state.iteration % self.stop_every:
            return
        if _stop.stop_requested():
            self._save(engine)
            _stop.exit_on_request()
        # The next run would not be given the data that a handler has switched to.
        if self._commits and has_stepped and engine.state.dataloader is self._loaders["train"]:
            self._commits.after_step(engine.state.iteration)

    def _capture(self) -> dict[str, Any]:
        objects = Checkpoint(self.to_save, lambda *_: None)._setup_checkpoint()
        return {**objects, "idistrun": self.state_dict(gather=False)}

    def _save(self, engine: Any) -> None:
        folder, name = os.path.split(self.path)
        with section("checkpoint", self.checkpoint_timeout):
            saver = DiskSaver(folder, require_empty=False)
            Checkpoint(
                {**self.to_save, "idistrun": self}, saver, filename_pattern=name.replace("{", "{{").replace("}", "}}")
            )(engine)

    def _load(self, checkpoint: dict[str, Any]) -> None:
        Checkpoint.load_objects({**self.to_save, "idistrun": self}, checkpoint)
        self._loaded = checkpoint

    def _resume(self, engine: Any) -> None:
        # Again, since the engine has begun the epoch once more, and handlers such as a schedule have gone with it.
        assert self._loaded
        epochs = engine.state.epoch, engine.state.max_epochs
        self._load(self._loaded)
        engine.state.epoch, engine.state.max_epochs = epochs
        self._loaded = None

        def make_iterator() -> Iterator[object]:
            engine.set_data(engine.state.dataloader)
            return iter(engine._dataloader_iter)

        self._position.replay(make_iterator)
