"""A Python worker tells the launcher its uncaught exception, and its stack at a crash."""

import re
import signal

import pytest
from harness import IDISTRUN, PYTHON
from harness.jobs import UNTIL_GO, sh, verdict_of

RAISE = "def step():\n    raise FloatingPointError('loss is nan')\nstep()\n"
SHOWN = "in step\n        raise FloatingPointError('loss is nan')\n    FloatingPointError: loss is nan\n"
SLEEPER = "threading.Thread(target=time.sleep, args=(1000,)).start()\n"
IMPORTS = "import atexit, concurrent.futures, ctypes, os, resource, signal, sys, threading, time\n"


def script_of(place, text):
    return place.write("train.py", IMPORTS + "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n" + text)


@pytest.mark.parametrize(
    "before",
    [
        "class Writer:\n    def __del__(self): raise ValueError('closed')\nwriter = Writer()\n",
        "atexit.register(lambda: 1 / 0)\n",
        "atexit.register(lambda: print('noise\\n' * 9000, file=sys.stderr))\n",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n",
        "sys.excepthook = lambda *_: print('Oops', file=sys.stderr)\n",
        SLEEPER,
        "concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 1000)\n",
        SLEEPER + "signal.signal(signal.SIGTERM, lambda *_: os._exit(0))\n",
    ],
    ids=["del", "atexit", "noise", "no stderr", "own hook", "thread", "pool", "thread and handler"],
)
def test_the_exception_is_shown_whatever_follows_it(local, before):
    assert verdict_of(local.run(IDISTRUN, script_of(local, before + RAISE), code=1)).endswith(SHOWN)


def test_a_long_exception_keeps_its_type_and_first_line(local):
    script = script_of(local, "raise RuntimeError('cannot load:\\n' + 'size mismatch\\n' * 300_000 + 'the end')")
    verdict = verdict_of(local.run(IDISTRUN, script, code=1))
    assert "\n    RuntimeError: cannot load:\n" in verdict and verdict.endswith("the end\n") and len(verdict) < 1000


def test_a_syntax_error_is_shown_with_its_place(local):
    verdict = verdict_of(local.run(IDISTRUN, local.write("train.py", "x = 1\ndef (:\n"), code=1))
    assert re.search(r'train.py", line 2\n.*def \(:\n    SyntaxError: ', verdict)


def test_the_same_traceback_is_shown_once_and_another_by_its_first_line(local):
    script = script_of(
        local,
        "rank = os.environ['RANK']\n"
        "def leave():\n"
        "    open('raised' + rank, 'w')\n"
        "    while sum(name.startswith('raised') for name in os.listdir()) < 4: time.sleep(0.02)\n"
        "atexit.register(leave)\n"
        "if rank == '2': raise KeyError('label')\n"
        "raise ValueError('rank 2 has failed')\n",
    )
    verdict = verdict_of(local.run(IDISTRUN, "--nproc-per-node", 4, script, code=1))
    assert verdict.startswith("idistrun: root cause: rank 2 ")
    assert verdict.endswith("idistrun: ranks 0-1,3 also failed\n    ranks 0-1,3: ValueError: rank 2 has failed\n")
    script.write_text(script.read_text().replace("== '2'", "== '9'").replace("rank 2 has", "all have"))
    for name in local.folder.glob("raised*"):
        name.unlink()
    verdict = verdict_of(local.run(IDISTRUN, "--nproc-per-node", 4, script, code=1))
    assert verdict.count("ValueError: all have") == 1 and verdict.endswith(" failed with the same error\n")


def test_a_thread_that_is_still_saving_or_uploading_may_finish(local):
    script = script_of(
        local,
        "import socket\n"
        "server = socket.create_server(('127.0.0.1', 0))\n"
        "def save(write):\n"
        "    for _ in range(100): write(bytes(1 << 16)); time.sleep(0.05)\n"
        "def upload():\n"
        "    sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]\n"
        "    save(lambda data: (sender.send(data), receiver.recv(1 << 20)))\n"
        "    print('sent')\n"
        "def write():\n"
        "    save(open(os.devnull, 'wb', buffering=0).write)\n"
        "    print('saved')\n"
        "threading.Thread(target=globals()[sys.argv[1]]).start()\n" + RAISE,
    )
    jobs = [local.start(IDISTRUN, script, way) for way in ("write", "upload")]
    assert [job.wait(1).out for job in jobs] == ["saved\n", "sent\n"]


