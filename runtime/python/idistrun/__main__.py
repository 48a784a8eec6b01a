"""`python -m idistrun` becomes the launcher, which then runs scripts with this Python."""

import os
import signal
import sys

from idistrun._binary import find_launcher

if __name__ == "__main__":
    try:
        launcher = find_launcher()
    except FileNotFoundError as error:
        print(f"idistrun: {error}", file=sys.stderr)
        sys.exit(127)
    # Python has set these to be ignored, which the workers would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(launcher, ["idistrun", *sys.argv[1:]], {"PYTHON_EXEC": sys.executable, **os.environ})
