"""Real Horovod, built with Gloo and built with MPI, on both sides of the launch. `scripts/test-horovod` installs it."""

import re

import pytest
from harness import IDISTRUN
from harness.jobs import WORKERS, wait_all
from training import TOOLS, TRAIN, write_idx

pytestmark = [pytest.mark.peers, pytest.mark.torch]

SCRIPT = WORKERS / "with_horovod.py"
TURNS = {"gloo": 2, "mpi": 1}
OPTION = {"gloo": "--horovod", "mpi": "--pmi"}
ONE_NODE = ["n1: rank 0/2 local 0/2 cross 0/1 sum 3", "n1: rank 1/2 local 1/2 cross 0/1 sum 3"]
# Only n2 has a local rank 1, so that worker's cross rank is not its node's rank.
UNEQUAL_NODES = [
    "n1: rank 0/3 local 0/1 cross 0/2 sum 6",
    "n2: rank 1/3 local 0/2 cross 1/2 sum 6",
    "n2: rank 2/3 local 1/2 cross 0/1 sum 6",
]

both_builds = pytest.mark.parametrize("controller", ["gloo", "mpi"])


def activated(cluster, controller):
    """Variables that put this build's python, horovodrun and mpirun first."""
    programs = TOOLS / f"horovod-{controller}" / "bin"
    if not (programs / "horovodrun").exists():
        pytest.skip("run scripts/test-horovod")
    return {"PATH": f"{programs}:{cluster.environment['PATH']}"}


def real_horovodrun(cluster, controller, hosts):
    """Its command line and variables. An `ssh` that enters the node's namespaces saves starting servers."""
    script = f"""
        #!/bin/sh
        while :; do
            case $1 in -o) shift ;; -*) ;; *) [ -z "$node" ] || break; node=$1 ;; esac
            shift
        done
        exec {cluster.remote_shell()} "$node" "$@"
    """
    ssh = cluster.write("bin/ssh", script, mode=0o755)
    env = {"PATH": f"{ssh.parent}:{activated(cluster, controller)['PATH']}", "HYDRA_LAUNCHER_EXEC": ssh}
    slots = [int(host.partition(":")[2]) for host in hosts.split(",")]
    if controller == "mpi" and len(set(slots)) > 1:
        # horovodrun refuses unequal hosts with MPICH, so this is the program that it would have called.
        return ["mpirun", "-np", sum(slots), "-hosts", hosts], env
    interface = ["--network-interface", "eth0"] if len(slots) > 1 else []
    return ["horovodrun", f"--{controller}", "-np", sum(slots), "-H", hosts, *interface], env


def assert_ranks(launchers, controller, ranks):
    """The sizes and the sum matter: a Horovod that finds no launcher runs to the end as a job of one."""
    found = [line for launcher in launchers for line in re.findall(r"turn .*", launcher.out)]
    expected = [f"turn {turn} over {controller} on {rank}" for turn in range(TURNS[controller]) for rank in ranks]
    assert sorted(found) == expected, launchers


@both_builds
@pytest.mark.parametrize(("hosts", "ranks"), [("n1:2", ONE_NODE), ("n1:1,n2:2", UNEQUAL_NODES)], ids=["one", "unequal"])
def test_the_real_horovodrun_gives_the_ranks_that_we_expect(cluster, controller, hosts, ranks):
    n1, _ = cluster.add_nodes("n1", "n2")
    launcher, env = real_horovodrun(cluster, controller, hosts)
    assert_ranks([n1.run(*launcher, "python", SCRIPT, TURNS[controller], env=env)], controller, ranks)


@both_builds
def test_the_script_under_idistrun_on_one_node(cluster, controller):
    (node,) = cluster.add_nodes("n1")
    command = [IDISTRUN, OPTION[controller], "--nproc-per-node", 2, SCRIPT, TURNS[controller]]
    assert_ranks([node.run(*command, env=activated(cluster, controller))], controller, ONE_NODE)


@both_builds
def test_the_script_under_idistrun_on_unequal_nodes(cluster, controller):
    env = activated(cluster, controller)
    command = [IDISTRUN, OPTION[controller], "--nnodes", 2, "--master-addr", "n1"]
    launchers = [
        node.start(*command, "--nproc-per-node", workers, SCRIPT, TURNS[controller], env=env)
        for workers, node in enumerate(cluster.add_nodes("n1", "n2"), start=1)
    ]
    assert_ranks(wait_all(launchers), controller, UNEQUAL_NODES)


@pytest.mark.parametrize(("controller", "options"), [("gloo", []), ("gloo", ["--gloo"]), ("mpi", ["--mpi"])], ids=str)
def test_the_script_under_a_link_named_horovodrun(cluster, controller, options):
    (node,) = cluster.add_nodes("n1")
    (cluster.folder / "horovodrun").symlink_to(IDISTRUN)
    command = ["./horovodrun", *options, "-np", 2, "python", SCRIPT, TURNS[controller]]
    job = node.run(*command, env=activated(cluster, controller))
    assert_ranks([job], controller, ONE_NODE)
    assert f"[1]<stdout>:turn 0 over {controller} on {ONE_NODE[1]}" in job.out.splitlines()


@both_builds
@pytest.mark.parametrize("hosts", ["n1:2", "n1:1,n2:1"])
def test_train_under_the_real_horovodrun(cluster, controller, hosts):
    node, _ = cluster.add_nodes("n1", "n2")
    horovodrun, env = real_horovodrun(cluster, controller, hosts)
    env["OMP_NUM_THREADS"] = 1
    write_idx(cluster.folder / "data", train=240, test=50)
    train = [TRAIN, "--backend", "horovod", "--data", "data", "--model", "mlp", "--epochs", 1, "--batch_size", 24]

    def result_under(name, *launcher):
        (result,) = re.findall(r"result accuracy=.*", node.run(*launcher, *train, "--output", name, env=env).out)
        return result

    result = result_under("theirs", *horovodrun)
    assert result.endswith(" samples=50 world_size=2")
    assert result == result_under("ours", IDISTRUN, "--nproc-per-node", 2)
