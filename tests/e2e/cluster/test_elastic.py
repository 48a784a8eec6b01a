"""Elastic jobs regroup as nodes come and go, and go on without their coordinator."""

import json
import os
import shutil
import signal

import pytest
from harness import IDISTRUN, wait_until
from harness.cluster import SYSTEM_PATH
from harness.elastic import ElasticJob, hosts_of
from harness.jobs import (
    UNTIL_GO,
    agent_of,
    is_stopped,
    pid_of,
    read_events,
    sh,
    start_job,
    verdict_of,
    wait_all,
)
from harness.process import is_alive

SOON = ["--node-timeout", 3]
NEVER = ["--node-timeout", "1h"]  # so only what is known, and no silence, can move the job


def started(cluster, nnodes, count, *options, **settings):
    nodes = cluster.add_nodes(*(f"n{number + 1}" for number in range(count)))
    job = ElasticJob(cluster, nnodes, *options, **settings)
    job.start(*nodes)
    return job, nodes, job.wait_for_nodes(*(node.name for node in nodes))


def connections(node, *conditions):
    return len(node.run("ss", "-Ht", "state", "established", *conditions).out.splitlines())


def without(events, name):
    return [host for host in hosts_of(events) if host != name]


@pytest.mark.parametrize("victim", ["n1", "n2"])
@pytest.mark.parametrize("target", [agent_of, lambda launcher: launcher.pid], ids=["agent", "guardian"])
def test_a_killed_node_costs_no_wait_and_no_restart(cluster, victim, target):
    job, _, before = started(cluster, "2:3", 3, *NEVER)
    os.kill(target(job[victim]), signal.SIGKILL)
    after = job.wait_for_nodes(*without(before, victim))
    assert hosts_of(after) == without(before, victim) and after[0]["restarts"] == 0
    job["n3"].wait_for(f"regroups with 2 nodes: {victim}.* was lost")
    job.finish(*hosts_of(after))
    job[victim].wait(None)


def test_launchers_on_one_machine_do_not_take_a_lost_coordinator_for_themselves(cluster):
    (node,) = cluster.add_nodes("n1")
    line = [IDISTRUN, "--nnodes=2:3", "--rdzv-endpoint=localhost:29400", *sh('echo "of $WORLD_SIZE"; exec sleep 1000')]
    first = node.start(*line)
    wait_until(lambda: node.run("ss", "-Hltn", "sport", "29400").out, "the first launcher listens")
    others = [node.start(*line) for _ in range(2)]
    for launcher in (first, *others):
        launcher.wait_for("^of 3")
    os.kill(first.pid, signal.SIGKILL)
    first.wait(None)
    for launcher in others:
        launcher.wait_for("^of 2")
        assert "no longer the coordinator" not in launcher.err
    os.kill(others[0].pid, signal.SIGINT)
    wait_all(others, None)


@pytest.mark.torch
def test_pytorch_meets_again_at_the_new_coordinators_store(cluster):
    script = cluster.write(
        "train.py",
        """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        while True:
            total = torch.ones(1)
            dist.all_reduce(total)
            if total < 3:
                break
            print("sum 3")
            time.sleep(0.1)
        print("sum", int(total), "at port", os.environ["MASTER_PORT"])
        dist.destroy_process_group()
        """,
    )
    nodes = cluster.add_nodes("n1", "n2", "n3")
    launchers = [node.start(IDISTRUN, "--nnodes", "2:3", "--master-addr", "n1", script) for node in nodes]
    launchers[1].wait_for("^sum 3")
    launchers[0].signal(signal.SIGKILL)
    assert all(launcher.out.endswith("sum 2 at port 29500\n") for launcher in wait_all(launchers[1:]))
    launchers[0].wait(None)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_node_that_is_cut_off_stops_its_workers_and_later_rejoins(cluster, victim):
    job, nodes, before = started(cluster, "2:3", 3, *SOON)
    name = nodes[victim].name
    worker = job.worker_on(next(event for event in before if event["host"] == name))
    nodes[victim].cut_off()
    job.wait_for_nodes(*without(before, name))
    assert not is_alive(worker)
    job["n2"].wait_for(f"regroups with 2 nodes: {name}")
    nodes[victim].reconnect()
    assert hosts_of(job.wait_for_nodes("n1", "n2", "n3")) == [*without(before, name), name]
    job.finish("n1", "n2", "n3")


