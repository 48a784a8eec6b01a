"""State that the launcher keeps: through faults, on other ranks, and in --state-dir."""

import contextlib
import os
import re
import shutil
import signal
import stat

import pytest
from harness import IDISTRUN, PYTHON, TORCHRUN, wait_until
from harness.elastic import ElasticJob, hosts_of
from harness.jobs import SAMPLES, WORKERS, agent_of, start_job, state_buffers, verdict_of, wait_all
from harness.library import PACKAGE

COUNTING, TRAINING = WORKERS / "counting.py", WORKERS / "with_state.py"
KILL, FAIL = "os.kill(os.getpid(), 9)", "sys.exit(3)"
UNTIL_FIVE = "1:*:if os.environ['WORLD_SIZE'] != '5': __import__('signal').pause()"
HOLD = "print('holds'); import time\nwhile not Path('go').exists(): time.sleep(0.02)"


@pytest.fixture(autouse=True)
def package(request):
    place = request.getfixturevalue("cluster" if "cluster" in request.fixturenames else "local")
    place.environment |= {name: str(value) for name, value in PACKAGE.items()}


def starts(*jobs):
    found = re.findall(r"(?m)^start rank=(\d+) step=(\d+)", "".join(job.out for job in jobs))
    return sorted((int(step), int(rank)) for rank, step in found)


def results(*jobs):
    return sorted(re.findall(r"(?m)^result .*", "".join(job.out for job in jobs)))


def alone(place, *ranks, steps=10):
    """What each rank ends with if nothing happens. That needs no launcher."""
    return results(*(place.run(PYTHON, COUNTING, env={"RANK": rank, "STEPS": steps}) for rank in ranks))


def test_killed_and_hung_workers_cost_no_commit(local):
    faults = [f"3:1:drawn.clear(); {KILL}", "7:0:os.kill(os.getpid(), 19)"]
    options = ["--nproc-per-node", 2, "--max-restarts", 5, "--hang-timeout", 3, "--shutdown-timeout", 1]
    job = local.run(IDISTRUN, *options, COUNTING, *faults)
    assert starts(job) == [(step, rank) for step in (0, 2, 6) for rank in (0, 1)]
    assert results(job) == alone(local, 0, 1) and "from=memory" in job.out
    assert re.search(r"restart 1 of 5: rank 1 .* SIGKILL", job.err) and re.search(r"restart 2 of 5: rank 0 ", job.err)


def test_a_rank_that_stops_committing_is_blamed(local):
    job = local.run(IDISTRUN, "--nproc-per-node", 2, "--state-dir", "kept", COUNTING, "3:1:sys.exit(0)", code=1)
    assert re.match(r"idistrun: root cause: rank 1 ", verdict_of(job))


def test_the_loss_of_each_node_in_turn_costs_no_commit(cluster):
    nodes = cluster.add_nodes("n1", "n2", "n3", "n4", "n5")
    spares = ["n3", "n4", "n5"]
    program = [COUNTING, f"5:*:{HOLD}"]
    job = ElasticJob(cluster, "2:2", "--nproc-per-node", 2, endpoint="n1,n2,n3,n4,n5", program=program)
    job.start(*nodes[:2])
    job.wait_for_nodes("n1", "n2")
    job.start(*nodes[2:])
    for name in spares:
        job[name].wait_for("waits until it is needed")
    for name in ("n1", "n2"):
        job[name].wait_for("^holds", 2)
    # No commit comes between the two losses, so the second is survived only by copies that the agents made anew.
    os.kill(agent_of(job["n1"]), signal.SIGKILL)
    job["n2"].wait_for("^holds", 4)
    wait_until(lambda: sum(job[name].out.count("holds") for name in spares) == 2, "a spare trains")
    wait_until(lambda: any(has_all_parts(job[name]) for name in spares), "a spare has all parts")
    os.kill(agent_of(job["n2"]), signal.SIGKILL)
    for name in ("n1", "n2"):
        job[name].wait(None)
    wait_until(lambda: sum(job[name].out.count("holds") for name in spares) == 6, "two spares train")
    job.finish(*spares)
    assert {step for step, _ in starts(*map(job.__getitem__, spares))} == {4}
    assert results(*map(job.__getitem__, spares)) == alone(cluster, 0, 1, 2, 3)


