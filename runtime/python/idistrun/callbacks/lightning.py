"""For Lightning's Trainer."""

from __future__ import annotations

import importlib
import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from idistrun import _stop
from idistrun._heartbeat import end_heartbeats, heartbeat, section
from idistrun.callbacks._commits import Commits, check_interval, obstacle_in
from idistrun.callbacks._hooks import replaced, wrapped
from idistrun.callbacks._position import Position
from idistrun.callbacks._trainable import read_trainable, restore_trainable

# The two packages do not take each other's callbacks.
_is_standalone = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_lightning: Any = importlib.import_module("pytorch_lightning" if _is_standalone else "lightning.pytorch")


def _loops(trainer: Any) -> dict[str, Any]:
    return {"train": trainer.fit_loop, "validation": trainer.fit_loop.epoch_loop.val_loop}


def _loaders(trainer: Any) -> dict[str, Any]:
    loops = _loops(trainer)
    combined = {name: loop._combined_loader for name, loop in loops.items() if loop._combined_loader is not None}
    return {f"{name} {index}": each for name, one in combined.items() for index, each in enumerate(one.flattened)}


def _obstacle(trainer: Any) -> str | None:
    strategies, callbacks, module = _lightning.strategies, _lightning.callbacks, trainer.lightning_module
    known = strategies.SingleDeviceStrategy, strategies.DDPStrategy, getattr(strategies, "ModelParallelStrategy", ())
    if not isinstance(trainer.strategy, known) or isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        return type(trainer.strategy).__name__
    for each in trainer.callbacks:
        # The finders train, and then load a checkpoint of their own. Pruning leaves its masks out of a checkpoint.
        if isinstance(each, (callbacks.BatchSizeFinder, callbacks.LearningRateFinder, callbacks.ModelPruning)):
            return type(each).__name__
    if _lightning.utilities.signature_utils.is_param_in_hook_signature(module.training_step, "dataloader_iter", True):
        return "a training_step that takes dataloader_iter"
    return obstacle_in([module, *trainer.optimizers])


def _rank_by_rank(strategy: Any) -> ExitStack:
    """Has the strategy take and load this rank's own state_dicts, where it would gather them or read files."""
    stack, base = ExitStack(), _lightning.strategies.Strategy
    for name in (
        "lightning_module_state_dict",
        "optimizer_state",
        "load_model_state_dict",
        "load_optimizer_state_dict",
    ):
        stack.enter_context(replaced(strategy, name, partial(getattr(base, name), strategy)))
    return stack


