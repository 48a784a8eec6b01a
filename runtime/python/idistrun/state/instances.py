"""Finds objects that the program has not handed over, such as the DDP wrapper that a framework made around a model."""

from __future__ import annotations

import gc
import sys
from typing import Any


def instances_of(name: str) -> list[Any]:
    module, _, attribute = name.rpartition(".")
    if module not in sys.modules:
        return []
    kind = getattr(sys.modules[module], attribute)
    # isinstance would ask each object for its __class__, which wakes lazy modules.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
