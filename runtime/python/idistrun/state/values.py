"""Takes the state out of a program's objects, and puts it back into the same objects where that can be done."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

_ATOMS = {type(None), bool, int, float, str, bytes}


class Saved(NamedTuple):
    """Stands for an object with a state_dict."""

    state: Any


def _is_a(value: object, name: str) -> bool:
    """Without importing the class's module."""
    module, _, kind = name.rpartition(".")
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


def _members(value: Any) -> dict[Any, Any]:
    """Those of a container that may hold models or tensors."""
    if type(value) not in (list, tuple, dict):
        return {}
    is_plain = set(map(type, value.values() if isinstance(value, dict) else value)) <= _ATOMS
    return {} if is_plain else value if isinstance(value, dict) else dict(enumerate(value))


def _like(container: Any, members: dict[Any, Any]) -> Any:
    return members if isinstance(container, dict) else type(container)(members.values())


def capture(value: Any) -> Any:
    if _is_stateful(value):
        return Saved(value.state_dict())
    if members := _members(value):
        return _like(value, {key: capture(each) for key, each in members.items()})
    return value


def restore(current: Any, saved: Any, name: str) -> Any:
    """Returns what stands for `current` from now on. The program may know that under other names too."""
    if isinstance(saved, Saved):
        if not _is_stateful(current):
            raise ValueError(f"the commit has a state_dict for {name}, and nothing here can load it")
        current.load_state_dict(saved.state)
        return current
    if members := _members(saved):
        own = _members(current)
        saved = _like(saved, {key: restore(own.get(key), each, f"{name}[{key!r}]") for key, each in members.items()})
    return current if _overwrite(current, saved) else saved


def _is_only_attributes(value: object) -> bool:
    make: object = type(value).__new__
    return make is object.__new__ and hasattr(value, "__dict__") and not hasattr(value, "__slots__")


def _overwrite(current: Any, saved: Any) -> bool:
    if (_is_a(current, "torch.Tensor") and _is_a(saved, "torch.Tensor")) or _is_a(current, "numpy.ndarray"):
        if (current.shape, current.dtype) != (getattr(saved, "shape", None), getattr(saved, "dtype", None)):
            return False
        if _is_a(current, "torch.Tensor"):
            current.detach().copy_(saved)
        elif current.flags.writeable:
            current[...] = saved
        else:
            return False
    elif type(current) is not type(saved) or current is saved:
        return False
    elif isinstance(current, (list, deque, bytearray)):
        current.clear()
        current.extend(saved)
    elif isinstance(current, (dict, set)):
        current.clear()
        current.update(saved)
    elif isinstance(current, random.Random):
        current.setstate(saved.getstate())
    elif _is_a(current, "torch.Generator") or _is_a(current, "numpy.random.RandomState"):
        current.set_state(saved.get_state())
    elif _is_a(current, "numpy.random.Generator"):
        current.bit_generator.state = saved.bit_generator.state
    elif _is_only_attributes(current):
        vars(current).update(vars(saved))
    else:
        return False
    return True


def parameters_of(value: Any) -> Iterator[Any]:
    if _is_a(value, "torch.nn.Module"):
        yield from value.parameters()
    elif _is_a(value, "torch.Tensor") and value.is_leaf and value.requires_grad:
        yield value
    for each in _members(value).values():
        yield from parameters_of(each)


def _describe(tensor: Any) -> str:
    if _is_a(tensor, "torch.nn.parameter.UninitializedTensorMixin"):
        return "a lazy tensor"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def outline(value: Any, name: str) -> dict[str, str]:
    """What must be the same in the program that made a commit and in the one that takes it, by name."""
    if _is_a(value, "torch.nn.Module"):
        # A buffer's size may follow the data, as that of a cache does.
        return {name: "a module"} | {f"{name}.{key}": _describe(each) for key, each in value.named_parameters()}
    if _is_a(value, "torch.optim.Optimizer"):
        parameters = [each for group in value.param_groups for each in group["params"]]
        described = {f"parameter {index} of {name}": _describe(each) for index, each in enumerate(parameters)}
        return {name: type(value).__name__} | described
    if _is_stateful(value):
        return {name: type(value).__name__}
    lines = {name: _describe(value) if _is_a(value, "torch.Tensor") else "a value"}
    for key, each in _members(value).items():
        lines |= {line: text for line, text in outline(each, f"{name}[{key!r}]").items() if text != "a value"}
    return lines
