"""The Python side of idistrun. Importing it needs no torch, and the launcher needs none of this."""

from __future__ import annotations

import importlib

from idistrun._heartbeat import heartbeat, section
from idistrun._stop import stop_requested

TYPE_CHECKING = False
if TYPE_CHECKING:
    from idistrun._launch import JobError as JobError
    from idistrun._launch import launch as launch
    from idistrun.callbacks.ignite import IgniteHandler as IgniteHandler
    from idistrun.callbacks.lightning import LightningCallback as LightningCallback
    from idistrun.callbacks.transformers import TrainerCallback as TrainerCallback
    from idistrun.state.errors import StateError as StateError
    from idistrun.state.errors import StateLost as StateLost
    from idistrun.state.state import State as State

# Without the callbacks, each of which needs its framework.
__all__ = ["JobError", "State", "StateError", "StateLost", "heartbeat", "launch", "section", "stop_requested"]

_LOADED_ON_USE = {
    "JobError": "_launch",
    "launch": "_launch",
    "State": "state.state",
    "StateError": "state.errors",
    "StateLost": "state.errors",
    "IgniteHandler": "callbacks.ignite",
    "LightningCallback": "callbacks.lightning",
    "TrainerCallback": "callbacks.transformers",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'idistrun' has no attribute {name!r}")
        return getattr(importlib.import_module(f"idistrun.{_LOADED_ON_USE[name]}"), name)
