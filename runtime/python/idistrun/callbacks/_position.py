"""Where a rank is in its data and in its random numbers. Lightning and ignite save neither, and a run that they resume
within an epoch would see that epoch's first batches again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from idistrun._generators import read_generators, restore_generators
from idistrun._heartbeat import heartbeat

VERSION = 1


class Position:
    """A DataLoader draws its order when its iterator is made, or else at the first batch."""

    def __init__(self) -> None:
        self.before_iterator: dict[str, Any] | None = None
        self.before_batches: dict[str, Any] | None = None
        self.now: dict[str, Any] | None = None
        self.batches = 0

    def begin_pass(self) -> None:
        self.before_iterator, self.before_batches, self.batches = read_generators(), None, 0

    def note_iterator(self) -> None:
        self.before_batches = read_generators()

    def gather(self) -> dict[str, Any]:
        """Collective. For a checkpoint."""
        ranks: list[Any] = [{**vars(self), "now": read_generators()}]
        if dist.is_available() and dist.is_initialized():
            own, ranks = ranks[0], [None] * dist.get_world_size()
            dist.all_gather_object(ranks, own)
        return {"version": VERSION, "ranks": ranks}

    def load(self, saved: dict[str, Any], rank: int, world_size: int) -> None:
        if saved["version"] != VERSION:
            raise ValueError(f"a newer idistrun has saved this checkpoint, in version {saved['version']}; upgrade")
        ranks = saved["ranks"]
        # With other ranks the batches are others too, and copies of one rank's generators would draw the same.
        vars(self).update(ranks[rank] if len(ranks) == world_size else {"batches": ranks[0]["batches"]})

    def replay(self, make_iterator: Callable[[], Iterator[object]]) -> None:
        """Loads the batches that the saved run has had, as Hugging Face's Trainer does."""
        restore_generators(self.before_iterator)
        iterator = make_iterator()
        restore_generators(self.before_batches)
        for _ in range(self.batches):
            next(iterator, None)
            heartbeat()
        restore_generators(self.now)