def test_a_wrapper_may_go_on_after_a_python_that_is_no_rank(local):
    script = script_of(local, "threading.Thread(target=time.sleep, args=(5,)).start()\n" + RAISE)
    assert local.run(IDISTRUN, *sh(f"{PYTHON} {script} || echo went on")).out == "went on\n"


def test_an_exit_handler_that_never_returns_gets_the_shutdown_timeout(local):
    script = script_of(local, "atexit.register(time.sleep, 1000)\n" + RAISE)
    verdict = verdict_of(local.run(IDISTRUN, "--shutdown-timeout", 1, script, code=1))
    assert "raised an error, and was still running" in verdict and verdict.endswith(SHOWN)


def test_an_exception_that_the_script_outlives_is_not_the_cause(local):
    script = script_of(
        local,
        "import code\ncode.InteractiveInterpreter().runsource('1 / 0')\n"
        "try: [][0]\nexcept IndexError: sys.excepthook(*sys.exc_info())\n"
        "print('no such data set\\n' * 12, file=sys.stderr); sys.exit(3)",
    )
    assert "Error" not in verdict_of(local.run(IDISTRUN, script, code=3))


def test_a_wrapper_that_goes_on_leaves_its_pythons_exception_behind(local):
    wrapper = sh(f"{PYTHON} -c 'import apex9' 2>/dev/null; echo up; {UNTIL_GO}; echo 'no such data set' >&2; exit 1")
    job = local.start(IDISTRUN, *wrapper)
    job.wait_for("^up")
    local.run(IDISTRUN, "--status", job.pid)
    local.write("go", "")
    assert verdict_of(job.wait(1)).endswith("code 1\n    no such data set\n")
    script = script_of(local, "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n" + RAISE)
    assert verdict_of(local.run(IDISTRUN, *sh(f"{PYTHON} {script}; exit $?"), code=1)).endswith(SHOWN)


@pytest.mark.parametrize(
    ("before", "call"),
    [
        ("", "decode()"),
        ("import faulthandler; faulthandler.enable()\n", "decode()"),
        ("", "threading.Thread(target=decode).start(); time.sleep(1000)"),
    ],
    ids=["main", "own faulthandler", "thread"],
)
def test_a_segfault_shows_its_python_stack(local, before, call):
    script = script_of(local, f"{before}def decode():\n    ctypes.string_at(0)\n{call}\n")
    verdict = verdict_of(local.run(IDISTRUN, script, code=128 + signal.SIGSEGV))
    assert re.search(
        r'SIGSEGV\n    its Python stack, innermost first:\n.*string_at\n.*train.py", line \d in decode', verdict
    )


def test_an_error_file_of_an_earlier_generation_is_not_the_cause(cluster):
    script = sh("""
        if [ $IDIST_GENERATION = 0 ]; then
          trap 'echo "{\\"message\\": \\"of the past\\"}" > $TORCHELASTIC_ERROR_FILE; exit 1' TERM
          echo up; while :; do sleep 0.05; done
        fi
        [ $RANK = 0 ] || exec sleep 1000; echo 'out of memory' >&2; exit 42""")
    command = [
        IDISTRUN,
        "--nnodes=1:2",
        "--rdzv-endpoint=n1:29400",
        "--rdzv-conf=last_call_timeout=0.1",
        "--log-dir=logs",
    ]
    n1, n2 = cluster.add_nodes("n1", "n2")
    first = n1.start(*command, *script)
    first.wait_for("^up")
    verdict = verdict_of(n2.run(*command, *script, code=42), first.wait(42))
    assert "out of memory" in verdict and "of the past" not in verdict
