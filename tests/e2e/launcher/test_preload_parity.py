"""--preload: a forked worker is to its script, and to the launcher, what a fresh one is."""

import json
import os
import py_compile
import re
import shutil
import zipfile

import pytest
from harness import IDISTRUN, wait_until
from harness.jobs import WORKERS, pid_of, start_job, status_of, wait_all
from harness.preload import PRELOAD, kinds, write_job
from harness.terminal import Terminal

# What modules do when they are imported.
BUSY_HELPER = """
    import atexit, os, random, signal, sys
    PID = os.getpid()
    print("imported", os.environ["WORLD_SIZE"], os.environ["OMP_NUM_THREADS"], len(os.sched_getaffinity(0)))
    print("a warning", file=sys.stderr)
    table = open(__file__.rpartition("/")[0].removesuffix("/app.zip") + "/table", "rb", buffering=0)
    table.readline()
    copy_of_stdout = os.dup(1)
    os.environ["FROM_HELPER"] = "set"
    signal.signal(signal.SIGUSR2, lambda *_: None)
    atexit.register(print, "the helper's atexit")
    random.seed(7)
    draw = random.random
"""


@pytest.fixture
def probe(local):
    """Runs introspect.py on two ranks, and returns all that came of it."""
    script = (WORKERS / "introspect.py").read_text()
    for folder in "app", "":
        local.write(os.path.join(folder, "helper.py"), BUSY_HELPER)
        local.write(os.path.join(folder, "table"), "first\nsecond\nthird\n")
    for name in "app/train.py", "app/__main__.py":
        local.write(name, script)
    local.write("app/tool", "#!/usr/bin/env python3\n" + script, 0o755)
    local.write("site/sitecustomize.py", "import sys\nsys.runs = getattr(sys, 'runs', 0) + 1\n")
    (local.folder / "link.py").symlink_to("app/train.py")
    py_compile.compile(local.folder / "app/train.py", local.folder / "app/train.pyc")
    with zipfile.ZipFile(local.folder / "app.zip", "w") as archive:
        for name in "__main__.py", "helper.py":
            archive.write(local.folder / "app" / name, name)

    def run(preloads, arguments, env):
        shutil.rmtree(local.folder / "logs", ignore_errors=True)
        local.write("events", "")
        options = [*(PRELOAD if preloads else [IDISTRUN]), "--nproc-per-node", 2, "--log-dir", "logs", "-r", 3]
        with open(local.folder / "table") as stdin:
            job = local.run(*options, *arguments, env=env, stdin=stdin, code=None)
        assert [(local.folder / f"forked-{rank}").read_text() for rank in range(2)] == [str(preloads)] * 2, job
        files = [*local.folder.glob("unclosed-*"), *local.folder.glob("logs/*/*/*/*.log")]
        return {
            "code": job.code,
            "said": re.sub(r"pid \d+|logs/\S+", "", job.err),
            "seen": [json.loads((local.folder / f"seen-{rank}.json").read_text()) for rank in range(2)],
            **{(path.parent.name.removeprefix(local.folder.name), path.name): path.read_text() for path in files},
        }

    def compare(*arguments, **env):
        fresh, forked = run(False, arguments, env), run(True, arguments, env)
        assert forked == fresh
        return forked

    return compare


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        (["app/train.py", "", "a b\n", os.fsdecode(b"\xff"), "--rank=$local_rank"], {"PYTHONPATH": "site"}),
        (["--bind", "core", "--stdin", "all", "--legacy-local-rank", "link.py", "x"], {"LANG": "C"}),
        (["--no-inspect", "--virtual-local-rank", "app/train.pyc"], {"OMP_NUM_THREADS": 3, "PYTHONPATH": ""}),
        (["--pmi", "--stdin", 1, "-m", "app.train", "x"], {"RANK": 9}),
        (["app"], {}),
        (["--run-path", "app.zip"], {}),
        (["app/tool", "x"], {}),
        (["python", "-BX", "utf8", "-Wignore", "-c", "exec(open('app/train.py').read())", "$local_rank"], {}),
    ],
    ids=["file", "link", "compiled", "module", "folder", "zip", "executable", "python"],
)
def test_a_script_cannot_tell_that_it_was_forked(probe, arguments, env):
    result = probe(*arguments, **env)
    assert result["code"] == 0 and result["said"] == ""
    assert result["1", "stdout.log"].count("atexit") == 2 and result["1", "stderr.log"] == "a warning\n"
    assert result["", "unclosed-1"] == "flushed when the interpreter ends"
    assert [seen["helper"][1] for seen in result["seen"]] == ["second\n"] * 2


