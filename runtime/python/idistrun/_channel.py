"""Messages between launch() and its ranks, over the connections that the launcher hands to it."""

from __future__ import annotations

import socket
import struct

HEADER = struct.Struct("!cQ")
# From launch(): what to call. From a rank: who it is, and then its result or its exception. launch() hangs up on those.
CALL, HELLO, RESULT, FAILURE = b"C", b"H", b"R", b"F"


def send(connection: socket.socket, kind: bytes, content: bytes) -> None:
    connection.sendall(HEADER.pack(kind, len(content)), socket.MSG_NOSIGNAL)
    connection.sendall(content, socket.MSG_NOSIGNAL)


def _read(connection: socket.socket, size: int) -> bytearray:
    content = bytearray(size)
    rest = memoryview(content)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the connection between idistrun.launch() and a rank has ended")
        rest = rest[count:]
    return content


def receive(connection: socket.socket) -> tuple[bytes, bytearray]:
    kind, size = HEADER.unpack(_read(connection, HEADER.size))
    return kind, _read(connection, size)
