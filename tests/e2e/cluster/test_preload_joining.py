"""--preload in an elastic job: a node imports first, and joins then."""

import signal

import pytest
from harness import IDISTRUN, wait_until
from harness.elastic import ElasticJob
from harness.jobs import read_events
from harness.preload import REFUSAL, kinds, write_job

SLOW_HELPER = """
import time
open("importing." + os.uname().nodename, "w").close()
while os.path.exists("slow." + os.uname().nodename): time.sleep(0.02)
"""


def importing_on(cluster, name):
    wait_until((cluster.folder / f"importing.{name}").exists, f"{name} imports")


def test_the_running_workers_go_on_until_a_new_node_has_imported(cluster):
    n1, n2, n3 = cluster.add_nodes("n1", "n2", "n3")
    script = write_job(cluster, "wait_for('go')", SLOW_HELPER)
    job = ElasticJob(cluster, "1:2", "--preload", "helper", program=[script])
    job.start(n1)
    job["n1"].wait_for("^forked0")
    cluster.write("slow.n2", "")
    job.start(n2)
    importing_on(cluster, "n2")
    # It would be a spare, had the earlier node taken the free place.
    job.start(n3)
    assert job.wait_for_nodes("n1", "n3")[0]["generation"] == 1
    job["n3"].wait_for("^forked1")
    (cluster.folder / "slow.n2").unlink()
    job["n2"].wait_for("waits until it is needed")
    job.finish("n1", "n2", "n3")
    assert kinds(job["n1"], job["n3"]) == ["forked0", "forked0", "forked1"]


@pytest.mark.parametrize(
    ("options", "number", "code"),
    [([], signal.SIGTERM, 143), ([], signal.SIGUSR1, 75), (["--time-limit", 1], 0, 124)],
    ids=["TERM", "USR1", "time limit"],
)
def test_a_node_that_has_yet_to_join_can_be_stopped(cluster, options, number, code):
    (n1,) = cluster.add_nodes("n1")
    cluster.write("slow.n1", "")
    meeting = ["--nnodes", "1:2", "--rdzv-endpoint", "n1", "--events", "events"]
    job = n1.start(IDISTRUN, *meeting, *options, "--preload", "helper", write_job(cluster, "", SLOW_HELPER))
    if number:
        importing_on(cluster, "n1")
        job.signal(number)
    assert job.wait(code).out == "" and REFUSAL not in job.err
    assert not read_events(cluster.folder / "events", "generation")


def test_a_slow_import_does_not_keep_a_node_out_of_the_first_generation(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    cluster.write("slow.n2", "")
    script = write_job(cluster, "", SLOW_HELPER)
    job = ElasticJob(cluster, "2:2", "--preload", "helper", "--start-timeout", 6, program=[script])
    job.start(*nodes)
    job.wait_for_nodes("n1", "n2")
    (cluster.folder / "slow.n2").unlink()
    job.finish("n1", "n2")
    assert kinds(job["n1"], job["n2"]) == ["forked0", "forked1"]
