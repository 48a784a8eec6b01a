"""--check, which tests every node before any worker starts."""

import re

from harness import IDISTRUN
from harness.jobs import lines_of, start_job, verdict_of, wait_all


def test_healthy_nodes_report_and_run_the_job(cluster):
    nodes = cluster.add_nodes("n1", "n2", "n3")
    nodes[1].namespaces.configure("mount -t tmpfs -o size=64m small /dev/shm")
    launchers = wait_all(start_job(nodes, "--check", "echo", "ran"))
    assert lines_of(launchers) == ["ran"] * 3
    assert re.search(r"check: eth0 reaches (n1, n3|n3, n1)\n", launchers[1].err)
    assert re.search(r"64 MiB of shared memory free\n.*enlarge /dev/shm", launchers[1].err)


def test_nodes_that_reach_the_first_but_not_each_other_start_no_worker(cluster):
    nodes = cluster.add_nodes("n1", "n2", "n3")
    nodes[1].namespaces.configure('ip route add unreachable "$1"', nodes[2].ipv4)
    verdict = verdict_of(*wait_all(start_job(nodes, "--check", "touch", "ran"), 125))
    assert re.search(r"on n2.*--check failed: cannot reach n3 at 10\.77\.0\.3", verdict), verdict
    assert not (cluster.folder / "ran").exists()


def test_a_program_that_one_node_lacks_starts_on_none(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    program = cluster.write("own/train", "#!/bin/sh\ntouch ran\n", mode=0o755)
    nodes[1].namespaces.configure('mount -t tmpfs empty "$1"', program.parent)
    assert "on n2" in verdict_of(*wait_all(start_job(nodes, "--check", program), 127))
    assert not (cluster.folder / "ran").exists()


def test_one_node_is_checked_too(local):
    assert "/true is present" in local.run(IDISTRUN, "--check", "true").err
    assert "cannot run 'absent.py'" in local.run(IDISTRUN, "--check", "python", "absent.py", code=127).err
