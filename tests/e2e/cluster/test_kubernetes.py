"""What Kubernetes does to a launcher: PID 1, Kubeflow's variables, and names that resolve late. Pods are namespaces."""

import os
import signal
from pathlib import Path

import pytest
import yaml
from harness import IDISTRUN, ROOT, wait_until
from harness.cluster import AS_ROOT
from harness.jobs import UNTIL_GO, WORKERS, lines_of, sh, verdict_of, wait_all

EXAMPLE = ROOT / "docs" / "examples" / "indexed-job.yaml"
# unshare waits outside the new namespace, and returns the code of its PID 1. Some versions leave TERM ignored there.
CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "env", "--default-signal", "setsid"]
TWO_PODS = [IDISTRUN, "--nnodes=2", "--master-addr=pod-0"]
NOT_RESOLVED = "has a name that does not resolve here"
PLACE = sh('echo "$RANK of $WORLD_SIZE on $(hostname) meets at $MASTER_ADDR:$MASTER_PORT"')


def start_container(pod, *command, **options):
    return pod.start(*CONTAINER, *command, **options)


def children_of(pid):
    """Zombies too."""
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def pid_1_of(container):
    """As it is numbered outside. Call this once the container has printed something."""
    (pid,) = children_of(container.pid)
    status = Path(f"/proc/{pid}/status").read_text()
    assert "Name:\tidistrun\n" in status and f"\t{pid}\t1\n" in status, status
    return pid


def places(pods, meeting):
    """What PLACE prints when each pod has two workers."""
    return [f"{rank} of {2 * len(pods)} on {pods[rank // 2].name} meets at {meeting}" for rank in range(2 * len(pods))]


def test_term_to_one_pod_gives_every_worker_time_to_save(cluster):
    worker = sh(f"""
        trap 'echo saving; {UNTIL_GO}; echo "saved $RANK"; exit 0' TERM
        echo ready; while :; do sleep 1 & wait; done
    """)
    pods = cluster.add_nodes("pod-0", "pod-1")
    containers = [start_container(pod, *TWO_PODS, "--nproc-per-node=2", *worker) for pod in pods]
    for container in containers:
        container.wait_for("^ready$", 2)
    os.kill(pid_1_of(containers[1]), signal.SIGTERM)
    for container in containers:
        container.wait_for("^saving$", 2)
    cluster.write("go", "")
    saved = [line for line in lines_of(wait_all(containers)) if line.startswith("saved")]
    assert saved == [f"saved {rank}" for rank in range(4)]


@pytest.mark.parametrize(("prelude", "code"), [(":", 143), ("trap '' TERM", 137)], ids=["dies", "lingers"])
def test_term_ends_a_pod_whose_worker_does_not_handle_it(cluster, prelude, code):
    (pod,) = cluster.add_nodes("pod-0")
    grace = "0.2" if code == 137 else "1h"
    worker = sh(f"{prelude}; echo ready; exec sleep 3600")
    container = start_container(pod, IDISTRUN, "--shutdown-timeout", grace, *worker)
    container.wait_for("^ready$")
    os.kill(pid_1_of(container), signal.SIGTERM)
    container.wait(code)


def test_term_ends_a_pod_that_still_waits_for_the_others(cluster):
    (pod,) = cluster.add_nodes("pod-1")
    container = start_container(pod, *TWO_PODS, "true")
    container.wait_for(NOT_RESOLVED)
    os.kill(pid_1_of(container), signal.SIGTERM)
    container.wait(143)


