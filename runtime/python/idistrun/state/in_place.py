"""Puts restored values into the objects that the program has given, since it may know those under other names."""

from __future__ import annotations

import operator
import random
from collections import deque
from typing import Any

from idistrun.state.objects import ATOMS, attributes, describe, is_a, is_record, is_stateful, walk


def _storage(tensor: Any) -> int:
    """0 if it has none of its own."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):
        return 0


class InPlace:
    def __init__(self, loaded: dict[int, Any]) -> None:
        """`loaded` has the objects that hold their part of the commit already."""
        self.results = {number: (each, each) for number, each in loaded.items()}  # by the id of what was restored
        self.used = set(loaded)
        held = [each for _, each in walk({str(number): each for number, each in loaded.items()})]
        held += [buffer for each in loaded.values() if is_a(each, "torch.nn.Module") for buffer in each.buffers()]
        self.storages = {_storage(each) for each in held if is_a(each, "torch.Tensor")}

    def restore(self, current: Any, saved: Any) -> Any:
        """Returns what stands for `current` from now on. What the commit has as two objects stays two."""
        if type(saved) in ATOMS:
            return saved
        if id(saved) in self.results:
            return self.results[id(saved)][1]
        is_free = type(current) is type(saved) and current is not saved and id(current) not in self.used
        target = current if is_free and not is_stateful(current) else saved
        if is_free and is_a(current, "torch.nn.Module"):
            self._mirror(current, saved)
        self.used.add(id(target))
        self.results[id(saved)] = saved, target
        if target is current or isinstance(saved, (list, deque, tuple, dict)):
            self.results[id(saved)] = saved, self._fill(target, saved)
        return self.results[id(saved)][1]

    def _fill(self, target: Any, saved: Any) -> Any:
        if isinstance(saved, (list, deque, tuple)):
            old = list(target) + [None] * (len(saved) - len(target))
            items = [self.restore(here, there) for here, there in zip(old, saved)]
            if (target is saved or isinstance(saved, tuple)) and all(map(operator.is_, items, saved)):
                return saved
            if isinstance(saved, tuple):
                return getattr(saved, "_make", type(saved))(items)
            target.clear()
            target.extend(items)
        elif isinstance(saved, dict):
            entries = {key: self.restore(target.get(key), each) for key, each in saved.items()}
            if target is not saved:
                target.clear()
            for key, each in entries.items():
                if key not in target or target[key] is not each:
                    target[key] = each
        elif is_record(saved):
            old_attributes = attributes(target)
            for name, each in attributes(saved).items():
                # Also in a frozen dataclass.
                object.__setattr__(target, name, self.restore(old_attributes.get(name), each))
        elif not self._overwrite(target, saved):
            return saved
        return target

    def _mirror(self, current: Any, saved: Any) -> None:
        """`saved` stays, since an optimizer may have been restored with its parameters."""
        ours, theirs = current.state_dict(), saved.state_dict()
        for name in ours.keys() & theirs.keys():
            self._overwrite(ours[name], theirs[name])

    def _overwrite(self, current: Any, saved: Any) -> bool:
        if is_a(current, "torch.Tensor"):
            if describe(current) != describe(saved) or _storage(current) in self.storages | {0}:
                return False
            self.storages.add(_storage(current))
            current.detach().copy_(saved)
        elif is_a(current, "numpy.ndarray"):
            if (current.shape, current.dtype) != (saved.shape, saved.dtype) or not current.flags.writeable:
                return False
            current[...] = saved
        elif isinstance(current, bytearray):
            current[:] = saved
        elif isinstance(current, set):
            current.clear()
            current.update(saved)
        elif isinstance(current, random.Random):
            current.setstate(saved.getstate())
        elif is_a(current, "torch.Generator") or is_a(current, "numpy.random.RandomState"):
            current.set_state(saved.get_state())
        elif is_a(current, "numpy.random.Generator"):
            current.bit_generator.state = saved.bit_generator.state
        else:
            return False
        return True
