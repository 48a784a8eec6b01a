"""Tells the gradients that are still accumulating from those that an optimizer has used."""

from __future__ import annotations

from functools import cache
from typing import Any


def _mark(optimizer: Any, *_: object) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                gradient._idistrun_used_at = gradient._version


@cache
def watch_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_mark)


def unused_gradients(leaves: dict[str, Any]) -> dict[str, Any]:
    gradients = ((path, leaf.grad) for path, leaf in leaves.items() if leaf.grad is not None)
    return {path: each for path, each in gradients if getattr(each, "_idistrun_used_at", None) != each._version}
