"""However a SLURM job asks for GPUs and CPUs, the one-line form gives each node all that the job has there."""

import re
import shlex

import pytest
from harness import IDISTRUN, ROOT
from harness.jobs import WORKERS, sh
from harness.slurm import Hardware, Slurm, end_of, run_batch, wrapped

HARDWARE = {
    "n1": Hardware(sockets=2, gpus=("a", "a", "a", "a")),
    "n2": Hardware(sockets=2, gpus=("a", "a", "b", "b")),
    "n3": Hardware(threads=2, gpus=("a", "a")),
}
SHOW = sh("echo has $(hostname) $SLURM_CPUS_ON_NODE $LOCAL_WORLD_SIZE $CUDA_VISIBLE_DEVICES")
LAUNCH = [IDISTRUN, "--nnodes", 2, "--nproc-per-node", "gpu", *SHOW]

# A request, and how many CPUs and GPUs SLURM gives it on n1 and n2.
REQUESTS = {
    "--ntasks-per-node=4 --gpus-per-task=1 --cpus-per-task=2": [(8, 4), (8, 4)],
    "--ntasks=5 --gpus-per-task=1": [(4, 4), (1, 1)],
    "--ntasks=6 --gpus-per-task=a:1 --mem-per-cpu=100": [(4, 4), (2, 2)],
    "--ntasks=8 --ntasks-per-gpu=2": [(4, 2), (4, 2)],
    "--gpus=7 --mem=500": [(1, 4), (1, 3)],
    "--gpus-per-node=2 --cpus-per-gpu=3 --mem-per-gpu=400": [(6, 2), (6, 2)],
    "--gres=gpu:3,nic:1 --hint=nomultithread": [(1, 3), (1, 3)],
    "--gpus-per-socket=1 --sockets-per-node=2 --ntasks-per-node=8": [(8, 2), (8, 2)],
    "--exclusive": [(8, 4), (8, 4)],
    "--exclusive --gpus-per-node=1": [(8, 4), (8, 4)],
}


@pytest.fixture
def head(cluster):
    cluster.add_nodes(*HARDWARE)
    with Slurm(cluster, HARDWARE) as slurm:
        yield slurm.head


def shares_in(output):
    """Each node's CPUs and GPUs, which must also be the number of its workers."""
    nodes = sorted(set(re.findall(r"(?m)^has (\w+) (\d+) (\d+) (\S+)$", output)))
    assert all(int(workers) == len(gpus.split(",")) for *_, workers, gpus in nodes), output
    return [(int(cpus), int(workers)) for _, cpus, workers, _ in nodes]


def test_an_allocation_gives_each_node_all_that_it_has(head):
    for request, shares in REQUESTS.items():
        job = head.run("salloc", "--nodes=2", "--nodelist=n1,n2", *request.split(), *LAUNCH)
        assert shares_in(job.out) == shares, request


def test_a_batch_job_does_too(cluster, head):
    for request in list(REQUESTS)[::3]:
        output, *_ = run_batch(cluster, head, "--nodes=2", "--nodelist=n1,n2", *request.split(), wrapped(*LAUNCH))
        assert shares_in(output) == REQUESTS[request], (request, output)


def test_some_nodes_of_a_job_that_counts_its_gpus_in_all(head):
    job = head.run("salloc", "--nodes=3", "--gpus=10", "--ntasks-per-node=2", *LAUNCH)
    assert shares_in(job.out) in ([(2, 4), (2, 4)], [(2, 4), (2, 2)])


def test_the_step_keeps_other_resources_and_workers_see_what_was_asked_for(head):
    request = ["--nodes=2", "--gpus-per-node=2", "--gres=nic:1", "--cpus-per-task=3", "--mem=100"]
    worker = sh(
        "echo $SLURM_GPUS_PER_NODE $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $SLURM_GPUS_PER_SOCKET; scontrol show step"
    )
    output = head.run("salloc", *request, IDISTRUN, "--nnodes", 2, *worker).out
    assert output.splitlines().count("2 3 100") == 2 and re.search(r"TresPerNode=gres.nic:1", output)


def test_without_scontrol_the_variables_tell(cluster, head):
    broken = cluster.write("bin/scontrol", "#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)
    request = ["--nodelist=n1,n2", "--ntasks-per-node=4", "--gpus-per-task=1"]
    job = head.run("salloc", "--nodes=2", *request, *sh(f'PATH={broken.parent}:$PATH exec "$0" "$@"'), *LAUNCH)
    assert shares_in(job.out) == [(4, 4), (4, 4)]


def test_a_job_without_gpus_that_one_with_gpus_submitted(cluster, head):
    line = wrapped(IDISTRUN, "--nnodes", 2, "hostname")
    submit = ["sbatch", "--parsable", "--nodes=2", "--nodelist=n1,n2", "--output=next", line]
    output, *_ = run_batch(cluster, head, "--gpus=2", "--cpus-per-gpu=2", "--mem-per-gpu=50", wrapped(*submit))
    state, _ = end_of(head, output.strip())
    output = (cluster.folder / "next").read_text()
    assert (sorted(re.findall(r"(?m)^n\d$", output)), state) == (["n1", "n2"], "COMPLETED"), output


def test_the_line_shown_to_a_crowded_step_keeps_its_gpus(head):
    salloc = ["salloc", "--nodes=2", "--nodelist=n1,n2", "--ntasks-per-node=4", "--gpus-per-task=1"]
    line = re.search(r" run: (.*) \.\.\.", head.run(*salloc, "srun", IDISTRUN, *SHOW, code=2).err)[1]
    assert shares_in(head.run(*salloc, *shlex.split(line), *SHOW[1:]).out) == [(4, 4), (4, 4)]


@pytest.mark.torch
def test_the_example_script(cluster, head):
    (cluster.folder / "train.py").symlink_to(WORKERS / "all_reduce.py")
    script = ROOT / "docs" / "examples" / "train.sbatch"
    output, state, _ = run_batch(cluster, head, "--cpus-per-task=4", "--gpus-per-node=1", script)
    assert (sorted(output.splitlines()), state) == (["rank 0 of 2 has 3", "rank 1 of 2 has 3"], "COMPLETED")
