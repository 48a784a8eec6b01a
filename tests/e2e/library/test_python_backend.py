"""idistrun.torch: the shm backend under real torch.distributed."""

import pytest
from harness import IDISTRUN, PYTHON, ROOT
from harness.library import PACKAGE

pytestmark = pytest.mark.torch
WORKER = ROOT / "tests" / "e2e" / "workers" / "on_shm.py"
UNEQUAL = "rank 2 sent 4 bytes to rank 0, which expected 8"


# One test, since each would have to build the backend again.
def test_it_is_built_once_and_then_trains_and_fails_as_gloo_does(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    job = n1.run(IDISTRUN, "-np", 3, WORKER, env=PACKAGE)
    assert job.err.count("building the shm backend") == 1
    assert job.out.count("matches gloo on shm") == 3
    assert "timed out after 50 ms of waiting for ranks 1-2" in job.out
    assert job.out.count(UNEQUAL) == 3
    # The two ranks' lines may interleave.
    for line in ("rank 0 called all_reduce(float32[2], sum)", "rank 2 called all_reduce(float32[4], sum)"):
        assert job.out.count(line) == 2

    # From the cache, where no compiler is needed.
    cached = PACKAGE | {"CXX": "absent"}
    options = ["--nnodes=2", "--rdzv-endpoint=n1:29500"]
    launchers = [
        node.start(IDISTRUN, *options, "--nproc-per-node", n, WORKER, env=cached) for node, n in ((n1, 1), (n2, 2))
    ]
    out = "".join(launcher.wait().out for launcher in launchers)
    assert out.count("matches gloo on shm") == out.count(UNEQUAL) == 3

    stuck = [ROOT / "tests" / "blame" / "faulty.py", "stuck_on_shm", 1]
    job = n1.start(IDISTRUN, "-np", 2, "--hang-warn", 1, *stuck, env=cached)
    job.wait_for(r"rank 1 on n1 has not entered all_reduce #\d+ \(float32\[20\]\).*\n    rank 1 is in read_from_bucket")
    job.signal()
    job.wait(143)

    script = cluster.write(
        "stage.py",
        """
        import signal, idistrun.torch, torch, torch.distributed as dist
        dist.init_process_group("shm")
        signal.pause() if dist.get_rank() == 1 else dist.irecv(torch.ones(1), 1).wait()
        """,
    )
    job = n1.start(IDISTRUN, "-np", 2, "--hang-warn", 1, script, env=cached)
    job.wait_for(r"rank 1 on n1 .*recv")
    job.signal()
    job.wait(143)

    script = cluster.write(
        "dies.py",
        """
        import atexit, time, idistrun.torch, torch.distributed as dist
        dist.init_process_group("shm")
        dist.barrier()
        if dist.get_rank() == 1:
            # Its victim is the first to exit.
            dist.destroy_process_group()
            atexit.register(time.sleep, 1)
            raise ValueError("loss is nan")
        dist.barrier()
        """,
    )
    job = n1.run(IDISTRUN, "-np", 2, script, env=cached, code=1)
    assert "idistrun: root cause: rank 1 " in job.err


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "absent"}, "CXX names 'absent', which cannot be run"),
        ({"CXX": "false"}, "does not build against torch"),
        ({"IDIST_CACHE_DIR": "/dev/null/cache"}, "set IDIST_CACHE_DIR to another folder"),
    ],
)
def test_a_build_that_fails_names_the_remedy(local, variables, message):
    assert message in local.run(PYTHON, "-m", "idistrun.torch", env=PACKAGE | variables, code=1).err
    assert not list(local.folder.glob(".cache/idistrun/*/*.so"))
