"""What each worker of launch() runs."""

from __future__ import annotations

import os
import pickle
import traceback
from contextlib import suppress

from idistrun import _agent, _call, _channel, _page

GREETING = b"C"  # as in launcher/tunnel/visitor.hpp


def main() -> None:
    with _agent.call() as caller:
        caller.settimeout(None)
        caller.sendall(GREETING)
        hello = [os.environ[name] for name in ("IDIST_GENERATION", "RANK")]
        _channel.send(caller, _channel.HELLO, " ".join(hello).encode())
        pack, pid = pickle.dumps, os.getpid()
        try:
            function, args, pack = _call.unpack_call(_channel.receive(caller)[1])  # type: ignore[assignment]
            try:
                result = function(*args)
            finally:
                _page.end_watch()
            _channel.send(caller, _channel.RESULT, pack(result))
        except Exception as error:
            packed = None
            with suppress(Exception):
                packed = pack(error)
            if os.getpid() == pid:
                with suppress(OSError):
                    _channel.send(caller, _channel.FAILURE, pickle.dumps((traceback.format_exc(), packed)))
                    caller.recv(1)
            raise
        # Until the caller has it all, since the job may end with this process.
        caller.recv(1)
