"""One launcher on each node of a real SLURM job step."""

import pytest
from harness import IDISTRUN
from harness.jobs import UNTIL_GO, sh
from harness.slurm import Slurm

SRUN = ["srun", "--nodes", 2, "--ntasks-per-node", 1]
LAUNCH = [IDISTRUN, "--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "n1", "--verbose"]


@pytest.fixture
def head(cluster):
    if reason := Slurm.obstacle():
        pytest.skip(reason)
    cluster.add_nodes("n1", "n2")
    with Slurm(cluster) as slurm:
        yield slurm.head


def test_scancels_usr1_reaches_each_worker_once_and_the_exit_code_reaches_slurm(cluster, head):
    # SLURM signals children too, so the worker has none.
    worker = cluster.write(
        "worker.py",
        """
        import os, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print("ready", os.environ["SLURM_JOB_ID"])
        signal.sigwait([signal.SIGUSR1])
        print("usr1", os.environ["RANK"])
        # Several times as long as a launcher holds back its own copy.
        sys.exit(1 if signal.sigtimedwait([signal.SIGUSR1], 3) else 42 if os.environ["RANK"] == "3" else 0)
        """,
    )
    step = head.start(*SRUN, *LAUNCH, worker)
    head.run("scancel", "--signal=USR1", step.wait_for(r"^ready (\d+)", 4)[0])
    assert sorted(step.wait(42).wait_for(r"^usr1 (\d)")) == list("0123")
    assert step.err.count("idistrun: received SIGUSR1") == 2 and "exited with code 1" not in step.err


def test_scancels_term_lets_workers_save_and_succeed(cluster, head):
    script = f"trap 'echo term $RANK; {UNTIL_GO}; exit 0' TERM; echo ready $SLURM_JOB_ID; while :; do sleep 0.05; done"
    step = head.start(*SRUN, *LAUNCH, *sh(script))
    head.run("scancel", "--signal=TERM", step.wait_for(r"^ready (\d+)", 4)[0])
    step.wait_for("^term", 4)
    cluster.write("go", "")
    assert step.wait().err.count("every worker succeeded") == 2
