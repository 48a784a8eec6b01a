"""--preload: a forked worker is to its script, and to the launcher, what a fresh one is."""

import json
import os
import py_compile
import re
import shutil
import signal
import tempfile
import zipfile
from pathlib import Path

import pytest
from harness import IDISTRUN, wait_until
from harness.jobs import WORKERS, agent_of, lines_of, pid_of, read_events, start_job, status_of, verdict_of, wait_all
from harness.terminal import Terminal

PRELOAD = [IDISTRUN, "--preload", "helper"]
REFUSAL = "idistrun: starting workers without --preload: "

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


def server_of(launcher):
    return int(launcher.wait_for(r"the fork server is pid (\d+)")[0])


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


@pytest.mark.parametrize(
    ("helper", "reason"),
    [
        ("import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()", "a thread running"),
        ("import subprocess\nchild = subprocess.Popen(['sleep', '1000'])", "leaves a child process"),
        ("import socket\nline = socket.socket()", r"importing helper leaves socket:\[\d+\] open"),
        ("file = open('data', 'w+')", "data open for both reading and writing"),
        ("import fcntl\nfile = open('data', 'w')\nfcntl.flock(file, fcntl.LOCK_SH)", "data locked"),
        ("import mmap\nshared = mmap.mmap(-1, 1)", "has made a lock or other shared memory"),
        ("import sys\nsys.modules['torch.cuda'] = sys.modules[__name__]\n_initialized = True", "initialised CUDA"),
        ("main = os.getenv('RANK', '0') == '0'", "helper uses RANK when it is imported"),
        ("'TORCHELASTIC_RESTART_COUNT' in os.environ", "helper uses TORCHELASTIC_RESTART_COUNT when"),
        ("variables = os.environ.copy()", "goes through all of os.environ"),
        ("[name for name, _ in os.environ.items()]", "goes through all of os.environ"),
        ("os.environ['MASTER_PORT'] = '1'", "helper uses MASTER_PORT when"),
        ("import sys\nsys.argv[1:]", "helper uses sys.argv when"),
        ("from sys import argv", "helper uses sys.argv when"),
        ("import sys\n'0' in sys.argv", "helper uses sys.argv when"),
        ("import sys\nsys.argv.append('x')", "helper uses sys.argv when"),
        ("if not os.path.exists('once'): open('once', 'w'); os.chdir('/')", "changes the working folder"),
        ("if not os.path.exists('once'): open('once', 'w'); print('x' * 70000)", "print more than 64 KiB"),
        ("if not os.path.exists('once'): open('once', 'w'); import absent", "cannot import helper: ModuleNotFound"),
        ("if not os.path.exists('once'): open('once', 'w'); os.abort()", r"server on .* was killed by SIGABRT"),
    ],
    ids=lambda text: re.sub(r"\W+", "-", text)[-20:],
)
def test_an_import_that_rules_out_forking_gets_one_line_and_fresh_workers(local, helper, reason):
    script = write_job(local, "exit(generation == 0 and os.environ['RANK'] == '1')", helper + "\n")
    job = local.run(
        *PRELOAD, "--no-keep-descendants", "--nproc-per-node", 2, "--max-restarts", 1, script, "$local_rank"
    )
    assert set(kinds(job)) == {"fresh0", "fresh1"}
    assert re.match(f"{REFUSAL}.*{reason}.*\nidistrun: restart 1 of 1", job.err) and job.err.count(REFUSAL) == 1


@pytest.mark.parametrize(
    ("command", "env", "reason"),
    [
        (["sh", "-c", "python train.py"], {}, "'sh' is not a Python program"),
        (["python", "-uE", "train.py"], {}, "Python's option -uE rules out a fork server"),
        (["train.py"], {"PYTHON_EXEC": "./wrapper"}, "./wrapper is a script"),
        (["train.py"], {"PYTHON_EXEC": "./shims/isolated"}, "ignores PYTHONPATH"),
        (["train.py"], {"PYTHON_EXEC": "./shims/parent"}, "a wrapper stands between the launcher and Python"),
    ],
)
def test_a_command_that_cannot_be_forked_runs_once_as_ever(local, command, env, reason):
    write_job(local, "open('runs', 'a').write('x')")
    for name, line in ("wrapper", "exec python"), ("shims/isolated", "exec python -E"), ("shims/parent", "python"):
        local.write(name, f'#!/bin/sh\n{line} "$@"\nexit $?\n', 0o755)
    job = local.run(*PRELOAD, *command, env=env)
    assert kinds(job) == ["fresh0"] and (local.folder / "runs").read_text() == "x"
    assert job.err.startswith(REFUSAL) and reason in job.err and job.err.count("\n") == 1


