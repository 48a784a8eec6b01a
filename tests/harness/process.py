"""A started command whose output can be waited for."""

import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

# Only a broken test waits this long, so it can be generous enough for a loaded machine.
TIMEOUT = float(os.environ.get("IDIST_TEST_TIMEOUT", 240))
GREETING = r".*\[Gloo\] Rank \d+ is connected to .*"  # on stdout, from torch 2.8


def without_greetings(text):
    return re.sub(rf"(?m)^{GREETING}\n", "", text) if "[Gloo]" in text else text


def wait_until(condition, what):
    """For states that announce themselves to nobody, such as a process being gone."""
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return result


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


class Process:
    def __init__(self, argv, *, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options):
        self.argv = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in argv]
        # A shell starts background jobs with INT and QUIT ignored, and that would be inherited.
        reset = ["env", "--default-signal"]
        self.popen = subprocess.Popen(
            reset + self.argv, stdin=stdin, stdout=stdout, stderr=stderr, bufsize=0, start_new_session=True, **options
        )
        self.pid = self.popen.pid
        self.stdout, self.stderr = bytearray(), bytearray()
        self._changed = threading.Condition()
        pipes = [pair for pair in [(self.popen.stdout, self.stdout), (self.popen.stderr, self.stderr)] if pair[0]]
        self._open_pipes = len(pipes)
        for pair in pipes:
            threading.Thread(target=self._collect, args=pair, daemon=True).start()

    def _collect(self, pipe, into):
        with pipe:
            while chunk := pipe.read(65536):
                with self._changed:
                    into += chunk
                    self._changed.notify_all()
        with self._changed:
            self._open_pipes -= 1
            self._changed.notify_all()

    @property
    def out(self):
        return without_greetings(self.stdout.decode(errors="replace"))

    @property
    def err(self):
        return self.stderr.decode(errors="replace")

    @property
    def err_without_reminders(self):
        """Whether the launcher says what it is waiting for depends on the machine's speed."""
        return re.sub(r"(?m)^idistrun: (waiting for ssh to .*|.*; giving up in \d+ s\n    .*)\n", "", self.err)

    @property
    def code(self):
        """The exit code, negative for a signal, or None while it runs."""
        return self.popen.poll()

    def __repr__(self):
        return f"{self.argv} -> {self.code}\n--- stdout\n{self.out[-6000:]}\n--- stderr\n{self.err[-6000:]}"

    def wait_for(self, pattern, count=1):
        """Waits until stdout and stderr hold `count` matches of a regular expression, and returns them all."""

        def matches():
            return re.findall(pattern, self.out + "\n" + self.err, re.MULTILINE)

        with self._changed:
            self._changed.wait_for(lambda: len(matches()) >= count or not self._open_pipes, TIMEOUT)
            assert len(matches()) >= count, f"expected {count} of {pattern!r} from {self}"
            return matches()

    def wait(self, code=0):
        """Waits for the exit and the end of output. Checks the exit code unless `code` is None."""
        try:
            self.popen.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running: {self}") from None
        with self._changed:
            assert self._changed.wait_for(lambda: not self._open_pipes, TIMEOUT), f"output still open: {self}"
        assert "Sanitizer" not in self.err and "runtime error:" not in self.err, self
        assert code is None or self.code == code, f"expected exit code {code} from {self}"
        return self

    def signal(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
