"""What the hook passes to JAX, seen through a package of that name. test_jax.py has the real one."""

import json

from harness import IDISTRUN
from harness.jobs import start_job, wait_all

PACKAGE = {
    "jax/__init__.py": "from jax._src import distributed\nimport colorsys\nfrom jax import version\n",
    "jax/version.py": "",
    "jax/_src/__init__.py": "",
    "jax/_src/distributed.py": """
        import json, socket

        class State:
            def initialize(self, coordinator_address=None, num_processes=None, process_id=None, local_device_ids=None,
                           cluster_detection_method=None):
                if process_id == 0:
                    socket.create_server(("", int(coordinator_address.rpartition(":")[2]))).close()
                given = [coordinator_address, process_id, num_processes, local_device_ids, cluster_detection_method]
                print(json.dumps(given), flush=True)

            def shutdown(self):
                pass

        global_state = State()

        def initialize(*arguments):
            global_state.initialize(*arguments)
        """,
}


def write_script(cluster, text):
    for name, source in PACKAGE.items():
        cluster.write(name, source)
    return cluster.write("train.py", f"import os, time, jax\n{text}")


def calls_of(*launchers):
    return sorted(json.loads(line) for launcher in launchers for line in launcher.out.splitlines())


def test_all_ranks_get_their_place_and_one_free_port_that_is_new_in_each_generation(cluster):
    script = write_script(
        cluster,
        "jax.distributed.initialize()\n"
        "os.mkdir('called' + os.environ['IDIST_GENERATION'] + os.environ['RANK'])\n"
        "while not all(os.path.exists(f'called0{rank}') for rank in range(4)): time.sleep(0.02)\n"
        "raise SystemExit(os.environ['IDIST_GENERATION'] == '0')",
    )
    options = ["--nproc-per-node", 2, "--max-restarts", 1]
    calls = calls_of(*wait_all(start_job(cluster.add_nodes("n1", "n2"), *options, script)))
    addresses = sorted({call[0] for call in calls})
    assert [address.partition(":")[0] for address in addresses] == ["n1", "n1"]
    assert calls == [[address, rank, 4, [rank % 2], "deactivate"] for address in addresses for rank in range(4)]


def test_what_the_script_or_the_user_states_is_kept(cluster):
    (node,) = cluster.add_nodes("n1")
    own_world = write_script(cluster, "jax.distributed.initialize('here:4000', 7, 5)")
    assert calls_of(node.run(IDISTRUN, own_world)) == [["here:4000", 5, 7, None, None]]
    bare = write_script(cluster, "jax.distributed.initialize()")
    job = node.run(IDISTRUN, "--nproc-per-node", 2, "--virtual-local-rank", bare, env={"JAX_COORDINATOR_PORT": 4000})
    assert calls_of(job) == [["127.0.0.1:4000", rank, 2, None, "deactivate"] for rank in range(2)]


def test_a_preloaded_jax_gets_its_arguments_too(cluster):
    (node,) = cluster.add_nodes("n1")
    script = write_script(cluster, "jax.distributed.initialize()")
    job = node.run(IDISTRUN, "--nproc-per-node", 2, "--preload", "jax", script)
    assert [call[1:3] for call in calls_of(job)] == [[0, 2], [1, 2]] and job.err == ""
