"""Which parameters train. A run may freeze or unfreeze some on its way, and no state_dict says so."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch


def _parameters(objects: Iterable[Any]) -> dict[str, torch.Tensor]:
    modules = torch.nn.ModuleList(each for each in objects if isinstance(each, torch.nn.Module))
    return dict(modules.named_parameters())


def read_trainable(objects: Iterable[Any]) -> dict[str, bool]:
    return {name: each.requires_grad for name, each in _parameters(objects).items()}


def restore_trainable(objects: Iterable[Any], trainable: dict[str, bool]) -> None:
    for name, each in _parameters(objects).items():
        if trainable.get(name, each.requires_grad) != each.requires_grad:
            each.requires_grad_(trainable[name])
