"""Ways to keep a process from running that no SIGCONT undoes."""

import contextlib
import ctypes
import fcntl
import os
import signal

import pytest

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207


@contextlib.contextmanager
def held(pid):
    """As a debugger holds it."""
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    if ptrace(PTRACE_SEIZE, pid, None, None) != 0:
        pytest.skip(f"cannot trace a process: {os.strerror(ctypes.get_errno())}")
    try:
        ptrace(PTRACE_INTERRUPT, pid, None, None)
        os.waitpid(pid, 0)
        yield
    finally:
        ptrace(PTRACE_DETACH, pid, None, None)


@contextlib.contextmanager
def stalled(path):
    """Whoever opens or executes the file waits, as for a slow file server. Yields a test for whether somebody does."""
    with path.open() as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which ends nothing, unlike the default
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK
