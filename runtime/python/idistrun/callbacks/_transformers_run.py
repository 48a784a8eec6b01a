"""One call of a Hugging Face Trainer's train(): what it commits, and how it goes on from a commit or a checkpoint."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import EarlyStoppingCallback, ExportableState

from idistrun.callbacks._commits import Commits, obstacle_in
from idistrun.callbacks._hooks import replaced, wrapped
from idistrun.callbacks._position import Position, rank_and_size
from idistrun.callbacks._trainable import read_trainable, restore_trainable

_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")  # for the next log
_OF_THIS_RUN = ("is_local_process_zero", "is_world_process_zero", "max_steps", "num_train_epochs")
_EVALUATION = "evaluation "


def _position_file(checkpoint: str) -> Path:
    return Path(checkpoint, f"idistrun_position_{rank_and_size()[0]}.pt")


class Run:
    """It commits as a step begins. By then the last one's evaluation, checkpoint and end of epoch are over."""

    def __init__(self, trainer: Any, checkpoint: str | None, commit_every: int | None, hooks: ExitStack) -> None:
        self.trainer, self.hooks = trainer, hooks
        self.position = Position(self._loaders)  # whose batches are optimizer steps here
        self.commits = Commits(self._capture, commit_every)
        self.epoch: int | None = None
        self.is_resuming = self.has_stepped = self.is_over = False
        if hasattr(trainer, "_run_epoch"):
            hooks.enter_context(wrapped(trainer, "_run_epoch", self._run_epoch))
            hooks.enter_context(wrapped(trainer, "_save_rng_state", self._save_position))
        # Any commit is better than a checkpoint of only the model.
        is_whole = checkpoint and any(Path(checkpoint).glob("rng_state*.pth"))
        self.commit = self.commits.begin(self._obstacle, trainer.state.global_step if is_whole else 0, bool(checkpoint))
        if self.commit:
            self._load(self.commit)
        elif checkpoint and _position_file(checkpoint).exists():
            saved = torch.load(_position_file(checkpoint), weights_only=True)
            self._load_position(saved)
            self._load_extras(saved["extras"])
            self.is_over = self._has_reached_its_end()
        if self.commit or self.is_resuming:
            # It is done, and early stopping would count it as an evaluation that is no better.
            hooks.enter_context(replaced(trainer.args, "eval_on_start", False))

    def begin_step(self) -> None:
        if self.commit:
            # Again, since callbacks have begun the epoch once more, and the loader has fetched this step's batches.
            self._load(self.commit, position=False)
            self.position.restore(self.position.now, workers=False)
            self.commit = None
        elif self.has_stepped and self.epoch is not None:
            self.commits.after_step(self.trainer.state.global_step)
        # An iterable dataset may end within a step, whose gradients then go into the next epoch.
        self.has_stepped = False

    def end_step(self) -> None:
        self.position.batches += 1
        self.has_stepped = True

    def finish(self) -> None:
        self.commits.finish(self.trainer.state.global_step, [self.trainer.model])

    def _obstacle(self) -> str | None:
        trainer = self.trainer
        obstacles = {
            "this version of transformers": not hasattr(trainer, "_run_epoch"),
            "DeepSpeed": trainer.is_deepspeed_enabled,
            "the Trainer's FSDP": trainer.is_fsdp_enabled,
            # The next generation would try other values, or other sizes.
            "a hyperparameter search": trainer.state.is_hyper_param_search,
            "auto_find_batch_size": trainer.args.auto_find_batch_size,
            # Such as LOMO's, GaLore's by layer and paged ones, whose state is not all in a state_dict.
            "this optimizer": any(word in str(trainer.args.optim).lower() for word in ("lomo", "layerwise", "paged")),
        }
        found = next((name for name, is_there in obstacles.items() if is_there), None)
        return found or obstacle_in([trainer.model, getattr(trainer.optimizer, "optimizer", trainer.optimizer)])

    def _loaders(self) -> dict[str, Any]:
        evaluation = getattr(self.trainer, "_eval_dataloaders", {})
        train = self.trainer.callback_handler.train_dataloader
        return {"train": train} | {_EVALUATION + name: each for name, each in evaluation.items()}

    def _objects(self) -> dict[str, Any]:
        objects = {name: getattr(self.trainer, name) for name in ("model", "optimizer", "lr_scheduler")}
        objects["scaler"] = getattr(self.trainer.accelerator, "scaler", None)
        return {name: each for name, each in objects.items() if each is not None}

    def _callbacks(self) -> dict[str, Any]:
        found = [each for each in self.trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        return {f"{type(each).__name__} {number}": each for number, each in enumerate(found)}

    def _has_reached_its_end(self) -> bool:
        """From a run's last checkpoint, the Trainer would take at least one more step."""
        stoppers = [each for each in self._callbacks().values() if isinstance(each, EarlyStoppingCallback)]
        is_early = any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1) for each in stoppers
        )
        return is_early or self.trainer.state.global_step >= self.trainer.state.max_steps

    def _extras(self) -> dict[str, Any]:
        """What the Trainer does not take from a checkpoint by default."""
        attributes = {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()}
        return {"callbacks": json.dumps(attributes), "trainable": read_trainable([self.trainer.model])}

    def _load_extras(self, extras: dict[str, Any]) -> None:
        attributes = json.loads(extras["callbacks"])
        for name, callback in self._callbacks().items():
            vars(callback).update(attributes.get(name, {}))
        restore_trainable([self.trainer.model], extras["trainable"])

    def _capture(self) -> dict[str, Any]:
        return {
            "objects": {name: each.state_dict() for name, each in self._objects().items()},
            "state": {name: value for name, value in vars(self.trainer.state).items() if name not in _OF_THIS_RUN},
            "sums": {name: getattr(self.trainer, name) for name in _SUMS},
            "extras": self._extras(),
            "position": self.position.save(gather=False),
            "epoch": self.epoch,
        }

    def _load(self, commit: dict[str, Any], position: bool = True) -> None:
        for name, each in self._objects().items():
            each.load_state_dict(commit["objects"][name])
        vars(self.trainer.state).update(copy.deepcopy(commit["state"]))
        vars(self.trainer).update(copy.deepcopy(commit["sums"]))
        self._load_extras(commit["extras"])
        if position:
            self._load_position(commit["position"])

    def _save_position(self, save_generators: Callable[[str], None], checkpoint: str) -> None:
        save_generators(checkpoint)
        torch.save(self.position.save(gather=False) | {"extras": self._extras()}, _position_file(checkpoint))

    def _load_position(self, saved: dict[str, Any]) -> None:
        self.position.load(saved)
        self.is_resuming = self.position.now is not None

    def _run_epoch(self, run: Callable[..., None], **loop: Any) -> None:
        if self.is_over:
            self.trainer.control.should_training_stop = True
            return
        accumulated = self.trainer.args.gradient_accumulation_steps
        with ExitStack() as stack:
            if self.commit:
                # With other ranks an epoch has another length, and then it goes by the step, as the Trainer does.
                by_step = divmod(self.trainer.state.global_step, loop["num_update_steps_per_epoch"])
                epoch, steps = (self.commit["epoch"], self.position.batches) if self.is_resuming else by_step
                if loop["epoch"] < epoch:
                    return
                batches = 0 if self.trainer.args.ignore_data_skip else steps * accumulated
                loop.update(resume_from_checkpoint="", epochs_trained=epoch, steps_trained_in_current_epoch=batches)
                stack.enter_context(replaced(self.trainer, "_load_rng_state", lambda _: None))
            skipped = loop["steps_trained_in_current_epoch"] if loop["epoch"] == loop["epochs_trained"] else 0
            self._begin_epoch(loop["epoch"], loop["train_dataloader"], skipped // accumulated)
            try:
                return run(**loop)
            except BaseException:
                # The Trainer tells its callbacks nothing of this.
                self.hooks.close()
                raise

    def _begin_epoch(self, epoch: int, loader: Any, steps: int) -> None:
        position = self.position
        if self.is_resuming and position.now:
            for name in position.now["running"]:
                if name.startswith(_EVALUATION) and self.trainer.eval_dataset is not None:
                    key, sets = name.removeprefix(_EVALUATION), self.trainer.eval_dataset
                    self.trainer.get_eval_dataloader(key if isinstance(sets, dict) and key in sets else None)
            position.restore(position.now)
            # A checkpoint from the end of an epoch is followed by a new pass.
            if steps or self.commit:
                position.restore(position.before_iterator, workers=False)
        # The loader that skips batches does not pass the epoch on to a sampler that several ranks share.
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        position.begin_pass()
        self.epoch, position.batches, self.is_resuming = epoch, steps, False
