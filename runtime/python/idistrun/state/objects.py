"""What kinds of object a program hands over, and what lies inside them."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

ATOMS = {type(None), bool, int, float, str, bytes}


def is_a(value: object, name: str) -> bool:
    """Without importing the class's module."""
    module, _, kind = name.rpartition(".")
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


def is_record(value: object) -> bool:
    """Whether its attributes are all there is to it."""
    kind: Any = type(value)
    return kind is SimpleNamespace or (kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__)


def attributes(record: object) -> dict[str, Any]:
    fields = (each for kind in type(record).__mro__ for each in vars(kind).items())
    slots = [name for name, each in fields if isinstance(each, MemberDescriptorType) and name != "__dict__"]
    return {name: getattr(record, name) for name in slots if hasattr(record, name)} | getattr(record, "__dict__", {})


def members(value: Any) -> dict[str, Any]:
    """By what follows the value's name in Python. Numbers and texts are left out."""
    if isinstance(value, dict):
        # Other keys may show their addresses.
        return {
            f"[{key if type(key) in ATOMS else index!r}]": each
            for index, (key, each) in enumerate(value.items())
            if type(each) not in ATOMS
        }
    if isinstance(value, (list, tuple, deque)):
        return {f"[{index}]": each for index, each in enumerate(value) if type(each) not in ATOMS}
    if is_record(value):
        return {f".{name}": each for name, each in attributes(value).items() if type(each) not in ATOMS}
    return {}


def parameters_of(value: Any) -> dict[str, Any]:
    if is_a(value, "torch.nn.Module"):
        return {f".{name}": each for name, each in value.named_parameters()}
    if is_a(value, "torch.optim.Optimizer"):
        return {
            f".param_groups[{number}]['params'][{index}]": each
            for number, group in enumerate(value.param_groups)
            for index, each in enumerate(group["params"])
        }
    return {}


def walk(tracked: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each tensor and each object with a state_dict, under each name that it has. The order is the same in any run."""
    pending, seen = deque(sorted(tracked.items())), set()
    while pending:
        path, value = pending.popleft()
        if is_stateful(value) or is_a(value, "torch.Tensor"):
            yield path, value
            yield from ((path + name, each) for name, each in parameters_of(value).items())
        elif id(value) not in seen:
            seen.add(id(value))
            pending += [(path + name, each) for name, each in members(value).items()]


def describe(value: Any) -> str:
    if is_a(value, "torch.nn.parameter.UninitializedTensorMixin"):
        return "a lazy tensor"
    if is_a(value, "torch.Tensor"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return "a module" if is_a(value, "torch.nn.Module") else type(value).__name__
