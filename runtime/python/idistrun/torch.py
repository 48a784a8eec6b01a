"""Adds the backend "shm" to torch.distributed: shared memory within a node, and TCP between nodes.

    import idistrun.torch
    torch.distributed.init_process_group("shm")

Its first use compiles it. `python -m idistrun.torch` does that ahead of time.
"""

from __future__ import annotations

import os
import socket
from typing import Any

import torch
import torch.distributed as dist

from idistrun import _native

__all__ = ["is_in_shared_memory", "move_to_shared_memory"]


def move_to_shared_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Moves a CPU tensor, with all its views, to where "shm" reduces it with no copy. Returns the tensor."""
    _native.load().move_in(tensor)
    return tensor


def is_in_shared_memory(tensor: torch.Tensor) -> bool:
    """Whether move_to_shared_memory() has moved it. Tensor.share_memory_() is another thing."""
    return bool(_native.load().holds(tensor))


def _create(group: Any, _options: object) -> Any:
    native = _native.load()
    store = dist.PrefixStore("members/", group.store)
    interfaces = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    return native.connect(
        dist.ProcessGroupGloo(store, group.group_rank, group.group_size, group.timeout),
        group.global_ranks_in_group or list(range(group.group_size)),
        interfaces,
        "" if interfaces else socket.gethostname(),
        group.timeout,
    )


dist.Backend.register_backend("shm", _create, extended_api=True, devices=["cpu"])

if __name__ == "__main__":
    print(_native.load().__file__)
