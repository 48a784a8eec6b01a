"""For Hugging Face's Trainer."""

from __future__ import annotations

import json
import os
import sys
import traceback
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import transformers

from idistrun import _stop
from idistrun._heartbeat import end_heartbeats, heartbeat, section
from idistrun.callbacks._commits import check_interval
from idistrun.callbacks._hooks import replaced
from idistrun.callbacks._transformers_run import Run

# With several ranks on the CPU, the Trainer resumes onto the device "cpu:0", which torch.load does not know.
torch.serialization.register_package(99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)


def _is_whole(state: Path) -> bool:
    try:
        return bool(json.loads(state.read_bytes()))
    except ValueError:
        return False


def _caller() -> tuple[Any, str | None]:
    """The Trainer, which does not give itself to its callbacks, and the checkpoint that it has resumed from."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(trainer := frame.f_locals.get("self"), transformers.Trainer):
            return trainer, frame.f_locals.get("resume_from_checkpoint")
    return None, None


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Sends heartbeats, and commits the training state if the job can restart. On a stop request, it has the Trainer
    save a checkpoint as usual, and exits with 75.

    `checkpoint_timeout` is the timeout of the section "checkpoint", in which every save runs. `commit_every` is in
    optimizer steps: 0 is never, and None as often as costs 2% of the time.
    """

    def __init__(self, checkpoint_timeout: float | timedelta | None = None, commit_every: int | None = None) -> None:
        self.checkpoint_timeout, self.commit_every = checkpoint_timeout, check_interval(commit_every)
        self._saving, self._training = ExitStack(), ExitStack()
        self._run: Run | None = None
        self._is_training = self._is_stopping = False

    @staticmethod
    def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
        """For `resume_from_checkpoint`: the newest one that was saved to its end, or None on the first run."""
        # The Trainer writes this file last.
        files = [file for file in Path(output_dir).glob("checkpoint-*/trainer_state.json") if _is_whole(file)]
        steps = {int(step): file.parent for file in files if (step := file.parent.name.partition("-")[2]).isdigit()}
        return str(steps[max(steps)]) if steps else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.close()
        self._is_training, self._is_stopping = True, False
        self._training.callback(self._end)
        trainer, checkpoint = _caller()
        self._run = trainer and Run(trainer, checkpoint, self.commit_every, self._training)
        self._training.enter_context(_stop.listening())

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saving.close()
        if self._run:
            self._run.begin_step()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat(state.global_step)
        if self._run:
            self._run.end_step()
        # A run that resumed from the end of an epoch's last step would leave out that epoch's evaluation.
        if not float(state.epoch).is_integer():
            self._consider_stop(args, control)
        self._begin_saving(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._consider_stop(args, control)
        self._begin_saving(control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_training:
            heartbeat()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._begin_saving(control)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        if self._is_training:
            heartbeat(None, **{name: value for name, value in (logs or {}).items() if name != "step"})

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saving.close()
        if self._is_stopping:
            _stop.exit_on_request()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            self._run.finish()
        self._training.close()

    def _end(self) -> None:
        self._saving.close()
        self._is_training, self._run = False, None
        end_heartbeats()

    def _consider_stop(self, args: Any, control: Any) -> None:
        self._is_stopping = not control.should_training_stop and _stop.stop_requested()
        if self._is_stopping:
            control.should_save = True
            # The run could not go on from less, and "best" would save only after a better evaluation.
            self._training.enter_context(replaced(args, "save_only_model", False))
            if args.save_strategy == "best":
                self._training.enter_context(replaced(args, "save_strategy", type(args.save_strategy)("steps")))

    def _begin_saving(self, control: Any) -> None:
        self._saving.close()
        if control.should_save and not control.should_evaluate:
            self._saving.enter_context(section("checkpoint", self.checkpoint_timeout))
