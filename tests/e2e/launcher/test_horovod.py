"""horovodrun's command lines and rendezvous. test_horovod_peers.py runs Horovod itself."""

import json
import re

import pytest
from harness import IDISTRUN
from harness.jobs import WORKERS, lines_of, sh, start_job, wait_all


@pytest.fixture
def horovodrun(local):
    (local.folder / "horovodrun").symlink_to(IDISTRUN)
    return lambda *arguments, **options: local.run("./horovodrun", *arguments, **options)


def test_only_nodes_with_that_local_rank_are_crossed(cluster):
    script = sh(" ".join(["echo", *(f"$HOROVOD_{k}RANK/$HOROVOD_{k}SIZE" for k in ["", "LOCAL_", "CROSS_"])]))
    command = [IDISTRUN, "--horovod", "--nnodes", 2, "--master-addr", "n1", "--nproc-per-node"]
    launchers = [node.start(*command, i + 1, *script) for i, node in enumerate(cluster.add_nodes("n1", "n2"))]
    assert lines_of(wait_all(launchers)) == ["0/3 0/1 0/2", "1/3 0/2 1/2", "2/3 1/2 0/1"]


def test_the_store_spans_nodes_and_is_empty_after_a_restart(cluster):
    script = cluster.write(
        "worker.py",
        """
        import http.client, os, sys
        def call(method, key, body=None):
            store = http.client.HTTPConnection(*(os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{k}"] for k in ("ADDR", "PORT")))
            store.request(method, f"/scope/{key}", body)
            answer = store.getresponse()
            return answer.status, answer.read()
        rank, value = int(os.environ["HOROVOD_RANK"]), bytes(range(256)) * 999
        assert call("GET", f"kept{rank}") == (404, b"")
        assert call("PUT", f"kept{rank}", b"x")[0] == call("PUT", rank, value)[0] == 200
        while call("GET", 1 - rank) != (200, value):
            pass
        assert call("DELETE", 1 - rank)[0] == 200 and call("GET", 1 - rank)[0] == 404
        sys.exit(0 if os.environ["IDIST_GENERATION"] == "1" else 3)
        """,
    )
    launchers = wait_all(start_job(cluster.add_nodes("n1", "n2"), "--horovod", "--max-restarts", 1, script))
    assert re.search(r"restart 1 of 1: .* code 3", launchers[0].err)


def test_options_and_the_yaml_file_become_variables(local, horovodrun):
    local.write("config.yaml", "params:\n  cycle_time_ms: 9\n  cache_capacity: 8\nautotune:\n  enabled: true\n")
    options = (
        "--cycle-time-ms 2.5 --fusion-threshold-mb 1 --no-hierarchical-allreduce --no-stall-check --log-level INFO"
    )
    horovodrun("-np", 1, *options.split(), "--config-file", "config.yaml", "K=v", "python", WORKERS / "report.py")
    expected = {
        "HOROVOD_CYCLE_TIME": "2.5",
        "HOROVOD_CACHE_CAPACITY": "8",
        "HOROVOD_AUTOTUNE": "1",
        "HOROVOD_FUSION_THRESHOLD": "1048576",
        "HOROVOD_HIERARCHICAL_ALLREDUCE": "0",
        "HOROVOD_STALL_CHECK_DISABLE": "1",
        "HOROVOD_LOG_LEVEL": "INFO",
        "HOROVOD_CONTROLLER": "gloo",
        "K": "v",
    }
    assert json.loads((local.folder / "seen-0.json").read_text())["environment"].items() >= expected.items()


def test_output_is_stamped_and_kept_by_rank(local, horovodrun):
    job = horovodrun("-np", 11, "--output-filename", "logs", "-prefix-timestamp", *sh("echo o$RANK; echo e >&2"))
    assert re.search(r"^\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}\[10\]<stdout>:o10$", job.out, re.MULTILINE), job
    for name, text in ("stdout", "o3"), ("stderr", "e"):
        assert (local.folder / "logs/rank.03" / name).read_text()[24:] == f"[3]<{name}>:{text}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--min-np 1", "an elastic job needs hosts"),
        ("--gloo --mpi", "contradict"),
        ("--cycle-time-ms soon", "expected a number"),
        ("-H localhost:1", "only 1 slots"),
    ],
)
def test_what_cannot_be_served_is_refused(horovodrun, options, message):
    assert message in horovodrun("-np", 2, *options.split(), "true", code=2).err
