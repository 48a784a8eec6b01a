"""Where a rank is in its data and in its random numbers. Lightning and ignite save neither, and a run that they resume
within an epoch would see that epoch's first batches again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from idistrun._heartbeat import heartbeat
from idistrun.callbacks._draws import Draws, Loaders, read_draws, restore_draws

VERSION = 1


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class Position:
    """A DataLoader draws its order when its iterator is made, or else at the first batch."""

    def __init__(self, loaders: Callable[[], Loaders]) -> None:
        self.loaders = loaders
        self.before_iterator: Draws | None = None
        self.before_batches: Draws | None = None
        self.now: Draws | None = None  # of the run that was saved
        self.batches = 0

    def read(self) -> Draws:
        return read_draws(self.loaders())

    def restore(self, draws: Draws | None, workers: bool = True) -> None:
        restore_draws(self.loaders(), draws, workers)

    def begin_pass(self, draws: Draws | None = None) -> None:
        self.before_iterator, self.before_batches, self.batches = draws or self.read(), None, 0

    def note_iterator(self) -> None:
        self.before_batches = self.read()

    def save(self, gather: bool) -> dict[str, Any]:
        """With `gather` it is collective, and any rank can load the result. Without, only this one can."""
        own = {name: value for name, value in vars(self).items() if name != "loaders"} | {"now": self.read()}
        ranks = [own] * rank_and_size()[1]
        if gather and len(ranks) > 1:
            dist.all_gather_object(ranks, own)
        return {"version": VERSION, "ranks": ranks}

    def load(self, saved: dict[str, Any]) -> None:
        if saved["version"] != VERSION:
            raise ValueError(f"a newer idistrun has saved this checkpoint, in version {saved['version']}; upgrade")
        ranks, (rank, size) = saved["ranks"], rank_and_size()
        self.before_iterator = self.before_batches = self.now = None
        # With other ranks the batches are others too, and copies of one rank's generators would draw the same.
        vars(self).update(ranks[rank] if len(ranks) == size else {"batches": ranks[0]["batches"]})

    def replay(self, make_iterator: Callable[[], Iterator[object]]) -> None:
        """Loads the batches that the saved run has had."""
        self.restore(self.before_iterator)
        self.before_iterator = self.read()
        iterator = make_iterator()
        self.restore(self.before_batches)
        # Else it was saved between two passes, before the iterator had drawn.
        is_begun = self.batches or self.before_batches
        for _ in range(self.batches):
            next(iterator, None)
            heartbeat()
        if is_begun:
            self.restore(self.now)
