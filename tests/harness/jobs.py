"""Shorthands for jobs whose workers are shell scripts."""

import contextlib
import json
import re
from pathlib import Path

from .sandbox import IDISTRUN, ROOT

WORKERS = ROOT / "tests" / "e2e" / "workers"
SAMPLES = ROOT / "tests" / "samples"

# Shell text: a worker that goes on once the test has made the file `go`.
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


def sh(script):
    return ["sh", "-c", script]


def start_job(nodes, *arguments, **options):
    """Starts one command line on each node. They meet on the first."""
    meeting = ["--nnodes", len(nodes), "--master-addr", nodes[0].name]
    return [node.start(IDISTRUN, *meeting, *arguments, **options) for node in nodes]


def wait_all(launchers, code=0):
    return [launcher.wait(code) for launcher in launchers]


def lines_of(launchers):
    return sorted(line for launcher in launchers for line in launcher.out.splitlines())


def verdict_of(*launchers):
    """The report that ends stderr, which must be the same on every node."""
    verdicts = {launcher.err[launcher.err.rindex("idistrun: root cause:") :] for launcher in launchers}
    assert len(verdicts) == 1, verdicts
    return verdicts.pop()


def pid_of(launcher, label):
    """Waits for a worker to print `LABEL PID`."""
    return int(launcher.wait_for(rf"^{re.escape(label)} (\d+)$")[0])


def agent_of(launcher):
    return int(Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()[-1])


def state_buffers(launcher):
    """The agent's descriptors of memory that holds state."""
    found = []
    for link in Path(f"/proc/{agent_of(launcher)}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [link] * ("idistrun-state" in str(link.readlink()))
    return found


def status_of(pid, field):
    return re.search(rf"^{field}:\s*(\S+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)[1]


def is_stopped(pid):
    """A shell whose group is stopped in the middle of its vfork shows D, since it waits for the stopped child."""
    state = status_of(pid, "State")
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split() if state == "D" else []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return state == "T" or any(status_of(child, "State") == "T" for child in children)
    return False


def read_events(path, name=None):
    text = path.read_text() if path.exists() else ""
    events = [json.loads(line) for line in text.split("\n")[:-1]]
    return [event for event in events if name in (None, event["event"])]
