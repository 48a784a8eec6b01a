"""Writes down all that a worker can see of its launch, and then says something on each stream."""

import json
import os
import sys

seen = {
    "argv": sys.argv[1:],
    "environment": dict(os.environ),
    "cwd": os.getcwd(),
    "leader": os.getsid(0) == os.getpid(),
}
with open(f"seen-{os.environ['RANK']}.json", "w") as file:
    json.dump(seen | {"unbuffered": sys.stdout.write_through}, file)
for stream, name in (sys.stdout, "out"), (sys.stderr, "err"):
    stream.write(f"report {name} loss {os.environ['RANK']}\nreport {name} other,text\n")
