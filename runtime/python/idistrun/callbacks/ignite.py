"""For ignite's Engine."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Events
from ignite.handlers import Checkpoint, DiskSaver

from idistrun import _stop
from idistrun._heartbeat import end_heartbeats, heartbeat, section
from idistrun.callbacks._position import Position

NUMBERS_EVERY = 50  # iterations, since a number from a GPU is worth waiting for only now and then


class IgniteHandler:
    """Sends heartbeats. On a stop request, it saves the engine and `to_save` to `path`, and exits with 75.

    `to_save` is as ignite's Checkpoint takes it. With `stop_every`, it stops only after a multiple of that many
    iterations, as a step that accumulates gradients needs.
    """

    def __init__(
        self,
        to_save: Mapping[str, Any],
        path: str | os.PathLike[str] = "preempted.pt",
        checkpoint_timeout: float | timedelta | None = None,
        stop_every: int = 1,
    ) -> None:
        self.to_save, self.path = dict(to_save), os.path.abspath(path)
        self.checkpoint_timeout, self.stop_every = checkpoint_timeout, stop_every
        self._position = Position()
        self._loaded: dict[str, Any] | None = None
        self._has_begun = False

    def attach(self, engine: Any, *evaluators: Any, resume: bool = False) -> None:
        """The evaluators' iterations count as heartbeats. With `resume`, it goes on from `path`, if that exists."""
        if all(each is not engine for each in self.to_save.values()):
            self.to_save["trainer"] = engine
        if resume and os.path.exists(self.path):
            self._loaded = torch.load(self.path, map_location="cpu")
            Checkpoint.load_objects({**self.to_save, "idistrun": self}, self._loaded)
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        # By then, all handlers of the last iteration and of its epoch have run.
        engine.add_event_handler(Events.GET_BATCH_STARTED, self._before_batch)
        engine.add_event_handler(Events.DATALOADER_STOP_ITERATION, self._position.begin_pass)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)
        engine.add_event_handler(Events.COMPLETED, self._complete)
        for evaluator in evaluators:
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._after_evaluation_step)

    def state_dict(self) -> dict[str, Any]:
        return self._position.gather()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._position.load(state_dict, idist.get_rank(), idist.get_world_size())

    def _start(self, engine: Any) -> None:
        if engine.state.dataloader is None:
            raise ValueError("IgniteHandler saves between two batches; give the engine data, such as range(steps)")
        self._has_begun = False
        _stop.listen()

    def _start_epoch(self) -> None:
        if not self._has_begun and not self._loaded:
            self._position.begin_pass()

    def _before_batch(self, engine: Any) -> None:
        if self._loaded:
            self._resume(engine)
        elif not self._has_begun:
            self._position.note_iterator()
        elif engine.state.iteration % self.stop_every == 0 and _stop.stop_requested():
            self._save(engine)
            _stop.exit_on_request()
        self._has_begun = True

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

    def _complete(self) -> None:
        self._has_begun = False
        end_heartbeats()

    def _save(self, engine: Any) -> None:
        # A pass that is over need not be replayed.
        with suppress(TypeError):
            if self._position.batches == len(engine.state.dataloader):
                self._position.begin_pass()
        folder, name = os.path.split(self.path)
        with section("checkpoint", self.checkpoint_timeout):
            saver = DiskSaver(folder, require_empty=False)
            Checkpoint(
                {**self.to_save, "idistrun": self}, saver, filename_pattern=name.replace("{", "{{").replace("}", "}}")
            )(engine)

    def _resume(self, engine: Any) -> None:
        # Again, since the engine has begun the epoch once more, and handlers such as a schedule have gone with it.
        objects = {name: each for name, each in self.to_save.items() if each is not engine}
        Checkpoint.load_objects(objects, self._loaded)
        self._loaded = None

        def make_iterator() -> Iterator[object]:
            engine.set_data(engine.state.dataloader)
            return iter(engine._dataloader_iter)

        self._position.replay(make_iterator)