@pytest.mark.skipif(not shutil.which("nft", path=SYSTEM_PATH), reason="a firewall needs the program 'nft'")
@pytest.mark.parametrize("victim", [0, 2])
def test_a_firewall_that_resets_is_not_taken_for_a_death(cluster, victim):
    job, nodes, before = started(cluster, "2:3", 3, *SOON)
    name = nodes[victim].name
    worker = job.worker_on(next(event for event in before if event["host"] == name))
    nodes[victim].wall_off()
    job.wait_for_nodes(*without(before, name))
    assert not is_alive(worker)
    nodes[victim].take_down_wall()
    job.wait_for_nodes("n1", "n2", "n3")
    job.finish("n1", "n2", "n3")


def test_two_nodes_killed_together_cost_no_wait(cluster):
    job, _, before = started(cluster, "3:5", 5, *NEVER)
    for event in before:
        job.worker_on(event)
    wait_until(lambda: all(connections(node) >= 9 for node in cluster.nodes), "the nodes watch each other")
    # A stopped agent leaves pings unread, so that its sessions end in a reset.
    agents = [agent_of(job[name]) for name in ("n1", "n5")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for agent in agents:
            os.kill(agent, number)
    job.finish(*hosts_of(job.wait_for_nodes("n2", "n3", "n4")))
    wait_all([job["n1"], job["n5"]], 125)


def test_twins_that_meet_become_one_job(cluster):
    n1, n2, n3 = cluster.add_nodes("n1", "n2", "n3")
    program = sh(f"echo rank $RANK of $WORLD_SIZE; {UNTIL_GO}")
    job = ElasticJob(cluster, "1:3", *NEVER, endpoint="n1,n2", program=program)
    n1.cut_off()
    job.start(n2, n3)
    job["n2"].wait_for("^rank 0 of 2")
    job.start(n1)
    job["n1"].wait_for("^rank 0 of 1")
    n1.reconnect()
    assert hosts_of(job.wait_for_nodes("n1", "n2", "n3")) == ["n2", "n3", "n1"]
    job["n1"].wait_for("this job was started twice, and n2 coordinates the older one")
    job.finish("n1", "n2", "n3")


def test_a_finished_job_does_not_run_again_when_its_coordinator_is_lost(cluster):
    program = sh(f"echo worker $$; [ $RANK = 0 ] || {UNTIL_GO}")
    nodes = cluster.add_nodes("n1", "n2", "n3")
    meeting = ["--nnodes", "2:3", "--rdzv-endpoint", "file://meet", *NEVER]
    launchers = [node.start(IDISTRUN, *meeting, *program) for node in nodes]
    workers = [pid_of(launcher, "worker") for launcher in launchers]
    wait_until(lambda: '"has_finished":true' in (cluster.folder / "meet").read_text(), "rank 0's end is on record")
    holder = json.loads((cluster.folder / "meet").read_text().partition("\n")[2])["holder"]["host"]
    coordinator = launchers.pop([node.name for node in nodes].index(holder))
    os.kill(agent_of(coordinator), signal.SIGSTOP)
    cluster.write("go", "")
    wait_until(lambda: not any(map(is_alive, workers)), "all workers have exited")
    os.kill(agent_of(coordinator), signal.SIGKILL)
    assert [launcher.out.count("worker") for launcher in wait_all(launchers)] == [1, 1]
    coordinator.wait(125)


def test_a_node_that_wakes_past_its_lease_holds_its_workers(cluster):
    job, nodes, before = started(cluster, "2:3", 3, *SOON)
    worker = job.worker_on(before[2])
    processes = [job["n3"].pid, agent_of(job["n3"]), worker]
    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
    nodes[2].cut_off()
    # The new workers look for old ones as they start, and this test is about to wake one.
    for event in job.wait_for_nodes("n1", "n2"):
        job.worker_on(event)
    for pid in reversed(processes):
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: is_stopped(worker), "the worker is held")
    nodes[2].reconnect()
    job.wait_for_nodes("n1", "n2", "n3")
    assert not is_alive(worker)
    job.finish("n1", "n2", "n3")


