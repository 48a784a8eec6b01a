"""For Hugging Face's Trainer."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import transformers

from idistrun import _stop
from idistrun._heartbeat import end_heartbeats, heartbeat, section

# With several ranks on the CPU, the Trainer resumes onto the device "cpu:0", which torch.load does not know.
torch.serialization.register_package(99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)


def _is_whole(state: Path) -> bool:
    try:
        return bool(json.loads(state.read_bytes()))
    except ValueError:
        return False


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Sends heartbeats. On a stop request, it has the Trainer save a checkpoint as usual, and exits with 75.

    `checkpoint_timeout` is the timeout of the section "checkpoint", in which every save runs.
    """

    def __init__(self, checkpoint_timeout: float | timedelta | None = None) -> None:
        self.checkpoint_timeout = checkpoint_timeout
        self._saving = ExitStack()
        self._is_training = self._is_stopping = False

    @staticmethod
    def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
        """For `resume_from_checkpoint`: the newest one that was saved to its end, or None on the first run."""
        # The Trainer writes this file last.
        files = [file for file in Path(output_dir).glob("checkpoint-*/trainer_state.json") if _is_whole(file)]
        steps = {int(step): file.parent for file in files if (step := file.parent.name.partition("-")[2]).isdigit()}
        return str(steps[max(steps)]) if steps else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = True
        _stop.listen()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saving.close()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat(state.global_step)
        # A run that resumed from the end of an epoch's last step would leave out that epoch's evaluation.
        if not float(state.epoch).is_integer():
            self._consider_stop(control)
        self._begin_saving(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._consider_stop(control)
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
        self._saving.close()
        self._is_training = False
        end_heartbeats()

    def _consider_stop(self, control: Any) -> None:
        self._is_stopping = _stop.stop_requested() and not control.should_training_stop
        control.should_save |= self._is_stopping

    def _begin_saving(self, control: Any) -> None:
        self._saving.close()
        if control.should_save and not control.should_evaluate:
            self._saving.enter_context(section("checkpoint", self.checkpoint_timeout))