def drawn(local, helper, expression):
    """What `expression` gives on two ranks in two generations, with the kind of those workers and the first message."""
    script = f"""
        open(f"drawn-{{generation}}-{{os.environ['RANK']}}", "w").write(str(eval({expression!r}, vars(helper))))
        open(f"done-{{generation}}-{{os.environ['RANK']}}", "w")
        wait_for(f"done-{{generation}}-0")
        exit(generation == 0 and os.environ["RANK"] == "1")
    """
    job = local.run(*PRELOAD, "--nproc-per-node", 2, "--max-restarts", 1, write_job(local, script, helper + "\n"))
    values = [path.read_text() for path in sorted(local.folder.glob("drawn-*"))]
    return values, {kind[:-1] for kind in kinds(job)}, job.err.splitlines()[0]


@pytest.mark.parametrize(
    ("helper", "expression", "reason"),
    [
        ("import random\nx = random.random()", "x", "uses random without a seed"),
        ("import random\nx = random.random()\nrandom.seed(1)", "x", "uses random without a seed"),
        ("import random\nx = random.random()\nimport psutil", "x", "uses random without a seed"),
        ("import random\nx = random.Random().random()", "x", "uses a random.Random() without"),
        ("import copy, random\nown = copy.copy(random.Random())", "own.random()", "uses a random.Random() without"),
        ("import random, time\nrandom.seed(time.time_ns())", "random.random()", "helper (line 4) reads the clock"),
        ("from datetime import datetime\nx = datetime.now()", "x", "helper (line 4) reads the clock"),
        ("import random\nrandom.seed(PID)", "random.random()", "helper (line 2) uses its pid"),
        ("import multiprocessing\nx = multiprocessing.current_process().pid", "x", "helper (line 4) uses its pid"),
        ("import subprocess\nx = subprocess.getoutput('mktemp -u')", "x", "runs a command in helper (line 4)"),
        ("import random\nx = random.getstate()", "hash(x)", "uses random without a seed"),
        ("import numpy\nx = numpy.random.get_state()", "x[1][1]", "uses numpy.random without"),
        ("x = f'log.{os.getpid()}'", "x", "helper (line 3) uses its pid"),
        ("import uuid\nx = uuid.uuid4()", "x", "helper (line 4) draws random bytes"),
        ("import uuid\nx = uuid.uuid1()", "x", "helper (line 4) makes a UUID"),
        ("x = open('/dev/urandom', 'rb').read(8)", "x", "helper (line 3) draws random bytes"),
        ("import tempfile\nx = tempfile.mktemp()", "x", "helper (line 4) chooses a temporary name"),
        ("import numpy\nx = numpy.random.rand()\nnumpy.random.seed(1)", "x", "uses numpy.random without"),
        ("import numpy\nx = numpy.random.default_rng().random()", "x", "uses a NumPy generator without"),
        ("import numpy\nown, = numpy.random.default_rng().spawn(1)", "own.random()", "uses a NumPy generator without"),
        ("import numpy\nx = numpy.random.SeedSequence()", "x.entropy", "helper (line 4) draws random bytes"),
    ],
    ids=lambda text: re.sub(r"\W+", "-", text)[-24:],
)
def test_what_an_import_takes_from_chance_the_clock_or_its_pid_is_each_workers_own(local, helper, expression, reason):
    values, workers, said = drawn(local, helper, expression)
    assert (len(set(values)), workers) == (4, {"fresh"}) and said.startswith(REFUSAL) and reason in said