def test_a_stopped_agent_is_woken_and_keeps_its_node(cluster):
    job, _, before = started(cluster, "2:3", 3, *SOON)
    worker, agent = job.worker_on(before[0]), agent_of(job["n1"])
    os.kill(agent, signal.SIGSTOP)
    job["n2"].signal(signal.SIGKILL)
    assert job.wait_for_nodes("n1", "n3")[0]["generation"] == 1 and not is_alive(worker)
    job.finish("n1", "n3")
    job["n2"].wait(None)


def test_late_nodes_join_and_spares_step_in(cluster):
    job, _, _ = started(cluster, "2:3", 2, *NEVER)
    n3, n4, n0 = cluster.add_nodes("n3", "n4", "n0")
    job.start(n3)
    job.wait_for_nodes("n1", "n2", "n3")
    for spare in (n4, n0):
        job.start(spare)
        job[spare.name].wait_for("this node waits until it is needed")
    job["n2"].signal(signal.SIGKILL)
    after = job.wait_for_nodes("n1", "n3", "n4")
    assert hosts_of(after) == ["n1", "n3", "n4"] and after[0]["generation"] == 2
    job.finish("n1", "n3", "n4", "n0")
    assert job["n0"].out == ""
    job["n2"].wait(None)


def test_nodes_leave_on_term_after_all_workers_have_saved(cluster):
    program = sh(f"trap 'echo saved $IDIST_GENERATION; exit 0' TERM; echo up $IDIST_GENERATION; {UNTIL_GO}")
    job, _, events = started(cluster, "1:3", 3, *NEVER, program=program)
    for leaver in ("n1", "n3"):
        for name in hosts_of(events):
            job[name].wait_for(f"^up {events[0]['generation']}")
        job[leaver].signal()
        assert job[leaver].wait().err.endswith("idistrun: this node has left the job\n")
        for name in hosts_of(events):
            job[name].wait_for(f"^saved {events[0]['generation']}")
        events = job.wait_for_nodes(*without(events, leaver))
    assert (events[0]["restarts"], events[0]["reason"]) == (0, "n3 has left")
    job.finish("n2")


def test_term_ends_a_job_that_cannot_spare_the_node(cluster):
    job, _, _ = started(cluster, "2:3", 2)
    job["n2"].signal()
    assert "the launcher on n2 received SIGTERM" in verdict_of(job["n1"].wait(143), job["n2"].wait(143))


def test_a_node_that_keeps_failing_is_swapped_for_a_spare(cluster):
    job, _, first = started(cluster, "2:2", 2, "--max-restarts", 2)
    job.start(*cluster.add_nodes("n3"))
    job["n3"].wait_for("waits until it is needed")
    cluster.write("bad.n2", "")
    os.kill(job.worker_on(first[1]), signal.SIGKILL)
    assert job.wait_for_nodes("n1", "n3")[0]["restarts"] == 2
    job["n1"].wait_for("that node has failed before, so a spare takes its place")
    job.finish("n1", "n2", "n3")


def test_a_late_node_that_cannot_run_the_program_harms_nobody(cluster):
    job, _, before = started(cluster, "2:3", 2, "--rdzv-id", "job")
    (late,) = cluster.add_nodes("n3")
    line = [IDISTRUN, "--nnodes", "2:3", "--rdzv-backend", "c10d", "--rdzv-endpoint", "n1", "--rdzv-id", "job"]
    late.run(*line, "./missing", code=127)
    assert (
        "n3 has --node-timeout 5, but n1 has --node-timeout 60"
        in late.run(*line, "--node-timeout=5", "true", code=125).err
    )
    job.finish("n1", "n2")
    assert job.wait_for_nodes("n1", "n2") == before


