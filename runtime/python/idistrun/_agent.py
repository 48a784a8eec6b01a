"""Calls the agent: the nearest ancestor of this process that listens as runtime/base/progress_page.hpp says."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

ANSWER_SECONDS = 2


def is_launcher() -> bool:
    return "IDIST_GENERATION" in os.environ


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid > 0:
        yield pid
        with open(f"/proc/{pid}/stat", "rb") as stat:
            pid = int(stat.read().rpartition(b")")[2].split()[1])


def call() -> socket.socket:
    """The first byte that is sent says what for. Raises OSError if there is no agent."""
    namespace = os.readlink("/proc/self/ns/pid")
    for pid in _ancestors():
        connection = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            connection.settimeout(ANSWER_SECONDS)
            connection.connect(f"\0idistrun/agent/{namespace}/{pid}")
            peer = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if peer[:2] == (pid, os.geteuid()):
                return connection
        connection.close()
    raise ConnectionError("this process has no idistrun above it")
