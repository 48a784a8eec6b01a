"""All that decides a rank's next random numbers and the order of its data: its default generators, those of its
loaders and samplers, the samplers' epochs, and which loaders have persistent workers running."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from idistrun._generators import read_generators, restore_generators

Loaders = Mapping[str, Any]  # by names that hold in the next run too
Draws = dict[str, Any]  # in types that torch.load takes with weights_only

_PARTS = ("base_dataloader", "batch_sampler", "sampler", "_sampler", "dataset")


def read_draws(loaders: Loaders) -> Draws:
    own = {path: state for path, owner, name in _attributes(loaders) if (state := _read(owner, name)) is not None}
    running = [name for name, loader in loaders.items() if getattr(_base(loader), "_iterator", None) is not None]
    return {**read_generators(), "loaders": own, "running": running}


def restore_draws(loaders: Loaders, draws: Draws | None, workers: bool = True) -> None:
    if not draws:
        return
    if workers:
        _restore_workers(loaders, draws["running"])
    for path, owner, name in _attributes(loaders):
        if path in draws["loaders"]:
            _restore(owner, name, draws["loaders"][path])
    restore_generators(draws)


def _base(loader: Any) -> Any:
    """Accelerate wraps the DataLoader."""
    return getattr(loader, "base_dataloader", loader)


def _restore_workers(loaders: Loaders, running: list[str]) -> None:
    """A loader draws its workers' seed when it starts them, which it does only once if they are persistent."""
    for name, loader in loaders.items():
        if getattr(base := _base(loader), "persistent_workers", False):
            if name not in running:
                base._iterator = None
            elif base._iterator is None:
                iter(base)


def _attributes(owners: Loaders, above: tuple[object, ...] = ()) -> Iterator[tuple[str, Any, str]]:
    for path, owner in owners.items():
        if all(owner is not each for each in above):
            attributes = dict(getattr(owner, "__dict__", {}))
            yield from ((f"{path}.{name}", owner, name) for name in attributes)
            parts = {f"{path}.{name}": attributes[name] for name in _PARTS if name in attributes}
            yield from _attributes(parts, (*above, owner))


def _bits(value: Any) -> Any:
    """What holds the state of either kind of NumPy's generators."""
    return getattr(value, "_bit_generator", None) if type(value).__module__.startswith("numpy.random") else None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _read(owner: Any, name: str) -> Any:
    value = vars(owner)[name]
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if type(value) is random.Random:
        return value.getstate()
    if bits := _bits(value):
        return _plain(bits.state)
    return value if name == "epoch" and type(value) is int else None


def _restore(owner: Any, name: str, state: Any) -> None:
    value = vars(owner)[name]
    if isinstance(value, torch.Generator):
        value.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif type(value) is random.Random:
        value.setstate(state)
    elif bits := _bits(value):
        bits.state = state
    elif name == "epoch":
        owner.epoch = state