def has_all_parts(launcher):
    return sum(b"drawn" in link.read_bytes() for link in state_buffers(launcher)) == 4


def test_a_node_that_joins_gets_the_state_from_its_peers(cluster):
    first, second = cluster.add_nodes("n1", "n2")
    job = ElasticJob(cluster, "1:2", program=[COUNTING, f"5:*:{HOLD}"])
    job.start(first)
    job["n1"].wait_for("^holds")
    job.start(second)
    job["n2"].wait_for("^start rank=1 step=4 maker=0 from=memory")
    job.finish("n1", "n2")
    assert results(job["n1"]) == alone(cluster, 0) and results(job["n2"])[0].endswith(" of 10")


def test_a_program_is_told_when_no_commit_is_left(cluster):
    names = [node.name for node in cluster.add_nodes("n1", "n2", "n3", "n4", "n5")]
    job = ElasticJob(cluster, "3:5", program=[COUNTING, UNTIL_FIVE, f"5:*:{HOLD}"])
    job.start(*cluster.nodes)
    ranked = hosts_of(job.wait_for_nodes(*names))
    for name in ranked:
        job[name].wait_for("^holds")
    # Node 4 has the only copy of node 3's part.
    pids = [pid for name in ranked[3:] for pid in (job[name].pid, agent_of(job[name]))]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
    survivors = wait_all([job[name] for name in ranked[:3]], 1)
    assert "StateLost: the commit of step 4 is no longer whole" in verdict_of(*survivors)
    cluster.wait_until_empty()


def test_a_program_is_told_when_only_spares_are_left(cluster):
    nodes = cluster.add_nodes("n1", "n2", "n3", "n4")
    job = ElasticJob(cluster, "2:2", program=[COUNTING, f"5:*:{HOLD}", "1:*:import signal; signal.signal(15, signal.SIG_IGN)"])
    job.start(*nodes[:2])
    job["n1"].wait_for("^holds")
    job["n2"].wait_for("^holds")
    job.start(*nodes[2:])
    spares = [job["n3"], job["n4"]]
    for launcher in spares:
        launcher.wait_for("waits until it is needed")
    # The workers do not end by themselves, so no generation can start between the two.
    for name in ("n2", "n1"):
        job[name].signal()
        wait_until(lambda: '"signal"' in (cluster.folder / f"events.{name}").read_text(), "it leaves")  # noqa: B023
    for name in ("n1", "n2"):
        os.kill(int(re.search(r"pid=(\d+)", job[name].out)[1]), signal.SIGKILL)
    assert "StateLost: all nodes that had run this job are gone" in verdict_of(*wait_all(spares, 1))
    assert not starts(*spares)
    cluster.wait_until_empty()


def test_states_are_told_apart_by_name_and_never_by_order(local):
    folds = """
        import os, sys, idistrun
        for fold in "ab"[int(os.environ["IDIST_GENERATION"]) > 0 :]:
            state = idistrun.State(*[fold][: len(sys.argv) - 1], seen="")
            state.seen += fold
            state.commit()
        print("has seen", state.seen)
        sys.exit(len(state.seen) < 2)
    """
    command = [IDISTRUN, "--max-restarts", 1, local.write("folds.py", folds)]
    assert local.run(*command, "named").out == "has seen b\nhas seen bb\n"
    unnamed = local.run(*command, code=1)
    assert "makes several states in this job, so each needs a name" in verdict_of(unnamed) and not unnamed.out


