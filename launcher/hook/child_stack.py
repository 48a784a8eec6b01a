"""Lets the agent ask a worker's child, such as one of a DataLoader, for its stack."""

import os


def offer(descriptor: int, signal: int) -> None:
    """The child gets a pipe with the number that its parent's connection has. The agent opens that through /proc."""
    opened: list[int] = []
    try:
        import faulthandler
        import fcntl

        opened += os.pipe()
        # For reading too, so that a write neither waits nor raises SIGPIPE.
        opened.append(os.open(f"/proc/self/fd/{opened[0]}", os.O_RDWR | os.O_NONBLOCK))
        opened.append(fcntl.fcntl(opened[-1], fcntl.F_DUPFD_CLOEXEC, descriptor))
        if opened[-1] == descriptor:
            faulthandler.register(signal, opened.pop(), all_threads=False)
    except (ImportError, OSError, RuntimeError, ValueError):
        pass
    for each in opened:
        os.close(each)
