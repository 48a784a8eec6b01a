"""The two requests of PyTorch's TCPStore with which ranks that have no process group agree on a stop."""

from __future__ import annotations

import os
import socket
import struct

VALIDATION = b"\x00\xce\xf7\x85\x3c"
COMPARE_SET, ADD = b"\x02", b"\x04"
NUMBER = struct.Struct("q")


def _blobs(*texts: str) -> bytes:
    return b"".join(NUMBER.pack(len(text)) + text.encode() for text in texts)


class Store:
    """Every call raises OSError if the launcher's store is gone."""

    def __init__(self) -> None:
        self.connection = socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), None)
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection.sendall(VALIDATION)

    def add(self, key: str, amount: int) -> int:
        self.connection.sendall(ADD + _blobs(key) + NUMBER.pack(amount))
        return self._read_number()

    def compare_set(self, key: str, expected: str, desired: str) -> str:
        """Returns the value that the key has afterwards."""
        self.connection.sendall(COMPARE_SET + _blobs(key, expected, desired))
        return self._read(self._read_number()).decode()

    def _read_number(self) -> int:
        return int(NUMBER.unpack(self._read(NUMBER.size))[0])

    def _read(self, size: int) -> bytes:
        received = b""
        while len(received) < size:
            if not (more := self.connection.recv(size - len(received))):
                raise ConnectionError("the launcher's store has closed")
            received += more
        return received