def test_unseeded_generators_are_renewed_and_seeded_ones_stay(local):
    helper = """
import logging, multiprocessing, random, tempfile, numpy
from numpy.random import RandomState, default_rng
logging.warning("the clock is read for this")
with tempfile.NamedTemporaryFile(): pass
def is_forked(): return PID != os.getpid()
saved = random.getstate(); random.seed(1); random.random(); random.setstate(saved)
late = random.Random(); late.seed(3)
again = random.Random(1); again.seed()
saved = numpy.random.get_state(); numpy.random.seed(1); numpy.random.set_state(saved)
unseeded = [random, again, random.Random(), numpy.random, default_rng(), RandomState(), random.SystemRandom()]
seeded = [late, random.Random(3), default_rng(3), RandomState(3), default_rng(2**127)]
for each in seeded: each.random()
def draw(generators): return " ".join(str(each.random()) for each in generators)
"""
    own = "draw([*unseeded, *unseeded[4].spawn(1)]), tempfile.mktemp()"
    values, workers, _ = drawn(local, helper, f"'|'.join([draw(seeded), {own}])")
    fresh = local.run("python", "-c", "from helper import *; print(draw(seeded))").out.strip()
    assert workers == {"forked"} and {value.split("|")[0] for value in values} == {fresh}
    assert len({draw for value in values for draw in re.split("[| ]", value.partition("|")[2])}) == 4 * 9


def test_a_state_that_a_module_or_a_sitecustomize_chose_stays(local):
    local.write("helper.py", "import random\nrandom.setstate(random.Random(5).getstate())")
    local.write("site/sitecustomize.py", "import random\nrandom.seed(5)")
    script = local.write("train.py", "import random\nprint(random.random() == random.Random(5).random())")
    for module, env in ("helper", {}), ("json", {"PYTHONPATH": "site"}):
        job = local.run(IDISTRUN, "--preload", module, script, env=env)
        assert (job.out, job.err) == ("True\n", "")


@pytest.mark.parametrize(
    "make", ["NamedTemporaryFile().name", "TemporaryDirectory().name", "mkdtemp()", "mkstemp()[1]"]
)
def test_each_worker_has_its_own_temporary_file_and_the_server_leaves_none(local, make):
    (local.folder / "scratch").mkdir()
    call, _, part = make.partition(")")
    helper = f"import tempfile\nmade = tempfile.{call}dir='scratch')\npath = made{part}"
    values, workers, said = drawn(local, helper, "os.path.exists(path) and os.path.basename(path)")
    assert (len(set(values) - {"False"}), workers) == (4, {"fresh"}) and "has made the temporary" in said
    assert set(os.listdir(local.folder / "scratch")) <= set(values)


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


def test_a_folder_that_an_import_puts_first_in_the_path_wins(local):
    local.write("vendor/config.py", "print('vendor')")
    script = write_job(local, "import config", "import sys\nsys.path.insert(0, 'vendor')\n")
    assert kinds(local.run(*PRELOAD, script)) == ["forked0", "vendor"]
    local.write("config.py", "print('own')")
    assert kinds(local.run(*PRELOAD, script)) == ["fresh0", "vendor"]


def test_a_sitecustomize_that_reads_the_rank_rules_out_forking(local):
    local.write("site/sitecustomize.py", "import os\nos.getenv('LOCAL_RANK')")
    job = local.run(*PRELOAD, "--nproc-per-node", 2, write_job(local, ""), env={"PYTHONPATH": "site"})
    assert job.err.startswith(f"{REFUSAL}sitecustomize uses LOCAL_RANK")


def test_a_prefix_that_fits_an_older_option_still_means_that_one(local):
    assert re.search(r"\d\d:\d\d.*hello", local.run(IDISTRUN, "--pre", "echo", "hello").out)


def test_one_import_serves_every_generation_and_nothing_of_one_is_left_in_the_next(local):
    script = """
        import random, subprocess, sys
        print("draw", random.random())
        if os.path.exists("stray"): assert not os.path.exists("/proc/" + open("stray").read())
        open("stray", "w").write(str(subprocess.Popen(["setsid", "sleep", "1000"]).pid))
        sys.exit(generation < 2)
    """
    script = write_job(local, script, "open('imports', 'a').write('x')\n")
    job = local.run(*PRELOAD, "--no-keep-descendants", "--max-restarts", 2, "--events", "events", script)
    assert kinds(job).count("forked0") == 3 and (local.folder / "imports").read_text() == "x"
    assert len(set(re.findall("draw .*", job.out))) == 3
    exits = read_events(local.folder / "events", "exit")
    assert [event["pid"] for event in exits] == [int(pid) for pid in re.findall(r"forked0 (\d+)", job.out)]
    assert all(event["cpu_seconds"] > 0 for event in exits)


