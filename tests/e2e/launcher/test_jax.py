"""Real JAX, which `scripts/test-jax` installs, with XLA's collectives between CPU processes."""

import json
import re
import signal

import pytest
from harness import IDISTRUN
from harness.elastic import ElasticJob
from harness.jobs import WORKERS, start_job, verdict_of, wait_all
from training import TOOLS

pytestmark = pytest.mark.peers

PYTHON = TOOLS / "jax" / "bin" / "python"
SCRIPT = WORKERS / "with_jax.py"
# A worker that has to be killed makes the test time out.
PATIENT = ["--shutdown-timeout", "1h"]
UNTIL_GO = "import time\nwhile not os.path.exists('go'): time.sleep(0.02)"


@pytest.fixture(autouse=True)
def installed(cluster):
    if not PYTHON.exists():
        pytest.skip("run scripts/test-jax")
    cluster.environment["PYTHON_EXEC"] = str(PYTHON)


def reported(launchers, *fields):
    found = [json.loads(line) for each in launchers for line in each.out.splitlines() if line.startswith("{")]
    return sorted(tuple(each[field] for field in fields) for each in found)


def test_on_one_node_each_worker_gets_a_gpu_and_the_coordinator_listens_on_loopback(cluster):
    (node,) = cluster.add_nodes("n1")
    job = node.run(IDISTRUN, "--nproc-per-node", 2, SCRIPT, 0, "os.system('ss -Hltn')")
    assert reported([job], "rank", "index", "total", "gpus") == [(0, 0, 3, "0"), (1, 1, 3, "1")]
    listening = re.findall(r"^LISTEN +\d+ +\d+ +(\S+):\d+", job.out, re.MULTILINE)
    assert listening and all("127.0.0.1" in address for address in listening), job


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        (["--nproc-per-node", 2, "--virtual-local-rank"], ["all", "all"]),
        (["--nproc-per-node", 2, "-x", "JAX_LOCAL_DEVICE_IDS=2,3"], ["2,3", "2,3"]),
        (["--nproc-per-node", 2, "--store", "rank0"], ["0", "1"]),
    ],
)
def test_options_that_change_how_workers_start(cluster, options, gpus):
    (node,) = cluster.add_nodes("n1")
    job = node.run(IDISTRUN, *options, SCRIPT)
    assert reported([job], "total", "gpus") == [(3, each) for each in gpus]
    assert "idistrun:" not in job.err


@pytest.mark.parametrize("ipv4", [True, False])
def test_two_nodes_whose_own_names_resolve_to_loopback(cluster, ipv4):
    nodes = cluster.add_nodes("n1", "n2", ipv4=ipv4, ipv6=not ipv4)
    nodes[0].set_hosts("127.0.1.1 n1", f"{nodes[1].ipv4 or nodes[1].ipv6} n2")
    nodes[1].set_hosts("127.0.1.1 n2", f"{nodes[0].ipv4 or nodes[0].ipv6} n1")
    launchers = wait_all(start_job(nodes, SCRIPT))
    assert reported(launchers, "rank", "index", "total", "gpus") == [(0, 0, 3, "all"), (1, 1, 3, "all")]


def test_the_ranks_are_idistruns_under_ssh_and_slurm(cluster, launch):
    job = cluster.nodes[0].run(*launch, "--nproc-per-node", 2, SCRIPT)
    assert reported([job], "rank", "index", "total") == [(rank, rank, 10) for rank in range(4)]


def test_no_cluster_that_jax_would_detect_is_asked(cluster):
    (node,) = cluster.add_nodes("n1")
    others = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}
    others |= {"OMPI_COMM_WORLD_SIZE": 1, "OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_LOCAL_RANK": 0}
    job = node.run(IDISTRUN, "--nproc-per-node", 2, SCRIPT, env=others)
    assert reported([job], "index", "total", "gpus") == [(0, 3, "0"), (1, 3, "1")]
    assert "Kubernetes" not in job.err


def test_a_scripts_own_arguments_hold(cluster):
    (node,) = cluster.add_nodes("n1")
    script = cluster.write(
        "own.py",
        """
        import os, jax
        jax.distributed.initialize(f"localhost:{4000 + int(os.environ['RANK'])}", 1, 0)
        print("alone", jax.process_count(), jax.process_index())
        """,
    )
    assert node.run(IDISTRUN, "--nproc-per-node", 2, script).out == "alone 1 0\n" * 2


def test_a_restart_has_a_fresh_port(cluster):
    fault = "if generation == 0: raise ValueError('once')"
    launchers = wait_all(start_job(cluster.add_nodes("n1", "n2"), *PATIENT, "--max-restarts", 1, SCRIPT, 1, fault))
    assert reported(launchers, "generation", "total") == [(0, 3), (0, 3), (1, 3), (1, 3)]
    assert len(set(reported(launchers, "coordinator"))) == 2


def test_an_elastic_job_grows_and_outlives_its_first_node(cluster):
    nodes = cluster.add_nodes("n1", "n2", "n3")
    job = ElasticJob(cluster, "2:3", *PATIENT, program=[SCRIPT, "all", UNTIL_GO])
    job.start(*nodes[:2])
    job["n2"].wait_for('"total": 3')
    job.start(nodes[2])
    for launcher in job.launchers.values():
        launcher.wait_for('"total": 6')
    job["n1"].signal()
    job["n1"].wait(None)
    job["n3"].wait_for('"total": 3, .*"coordinator": "(?!n1|10.77.0.1:)')
    job.finish("n2", "n3")