@pytest.mark.parametrize(
    ("ending", "code"),
    [("1 / 0", 1), ("sys.exit(42)", 42), ("signal.raise_signal(signal.SIGINT)", 130), ("ctypes.string_at(0)", 139)],
)
def test_a_forked_worker_ends_as_a_fresh_one_does(probe, ending, code):
    # Rank 1 waits until rank 0 is gone, so that no TERM cuts either short.
    wait = "import time\nwhile RANK == '1' and '\"exit\"' not in Path('events').read_text(): time.sleep(0.02)\n"
    result = probe("--events", "events", "app/train.py", ENDING=f"{wait}if RANK == '1': {ending}")
    assert result["code"] == code and "root cause: rank 1" in result["said"]


@pytest.mark.parametrize(
    ("helper", "script"),
    [
        # A frozen object holds the script's globals.
        ("", "file = open('out', 'w'); file.write('x'); json.JSONEncoder.mine = lambda: 0"),
        ("class Log:\n    file = open('out', 'w')", "helper.Log.file.write('x')"),
        ("", "class Last:\n    def __del__(self): os.write(out, b'x')\nlast = json.JSONEncoder.mine = Last()"),
        # As with a native destructor, no __del__ tells that it matters whether this is freed.
        ("", "import weakref\nlast = {1}\njson.JSONEncoder.mine = weakref.ref(last, write)"),
    ],
    ids=["script's file", "module's file", "__del__", "no finaliser"],
)
def test_objects_are_finalised_at_exit_although_the_preloaded_ones_are_frozen(local, helper, script):
    start = "import json\nout = os.open('out', os.O_WRONLY | os.O_CREAT)\n"
    start += "def write(_, write=os.write, out=out): write(out, b'x')\n"
    job = local.run(*PRELOAD, write_job(local, start + script, f"import json\n{helper}\n"))
    assert (kinds(job), job.err, (local.folder / "out").read_text()) == (["forked0"], "", "x")


def test_a_file_that_an_import_opens_for_writing_keeps_nothing_of_an_earlier_generation(local):
    helper = "out, log = open('out', 'w'), open('log', 'a')\nprint('head', file=out, flush=True)\n"
    script = "for file in helper.out, helper.log: print('short' if generation else 'a long line', file=file)\n"
    job = local.run(*PRELOAD, "--max-restarts", 1, write_job(local, script + "exit(generation == 0)", helper))
    assert kinds(job) == ["forked0"] * 2
    assert [(local.folder / name).read_text() for name in ("out", "log")] == ["head\nshort\n", "a long line\nshort\n"]


def test_an_imports_edit_of_the_arguments_and_a_second_wrapper_of_stdout_are_kept(local):
    local.write("helper.py", "import sys\nsys.argv.remove('--debug')\nclass Log: pass")
    local.write(
        "train.py",
        "import helper, sys\nhelper.Log.out = open(1, 'w', closefd=False)\nhelper.Log.out.write(str(sys.argv))",
    )
    job = local.run(*PRELOAD, "train.py", "--debug", "x")
    assert (job.out.strip(), job.err) == ("['train.py', 'x']", "")


def test_on_a_terminal_the_import_and_the_worker_see_one(local):
    script = write_job(local, "print(helper.TERMINAL, os.isatty(1), input('name? '))", "TERMINAL = os.isatty(2)\n")
    terminal = Terminal(local, *PRELOAD, script)
    terminal.wait_for(r"(?s)forked0.*name\? ")
    terminal.type("typed\n")
    terminal.wait_for("True True typed")
    terminal.wait()


def test_forked_workers_on_two_nodes_show_their_stacks(cluster):
    script = write_job(cluster, "wait_for('go')")
    nodes = cluster.add_nodes("n1", "n2")
    job = start_job(nodes, "--preload", "helper", script)
    for rank, launcher in enumerate(job):
        pid = pid_of(launcher, f"forked{rank}")
        wait_until(lambda pid=pid: status_of(pid, "State") == "S", "the worker sleeps")
    stacks = json.loads(nodes[0].run(IDISTRUN, "--stacks", "--json").out)["stacks"]
    assert sorted(rank for group in stacks for rank in group["ranks"]) == [0, 1]
    assert {tuple(frame["function"] for frame in group["frames"]) for group in stacks} == {("wait_for", "<module>")}
    cluster.write("go", "")
    wait_all(job)