def test_a_server_that_dies_harms_no_worker_and_later_ones_start_fresh(local):
    script = write_job(local, "wait_for('go'); exit(generation == 0)")
    job = local.start(*PRELOAD, "--verbose", "--max-restarts", 1, script)
    pid_of(job, "forked0")
    os.kill(server := server_of(job), signal.SIGKILL)
    wait_until(lambda: not os.path.exists(f"/proc/{server}"), "the server is gone")
    local.write("go", "")
    assert kinds(job.wait()) == ["forked0", "fresh0"]
    assert re.search(f"{REFUSAL}the fork server on .* was killed by SIGKILL\n", job.err)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGKILL], ids=lambda number: number.name)
def test_a_process_that_stands_by_takes_no_signal_along_and_is_replaced_if_killed(local, number):
    script = write_job(local, "wait_for('go'); exit(generation == 0)")
    job = local.start(*PRELOAD, "--verbose", "--max-restarts", 1, script)
    server, agent = server_of(job), agent_of(job)
    known = {server, pid_of(job, "forked0")}
    children = Path(f"/proc/{agent}/task/{agent}/children")
    [standby] = wait_until(lambda: {*map(int, children.read_text().split())} - known, "a process stands by")
    wait_until(lambda: len(os.listdir(f"/proc/{server}/fd")) == 4 and status_of(server, "State") == "S", "all is still")
    os.kill(standby, number)
    wait_until(lambda: number != signal.SIGKILL or not os.path.exists(f"/proc/{standby}"), "it is gone")
    local.write("go", "")
    second = int(job.wait().wait_for(r"^forked0 (\d+)", 2)[1])
    assert (second == standby) == (number != signal.SIGKILL) and REFUSAL not in job.err


@pytest.mark.parametrize(("victim", "code"), [("guardian", -9), ("agent", 125), ("worker", 137)])
def test_nothing_is_left_after_a_kill(local, victim, code):
    script = write_job(local, "os.system('setsid sleep 1000 &'); say('ready'); wait_for('never')")
    job = local.start(*PRELOAD, "--nproc-per-node", 2, script)
    pids = {"worker": pid_of(job, "ready1"), "guardian": job.pid, "agent": agent_of(job)}
    pid_of(job, "ready0")
    os.kill(pids[victim], signal.SIGKILL)
    assert "forked1" in kinds(job.wait(code))
    if victim == "worker":
        assert "rank 1 on" in verdict_of(job) and "SIGKILL from outside" in job.err
    else:
        local.wait_until_empty()


def test_signals_reach_workers_and_spare_the_server(local):
    script = """
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: say("noticed"))
        signal.signal(signal.SIGTERM, lambda *_: exit())
        say(f"ready{generation}-")
        wait_for(f"fail{generation}")
        exit(1)
    """
    job = local.start(*PRELOAD, "--verbose", "--max-restarts", 1, write_job(local, script))
    pid_of(job, "ready0-0")
    # As a scheduler does, which signals every process.
    os.kill(server_of(job), signal.SIGUSR1)
    job.signal(signal.SIGUSR1)
    pid_of(job, "noticed0")
    local.write("fail0", "")
    job.wait_for("^noticed0", 2)
    job.signal(signal.SIGTERM)
    assert kinds(job.wait()) == ["forked0", "forked0", "noticed0", "noticed0", "ready0-0", "ready1-0"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 75)], ids=["TERM", "USR1"])
def test_a_stop_does_not_wait_for_the_import(local, number, code):
    script = write_job(local, helper="import time\nopen('importing', 'w')\ntime.sleep(1000)\n")
    job = local.start(*PRELOAD, "--events", "events", "--max-restarts", 1, script)
    wait_until(lambda: read_events(local.folder / "events", "generation"), "the generation has begun")
    wait_until((local.folder / "importing").exists, "the import has begun")
    job.signal(number)
    assert job.wait(code).out == "" and REFUSAL not in job.err


def test_kept_descendants_are_spared_and_the_server_is_not(local):
    script = write_job(local, "os.system('setsid sleep 1000 >/dev/null 2>&1 &')")
    assert kinds(local.run(*PRELOAD, script)) == ["forked0"]
    wait_until(lambda: list(local.processes().values()) == ["sleep 1000 "], "only the descendant is left")
    local.kill_all()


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