def test_a_program_that_catches_the_loss_keeps_its_new_commits(local):
    script = """
        import os, sys, idistrun
        try:
            state = idistrun.State(step=0)
        except idistrun.StateLost:
            state = idistrun.State(step=100)
        state.step += 1
        state.commit()
        print(state.step)
        sys.exit(os.environ["IDIST_GENERATION"] == "0")
    """
    command = [IDISTRUN, "--max-restarts", 1, "--state-dir", "kept", local.write("a.py", script)]
    assert local.run(*command).out == "1\n2\n"
    next(local.folder.glob("kept/*/rank-0.*")).unlink()
    assert local.run(*command).out == "101\n102\n"


def test_a_commit_inside_a_commit_is_refused(local):
    nested = "3:0:state.maker = type('', (), dict(__reduce__=lambda _: state.commit()))()"
    assert "called during a commit" in local.run(IDISTRUN, "--state-dir", "kept", COUNTING, nested, code=1).err


def test_a_worker_that_cannot_reach_the_launcher_says_so(cluster):
    [node] = cluster.add_nodes("n1")
    job = node.run(IDISTRUN, "--state-dir", "kept", "unshare", "--pid", "--fork", PYTHON, COUNTING, code=1)
    assert "cannot reach idistrun to keep the state" in job.err


def test_a_run_that_began_separately_removes_nothing_of_another(local):
    command = [IDISTRUN, "--state-dir", "kept", COUNTING]
    job = local.start(*command, f"3:*:{HOLD}")
    job.wait_for("^holds")
    local.run(*command, env={"STEPS": 20})
    local.write("go", "")
    job.wait()
    assert len(list(local.folder.glob("kept/commit-*"))) == 2
    assert "also holds step 10 of a run that began separately" in local.run(*command).err


def test_a_restart_takes_no_state_that_another_job_has_written_meanwhile(local):
    command = [IDISTRUN, "--max-restarts", 1, "--state-dir", "kept", COUNTING]
    job = local.start(*command, f"3:0:{HOLD}\n{FAIL}")
    job.wait_for("^holds")
    local.run(*command, env={"STEPS": 20})
    local.write("go", "")
    assert starts(job.wait()) == [(0, 0), (2, 0)]


def test_neighbours_that_are_preempted_together_leave_their_parts_in_the_folder(cluster):
    names = [node.name for node in cluster.add_nodes("n1", "n2", "n3", "n4", "n5")]
    job = ElasticJob(cluster, "3:5", "--state-dir", "kept", program=[COUNTING, UNTIL_FIVE, f"5:*:{HOLD}"])
    job.start(*cluster.nodes)
    ranked = hosts_of(job.wait_for_nodes(*names))
    for name in ranked:
        job[name].wait_for("^holds")
    for name in ranked[3:]:
        job[name].signal()
    wait_all([job[name] for name in ranked[3:]], None)
    # The others have found the commit lost or whole, as the race with the writing went.
    for name in ranked[:3]:
        job[name].signal(signal.SIGINT)
    cluster.wait_until_empty()
    last = cluster.nodes[0].run(IDISTRUN, "--nproc-per-node", 5, "--state-dir", "kept", COUNTING)
    assert starts(last) == [(4, rank) for rank in range(5)]


def test_memory_is_two_commits_that_only_its_user_can_open(local):
    env = {"STEPS": 300, "MORE": "dict(ballast=bytes(1 << 20))"}
    job = local.start(
        IDISTRUN, "--nproc-per-node", 2, "--max-restarts", 1, COUNTING, f"50:1:{KILL}", f"200:*:{HOLD}", env=env
    )
    job.wait_for("^holds", 2)
    kept = [link.stat() for link in state_buffers(job)]
    assert len(kept) == 4 and all(each.st_size < 1.1 * 2**20 for each in kept)
    assert {stat.S_IMODE(each.st_mode) for each in kept} == {0o600}
    local.write("go", "")
    job.wait()


