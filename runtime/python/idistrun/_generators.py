"""This rank's default random generators."""

from __future__ import annotations

import random
import sys
from typing import Any


def _accelerator(torch: Any) -> Any:
    """Its module, if the program has used one."""
    return next((each for each in (torch.cuda, torch.xpu) if each.is_initialized()), None)


def read_generators() -> dict[str, Any]:
    """In types that torch.load takes with weights_only."""
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        name, keys, *rest = numpy.random.get_state()
        states["numpy"] = (name, keys.tolist(), *rest)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().tolist()
        if accelerator := _accelerator(torch):
            states["device"] = accelerator.get_rng_state().tolist()
    return states


def restore_generators(states: dict[str, Any] | None) -> None:
    if not states:
        return
    random.setstate(states["python"])
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(states["numpy"])
    if "torch" in states and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(states["torch"], dtype=torch.uint8, device="cpu"))
        if "device" in states and (accelerator := _accelerator(torch)):
            accelerator.set_rng_state(torch.tensor(states["device"], dtype=torch.uint8, device="cpu"))
