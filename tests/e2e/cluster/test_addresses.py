"""MASTER_ADDR, and the address that the user stated, mean what scripts take them to mean."""

import pytest
from harness import IDISTRUN
from harness.elastic import ElasticJob
from harness.jobs import UNTIL_GO, WORKERS, lines_of, sh, wait_all

WHERE = sh('echo "$RANK $MASTER_ADDR:$MASTER_PORT"')
KNOCK = f'python {WORKERS / "knock.py"} "$MASTER_ADDR" "$MASTER_PORT" | sort -u'
C10D = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint"]


@pytest.mark.torch
def test_an_asynchronous_checkpoint_is_saved_when_node_0_does_not_coordinate(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    script = cluster.write(
        "save.py",
        """
        import os, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
        from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
        if __name__ == "__main__":
            dist.init_process_group("gloo")
            kind = AsyncCheckpointerType.PROCESS
            checkpoint.async_save({"w": torch.ones(3)}, checkpoint_id="saved", async_checkpointer_type=kind).result()
            print(os.environ["MASTER_ADDR"])
            dist.destroy_process_group()
        """,
    )
    launchers = [node.start(IDISTRUN, *C10D, "n2", "--node-rank", rank, script) for rank, node in enumerate([n1, n2])]
    assert lines_of(wait_all(launchers)) == [n1.ipv4] * 2
    assert (cluster.folder / "saved" / ".metadata").exists()


def test_master_addr_follows_node_0_through_an_elastic_job(cluster):
    n1, n2, n3 = cluster.add_nodes("n1", "n2", "n3")
    program = sh(f'echo "generation $IDIST_GENERATION at $MASTER_ADDR $({KNOCK})"; {UNTIL_GO}')
    job = ElasticJob(cluster, "2:3", program=program)
    job.start(n1, n2, n3)
    for names in ["n1", "n2", "n3"], ["n2", "n3"]:
        events = job.wait_for_nodes(*names)
        first = next(node for node in cluster.nodes if node.name == events[0]["host"])
        for name in names:
            job[name].wait_for(rf"^generation {events[0]['generation']} at ({first.name}|{first.ipv4}) served$")
        job["n1"].signal()
    job["n1"].wait(143)
    job.finish("n2", "n3")


@pytest.mark.parametrize(("host", "spelled"), [("localhost",) * 2, ("N1", "n1"), ("10.77.0.1",) * 2, ("0.0.0.0",) * 2])
def test_one_node_serves_its_store_at_the_stated_address(cluster, host, spelled):
    (node,) = cluster.add_nodes("n1")
    script = sh(f"echo $MASTER_ADDR:$MASTER_PORT $({KNOCK})")
    assert node.run(IDISTRUN, "--master-addr", host, "--master-port", 5000, *script).out == f"{spelled}:5000 served\n"


@pytest.mark.parametrize("host", ["n2", "nowhere"])
def test_one_node_runs_whatever_other_address_is_stated(cluster, host):
    n1, _ = cluster.add_nodes("n1", "n2")
    assert n1.run(IDISTRUN, "--master-addr", host, *sh(f"echo $MASTER_ADDR $({KNOCK})")).out == "127.0.0.1 served\n"


@pytest.mark.torch
@pytest.mark.parametrize(("ipv4", "url"), [(True, "tcp://n1:5000"), (False, "tcp://$MASTER_ADDR:$MASTER_PORT")])
def test_a_scripts_own_url_leads_to_the_store(cluster, ipv4, url):
    n1, n2 = cluster.add_nodes("n1", "n2", ipv4=ipv4, ipv6=not ipv4)
    script = cluster.write(
        "url.py",
        f"""
        import os, torch.distributed as dist
        dist.init_process_group("gloo", os.path.expandvars("{url}"), rank=int(os.environ["RANK"]), world_size=2)
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    endpoint = "n1:5000" if ipv4 else f"[{n1.ipv6}]:5000"
    wait_all([node.start(IDISTRUN, *C10D, endpoint, script) for node in (n1, n2)])


def test_a_name_whose_first_address_is_not_the_one_that_worked_is_not_handed_on(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    n2.set_hosts("127.0.0.9 n1", f"{n1.ipv4} n1")
    launchers = [
        n1.start(IDISTRUN, *C10D, "n1", *WHERE),
        n2.start(IDISTRUN, *C10D, "n1", "--rdzv-conf=is_host=0", *WHERE),
    ]
    assert lines_of(wait_all(launchers)) == ["0 n1:29400", f"1 {n1.ipv4}:29400"]


@pytest.mark.parametrize(("backend", "own"), [("static", "localhost"), ("static", "0.0.0.0"), ("c10d", "localhost")])
def test_node_0_may_call_itself_localhost(cluster, backend, own):
    n1, n2 = cluster.add_nodes("n1", "n2")
    line = [IDISTRUN, "--nnodes=2", "--rdzv-backend", backend, "--rdzv-endpoint"]
    launchers = [n1.start(*line, f"{own}:5000", "--node-rank=0", *WHERE), n2.start(*line, "n1:5000", *WHERE)]
    assert lines_of(wait_all(launchers)) == [f"0 {n1.ipv4}:5000", "1 n1:5000"]


def test_another_node_that_is_told_localhost_says_why_it_finds_no_job(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    launchers = [
        n1.start(IDISTRUN, "--nnodes=2", "--node-rank=1", "--master-addr=localhost", "true"),
        n2.start(IDISTRUN, "--nnodes=2", "true", env={"JOB_COMPLETION_INDEX": 1}),
    ]
    for launcher in wait_all(launchers, 125):
        assert ":29500 leads only to this machine, where no node 0 has turned up" in launcher.err
        assert "giving up in" not in launcher.err


def test_launchers_in_one_pod_meet_whatever_its_index(cluster):
    (pod,) = cluster.add_nodes("n1")
    wait_all([pod.start(IDISTRUN, *C10D, "localhost", "true", env={"JOB_COMPLETION_INDEX": 3}) for _ in range(2)])


def test_a_stated_ipv6_address_gives_way_to_node_0s_name(cluster):
    nodes = cluster.add_nodes("n1", "n2", ipv4=False, ipv6=True)
    launchers = [node.start(IDISTRUN, "--nnodes=2", "--master-addr", nodes[0].ipv6, *WHERE) for node in nodes]
    assert lines_of(wait_all(launchers)) == ["0 n1:29500", "1 n1:29500"]


def test_nodes_with_stated_ranks_may_run_different_programs(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    line = [IDISTRUN, "--nnodes=2", "--master-addr=n1", "--node-rank"]
    assert lines_of(wait_all([n1.start(*line, 0, "true"), n2.start(*line, 1, "echo", "client")])) == ["client"]


@pytest.mark.parametrize(
    ("options", "variables", "interface"),
    [
        ([], {}, "lo"),
        ([], {"GLOO_SOCKET_IFNAME": "ib0,ib1"}, "ib0"),
        ([], {"TP_SOCKET_IFNAME": "ib2"}, "ib2"),
        (["--network-interface=lo"], {"TP_SOCKET_IFNAME": "ib2"}, "lo"),
    ],
)
def test_tensorpipe_gets_the_chosen_interface(local, options, variables, interface):
    assert local.run(IDISTRUN, *options, *sh("echo $TP_SOCKET_IFNAME"), env=variables).out == f"{interface}\n"
