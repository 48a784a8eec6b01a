"""Writes down all by which a script might tell a forked worker from a fresh one, and then ends as it is told to."""

import atexit
import ctypes
import gc
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import helper

RANK = os.environ["RANK"]
# They are made up for each job.
UNSTEADY = ("MASTER_PORT", "PMI_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
UNSTEADY += tuple(name for name in os.environ if name.startswith("PMIX_SERVER_") or name.endswith("_backing_directory"))


def stream(file):
    facts = [file.name, file.mode, file.encoding, file.errors, file.line_buffering, file.write_through]
    return [*facts, file.seekable(), file.isatty(), type(file.buffer).__name__]


def parent_death_signal():
    number = ctypes.c_int()
    ctypes.CDLL(None).prctl(2, ctypes.byref(number))
    return number.value


status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
seen = {
    "argv": [sys.argv, getattr(sys, "orig_argv", [])[1:]],
    "path": [sys.path, sys.prefix, len(sys.meta_path), len(sys.path_hooks)],
    "flags": [str(sys.flags), sys.warnoptions, sys._xoptions],
    "main": [__name__, globals().get("__file__"), __package__, getattr(__spec__, "name", 0), type(__loader__).__name__],
    "stack": [frame[:3] for frame in traceback.extract_stack()],
    "variables": {name: name in UNSTEADY or value for name, value in os.environ.items()},
    "in /proc": f"\0RANK={RANK}\0" in "\0" + Path("/proc/self/environ").read_text(errors="replace"),
    "child's variables": subprocess.getoutput("echo $RANK $PYTHONPATH $IDIST_PADDING"),
    "streams": [stream(sys.stdin), stream(sys.stdout), stream(sys.stderr)],
    "input": sys.stdin.read(),
    "signals": [str(signal.getsignal(number)).split(" at ")[0] for number in signal.valid_signals()],
    "status": [status[field] for field in ("Name", "Umask", "SigBlk", "SigIgn", "SigCgt", "Cpus_allowed", "Threads")],
    "descriptors": sorted(os.readlink(fd).split(":")[0] for fd in list(Path("/proc/self/fd").iterdir()) if fd.exists()),
    "limit": resource.getrlimit(resource.RLIMIT_NOFILE),
    "leads": [os.getsid(0) == os.getpgrp() == os.getpid() == threading.main_thread().native_id],
    "parent": [Path(f"/proc/{os.getppid()}/comm").read_text(), parent_death_signal()],
    "collector": [gc.isenabled(), gc.get_threshold()],
    "customized": getattr(sys, "runs", 0),
    "helper": [helper.__file__, helper.table.readline().decode(), helper.draw()],
}
Path(f"seen-{RANK}.json").write_text(json.dumps(seen))
Path(f"forked-{RANK}").write_text(str(os.getpid() != helper.PID))
os.write(helper.copy_of_stdout, b"through a copy\n")

unclosed = open(f"unclosed-{RANK}", "w")  # noqa: SIM115
unclosed.write("flushed when the interpreter ends")
atexit.register(print, "the script's atexit")
threading.Thread(target=lambda: (threading.main_thread().join(), print("a thread outlives main"))).start()
exec(os.environ.get("ENDING", ""))