def test_the_option_is_checked_and_shown_by_a_dry_run(local):
    script = write_job(local, helper="open('imported', 'w')\n")
    job = local.run(IDISTRUN, "--preload", "a, b.c", "--preload=helper", "--dry-run", script)
    assert "\npreload: a, b.c, helper\n" in job.out and not (local.folder / "imported").exists()
    assert local.run(*PRELOAD, "--dry-run", "true").err.startswith(REFUSAL)
    bound = [*PRELOAD, "--dry-run", "--nproc-per-node", 2, "--bind", "core", script]
    if len(os.sched_getaffinity(0)) > 1:
        assert "with OMP_PLACES" in local.run(*bound, env={"OMP_PLACES": "cores"}).err
    assert "another program" in local.run(*PRELOAD, "--dry-run", "-np", 2, "python", "-m", "step$local_rank").err
    for bad in "helper.py", "a b", "a,,b", "src/helper", "a;print(1)":
        assert "expected the names of Python modules" in local.run(IDISTRUN, "--preload", bad, script, code=2).err


@pytest.mark.torch
def test_pytorch_works_in_forked_workers_and_each_has_its_own_seeds(local):
    options = ["--preload", "torch,torch._dynamo,numpy.random", "--nproc-per-node", 2, "--max-restarts", 1]
    # The test's own folder can be too long a path for the DataLoader's Unix sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        job = local.run(IDISTRUN, *options, WORKERS / "preloaded_torch.py", env={"TMPDIR": short})
    assert REFUSAL not in job.err and "restart 1 of 1: rank 1" in job.err
    seen = [json.loads(line) for line in job.out.splitlines()]
    assert len({draw for each in seen for draw in each["draws"]}) == 4 * 3
    for each in seen:
        rank = each["rank"]
        assert (each["total"], each["threads"][0], each["product"], each["pool"]) == (2, 1, 300**3, str(rank))
        assert each["fork"] == each.get("spawn", each["fork"]) == [10 * rank, 10 * rank + 1]
    assert sum("spawn" in each for each in seen) == 1


@pytest.mark.torch
def test_a_hang_is_reported_and_seeds_and_threads_that_were_chosen_stay(local):
    helper = "import numpy, torch\ntorch.manual_seed(2**40)\nnumpy.random.seed(5)\n"
    script = """
        from helper import numpy, torch
        print("drew", torch.rand(1).item() == torch.rand(1, generator=torch.Generator().manual_seed(2**40)).item(),
              numpy.random.rand() == numpy.random.RandomState(5).rand(), torch.get_num_threads())
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        torch.distributed.barrier() if os.environ["RANK"] == "0" else wait_for("never")
    """
    options = ["--nproc-per-node", 2, "--hang-timeout", 2, "-x", "OMP_NUM_THREADS=2", "-x", "MKL_DYNAMIC=false"]
    job = local.run(*PRELOAD, *options, write_job(local, script, helper), code=124)
    assert kinds(job) == ["drew", "drew", "forked0", "forked1"] and job.out.count("drew True True 2") == 2
    assert re.search(r"rank 1 on .* has not entered .*\n    rank 1 is in wait_for \(train.py", job.err)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("model = torch.nn.Linear(2, 2); torch.manual_seed(0)", "importing helper uses PyTorch's generator without"),
        ("own = torch.Generator(); own.seed()", "helper (line 4) draws a seed"),
        ("seed = torch.initial_seed()", "helper (line 4) reads the seed of PyTorch's generator"),
    ],
    ids=["model", "seed", "initial_seed"],
)
def test_an_import_that_draws_from_pytorch_without_a_seed_is_not_forked(local, line, reason):
    local.write("helper.py", f"{HELPER}import torch\n{line}\n")
    assert local.run(*PRELOAD, local.write("train.py", "")).err.startswith(REFUSAL + reason)


@pytest.mark.torch
def test_the_server_and_its_spare_forks_leave_nothing_in_dev_shm(cluster):
    (node,) = cluster.add_nodes("n1")
    job = node.run(IDISTRUN, "--preload", "torch", "--max-restarts", 1, cluster.write("train.py", "import torch"))
    assert (job.err, node.run("ls", "-A", "/dev/shm").out) == ("", "")
