# Becomes the fork server, if this Python will read our sitecustomize. One that did not would run the script instead.
# It keeps to what Python 2 can parse. The arguments are the archive, and then those of the server's Python.
import posix
import sys

archive = sys.argv[1]
reason = ""
if sys.hexversion < 0x03080000 or sys.implementation.name != "cpython":
    reason = sys.executable + " is not CPython 3.8 or later"
elif posix.getppid() != int(archive.split("/")[2]):
    reason = "a wrapper stands between the launcher and Python; use Python itself"
elif sys.flags.ignore_environment or archive.encode() not in posix.environ.get(b"PYTHONPATH", b"").split(b":"):
    reason = sys.executable + " ignores PYTHONPATH"
elif not posix.access(archive, posix.R_OK):
    reason = "Python cannot read " + archive
if reason:
    posix.write(3, ("N" + reason).encode())
    posix._exit(0)

# As they were before Python coerced the locale.
with open("/proc/self/environ", "rb") as file:
    variables = dict(entry.split(b"=", 1) for entry in file.read().split(b"\0") if entry.find(b"=") > 0)
del sys.argv[0]
sys.argv[0] = sys.executable
posix.execve(sys.executable, sys.argv, variables)