class LightningCallback(_lightning.Callback):  # type: ignore[misc]
    """Sends heartbeats, and commits the training state if the job can restart. On a stop request, it saves a checkpoint
    to `path`, and exits with 75.

    To go on from there, call `trainer.fit(model, ckpt_path=callback.checkpoint)`. `commit_every` is in optimizer steps:
    0 is never, and None as often as costs 2% of the time.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "preempted.ckpt",
        checkpoint_timeout: float | timedelta | None = None,
        commit_every: int | None = None,
    ) -> None:
        self.path, self.checkpoint_timeout = os.path.abspath(path), checkpoint_timeout
        self.commit_every = check_interval(commit_every)
        self._fit: _Fit | None = None

    @property
    def checkpoint(self) -> str | None:
        """`path`, if there is such a file."""
        return self.path if os.path.exists(self.path) else None

    def state_dict(self) -> dict[str, Any]:
        return self._fit.saved if self._fit else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._fit:
            self._fit.saved = state_dict

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            self._fit = _Fit(self, trainer)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._fit:
            self._fit.start()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if not self._fit:
            return
        self._fit.position.batches += 1
        step, numbers = trainer.global_step, {}
        # Like Lightning's own logging, since a number from a GPU is worth waiting for only now and then.
        if step != self._fit.step and step % max(trainer.log_every_n_steps, 1) == 0:
            numbers = {"loss": outputs.get("loss") if isinstance(outputs, dict) else None, **trainer.callback_metrics}
        heartbeat(step, **{name: value for name, value in numbers.items() if name != "step"})

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit":
            heartbeat()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._fit:
            self._fit.commits.finish(trainer.global_step, [module])
        self._end()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            self._end()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._end()

    def _end(self) -> None:
        if self._fit:
            self._fit.hooks.close()
        self._fit = None
        end_heartbeats()


class _Fit:
    """One call of fit(). It stops and commits just before a batch is fetched. Lightning has no hook there, but at any
    that it has, something of the last batch or epoch is still to come, which a resumed run would leave out."""

    def __init__(self, callback: LightningCallback, trainer: Any) -> None:
        self.callback, self.trainer, self.connector = callback, trainer, trainer._checkpoint_connector
        self.position = Position(partial(_loaders, trainer))
        self.commits = Commits(self._capture, callback.commit_every)
        self.saved: dict[str, Any] = {}  # while it saves, and from a checkpoint's loading until the first batch
        self.loaded: dict[str, Any] = {}  # that checkpoint
        self.is_from_memory = False
        self.step = 0  # before the current batch
        self.hooks = ExitStack()
        # These take their folder from the logger, which makes a new one in each process.
        self.unplaced = [each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", "") is None]
        for name, loop in _loops(trainer).items():
            self._wrap(loop, "setup_data", partial(self._make_loaders, name))
        # By then the model is wrapped or sharded, and a checkpoint has been read.
        if trainer.strategy.restore_checkpoint_after_setup:
            self._wrap(self.connector, "_restore_modules_and_callbacks", self._choose_checkpoint)
        else:
            self._wrap(trainer.strategy, "setup", self._choose_checkpoint)
        self._wrap(trainer.fit_loop, "_load_combined_loader_states", self._set_up_data)

    def start(self) -> None:
        # Lightning's own answer to SIGTERM is to exit without saving.
        self.trainer._signal_connector.teardown()
        self.hooks.enter_context(_stop.listening())
        self.step = self.trainer.global_step
        self._wrap(self.trainer.fit_loop.epoch_loop, "on_run_start", self._start_epoch)
        self._wrap(self.trainer.fit_loop.epoch_loop, "advance", self._advance)

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., None]) -> None:
        self.hooks.enter_context(wrapped(owner, name, wrapper))

    def _choose_checkpoint(self, method: Callable[..., None], *arguments: Any, **options: Any) -> None:
        method(*arguments, **options)
        on_disk = self.connector._loaded_checkpoint
        step = on_disk.get("global_step", self.trainer.global_step)
        if commit := self.commits.begin(partial(_obstacle, self.trainer), step, bool(on_disk)):
            self.is_from_memory, self.connector._loaded_checkpoint = True, commit
            self._load_modules()
        self.loaded = self.connector._loaded_checkpoint if self.saved else {}

    def _load_modules(self) -> None:
        with _rank_by_rank(self.trainer.strategy) if self.is_from_memory else ExitStack():
            self.connector.restore_model()
        self.connector.restore_datamodule()
        for each in self.unplaced:
            saved = self.connector._loaded_checkpoint.get("callbacks", {}).get(each.state_key, {})
            each.dirpath = saved.get("dirpath", each.dirpath)
        self.connector.restore_callbacks()

    def _make_loaders(self, name: str, make: Callable[[], None]) -> None:
        """A resumed run makes them as of the epoch in which they were last made, and so reloads them as it would."""
        epoch = self.saved["loader_epochs"][name] if self.saved else -math.inf
        progress = self.trainer.fit_loop.epoch_progress.current
        with replaced(progress, "completed", epoch) if epoch >= 0 else ExitStack():
            make()

    def _set_up_data(self, load_states: Callable[[], None]) -> None:
        """Lightning makes new loaders' first iterator right after this."""
        load_states()
        self.position.begin_pass()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        loader = self.trainer.fit_loop._combined_loader
        iterator, draws = loader._iterator, self.position.read()
        start(fetcher)
        if loader._iterator is not iterator:
            self.position.begin_pass(draws)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if self.saved:
            self._resume(fetcher)
        if not self.position.batches:
            self.position.note_iterator()
        # No checkpoint holds gradients that are still being accumulated.
        if self.trainer.global_step != self.step:
            self.step = self.trainer.global_step
            if _stop.stop_requested():
                self._stop()
            self.commits.after_step(self.step)
        advance(fetcher)

    def _saving(self, gather: bool) -> Any:
        train, validation = _loops(self.trainer).values()
        saved = self.position.save(gather) | {
            "metrics": dict(self.trainer.callback_metrics),  # which a schedule may watch at the epoch's end
            "trainable": read_trainable([self.trainer.lightning_module]),
            "loader_epochs": {
                "train": train._last_train_dl_reload_epoch,
                "validation": validation._last_val_dl_reload_epoch,
            },
        }
        return replaced(self, "saved", saved)

    def _stop(self) -> None:
        with section("checkpoint", self.callback.checkpoint_timeout), self._saving(gather=True):
            self.trainer.save_checkpoint(self.callback.path, weights_only=False)
        _stop.exit_on_request()

    def _capture(self) -> Any:
        with self._saving(gather=False), _rank_by_rank(self.trainer.strategy):
            return self.connector.dump_checkpoint(weights_only=False)

    def _resume(self, fetcher: Any) -> None:
        trainer, loop = self.trainer, self.trainer.fit_loop
        self._begin_epoch_again()
        if self.saved["loader_epochs"]["validation"] >= 0:
            trainer.validating = True
            loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
        saved, self.saved = self.saved, {}
        restore_trainable([trainer.lightning_module], saved["trainable"])
        trainer._logger_connector._callback_metrics.update(saved["metrics"])
        # Lightning would make up for a checkpoint from one of its hooks, and leave out the epoch's plateau schedules.
        loop._restarting = loop.epoch_loop.restarting = False
        self.position.load(saved)
        if all(hasattr(loader, "load_state_dict") for loader in loop._combined_loader.flattened):
            self.position.restore(self.position.now, workers=False)
            return
        self.position.replay(partial(iter, fetcher))
        # They differ after a resume from a checkpoint of Lightning's own, which starts the epoch's data over.
        fetcher.fetched += loop.epoch_loop.batch_progress.current.ready - self.position.batches

    def _begin_epoch_again(self) -> None:
        """For what those hooks set up and no checkpoint holds. What one does hold is loaded again afterwards."""
        trainer, call = self.trainer, _lightning.trainer.call
        if getattr(trainer.fit_loop, "restarted_mid_epoch", False):
            call._call_callback_hooks(trainer, "on_train_epoch_start")
            call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        with replaced(self.connector, "_loaded_checkpoint", self.loaded):
            self._load_modules()
            self.connector.restore_optimizers_and_schedulers()
            if self.is_from_memory and not trainer.strategy.lightning_restore_optimizer:
                with _rank_by_rank(trainer.strategy):
                    self.connector.restore_optimizers()
        self.loaded = {}
