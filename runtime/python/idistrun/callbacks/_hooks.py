"""Reaches the points of a framework's loop for which it calls no callback."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """On this one object, so that others of its class stay as they are."""
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """The wrapper gets the method, and then its arguments."""
    return replaced(owner, name, partial(wrapper, getattr(owner, name)))
