"""A job for --preload, whose workers say whether they were forked or started fresh."""

from .jobs import lines_of
from .sandbox import IDISTRUN

PRELOAD = [IDISTRUN, "--preload", "helper"]
REFUSAL = "idistrun: starting workers without --preload: "

HELPER = "import os\nPID = os.getpid()\n"
SAY = """
    import os, helper
    def say(word):
        print(f"{word}{os.environ['RANK']}", os.getpid())
    def wait_for(name):
        import time
        while not os.path.exists(name): time.sleep(0.02)
    generation = int(os.environ["IDIST_GENERATION"])
    say("fresh" if helper.PID == os.getpid() else "forked")
"""


def write_job(sandbox, script="", helper=""):
    sandbox.write("helper.py", HELPER + helper)
    path = sandbox.write("train.py", SAY)
    path.write_text(path.read_text() + sandbox.write("rest", script).read_text())
    return path.name


def kinds(*launchers):
    return sorted(line.split()[0] for line in lines_of(launchers))


def install(sandbox, **sources):
    """Writes modules that count as installed, and returns the variables with which Python finds them."""
    for name, source in sources.items():
        sandbox.write(f"site-packages/{name}.py", source)
    return {"PYTHONPATH": sandbox.folder / "site-packages"}