FAULTS = {
    "raises": ("raise ValueError('bad batch')", 1, "ValueError: bad batch"),
    "exits": ("sys.exit(3)", 3, "exited with code 3"),
    "is killed": ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
    "shuts down in finally": ("try: 1 / 0\nfinally: jax.distributed.shutdown()", 1, "ZeroDivisionError"),
}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_rank_at_fault_is_blamed_and_nobody_waits_for_it(cluster, fault, rank):
    code, exit_code, words = FAULTS[fault]
    launchers = start_job(cluster.add_nodes("n1", "n2"), *PATIENT, SCRIPT, rank, code)
    verdict = verdict_of(*wait_all(launchers, exit_code))
    assert verdict.startswith(f"idistrun: root cause: rank {rank} on n{rank + 1} ") and words in verdict


def test_ranks_that_jax_aborts_for_the_lack_of_its_coordinator_are_not_blamed(cluster):
    fault = f"if jax.process_index() == 0: os._exit(0)\n{UNTIL_GO}"
    launchers = start_job(cluster.add_nodes("n1", "n2"), *PATIENT, SCRIPT, "all", fault)
    verdict = verdict_of(*wait_all(launchers, 134))
    assert "root cause: rank 0 on n1 exited with code 0" in verdict and "JAX ended it: " in verdict


@pytest.mark.parametrize("fault", ["import signal; signal.pause()", "sys.exit()"])
def test_a_rank_that_never_comes_to_a_collective_is_named(cluster, fault):
    (node,) = cluster.add_nodes("n1")
    job = node.run(IDISTRUN, "--nproc-per-node", 2, "--hang-timeout", 8, *PATIENT, SCRIPT, 1, fault, code=124)
    assert verdict_of(job).startswith("idistrun: root cause: rank 1 ")
    assert "rank 0 is in total (with_jax.py:" in verdict_of(job)


def run_with(cluster, text, *options, code):
    (node,) = cluster.add_nodes("n1")
    script = cluster.write("own.py", f"import os, signal, jax\nrank = int(os.environ['RANK'])\n{text}")
    return verdict_of(node.run(IDISTRUN, "--nproc-per-node", 3, *PATIENT, *options, script, code=code))


def test_a_rank_that_never_initialises_is_named(cluster):
    text = "signal.pause() if rank == 1 else jax.distributed.initialize()"
    verdict = run_with(cluster, text, "--hang-timeout", 8, code=124)
    assert "root cause: rank 1 " in verdict and "it has not called jax.distributed.initialize" in verdict


@pytest.mark.parametrize(("stays", "words"), [("rank != 2", "ended its script long before"), ("rank == 2", "ran on")])
def test_the_rank_that_is_out_of_step_at_jaxs_exit_is_blamed(cluster, stays, words):
    text = f"jax.distributed.initialize(shutdown_timeout_seconds=8)\nif {stays}: signal.pause()"
    assert re.match(rf"idistrun: root cause: rank 2 on n1 \(pid \d+\) {words}", run_with(cluster, text, code=134))


def test_a_frozen_rank_is_blamed_when_jax_misses_its_heartbeats(cluster):
    text = "jax.distributed.initialize(heartbeat_timeout_seconds=10)\n"
    text += "os.kill(os.getpid(), signal.SIGSTOP) if rank == 2 else signal.pause()"
    assert run_with(cluster, text, code=134).startswith("idistrun: root cause: rank 2 ")


def test_a_rank_may_work_on_after_the_others_have_finished(cluster):
    (node,) = cluster.add_nodes("n1")
    code = (
        "total()\n"
        "if jax.process_index() == 0: import atexit; atexit.register(open, 'go', 'w'); sys.exit(0)\n"
        f"{UNTIL_GO}\n"
        "jax._src.distributed.global_state.client.key_value_set('still', 'there'); sys.exit()"
    )
    assert "idistrun:" not in node.run(IDISTRUN, "--nproc-per-node", 2, SCRIPT, "all", code).err


def test_sigterm_ends_a_script_that_does_not_ask_about_preemption(cluster):
    (node,) = cluster.add_nodes("n1")
    job = node.start(IDISTRUN, "--nproc-per-node", 2, *PATIENT, SCRIPT, "all", UNTIL_GO)
    job.wait_for('"total": 3', 2)
    job.signal()
    job.wait(None)
    assert job.code in (-signal.SIGTERM, 143)


def test_a_script_that_asks_about_preemption_gets_to_save(cluster):
    code = (
        "step = 0\n"
        "while not multihost_utils.reached_preemption_sync_point(step := step + 1):\n"
        "    total(); step == 1 and print('training', flush=True)\n"
        "report(saved=step); sys.exit(75)"
    )
    launchers = start_job(cluster.add_nodes("n1", "n2"), *PATIENT, SCRIPT, "all", code)
    for launcher in launchers:
        launcher.wait_for("^training$")
    launchers[1].signal()
    first, second = (launcher.wait_for(r'"saved": (\d+)') for launcher in wait_all(launchers, 75))
    assert first == second
