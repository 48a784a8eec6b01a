"""The bytes of a Python rank's parts, as docs/reference/state.md gives them. Tensors lie outside the pickle, so that
each is copied once, and so that those which all ranks have can lie in the part that a node's ranks share."""

from __future__ import annotations

import io
import mmap
import pickle
import struct
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from idistrun.state.errors import StateError
from idistrun.state.given import given_at
from idistrun.state.keeper import SHARED_PART

if TYPE_CHECKING:
    from idistrun.state.tensors import Packer

MAGIC, VERSION = b"idist-py", 1
HEADER = struct.Struct("<8sQQQ")  # MAGIC, VERSION, and the sizes of the two pickles: the index, and the values
ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def tensor_at(number: int) -> Any:
    """In a pickle, stands for a tensor of the index."""
    raise NotImplementedError("only Stored.values() can load this")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, packer: Packer | None, reduce: Callable[[Any], Any]) -> None:
        super().__init__(file, 5)
        self.packer, self.reduce = packer, reduce

    def reducer_override(self, value: Any) -> Any:
        if reduced := self.reduce(value):
            return reduced
        number = self.packer.add(value) if self.packer else None
        return NotImplemented if number is None else (tensor_at, (number,))


class Draft:
    """A commit that is ready to be copied. `replicas` are the addresses of the tensors that all ranks should have."""

    def __init__(self, outline: bytes, values: object, reduce: Callable[[Any], Any], replicas: set[int]) -> None:
        self.packer = None
        if "torch" in sys.modules:
            from idistrun.state.tensors import Packer

            self.packer = Packer(replicas)
        file = io.BytesIO()
        _Pickler(file, self.packer, reduce).dump(values)
        index = pickle.dumps((outline, self.packer.records if self.packer else []), 5)
        self.head = HEADER.pack(MAGIC, VERSION, len(index), file.tell()) + index + file.getvalue()
        self.own_size = aligned(len(self.head)) + (self.packer.own.size if self.packer else 0)
        self.shared_size = self.packer.shared.size if self.packer else 0

    def write_own(self, memory: mmap.mmap) -> None:
        memory[: len(self.head)] = self.head
        if self.packer:
            self.packer.own.write(memory, aligned(len(self.head)))

    def write_share(self, memory: mmap.mmap, local_rank: int, local_ranks: int) -> None:
        if self.packer:
            share = aligned(-(-self.shared_size // local_ranks))
            self.packer.shared.write(memory, 0, local_rank * share, (local_rank + 1) * share)

    def fingerprint(self) -> int:
        return self.packer.shared.checksum() if self.packer else 0


class OwnPart:
    def __init__(self, memory: mmap.mmap) -> None:
        magic, version, index_size, values_size = HEADER.unpack(memory[: HEADER.size].ljust(HEADER.size))
        if magic != MAGIC:
            raise StateError("the state that was kept is not that of a Python program; choose another --state-dir")
        if version != VERSION:
            raise StateError(f"the state that was kept has format version {version}; use the idistrun that made it")
        self.memory = memory
        outline, self.records = pickle.loads(memory[HEADER.size : HEADER.size + index_size])
        self.outline: dict[str, str] = pickle.loads(outline)
        self.values = slice(HEADER.size + index_size, HEADER.size + index_size + values_size)
        self.start = aligned(self.values.stop)  # of its tensors


class Stored:
    """A commit, as one rank sees it. It fetches a part when that is first needed."""

    def __init__(self, read: Callable[[int], mmap.mmap], rank: int, is_same_world: bool) -> None:
        self.read, self.is_same_world = read, is_same_world
        self.parts: dict[int, OwnPart] = {}
        self.shared_memory: mmap.mmap | None = None
        self.own = self.part_of(rank)

    def part_of(self, rank: int) -> OwnPart:
        if rank not in self.parts:
            self.parts[rank] = OwnPart(self.read(rank))
        return self.parts[rank]

    def shared(self) -> mmap.mmap:
        self.shared_memory = self.shared_memory or self.read(SHARED_PART)
        return self.shared_memory

    def values(self, take: Callable[[str], Any]) -> Any:
        load: Any = None
        if self.own.records:
            from idistrun.state.tensors import Unpacker

            load = Unpacker(self).load
        ours = {(__name__, "tensor_at"): load, (given_at.__module__, "given_at"): take}

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return ours.get((module, name)) or super().find_class(module, name)

        return Unpickler(io.BytesIO(self.own.memory[self.own.values])).load()