@pytest.mark.parametrize(("ending", "code"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_every_pod_returns_the_culprits_code(cluster, ending, code):
    worker = sh(f'if [ "$RANK" = 1 ]; then {ending}; fi; exec sleep 3600')
    containers = [start_container(pod, *TWO_PODS, *worker) for pod in cluster.add_nodes("pod-0", "pod-1")]
    assert "rank 1 on pod-1" in verdict_of(*wait_all(containers, code))


def test_orphans_are_reaped_while_the_job_runs(cluster):
    (pod,) = cluster.add_nodes("pod-0")
    orphan = cluster.write("orphan", "until [ -e leave ]; do sleep 0.02; done; exit 9")
    container = start_container(pod, IDISTRUN, *sh(f"(setsid sh {orphan} &); echo ready; {UNTIL_GO}"))
    container.wait_for("^ready$")
    init = pid_1_of(container)
    (agent,) = children_of(init)
    # What `kubectl exec` leaves behind falls to PID 1 itself.
    user = ["--user", "--preserve-credentials"] if AS_ROOT else []
    cluster.run("nsenter", "--target", init, *user, "--pid", *sh(f"sh {orphan} >/dev/null 2>&1 &"))
    assert len(children_of(init)) == len(children_of(agent)) == 2

    cluster.write("leave", "")
    wait_until(lambda: children_of(init) == [agent] and len(children_of(agent)) == 1, "both orphans are reaped")
    cluster.write("go", "")
    assert "root cause" not in container.wait().err


def test_a_shell_opened_in_the_pod_does_not_hold_up_its_end(cluster):
    (pod,) = cluster.add_nodes("pod-0")
    container = start_container(pod, IDISTRUN, *sh(f"echo ready; {UNTIL_GO}; exit 3"))
    container.wait_for("^ready$")
    user = ["--user", "--preserve-credentials"] if AS_ROOT else []
    shell = cluster.start("nsenter", "--target", pid_1_of(container), *user, "--pid", *sh("echo in; exec sleep 3600"))
    shell.wait_for("^in$")
    cluster.write("go", "")
    container.wait(3)
    shell.wait(None)


# The variables of each pod, after pkg/controller.v1/pytorch in kubeflow/training-operator and
# pkg/runtime/framework/plugins/torch in kubeflow/trainer.
def old_pytorch_job(index):
    meeting = {"MASTER_ADDR": "job-master-0", "MASTER_PORT": 23456}
    return meeting | {"PYTHONUNBUFFERED": 0, "WORLD_SIZE": 3, "RANK": index}


def pytorch_job(index):
    meeting = {"PET_MASTER_ADDR": "job-master-0", "PET_MASTER_PORT": 23456}
    shape = {"WORLD_SIZE": 6, "PET_NNODES": 3, "PET_NPROC_PER_NODE": 2, "PET_NODE_RANK": index}
    return old_pytorch_job(index) | meeting | shape


def elastic_pytorch_job(_):
    meeting = {"PET_RDZV_ENDPOINT": "job-worker-0:23456", "PET_RDZV_BACKEND": "c10d"}
    return meeting | {"PYTHONUNBUFFERED": 0, "PET_NNODES": "2:3", "PET_NPROC_PER_NODE": 2, "PET_MAX_RESTARTS": 100}


def train_job(index):
    meeting = {"PET_MASTER_ADDR": "job-node-0-0.job", "PET_MASTER_PORT": 29500}
    return meeting | {"PET_NNODES": 3, "PET_NPROC_PER_NODE": 2, "PET_NODE_RANK": index, "JOB_COMPLETION_INDEX": index}


@pytest.mark.parametrize(
    ("variables", "names", "service", "port"),
    [
        pytest.param(pytorch_job, "job-master-0 job-worker-0 job-worker-1", "job-master-0", 23456, id="PyTorchJob"),
        pytest.param(pytorch_job, "gpu-c gpu-b gpu-a", "job-master-0", 23456, id="hostNetwork"),
        pytest.param(
            elastic_pytorch_job, "job-worker-0 job-worker-1 job-worker-2", "job-worker-0", 23456, id="elastic"
        ),
        pytest.param(train_job, "job-node-0-0 job-node-0-1 job-node-0-2", "job-node-0-0.job", 29500, id="TrainJob"),
    ],
)
def test_kubeflows_variables_are_enough(cluster, variables, names, service, port):
    pods = cluster.add_nodes(*names.split())
    for pod in pods:
        pod.set_hosts(f"{pod.ipv4} {pod.name}", f"{pods[0].ipv4} {service}")
    containers = [start_container(pod, IDISTRUN, *PLACE, env=variables(index)) for index, pod in enumerate(pods)]
    assert lines_of(wait_all(containers)) == places(pods, f"{service}:{port}")


def test_the_kubeflow_example_gives_pods_that_share_no_home_their_secret(cluster):
    trainer = yaml.safe_load((EXAMPLE.parent / "train-job.yaml").read_text())["spec"]["trainer"]
    secrets = {entry["name"]: "from a Secret" for entry in trainer["env"] if "secretKeyRef" in entry["valueFrom"]}
    pods = cluster.add_nodes("job-node-0-0", "job-node-0-1", "job-node-0-2")
    containers = []
    for index, pod in enumerate(pods):
        pod.set_hosts(f"{pods[0].ipv4} job-node-0-0.job")
        env = train_job(index) | secrets | {"HOME": "/dev/shm"}
        containers.append(start_container(pod, *trainer["command"], *PLACE, env=env))
    assert lines_of(wait_all(containers)) == places(pods, "job-node-0-0.job:29500")


def test_both_examples_give_their_pods_shared_memory():
    _, job = yaml.safe_load_all(EXAMPLE.read_text())
    (patch,) = yaml.safe_load((EXAMPLE.parent / "train-job.yaml").read_text())["spec"]["runtimePatches"]
    (replicated,) = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    for pod in (one["spec"]["template"]["spec"] for one in (job, replicated["template"])):
        mounts = {mount["mountPath"]: mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
        assert {"name": mounts["/dev/shm"], "emptyDir": {"medium": "Memory"}} in pod["volumes"]


def test_an_old_operators_variables_serve_as_options(cluster):
    pods = cluster.add_nodes("job-master-0", "job-worker-0", "job-worker-1")
    command = sh('exec idistrun --nnodes="$WORLD_SIZE" --node-rank="$RANK" --nproc-per-node=2 "$@"')
    containers = [
        start_container(pod, *command, "sh", *PLACE, env=old_pytorch_job(index)) for index, pod in enumerate(pods)
    ]
    assert lines_of(wait_all(containers)) == places(pods, "job-master-0:23456")


@pytest.mark.torch
def test_pytorch_reduces_over_the_pods_of_a_pytorch_job(cluster):
    pods = cluster.add_nodes("job-master-0", "job-worker-0")
    shape = {"WORLD_SIZE": 2, "PET_NNODES": 2, "PET_NPROC_PER_NODE": 1}
    containers = [
        start_container(pod, IDISTRUN, WORKERS / "all_reduce.py", env=pytorch_job(index) | shape)
        for index, pod in enumerate(pods)
    ]
    assert lines_of(wait_all(containers)) == ["rank 0 of 2 has 3", "rank 1 of 2 has 3"]


def test_completion_indexes_order_pods_whose_host_names_do_not(cluster):
    pods = cluster.add_nodes("gpu-c", "gpu-b", "gpu-a")
    command = [IDISTRUN, "--nnodes=3", "--nproc-per-node=2", "--master-addr=gpu-c", *PLACE]
    containers = [start_container(pod, *command, env={"JOB_COMPLETION_INDEX": index}) for index, pod in enumerate(pods)]
    assert lines_of(wait_all(containers)) == places(pods, "gpu-c:29500")


def run_example(cluster, args=None):
    """Does with the example what Kubernetes would, publishing the pods' names only after each has missed them."""
    service, job = yaml.safe_load_all(EXAMPLE.read_text())
    name, template = job["metadata"]["name"], job["spec"]["template"]["spec"]
    (container,) = template["containers"]
    # Without any one of these, the pods would have no names or would not run together.
    assert (service["spec"]["clusterIP"], service["spec"]["selector"]) == ("None", {"job-name": name})
    assert template["subdomain"] == service["metadata"]["name"]
    assert (job["spec"]["completionMode"], job["spec"]["parallelism"]) == ("Indexed", job["spec"]["completions"])

    pods = cluster.add_nodes(*(f"{name}-{index}" for index in range(job["spec"]["completions"])))
    command = container["command"] + (args or container["args"])
    variables = {entry["name"]: entry.get("value", "from a Secret") for entry in container["env"]}
    containers = []
    for index, pod in enumerate(pods):
        pod.set_hosts(f"{pod.ipv4} {pod.name}.{template['subdomain']}.default.svc.cluster.local {pod.name}")
        # Pods share no folder.
        folder = cluster.folder / pod.name
        folder.mkdir()
        env = variables | {"JOB_COMPLETION_INDEX": index, "HOME": folder}
        containers.append(start_container(pod, "env", "--chdir", folder, *command, env=env))
    for started in containers:
        started.wait_for(NOT_RESOLVED)
    for pod in pods:
        pod.set_hosts(*(f"{other.ipv4} {other.name}.{template['subdomain']}" for other in pods))
    return pods, wait_all(containers)


def test_the_example_waits_for_its_first_pods_name(cluster):
    pods, containers = run_example(cluster, PLACE)
    assert lines_of(containers) == places(pods, "train-0.train:29500")


@pytest.mark.torch
def test_the_example_trains(cluster):
    _, containers = run_example(cluster)
    (result,) = [line for line in lines_of(containers) if line.startswith("result ")]
    assert result.endswith(" world_size=4")
