"""DTensors, as FSDP2 has them. Each rank commits its own shards. With other ranks, they are cut anew."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from idistrun.state.errors import StateError
from idistrun.state.instances import instances_of

Box = tuple[range, ...]  # a range of each dimension


class Mesh(NamedTuple):
    names: tuple[str, ...] | None
    shape: tuple[int, ...]
    ranks: tuple[int, ...]


class Sharding(NamedTuple):
    mesh: Mesh
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@cache
def _describe(mesh: Any) -> Mesh:
    return Mesh(mesh.mesh_dim_names, tuple(mesh.mesh.shape), tuple(mesh.mesh.flatten().tolist()))


def split(tensor: Any) -> tuple[Sharding | None, torch.Tensor]:
    module = sys.modules.get("torch.distributed.tensor")
    if not module or not isinstance(tensor, module.DTensor):
        return None, tensor
    sharding = Sharding(_describe(tensor.device_mesh), tensor.placements, tuple(tensor.shape), tensor.stride())
    local = tensor.detach().to_local()
    return sharding, local.wait() if hasattr(local, "wait") else local


def _box(sharding: Sharding, mesh_shape: tuple[int, ...], coordinate: tuple[int, ...]) -> Box:
    """As torch.chunk cuts."""
    box = [range(size) for size in sharding.shape]
    for placement, count, index in zip(sharding.placements, mesh_shape, coordinate):
        if type(placement).__name__ == "Shard":
            chunk = -(-len(box[placement.dim]) // count)
            box[placement.dim] = box[placement.dim][index * chunk : (index + 1) * chunk]
        elif not placement.is_replicate():
            raise StateError(f"a DTensor with the placement {placement!r} needs the ranks that committed it")
    return tuple(box)


@cache
def _holders(sharding: Sharding) -> dict[Box, int]:
    coordinates = itertools.product(*map(range, sharding.mesh.shape))
    return {_box(sharding, sharding.mesh.shape, each): rank for each, rank in zip(coordinates, sharding.mesh.ranks)}


def _within(box: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(each.start - whole.start, each.stop - whole.start) for each, whole in zip(box, outer))


class Meshes:
    """A new optimizer has no state yet whose mesh could be asked, so the mesh is sought among this process's."""

    def __init__(self, is_same_world: bool) -> None:
        self.is_same_world = is_same_world
        self.known: dict[Mesh, Any] | None = None

    def _find(self, saved: Mesh) -> Any:
        if self.known is None:
            meshes = instances_of("torch.distributed.device_mesh.DeviceMesh")
            self.known = {_describe(mesh): mesh for mesh in meshes if mesh.get_coordinate() is not None}
        if self.is_same_world and saved in self.known:
            return self.known[saved]
        alike = [
            mesh for key, mesh in self.known.items() if (key.names, len(key.shape)) == (saved.names, len(saved.shape))
        ]
        if len(alike) != 1:
            raise StateError(
                f"the commit has DTensors on a mesh of shape {saved.shape} with the names {saved.names}, and this "
                f"process has {len(alike)} such meshes; shard the model before State(), on one mesh with those names"
            )
        return alike[0]

    def join(self, sharding: Sharding, own: torch.Tensor, shard_of: Callable[[int], torch.Tensor]) -> torch.Tensor:
        mesh = self._find(sharding.mesh)
        if self.is_same_world and _describe(mesh) == sharding.mesh:
            local = own.to(mesh.device_type, copy=True)
        else:
            wanted = _box(sharding, tuple(mesh.shape), tuple(mesh.get_coordinate()))
            local = torch.empty(list(map(len, wanted)), dtype=own.dtype, device=mesh.device_type)
            for held, rank in _holders(sharding).items():
                both = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(wanted, held))
                if all(both):
                    local[_within(both, wanted)] = shard_of(rank)[_within(both, held)]
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(
            local, mesh, sharding.placements, shape=torch.Size(sharding.shape), stride=sharding.stride
        )
