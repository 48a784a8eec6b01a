"""Copies tensors into a commit's parts, and out of them."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
import zlib
from typing import Any, NamedTuple

import torch

from idistrun.state import shards
from idistrun.state.parts import OwnPart, Stored, aligned

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Record(NamedTuple):
    is_shared: bool
    offset: int
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    device: str  # its type
    is_parameter: bool
    requires_grad: bool
    sharding: shards.Sharding | None


def _bytes_of(dense: torch.Tensor) -> torch.Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _view(memory: mmap.mmap, offset: int, size: int) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Its strides stay if it has no gaps, since a fused optimizer needs those of the parameter."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride():
        return tensor
    return tensor.contiguous()


class Layout:
    """The tensors of one part, one after another."""

    def __init__(self) -> None:
        self.tensors: list[tuple[int, torch.Tensor]] = []
        self.offsets: dict[tuple[object, ...], int] = {}
        self.size = 0

    def place(self, tensor: torch.Tensor) -> int:
        # Tied weights are in a state_dict twice.
        key = tensor.device, tensor.data_ptr(), tensor.nbytes
        if tensor.nbytes and key not in self.offsets:
            self.offsets[key] = self.size
            self.tensors.append((self.size, tensor))
            self.size += aligned(tensor.nbytes)
        return self.offsets.get(key, 0)

    def write(self, memory: mmap.mmap, start: int, first: int = 0, end: int = sys.maxsize) -> None:
        """Only the bytes from `first` to `end` of the layout."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + start
        for offset, tensor in self.tensors:
            low, high = max(offset, first), min(offset + tensor.nbytes, end)
            if low < high and tensor.is_cpu:
                ctypes.memmove(address + low, tensor.data_ptr() + low - offset, high - low)
            elif low < high:
                _view(memory, start + low, high - low).copy_(_bytes_of(tensor)[low - offset : high - offset])

    def checksum(self) -> int:
        """Of all bytes, since ranks may differ in a few rows of an embedding. Sums are as fast as reading."""
        sums: dict[torch.device, list[torch.Tensor]] = {}
        for _, tensor in self.tensors:
            word = _WORDS[math.gcd(8, tensor.nbytes, tensor.storage_offset() * tensor.element_size())]
            sums.setdefault(tensor.device, []).append(_bytes_of(tensor).view(word).sum(dtype=word))
        offsets = [offset for offset, _ in self.tensors]
        return zlib.crc32(repr([offsets, [torch.stack(each).tolist() for each in sums.values()]]).encode())


class Packer:
    def __init__(self, replicas: set[int]) -> None:
        self.replicas = replicas
        self.own, self.shared = Layout(), Layout()
        self.records: list[Record] = []

    def add(self, value: Any) -> int | None:
        """Returns its number, or None for what is left to pickle, such as a sparse tensor."""
        if not isinstance(value, torch.Tensor):
            return None
        sharding, local = shards.split(value)
        is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
        if not is_plain or local.is_quantized or local.is_meta or local.is_nested:
            return None
        is_shared, local = local.data_ptr() in self.replicas, _dense(local)
        offset = (self.shared if is_shared else self.own).place(local)
        kind = str(local.dtype).removeprefix("torch."), tuple(local.shape), local.stride(), local.device.type
        is_parameter = isinstance(value, torch.nn.Parameter)
        self.records.append(Record(is_shared, offset, *kind, is_parameter, value.requires_grad, sharding))
        return len(self.records) - 1


class Unpacker:
    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.meshes = shards.Meshes(stored.is_same_world)
        self.sharded: dict[OwnPart, list[Record]] = {}
        self.ordinals = {id(record): ordinal for ordinal, record in enumerate(self._sharded_of(stored.own))}

    def load(self, number: int) -> torch.Tensor:
        """A copy, since the agent uses the memory again and an optimizer keeps the tensors that it is given."""
        record: Record = self.stored.own.records[number]
        tensor = self._peek(self.stored.own, record)
        if record.sharding:
            ordinal = self.ordinals[id(record)]
            tensor = self.meshes.join(record.sharding, tensor, lambda rank: self._shard_of(rank, ordinal))
        else:
            tensor = tensor.to(record.device, copy=True)
        if record.is_parameter:
            return torch.nn.Parameter(tensor, record.requires_grad)
        return tensor.requires_grad_(record.requires_grad)

    def _sharded_of(self, part: OwnPart) -> list[Record]:
        if part not in self.sharded:
            self.sharded[part] = [record for record in part.records if record.sharding]
        return self.sharded[part]

    def _shard_of(self, rank: int, ordinal: int) -> torch.Tensor:
        part = self.stored.part_of(rank)
        return self._peek(part, self._sharded_of(part)[ordinal])

    def _peek(self, part: OwnPart, record: Record) -> torch.Tensor:
        dtype = getattr(torch, record.dtype)
        if not (size := torch.Size(record.shape).numel() * dtype.itemsize):
            return torch.empty(record.shape, dtype=dtype, device="cpu")
        memory, start = (self.stored.shared(), 0) if record.is_shared else (part.memory, part.start)
        return _view(memory, start + record.offset, size).view(dtype).as_strided(record.shape, record.stride)
