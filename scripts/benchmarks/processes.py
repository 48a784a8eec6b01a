"""Programs that stay up while they are measured, and what /proc says of them."""

import os
import re
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

PIPE = subprocess.PIPE


class Running:
    """A program whose stdin is ours to write, and one of whose streams is ours to read."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process

    def read_line(self) -> str:
        stream = self.process.stdout or self.process.stderr
        assert stream
        if line := stream.readline():
            return str(line, "utf-8").strip()
        raise RuntimeError(f"{self.process.args!r} ended early, with code {self.process.wait()}")

    def write_line(self, line: str = "") -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{line}\n".encode())

    def end_input(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def expect_success(self) -> None:
        if code := self.process.wait():
            raise RuntimeError(f"{self.process.args!r} returned {code}")

    def own_pids(self) -> list[int]:
        """It and its descendants, but for the benchmarks' workers and theirs."""
        pids = [self.process.pid]
        for pid in pids:
            children = " ".join(text_of(task / "children") for task in tasks_of(pid)).split()
            pids += [int(n) for n in children if text_of(Path(f"/proc/{n}/comm")) not in ("", "sh", "sleep", "cat")]
        return pids

    def megabytes(self, field: str, file: str = "status") -> float:
        """The sum of a field of /proc/PID/FILE."""
        texts = [text_of(Path(f"/proc/{pid}/{file}")) for pid in self.own_pids()]
        return sum(int(n) for text in texts for n in re.findall(rf"^{field}:\s*(\d+)", text, re.M)) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        """Of the threads that are alive."""
        texts = [text_of(task / "schedstat") for pid in self.own_pids() for task in tasks_of(pid)]
        return sum(int(text.split()[0]) for text in texts if text) / 1e9

    def descriptors(self) -> int:
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in self.own_pids())


def tasks_of(pid: int) -> list[Path]:
    return list(Path(f"/proc/{pid}/task").glob("*"))


def text_of(file: Path) -> str:
    """Empty if its process has ended."""
    try:
        return file.read_text().strip()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(command: Sequence[str], stdout: int = PIPE, stderr: int | None = None) -> Iterator[Running]:
    with subprocess.Popen(command, stdin=PIPE, stdout=stdout, stderr=stderr, bufsize=0) as process:
        try:
            yield Running(process)
        finally:
            process.terminate()