def test_a_stranger_at_a_nodes_port_gets_nothing(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    launchers = start_job(nodes, "--max-restarts", 1, COUNTING, f"5:*:{HOLD}")
    launchers[1].wait_for("^holds")
    ask = """if True:
        import json, re, socket, subprocess
        [port] = re.findall(r"10.77.0.2:(\\d+)", subprocess.check_output(["ss", "-ltnH"], text=True))
        commit = dict(name="counting.py#", id=dict(epoch=0, number=0), step=4, world_size=2, has_shared_part=False)
        frames = [dict(type="Greeting", token="0" * 32), dict(type="Get", commit=commit, part=1)]
        texts = [json.dumps(frame).encode() for frame in frames]
        connection = socket.create_connection(("10.77.0.2", int(port)))
        connection.sendall(b"".join(len(text).to_bytes(4, "big") + text for text in texts))
        try:
            print("got", connection.recv(1))
        except ConnectionResetError:
            print("got", b"")
    """
    assert nodes[1].run(PYTHON, "-c", ask).out == "got b''\n"
    cluster.write("go", "")
    assert results(*wait_all(launchers)) == alone(cluster, 0, 1)


@pytest.mark.parametrize(
    ("limit", "event", "complaint"),
    [
        ("2000", "state.maker = bytes(4 << 20)", "of state: ulimit -f forbids it"),
        ("unlimited", "state.maker = lambda: 0", "pickle"),
    ],
)
def test_a_commit_that_one_rank_cannot_make_fails_on_all_and_spares_the_last(local, limit, event, complaint):
    attempt = f"3:*:if rank: {event}\ntry: state.commit()\nexcept Exception as error: print('refused:', error)\n"
    command = [IDISTRUN, "--nproc-per-node", 2, "--state-dir", "kept", COUNTING]
    job = local.run("sh", "-c", f'ulimit -f {limit}; exec "$@"', "sh", *command, attempt + FAIL, code=3)
    assert any(complaint in line for line in job.out.splitlines() if line.startswith("refused: "))
    assert starts(local.run(*command)) == [(2, 0), (2, 1)]


def test_a_failed_and_a_preempted_run_go_on_from_the_folders_of_their_nodes(cluster):
    nodes = cluster.add_nodes("n1", "n2")

    def run(*events):
        meeting = [IDISTRUN, "--nnodes", 2, "--master-addr", "n1"]
        return [node.start(*meeting, "--state-dir", node.name, COUNTING, *events) for node in nodes]

    assert "the state of step 2 is in n1" in wait_all(run(f"3:1:{FAIL}"), 3)[0].err
    preempted = run(f"6:*:{HOLD}")
    for launcher in preempted:
        launcher.wait_for("^holds")
    for launcher in preempted:
        launcher.signal()
    assert starts(*wait_all(preempted, None)) == [(2, 0), (2, 1)]
    shutil.rmtree(cluster.folder / "n1")
    last = wait_all(run())
    assert starts(*last) == [(5, 0), (5, 1)] and "from=disk" in last[0].out
    assert results(*last) == alone(cluster, 0, 1)
    assert len(list(cluster.folder.glob("n2/commit-*"))) == 1


def test_a_killed_launcher_still_writes_the_state(local):
    command = [IDISTRUN, "--state-dir", "kept", COUNTING]
    job = local.start(*command, f"5:*:{HOLD}")
    job.wait_for("^holds")
    job.signal(signal.SIGKILL)
    local.wait_until_empty()
    assert starts(local.run(*command)) == [(4, 0)]


@pytest.mark.parametrize(("heard", "step"), [(["n1"], 4), ([], 0)])
def test_a_written_commit_counts_if_any_node_has_heard_that_it_does(cluster, heard, step):
    launchers = []
    for rank, node in enumerate(cluster.add_nodes("n1", "n2")):
        [commit] = shutil.copytree(SAMPLES / "state-1" / "counting", cluster.folder / node.name).iterdir()
        next(commit.glob(f"rank-{1 - rank}.*")).unlink()
        if node.name not in heard:
            (commit / "about.json").rename(commit / "undecided.json")
        launchers.append(node.start(IDISTRUN, "--nnodes", 2, "--master-addr", "n1", "--state-dir", node.name, COUNTING))
    assert starts(*wait_all(launchers)) == [(step, 0), (step, 1)]


def test_a_folder_of_another_program_or_with_damage_is_refused_and_left_as_it_is(local):
    launcher = [IDISTRUN, "--state-dir", "kept"]
    local.run(*launcher, COUNTING, f"3:0:{FAIL}", code=3)
    other = shutil.copy(COUNTING, local.folder / "other.py")
    assert "kept holds the state of counting.py, not of other.py" in local.run(*launcher, other, code=1).err
    refusal = local.run(*launcher, COUNTING, env={"MORE": "dict(epoch=0)"}, code=1).err
    assert "of another program: epoch is missing there, and a value here" in refusal

    [part] = local.folder.glob("kept/*/rank-0.*")
    whole = part.read_bytes()
    part.write_bytes(whole[:99] + bytes([whole[99] ^ 1]) + whole[100:])
    assert f"{part.name} is damaged" in local.run(*launcher, COUNTING, code=1).err
    part.unlink()
    assert "StateLost" in local.run(*launcher, COUNTING, code=1).err
    part.write_bytes(whole)
    about = (part.parent / "about.json").rename(local.folder / "aside")
    assert "about.json: it is missing" in local.run(*launcher, COUNTING, code=1).err
    about.rename(part.parent / "about.json")
    assert starts(local.run(*launcher, COUNTING)) == [(2, 0)]
    assert "cannot write there" in local.run(IDISTRUN, "--state-dir", other / "below", "true", code=2).err


def test_a_folder_of_version_1_opens(local):
    shutil.copytree(SAMPLES / "state-1" / "counting", local.folder / "kept")
    job = local.run(IDISTRUN, "--nproc-per-node", 2, "--state-dir", "kept", COUNTING)
    assert starts(job) == [(4, 0), (4, 1)] and results(job) == alone(local, 0, 1)


@pytest.mark.torch
def test_under_torchrun_the_calls_do_no_harm(local):
    job = local.run(TORCHRUN, "--standalone", "--max-restarts", 1, COUNTING, f"3:0:{FAIL}")
    assert starts(job) == [(0, 0), (0, 0)] and results(job) == alone(local, 0)


@pytest.mark.torch
@pytest.mark.parametrize(("kind", "ranks"), [("ddp", 3), ("drifting", 2), ("fsdp", 2)])
def test_training_ends_bit_for_bit_as_the_unbroken_run(local, kind, ranks):
    launcher = [IDISTRUN, "--nproc-per-node", ranks, "--preload", "auto"]
    whole = local.run(*launcher, TRAINING, kind, 8)
    broken = local.run(*launcher, "--max-restarts", 3, "--state-dir", "kept", TRAINING, kind, 8, 2, 4, 7)
    assert sorted({step for step, _ in starts(broken)}) == [0, 1, 3, 6]
    assert results(broken) == results(whole) and len(results(whole)) == ranks

    # Only what is the same on all ranks is kept once.
    sizes = {path.stem: path.stat().st_size for path in local.folder.glob("kept/*/*")}
    assert sizes["rank-0"] < sizes["shared"] / 10 if kind == "ddp" else "shared" not in sizes
    if kind != "drifting":
        other = local.run(IDISTRUN, "--nproc-per-node", 5 - ranks, "--state-dir", "kept", TRAINING, kind, 10)
        assert set(re.findall(r"(?m)^start .* step=8 (\w+)", other.out)) == {results(whole)[0].split()[2]}
        assert len({line.split()[2] for line in results(other)}) == 1


@pytest.mark.torch
def test_objects_keep_their_identity_however_they_are_held(local):
    whole = local.run(PYTHON, WORKERS / "tangled.py")
    broken = local.run(IDISTRUN, "--max-restarts", 9, "--preload", "auto", WORKERS / "tangled.py", 2, 5, 7, 11)
    assert [step for step, _ in starts(broken)] == [0, 1, 4, 5, 10]
    assert results(broken) == results(whole) != []
    assert ".bias was float32[4] at State() and is float32[5] now" in broken.out
