"""Counting TPUs, and torch-tpu's variables, on nodes whose /sys and /dev pretend to have some. No TPU runs here."""

import pytest
from harness import IDISTRUN
from harness.jobs import lines_of, sh, start_job, wait_all

V6E, V7, GOOGLES_NETWORK_CARD = "0x006f", "0x0076", "0x0042"
WORKER = sh(
    'echo "$RANK $(hostname) $TORCH_TPU_TOPOLOGY $TORCH_TPU_SLICEBUILDER_ADDRESSES $TORCH_TPU_XPROF_SESSION_ID"'
)


def plug_in(cluster, node, *ids, withheld=0):
    """The last `withheld` are on the bus, but a container has only a placeholder for each."""
    folder = cluster.folder / f"hardware-{node.name}"
    (folder / "dev/vfio").mkdir(parents=True)
    for number, pci_id in enumerate(ids):
        device, group = folder / f"bus/pci/devices/0000:00:{number:02}.0", folder / f"dev/vfio/{number}"
        device.mkdir(parents=True)
        (device / "vendor").write_text("0x1ae0\n")
        (device / "device").write_text(f"{pci_id}\n")
        (device / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{number}")
        group.symlink_to("/dev/null") if number < len(ids) - withheld else group.touch()
    node.namespaces.configure(
        """
        cd "$1"
        for name in null zero urandom; do touch dev/$name; mount --bind /dev/$name dev/$name; done
        mount --rbind dev /dev
        mount --bind bus /sys/bus
        """,
        folder,
    )


def with_tpus(cluster, *ids, **options):
    (node,) = cluster.add_nodes("n1")
    plug_in(cluster, node, *ids, **options)
    return node


def seen_by(*launchers):
    """Each rank's host, and the topology and addresses, which must be the same for all, as must the session."""
    rows = [line.split() for line in lines_of(launchers)]
    ((topology, addresses, session),) = {tuple(row[2:]) for row in rows}
    assert session.isdigit()
    return [row[1] for row in rows], topology, addresses.split(",")


@pytest.mark.parametrize(
    ("count", "model", "topology"), [("tpu", V6E, "2,2,1"), ("auto", V7, "1,2,1,2"), (4, V6E, "2,2,1")]
)
def test_each_usable_device_gets_a_worker_and_an_address(cluster, count, model, topology):
    node = with_tpus(cluster, GOOGLES_NETWORK_CARD, *[model] * 8, withheld=4)
    job = node.run(IDISTRUN, "--nproc-per-node", count, *WORKER)
    assert seen_by(job) == (["n1"] * 4, topology, [f"localhost:{port}" for port in range(8070, 8074)])


def test_the_addresses_are_in_the_order_of_the_ranks_also_after_a_restart(cluster):
    nodes = cluster.add_nodes("n1", "n2", "n3")
    for node in nodes:
        plug_in(cluster, node, V7, V7)
    line = [IDISTRUN, "--nnodes", 3, "--rdzv-backend", "c10d", "--rdzv-endpoint", "n1", "--nproc-per-node", "tpu"]
    worker = sh(f'[ "$IDIST_GENERATION" = 1 ] && {WORKER[-1]}')
    variables = {"TPU_TOPOLOGY": "1x3", "TORCH_TPU_BASE_PORT": 9000}
    launchers = [
        node.start(*line, "--max-restarts", 1, "--node-rank", rank, *worker, env=variables)
        for node, rank in zip(nodes, [1, 2, 0], strict=True)
    ]
    assert seen_by(*wait_all(launchers)) == (
        ["n3", "n3", "n1", "n1", "n2", "n2"],
        "1,3,1,2",
        [f"10.77.0.{number}:{port}" for number in (3, 1, 2) for port in (9000, 9001)],
    )


def test_nodes_without_ipv4_are_listed_by_name(cluster):
    nodes = cluster.add_nodes("n1", "n2", ipv4=False, ipv6=True)
    for node in nodes:
        plug_in(cluster, node, V6E)
    launchers = start_job(nodes, "--nproc-per-node", "tpu", *WORKER, env={"TORCH_TPU_TOPOLOGY": "1,2,1"})
    assert seen_by(*wait_all(launchers)) == (["n1", "n2"], "1,2,1", ["n1:8070", "n2:8070"])


def test_a_mask_is_dealt_out_and_the_users_own_values_are_kept(cluster):
    node = with_tpus(cluster, *[V7] * 8)
    own = {"TORCH_TPU_SLICEBUILDER_ADDRESSES": "a:1,b:2", "TORCH_TPU_XPROF_SESSION_ID": 7, "TPU_VISIBLE_DEVICES": "4,5"}
    job = node.run(IDISTRUN, "--nproc-per-node", "tpu", *sh(f"{WORKER[-1]} $TPU_VISIBLE_DEVICES"), env=own)
    assert lines_of([job]) == ["0 n1 1,1,1,2 a:1,b:2 7 4", "1 n1 1,1,1,2 a:1,b:2 7 5"]


@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_number_of_workers_that_is_no_slice_gets_nothing(cluster, count):
    job = with_tpus(cluster, *[V6E] * 4).run(IDISTRUN, "--nproc-per-node", count, "env")
    assert "RANK=0" in job.out and "TPU" not in job.out


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        ([], {"TPU_VISIBLE_DEVICES": "0,1"}, "2 devices of a TPU v6e form no slice; choose 1 or 4 or 8 of them"),
        (["--nnodes", 2], {}, "set TORCH_TPU_TOPOLOGY"),
        (["--nnodes", 2], {"TPU_TOPOLOGY": "4x4"}, "that slice has 16 devices, and the job 2 times 4 workers"),
        (["--nnodes", "1:2"], {"TPU_TOPOLOGY": "2x4"}, "the job 1 to 2 times 4 workers"),
        ([], {"TORCH_TPU_TOPOLOGY": "2xx2"}, "expected the chips along each side"),
        ([], {"TORCH_TPU_BASE_PORT": 65534}, "TORCH_TPU_BASE_PORT"),
    ],
)
def test_a_job_that_cannot_be_a_slice_is_refused(cluster, options, variables, words):
    line = [IDISTRUN, "--nproc-per-node", "tpu", "--rdzv-endpoint", "n1", "--rdzv-backend", "c10d", *options, "true"]
    assert words in with_tpus(cluster, *[V6E] * 4).run(*line, env=variables, code=2).err


def test_a_node_without_a_usable_tpu_says_so(cluster):
    job = with_tpus(cluster, V6E, withheld=1).run(IDISTRUN, "--nproc-per-node", "tpu", "true", code=2)
    assert "this machine shows no such device" in job.err
