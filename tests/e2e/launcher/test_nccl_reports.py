"""What the launcher makes of NCCL's flight recorders and last words, which are made up here."""

import re
import subprocess

import pytest
from harness import IDISTRUN, PYTHON
from harness.jobs import SAMPLES, WORKERS, sh, verdict_of

DRIVER = """
static _Thread_local int mode;
int cuThreadExchangeStreamCaptureMode(int* other) { int own = mode; mode = *other; *other = own; return 0; }
int may_query_during_capture(void) { return mode != 0; }
"""
ABSENT = r"rank 1 on \S+ has not entered all_reduce #2 \(bfloat16\[4\]\).*\n    rank 1 is in load_batch"
STRAY = r"rank 1 waits in broadcast #2 \(bfloat16\[4\]\) for rank 0, called in reduce_gradients \(train.py:71\)"


@pytest.mark.torch
@pytest.mark.parametrize(
    ("backend", "case", "report"),
    [
        ("nccl", "absent", ABSENT),
        ("nccl", "batch", r"rank 1 on \S+ has not answered recv.*\n    rank 1 is in load_batch"),
        ("nccl2", "stray", STRAY),
    ],
)
def test_a_hang_is_read_from_either_backends_recorder(local, backend, case, report):
    compile_driver = [
        "cc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        local.folder / "libcuda.so.1",
        "-xc",
        "-",
    ]
    subprocess.run(compile_driver, input=DRIVER, text=True, check=True, env=local.environment)
    options = ["--nproc-per-node", 2, "--hang-warn", 1]
    script = local.write("job.py", (WORKERS / "pretend_nccl.py").read_text().replace('"libcuda', '"./libcuda'))
    job = local.start(IDISTRUN, *options, script, backend, case)
    job.wait_for(report)
    job.signal()
    assert "spoilt" not in job.wait(143).out and "cannot see" not in job.err


@pytest.mark.parametrize("sample", ["nccl-remote-error.txt", "nccl2-timeout.txt"])
def test_a_rank_that_nccls_watchdog_ends_is_not_the_cause(local, sample):
    script = sh("""
        ulimit -c 0
        if [ $RANK = 0 ]; then cat "$0" >&2; kill -ABRT $$; fi
        until grep -qs '"exit"' events; do sleep 0.02; done; exit 7""")
    job = local.run(IDISTRUN, "--nproc-per-node", 2, "--events", "events", *script, SAMPLES / sample, code=7)
    assert verdict_of(job).startswith("idistrun: root cause: rank 1 ")


@pytest.mark.torch
def test_an_abort_in_a_wait_is_laid_to_the_absent_rank_whatever_it_prints(local):
    script = local.write(
        "train.py",
        """
        import os, resource, threading, time, torch.distributed as dist
        def watchdog():
            while not os.path.exists("timeout"):
                time.sleep(0.02)
            os.write(2, b"words of a later release\\n")
            os.abort()
        def load_batch():
            time.sleep(1000)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        dist.init_process_group("gloo")
        load_batch() if dist.get_rank() == 1 else threading.Thread(target=watchdog).start()
        dist.barrier()
        """,
    )
    job = local.start(IDISTRUN, "--nproc-per-node", 2, "--hang-warn", 2, PYTHON, script)
    job.wait_for("has not entered barrier")
    local.write("timeout", "")
    assert re.match(
        r"idistrun: root cause: rank 1 on .* kept the others waiting until rank 0 gave up\n    rank 1 is in load_batch"
        r".*\n    rank 0 on \S+ was killed by SIGABRT:\n      words of a later release\n",
        verdict_of(job.wait(134)),
    )