def test_a_restarted_first_node_joins_the_job_and_founds_no_other(cluster):
    job, nodes, before = started(cluster, "1:3", 3, *NEVER)
    job["n1"].signal(signal.SIGKILL)
    job["n1"].wait(None)
    job.wait_for_nodes("n2", "n3")
    job.start(nodes[0])
    assert hosts_of(job.wait_for_nodes("n1", "n2", "n3")) == [*without(before, "n1"), "n1"]
    job.finish("n1", "n2", "n3")
    assert " of 1 " not in job["n1"].out


def test_any_endpoint_of_a_list_leads_to_the_job(cluster):
    _, n2, n3, n4, n5 = cluster.add_nodes("n1", "n2", "n3", "n4", "n5")
    job = ElasticJob(cluster, "2:4", *NEVER, endpoint="n1:7000,n2:7000,n3:7001")
    job.start(n3, n4, n2)
    coordinator = job.wait_for_nodes("n2", "n3", "n4")[0]["coordinator"]
    job[coordinator].signal(signal.SIGKILL)
    job[coordinator].wait(None)
    job.start(n5)
    job.finish(*hosts_of(job.wait_for_nodes(*({"n2", "n3", "n4", "n5"} - {coordinator}))))


def test_launchers_on_one_machine_outlive_the_first(cluster):
    (node,) = cluster.add_nodes("n1")
    line = [IDISTRUN, "--nnodes", "2:3", "--verbose", *NEVER, *sh(f"echo $IDIST_GENERATION of $WORLD_SIZE; {UNTIL_GO}")]
    first = node.start(*line)
    first.wait_for("n1 joined")
    others = [node.start(*line), node.start(*line)]
    for launcher in others:
        launcher.wait_for("^0 of 3")
    assert "0.0.0.0" not in " ".join(line.split()[3] for line in node.run("ss", "-Hltn").out.splitlines())
    first.signal(signal.SIGKILL)
    others[0].wait_for("^1 of 2")
    others.append(node.start(*line))
    others[-1].wait_for("^2 of 3")
    cluster.write("go", "")
    wait_all(others)
    first.wait(None)


def test_a_job_that_has_lost_too_much_ends_and_says_why(cluster):
    job, _, _ = started(cluster, "1:2", 2, *NEVER)
    job["n1"].signal(signal.SIGKILL)
    verdict = verdict_of(job["n2"].wait(125))
    assert "node 0 on n1 (rank 0) was lost" in verdict and "most of the job's voters (n1) are gone" in verdict
    job["n1"].wait(None)


@pytest.mark.parametrize("options", [[], ["--nnodes", "2:2"], ["--store", "rank0"]], ids=["fixed", "elastic", "rank0"])
def test_agents_reconnect_after_a_short_break_and_lose_no_signal(cluster, options):
    nodes = cluster.add_nodes("n1", "n2")
    program = sh(f"trap 'echo signalled' USR1; echo up; {UNTIL_GO}")
    launchers = start_job(nodes, *options, "--verbose", "--events", "events", *program)
    for launcher in launchers:
        launcher.wait_for("^up")
    nodes[1].cut_off()
    launchers[1].signal(signal.SIGUSR1)
    launchers[1].wait_for("received SIGUSR1")
    nodes[1].namespaces.configure("echo 1 > /proc/sys/net/ipv4/tcp_retries2")
    wait_until(lambda: connections(nodes[1], "dport = 29500") == 0, "TCP has given up the session's connection")
    nodes[1].reconnect()
    wait_until(lambda: all("signalled" in launcher.out for launcher in launchers), "the signal has arrived")
    cluster.write("go", "")
    assert [launcher.out for launcher in wait_all(launchers)] == ["up\nsignalled\n"] * 2
    assert len(read_events(cluster.folder / "events", "generation")) == 2
