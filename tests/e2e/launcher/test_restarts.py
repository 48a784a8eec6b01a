"""--max-restarts restarts the whole job."""

import os

import pytest
from harness import IDISTRUN
from harness.jobs import UNTIL_GO, agent_of, lines_of, sh, start_job, verdict_of, wait_all


@pytest.mark.torch
def test_all_ranks_share_one_count_and_get_an_empty_store(cluster):
    script = cluster.write(
        "train.py",
        """
        import os, sys, time, torch, torch.distributed as dist
        rank, count = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        if rank == 0:
            print("stale keys", store.check(["mark"]))
            # Late, so that rank 1 would read the last generation's address if that were still there.
            while not store.num_keys():
                time.sleep(0.02)
        dist.init_process_group("gloo")
        store.set("mark", "")
        print("rank", rank, "count", count, "generation", os.environ["IDIST_GENERATION"])
        dist.barrier()
        if rank == 1 and count < 2:
            sys.exit("failing on purpose")
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        """,
    )
    launchers = wait_all(start_job(cluster.add_nodes("n1", "n2"), "--max-restarts", 2, script))
    seen = [f"rank {rank} count {count} generation {count}" for rank in range(2) for count in range(3)]
    assert lines_of(launchers) == seen + ["stale keys False"] * 3
    assert all("restart 2 of 2: rank 1 on n2" in launcher.err for launcher in launchers)


def test_running_out_of_restarts_ends_every_node(cluster):
    script = sh("if [ $RANK = 1 ]; then echo try $TORCHELASTIC_RESTART_COUNT; exit 7; fi; exec sleep 1000")
    launchers = wait_all(start_job(cluster.add_nodes("n1", "n2"), "--max-restarts", 2, *script), 7)
    assert lines_of(launchers) == ["try 0", "try 1", "try 2"]
    assert verdict_of(*launchers).endswith("idistrun: this was after 2 restarts\n")


def test_many_crashes_at_once_cost_one_restart(cluster):
    script = sh("[ $IDIST_GENERATION = 1 ]")
    wait_all(start_job(cluster.add_nodes("n1", "n2"), "--nproc-per-node", 5, "--max-restarts", 1, *script))


@pytest.mark.parametrize("options", [[], ["--no-keep-descendants"]])
def test_nothing_of_one_generation_is_left_in_the_next(cluster, options):
    script = sh("""
        if [ $IDIST_GENERATION = 1 ]; then ! kill -0 $(cat pid$RANK) 2>/dev/null; exit; fi
        (setsid sh -c 'trap "" TERM; echo $$ > pid$RANK; exec sleep 1000' &)
        until [ -s pid0 ] && [ -s pid1 ]; do sleep 0.02; done
        [ $RANK = 0 ] || { until grep -qs '"exit"' events; do sleep 0.02; done; exit 1; }""")
    wait_all(start_job(cluster.add_nodes("n1", "n2"), "--max-restarts", 1, "--events", "events", *options, *script))


def test_restarts_leave_no_descriptor_or_temporary_file_behind(local):
    script = sh(f"""
        case $IDIST_GENERATION in
          1) echo first; until [ -e measured ]; do sleep 0.02; done;;
          50) echo last; {UNTIL_GO}; exit 0;;
        esac; exit 1""")
    launcher = local.start(IDISTRUN, "--max-restarts", 50, "--restart-backoff", 0, "--verbose", *script)
    counts = []
    for word, started, gate in [("first", 2, "measured"), ("last", 51, "go")]:
        launcher.wait_for(f"^{word}")
        launcher.wait_for("started as pid", started)
        counts.append((len(os.listdir(f"/proc/{agent_of(launcher)}/fd")), len(list(local.folder.glob("tmp/**/*")))))
        local.write(gate, "")
    launcher.wait()
    assert counts[0] == counts[1] and not list(local.folder.glob("tmp/*"))
