"""The train example on NCCL, with mixed precision and SyncBatchNorm."""

import os
import re
import signal
import time

import pytest
from harness.devices import backends, launcher
from training import TRAIN, result_of

pytestmark = [pytest.mark.torch, pytest.mark.parametrize("backend", backends())]


def start(local, backend, ranks, *arguments, options=()):
    # Most CPUs are slow at the convolutions, above all in 16 bits.
    model = "cnn" if backend == "nccl" else "mlp"
    train = [TRAIN, "--backend", backend, "--dataset", "synthetic", "--model", model, "--sync_bn", "--with_amp"]
    return local.start(*launcher(backend, ranks, *options), *train, "--batch_size", 128, "--lr", 0.02, *arguments)


def test_two_ranks_learn_as_well_as_one(local, backend):
    jobs = [start(local, backend, ranks, "--epochs", 3, "--output", f"on{ranks}").wait() for ranks in (1, 2)]
    assert all(f"backend {backend}, device {'cuda' if backend == 'nccl' else 'cpu'}" in job.err for job in jobs)
    one, two = map(result_of, jobs)
    assert (one.samples, two.samples, two.world_size) == (1000, 1000, 2)
    assert one.accuracy > 0.8 and two.accuracy == pytest.approx(one.accuracy, abs=0.05)


def test_a_run_saves_on_usr1_and_on_term_and_goes_on_from_there(local, backend):
    saved = None
    for number in (signal.SIGUSR1, signal.SIGTERM):
        job = start(local, backend, 2, "--epochs", 10_000, "--log_every", 5)
        job.wait_for(r"^epoch \d+/\d+  step ")
        job.signal(number)
        job.wait(75)
        assert saved is None or f"resumed at step {saved} " in job.err
        saved = int(re.search(r"stopping on request at step (\d+)", job.err)[1])
    last = start(local, backend, 1, "--epochs", saved // 64 + 3).wait()
    assert f"resumed at step {saved} " in last.err and result_of(last).accuracy > 0.8


def test_a_survivor_does_not_hold_up_the_restart(local, backend, record_property):
    options = ["--max-restarts", 1, "--shutdown-timeout", "1h"]
    job = start(local, backend, 2, "--epochs", 10_000, "--log_every", 5, "--checkpoint_every", 3, options=options)
    job.wait_for(r"^epoch \d+/\d+  step ")
    os.kill(max(pid for pid, command in local.processes().items() if command.startswith(str(TRAIN))), signal.SIGKILL)
    killed = time.monotonic()
    job.wait_for("resumed at step")
    record_property("restart of train", f"{time.monotonic() - killed:.1f} s")
    job.signal(signal.SIGUSR1)
    job.wait(75)
