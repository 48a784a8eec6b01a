"""One state's connection to the agent, whose side of it launcher/state/keeper.hpp describes."""

from __future__ import annotations

import json
import mmap
import os
import socket
from typing import Any

from idistrun import _agent
from idistrun.state.errors import RankLostError, StateError

GREETING = b"K"
SHARED_PART = -1


class Keeper:
    def __init__(self, program: str, key: str | None) -> None:
        """Raises OSError if there is no agent."""
        self.connection = _agent.call()
        self.connection.settimeout(None)
        self.connection.sendall(GREETING)
        self.buffers: dict[int, mmap.mmap] = {}  # by the agent's numbers
        self.next = {"own": 0, "shared": 0}
        self.is_interrupted = False
        self.facts = self._ask(do="open", program=program, **({} if key is None else {"key": key}))[0]

    def read(self, part: int) -> mmap.mmap:
        answer, descriptors = self._ask(do="read", part=part)
        return _map(descriptors, answer["size"], mmap.ACCESS_COPY)

    def reserve(self, part: str, size: int) -> mmap.mmap:
        """Where to write the next commit's "own" or "shared" part."""
        self._catch_up()
        if self.next[part] not in self.buffers or len(self.buffers[self.next[part]]) < size:
            answer, descriptors = self._ask(do="reserve", shared=part == "shared", size=size)
            self.buffers[answer["buffer"]] = _map(descriptors, answer["capacity"], mmap.ACCESS_WRITE)
            self.next[part] = answer["buffer"]
        return self.buffers[self.next[part]]

    def commit(self, step: int, own_size: int, shared_size: int, fingerprint: int, error: str = "") -> bool:
        """Waits for all ranks. The commit has not counted if their fingerprints differ, and then this returns False."""
        used, self.next = self.next, {"own": 0, "shared": 0}
        sizes = {"own_size": own_size, "shared_size": shared_size}
        try:
            answer = self._ask(do="commit", step=step, **sizes, fingerprint=fingerprint, error=error)[0]
            self.next = {part: answer[part] for part in used}
        finally:
            live = {*used.values(), *self.next.values()}
            self.buffers = {number: each for number, each in self.buffers.items() if number in live}
        return not answer["differs"]

    def _catch_up(self) -> None:
        """A signal's handler may have raised while an answer was due."""
        if self.is_interrupted:
            for descriptor in self._receive()[1]:
                os.close(descriptor)

    def _ask(self, **request: object) -> tuple[Any, list[int]]:
        self._catch_up()
        try:
            self.connection.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
        except ConnectionError as error:
            raise RankLostError("the launcher has ended this generation") from error
        self.is_interrupted = True
        answer, descriptors = self._receive()
        if "error" in answer:
            raise (RankLostError if answer.get("rank_lost") else StateError)(answer["error"])
        return answer, descriptors

    def _receive(self) -> tuple[Any, list[int]]:
        line, descriptors = b"", []
        while not line.endswith(b"\n"):
            more, attached, _, _ = socket.recv_fds(self.connection, 1 << 16, 1)
            if not more:
                raise RankLostError("the launcher has ended this generation")
            line += more
            descriptors += attached
        self.is_interrupted = False
        return json.loads(line), descriptors


def _map(descriptors: list[int], size: int, access: int) -> mmap.mmap:
    if not descriptors:
        raise StateError("this process has too many open files to take the state's memory; raise ulimit -n")
    try:
        memory = mmap.mmap(descriptors[0], size, access=access)
    finally:
        os.close(descriptors[0])
    # A DataLoader's processes would keep it in use after the agent has let it go.
    memory.madvise(mmap.MADV_DONTFORK)
    return memory
