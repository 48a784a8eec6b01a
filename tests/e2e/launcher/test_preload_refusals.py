"""--preload: imports and commands that rule out forking get one line of warning, and fresh workers."""

import re

import pytest
from harness.preload import PRELOAD, REFUSAL, kinds, write_job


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
