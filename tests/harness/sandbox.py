"""Starts a test's processes in a clean environment, and finds whatever they leave behind."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import sys
import textwrap
import uuid
from pathlib import Path

from .process import Process, wait_until

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("IDIST_BUILD_DIR", ROOT / "build"))
BIN = BUILD / "bin"
TEST_BIN = BUILD / "test-bin"
IDISTRUN = BIN / "idistrun"
PYTHON = Path(sys.executable)
TORCHRUN = PYTHON.parent / "torchrun"


def free_port():
    """A port that is free now. A test that cannot risk losing it to another should use a cluster node."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment_of(entry):
    """The environment of a /proc entry. It reads as empty during an exec, which is waited out."""
    while not (environment := (entry / "environ").read_bytes()):
        fields = (entry / "stat").read_bytes().rpartition(b") ")[2].split()
        memory, code_start, start, end = (int(fields[number - 3]) for number in (23, 26, 50, 51))  # as in proc(5)
        if not memory or (code_start and start == end):
            break
    return environment


class Sandbox:
    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "tmp").mkdir(exist_ok=True)
        # Every descendant inherits the mark, whatever session or parent it ends up with.
        self._mark = uuid.uuid4().hex
        self._started = []
        self.environment = {
            "PATH": f"{PYTHON.parent}:{BIN}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder / "tmp"),
            "LANG": "C.UTF-8",
            "SANDBOX_MARK": self._mark,
            "TSAN_OPTIONS": "atexit_sleep_ms=0",
        } | {name: os.environ[name] for name in os.environ.get("IDIST_TEST_KEEP", "").split()}

    def write(self, name, text, mode=0o644):
        """Writes dedented text to a file in the working folder."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(mode)
        return path

    def start(self, *argv, env=None, **options):
        """`env` adds variables to the clean environment. Other options go to subprocess.Popen."""
        variables = self.environment | {name: str(value) for name, value in (env or {}).items()}
        process = Process(argv, env=variables, **{"cwd": self.folder} | options)
        self._started.append(process)
        return process

    def run(self, *argv, code=0, **options):
        return self.start(*argv, **options).wait(code)

    def save_output(self, folder):
        """Keeps each process's command and streams, and what the workers have saved of their flight recorders."""
        folder.mkdir(parents=True)
        for number, process in enumerate(self._started, 1):
            (folder / f"{number}.command").write_text(f"{shlex.join(process.argv)}\nreturned {process.code}\n")
            (folder / f"{number}.stdout").write_bytes(process.stdout)
            (folder / f"{number}.stderr").write_bytes(process.stderr)
        for file in self.folder.glob("recorder-*"):
            shutil.copy(file, folder)

    def processes(self):
        """The command line of each live process that descends from one started here, by pid."""
        found, seen = {}, set()
        # One that ends before its turn may have left a child that was not listed.
        while entries := set(Path("/proc").glob("[0-9]*")) - seen:
            seen |= entries
            for entry in entries:
                with contextlib.suppress(OSError):
                    if f"SANDBOX_MARK={self._mark}".encode() in environment_of(entry):
                        command = (entry / "cmdline").read_bytes()
                        found[int(entry.name)] = command.replace(b"\0", b" ").decode(errors="replace")
        return found

    def wait_until_empty(self):
        wait_until(lambda: not self.processes(), "every process has ended")

    def kill_all(self):
        while remaining := self.processes():
            for pid in remaining:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        leaked = self.processes()
        self.kill_all()
        for process in self._started:
            if process.popen.stdin:
                process.popen.stdin.close()
            process.popen.kill()
            process.popen.wait()
        assert not leaked, f"leaked processes: {leaked}"
