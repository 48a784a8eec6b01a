"""For Lightning's Trainer."""

from __future__ import annotations

import importlib
import os
import sys
from datetime import timedelta
from typing import Any

from idistrun import _stop
from idistrun._generators import restore_generators
from idistrun._heartbeat import end_heartbeats, heartbeat, section
from idistrun.callbacks._position import Position

# The two packages do not take each other's callbacks.
_is_standalone = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_lightning: Any = importlib.import_module("pytorch_lightning" if _is_standalone else "lightning.pytorch")


class LightningCallback(_lightning.Callback):  # type: ignore[misc]
    """Sends heartbeats. On a stop request, it saves a checkpoint to `path`, and exits with 75.

    To go on from there, call `trainer.fit(model, ckpt_path=callback.checkpoint)`.
    """

    def __init__(
        self, path: str | os.PathLike[str] = "preempted.ckpt", checkpoint_timeout: float | timedelta | None = None
    ) -> None:
        self.path, self.checkpoint_timeout = os.path.abspath(path), checkpoint_timeout
        self._position = Position()
        self._saved: dict[str, Any] = {}  # while it saves, and from a checkpoint's loading until training starts
        self._step = 0
        self._has_stepped = self._has_iterator = False

    @property
    def checkpoint(self) -> str | None:
        """`path`, if there is such a file."""
        return self.path if os.path.exists(self.path) else None

    def state_dict(self) -> dict[str, Any]:
        return self._saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._position.begin_pass()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # Lightning's own answer to SIGTERM is to exit without saving.
        trainer._signal_connector.teardown()
        _stop.listen()
        self._step, self._has_iterator = trainer.global_step, True
        if saved := self._saved:
            self._saved = {}
            self._position.load(saved, trainer.global_rank, trainer.world_size)
            self._resume(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        # The first epoch's iterator has been made before training starts.
        if self._has_iterator:
            self._position.note_iterator()
        else:
            self._position.begin_pass()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self._position.batches = index + 1
        self._has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        # Like Lightning's own logging, since a number from a GPU is worth waiting for only now and then.
        is_due = self._has_stepped and self._step % max(trainer.log_every_n_steps, 1) == 0
        heartbeat(self._step, **self._numbers(trainer, outputs) if is_due else {})
        loop = trainer.fit_loop
        # A run that resumed from here would leave out the validation and the end of the epoch.
        if not trainer.is_last_batch and not loop.epoch_loop._should_check_val_fx(loop._data_fetcher):
            self._consider_stop(trainer)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit":
            heartbeat()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and not trainer.is_last_batch:
            self._consider_stop(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        # A stop waits for the next epoch's first step, since other callbacks and the module have yet to end this one.
        self._has_iterator = False

    def on_train_end(self, trainer: Any, module: Any) -> None:
        end_heartbeats()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        end_heartbeats()

    @staticmethod
    def _numbers(trainer: Any, outputs: Any) -> dict[str, Any]:
        numbers = {"loss": outputs.get("loss") if isinstance(outputs, dict) else None, **trainer.callback_metrics}
        return {name: value for name, value in numbers.items() if name != "step"}

    def _consider_stop(self, trainer: Any) -> None:
        # No checkpoint holds gradients that are still being accumulated.
        is_done = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if not self._has_stepped or not _stop.stop_requested() or is_done:
            return
        with section("checkpoint", self.checkpoint_timeout):
            self._saved = self._position.gather()
            trainer.save_checkpoint(self.path, weights_only=False)
        _stop.exit_on_request()

    def _resume(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        loaders = loop._combined_loader.flattened
        if all(hasattr(loader, "load_state_dict") for loader in loaders):
            restore_generators(self._position.now)
            return
        for loader in loaders:
            for sampler in (
                getattr(loader, "sampler", None),
                getattr(getattr(loader, "batch_sampler", None), "sampler", None),
            ):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(trainer.current_epoch)  # type: ignore[union-attr]
        self._position.replay(lambda: iter(loop._data_fetcher))
        # Lightning is going to add those itself.
        loop._data_fetcher.fetched -= self._position.batches
