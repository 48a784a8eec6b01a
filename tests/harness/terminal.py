"""A real terminal, with a command in its foreground."""

import codecs
import contextlib
import fcntl
import os
import re
import struct
import termios
import threading

from .process import TIMEOUT


class Terminal:
    def __init__(self, sandbox, *argv, env=None, columns=80):
        self._master, slave = os.openpty()
        self.resize(24, columns)
        self.raw = ""
        self._closed = False
        self._changed = threading.Condition()
        # setsid would have to fork, so a shell takes the terminal by opening it.
        claim = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(slave)]
        variables = {"TERM": "xterm"} | (env or {})
        self.process = sandbox.start(*claim, *argv, stdin=slave, stdout=slave, stderr=slave, env=variables)
        os.close(slave)
        threading.Thread(target=self._collect, daemon=True).start()

    def _collect(self):
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with contextlib.suppress(OSError):
            while chunk := os.read(self._master, 65536):
                with self._changed:
                    self.raw += decoder.decode(chunk)
                    self._changed.notify_all()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def resize(self, rows, columns):
        self.rows, self.columns = rows, columns
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def wait_for(self, pattern, count=1):
        with self._changed:
            self._changed.wait_for(lambda: len(re.findall(pattern, self.raw)) >= count or self._closed, TIMEOUT)
            found = re.findall(pattern, self.raw)
        assert len(found) >= count, f"expected {count} of {pattern!r} in {self.raw!r}"
        return found

    def wait(self, code=0):
        self.process.wait(None)
        with self._changed:
            assert self._changed.wait_for(lambda: self._closed, TIMEOUT), self.raw
        assert self.process.code == code and "Sanitizer" not in self.raw, (self.process.code, self.raw)
        return self

    def screen(self):
        """The lines that a terminal emulator has in the end, with those that have scrolled off."""
        import pyte

        screen = pyte.HistoryScreen(self.columns, self.rows, history=100_000)
        pyte.Stream(screen).feed(self.raw)
        earlier = ["".join(line[x].data for x in range(self.columns)) for line in screen.history.top]
        return "\n".join(line.rstrip() for line in earlier + screen.display).rstrip().split("\n")
