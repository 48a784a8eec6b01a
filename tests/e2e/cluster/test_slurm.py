"""A real SLURM: as a job step, from a batch script or an allocation's shell, and with no launcher at all."""

import os
import random
import re
import shlex
import signal
import subprocess

import pytest
from harness import IDISTRUN, wait_until
from harness.jobs import UNTIL_GO, lines_of, pid_of, sh, verdict_of, wait_all
from harness.library import SCENARIO, assert_one_job, column, reports
from harness.slurm import NO_BINDING, Slurm, end_of, run_batch, start_batch, wrapped
from harness.terminal import Terminal

SRUN = ["srun", "--nodes", 2, "--ntasks-per-node", 1]
SALLOC = ["salloc", "--quiet", "--nodes", 2]
LAUNCH = [IDISTRUN, "--nnodes", 2, "--nproc-per-node", 2]
PLACE = sh("echo $RANK/$WORLD_SIZE $GROUP_RANK $(hostname)")
TWO_BY_TWO = ["0/4 0 n1", "1/4 0 n1", "2/4 1 n2", "3/4 1 n2"]

in_a_step_and_an_allocation = pytest.mark.parametrize("slurm", [SRUN, SALLOC], ids=["srun", "salloc"])


@pytest.fixture
def head(cluster):
    cluster.add_nodes("n1", "n2", "n3")
    with Slurm(cluster) as slurm:
        yield slurm.head


@in_a_step_and_an_allocation
def test_one_line_is_enough(head, slurm):
    job = head.run(*slurm, *LAUNCH, *PLACE)
    assert lines_of([job]) == TWO_BY_TWO
    assert job.err_without_reminders.replace(NO_BINDING, "") == ""


def test_each_node_of_an_allocation_preloads(cluster, head):
    cluster.write("helper.py", "import os\nPID = os.getpid()\n")
    cluster.write("train.py", "import helper, os\nprint(helper.PID != os.getpid())\n")
    assert lines_of([head.run(*SALLOC, *LAUNCH, "--preload", "helper", "train.py")]) == ["True"] * 4


def test_a_step_gives_the_node_count_and_options_still_win(head):
    job = head.run(*SRUN, IDISTRUN, "--nproc-per-node", 2, *PLACE)
    assert lines_of([job]) == TWO_BY_TWO
    job = head.run(*SRUN, IDISTRUN, "--rdzv-endpoint", "n2:12345", *sh("echo $RANK $MASTER_PORT $(hostname)"))
    assert lines_of([job]) == ["0 12345 n2", "1 12345 n1"]
    assert lines_of([head.run(*SRUN, IDISTRUN, "--standalone", *PLACE)]) == ["0/1 0 n1", "0/1 0 n2"]


@pytest.mark.parametrize("shape", [[], ["--ntasks-per-node=2", "--cpus-per-task=2"], ["--ntasks=7"]], ids=str)
def test_a_batch_script_starts_itself_whatever_its_tasks(cluster, head, shape):
    output, state, _ = run_batch(cluster, head, "--nodes=2", *shape, wrapped(*LAUNCH, *PLACE))
    assert (sorted(output.splitlines()), state) == (TWO_BY_TWO, "COMPLETED")


def test_a_batch_jobs_exit_code_is_the_culprits(cluster, head):
    worker = sh("[ $RANK != 3 ] || { echo broken >&2; exit 7; }; sleep 1000")
    output, state, code = run_batch(cluster, head, "--nodes=2", wrapped(*LAUNCH, *worker))
    assert (state, code, output.count("root cause")) == ("FAILED", "7:0", 1)
    assert re.search(r"root cause: rank 3 on n2 .*\n    broken\n.*stopped\n$", output), output


def test_a_step_smaller_than_its_job(head):
    step = ["srun", "--nodes=2", "--ntasks=2", "--nodelist=n2,n3"]
    job = head.run("salloc", "--nodes=3", "--ntasks-per-node=2", *step, "--ntasks-per-node=1", IDISTRUN, *PLACE)
    assert lines_of([job]) == ["0/2 0 n2", "1/2 1 n3"]
    assert lines_of([head.run("salloc", "--nodes=3", *LAUNCH, *PLACE)]) == TWO_BY_TWO


def test_an_elastic_job_in_an_allocation_has_spares_and_stdin_follows_rank_0(head):
    worker = sh("echo $IDIST_GENERATION:$RANK $PPID; [ $RANK != 0 ] || { read -r line; echo $(hostname) $line; }")
    job = head.start("salloc", "--quiet", "--nodes", 3, IDISTRUN, "--nnodes", "2:2", *worker, stdin=subprocess.PIPE)
    job.wait_for("waits until it is needed")
    os.kill(pid_of(job, "0:0"), signal.SIGKILL)
    job.wait_for("^1:[01] ", 2)
    job.popen.stdin.write(b"hello\n")
    assert len(re.findall(r"(?m)^n[23] hello$", job.wait().out)) == 1


def test_too_few_nodes_are_refused_at_once(head):
    assert "ask it for more, with --nodes 3" in head.run(*SALLOC, IDISTRUN, "--nnodes", 3, "true", code=2).err
    assert "give srun --nodes 3" in head.run(*SRUN, IDISTRUN, "--nnodes", 3, "true", code=2).err


def test_several_launchers_on_a_node_are_shown_a_line_that_works(head):
    job = head.run("srun", "--nodes=2", "--ntasks-per-node=2", IDISTRUN, *PLACE, code=2)
    assert job.out == ""
    assert "hostname" not in job.err
    line = re.search(r"started 4 launchers on 2 nodes.* run: (.*) \.\.\.", job.err)[1]
    assert lines_of([head.run(*shlex.split(line), *PLACE[1:])]) == TWO_BY_TWO


def test_tasks_with_ports_of_their_own_are_jobs_of_their_own(head):
    for meeting in "--rdzv-backend c10d --rdzv-endpoint localhost:0", "--nnodes 1 --master-port 2950$SLURM_PROCID":
        job = head.run("srun", "--nodes=1", "--ntasks=2", *sh(f'"$0" {meeting} "$@"'), IDISTRUN, *PLACE)
        assert lines_of([job]) == ["0/1 0 n1"] * 2


def test_a_job_submitted_from_a_step_or_a_worker_runs_by_its_own_allocation(cluster, head):
    alone = shlex.join(map(str, [IDISTRUN, "--nnodes", 1, "--nproc-per-node", 2, *sh("echo alone $RANK/$WORLD_SIZE")]))
    both = shlex.join(map(str, [*LAUNCH, *PLACE]))
    # In a container, a process cannot see what it descends from.
    lines = [alone, f"unshare --pid --fork --mount-proc {alone}", both, f"srun --ntasks-per-node=1 {both}"]
    script = cluster.write("next.sbatch", "\n".join(["#!/bin/sh -e", *lines]))
    for i, submitter in enumerate([SRUN, ["srun", "--nodes=1", "--ntasks=4"], ["srun", "--nodelist=n3", IDISTRUN]]):
        submit = sh(f"[ $SLURM_PROCID != 0 ] || sbatch --parsable --nodelist=n1,n2 -N2 -n2 --output=out{i} {script}")
        state, _ = end_of(head, head.run(*submitter, *submit).out.strip())
        output = (cluster.folder / f"out{i}").read_text()
        places = sorted(re.findall(r"(?m)^(?:alone )?\d/.*", output))
        assert (places, state) == (sorted(2 * [*TWO_BY_TWO, "alone 0/2", "alone 1/2"]), "COMPLETED"), output


def test_an_allocation_made_in_a_step_is_not_that_step(head):
    salloc = sh('[ $SLURM_PROCID != 0 ] || exec "$0" "$@"')
    job = head.run(*SRUN, *salloc, *SALLOC, "--nodelist=n1,n2", *LAUNCH, *PLACE)
    assert lines_of([job]) == TWO_BY_TWO


@pytest.mark.parametrize(
    ("shape", "hosts"),
    [(["--nodes=3", "--ntasks=5"], "11223"), (["--nodes=2", "--ntasks=3", "--distribution=cyclic"], "121")],
    ids=["unequal", "cyclic"],
)
def test_a_launcher_for_each_task_follows_the_steps_layout(head, shape, hosts):
    step = ["srun", *shape, IDISTRUN, "--nnodes", len(hosts), *PLACE]
    job = head.run("salloc", "--nodes=3", "--ntasks-per-node=2", *step)
    assert lines_of([job]) == [f"{rank}/{len(hosts)} {rank} n{host}" for rank, host in enumerate(hosts)]


def test_a_steps_host_list_is_read_without_scontrol(cluster):
    nodes = cluster.add_nodes("r1n09", "r1n10", "r2n09", "r2n10")
    step = {"PATH": cluster.folder, "SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "r[1-2]n[09-10]"}
    command = ["env", *(f"{name}={value}" for name, value in step.items()), IDISTRUN, "/bin/sh", "-c"]
    launchers = [
        node.start(*command, "echo $RANK/$WORLD_SIZE", env={"SLURM_NODEID": i}) for i, node in enumerate(nodes)
    ]
    assert [launcher.out for launcher in wait_all(launchers)] == [f"{rank}/4\n" for rank in range(4)]


def test_jobs_and_steps_that_share_nodes_stay_apart(cluster, head):
    worker = sh(f"echo $RANK/$WORLD_SIZE $SLURM_JOB_ID.$SLURM_STEP_ID $MASTER_PORT; {UNTIL_GO}")
    step = shlex.join(map(str, ["srun", "--overlap", IDISTRUN, *worker]))
    jobs = [head.start(*SALLOC, *sh(f"{step} & {step} && wait $!")) for _ in range(2)]
    seen = [line for job in jobs for line in job.wait_for(r"^(\d)/2 (\S+) (\d+)$", 4)]
    cluster.write("go", "")
    wait_all(jobs)
    steps = {(step, port) for _, step, port in seen}
    assert len(steps) == len({port for _, port in steps}) == 4
    assert sorted(seen) == sorted((rank, *step) for rank in "01" for step in steps)


@in_a_step_and_an_allocation
def test_a_loopback_address_stands_for_node_0(cluster, head, slurm):
    job = head.run(*slurm, IDISTRUN, "--nnodes=2", "--master-addr=localhost", *sh("echo $(hostname) $MASTER_ADDR"))
    assert lines_of([job]) == [f"{name} {cluster.nodes[0].ipv4}" for name in ("n1", "n2")]


def test_a_step_whose_nodes_disagree_on_the_secret_says_so_at_once(head):
    launch = sh("IDIST_TRUST_NETWORK=$SLURM_NODEID exec idistrun --rdzv-conf timeout=1h true")
    job = head.run(*SRUN, "--kill-on-bad-exit", *launch, code=None)
    assert re.search("refused by .*but this node has --trust-network", job.err)


def test_a_job_whose_port_another_has_taken_moves_on(cluster, head):
    """The other job has the same size and program, and still waits for its second node."""
    described = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "n[1-2]"}
    port = re.search(r"MASTER_PORT=(\d+)", head.run(IDISTRUN, "--dry-run", "true", env=described).out)[1]
    worker = sh("echo $RANK $SLURM_JOB_ID.$SLURM_STEP_ID $MASTER_PORT")
    other = [IDISTRUN, "--nnodes", 2, "--rdzv-endpoint", f"n1:{port}", *worker]
    waiting = head.start(IDISTRUN, "--verbose", *other[1:])
    waiting.wait_for("n1 joined")
    ours = head.run(*SRUN, IDISTRUN, *worker).wait_for(r"^\d 1\.0 (\d+)$", 2)
    assert ours[0] == ours[1] != port
    assert lines_of([cluster.nodes[1].run(*other), waiting.wait()]) == [f"0 . {port}", f"1 . {port}"]


@in_a_step_and_an_allocation
def test_scancels_usr1_reaches_each_worker_once_and_the_exit_code_reaches_slurm(cluster, head, slurm):
    # SLURM signals children too, so the worker has none.
    worker = cluster.write(
        "worker.py",
        """
        import os, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print("ready", os.environ["SLURM_JOB_ID"])
        signal.sigwait([signal.SIGUSR1])
        print("usr1", os.environ["RANK"])
        # Several times as long as a launcher holds back its own copy.
        sys.exit(1 if signal.sigtimedwait([signal.SIGUSR1], 3) else 42 if os.environ["RANK"] == "3" else 0)
        """,
    )
    step = head.start(*slurm, *LAUNCH, "--verbose", worker)
    head.run("scancel", "--signal=USR1", step.wait_for(r"^ready (\d+)", 4)[0])
    assert sorted(step.wait(42).wait_for(r"^usr1 (\d)")) == list("0123")
    assert step.err.count("received SIGUSR1") == 2 and "exited with code 1" not in step.err


@in_a_step_and_an_allocation
def test_scancels_term_lets_workers_save_and_succeed(cluster, head, slurm):
    script = f"trap 'echo term $RANK; {UNTIL_GO}; exit 0' TERM; echo ready $SLURM_JOB_ID; while :; do sleep 0.05; done"
    step = head.start(*slurm, *LAUNCH, "--verbose", *sh(script))
    head.run("scancel", "--signal=TERM", step.wait_for(r"^ready (\d+)", 4)[0])
    step.wait_for("^term", 4)
    cluster.write("go", "")
    assert step.wait().err.count("every worker succeeded") == 2


def test_cancelling_a_batch_job_lets_workers_save(cluster, head):
    script = f"trap '{UNTIL_GO}; touch saved$RANK; exit 0' TERM; echo ready; while :; do sleep 0.05; done"
    job, output = start_batch(cluster, head, "--nodes=2", wrapped(*LAUNCH, *sh(script)))
    wait_until(lambda: output.read_text().count("ready") == 4, "the workers run")
    head.run("scancel", job)
    wait_until(lambda: "forcing job termination" in output.read_text(), "our srun has had its own TERM")
    cluster.write("go", "")
    assert end_of(head, job)[0] == "CANCELLED"
    assert len(list(cluster.folder.glob("saved*"))) == 4


@in_a_step_and_an_allocation
def test_scancels_usr1_before_the_handlers_are_set_gives_75_and_no_restart(head, slurm):
    step = head.start(*slurm, *LAUNCH, "--max-restarts", 1, *sh("echo ready $SLURM_JOB_ID; exec sleep 1000"))
    head.run("scancel", "--signal=USR1", step.wait_for(r"^ready (\d+)", 4)[0])
    assert step.wait(75).out.count("ready") == 4 and "stopped on request" in step.err


@in_a_step_and_an_allocation
def test_what_workers_leave_running_in_a_step_is_named(cluster, head, slurm):
    step = head.start(*slurm, *LAUNCH, *sh(f"({UNTIL_GO}; touch done$RANK) &"))
    step.wait_for("left running: sh", 2)
    cluster.write("go", "")
    step.wait()
    # This cluster tracks a step by its process tree, and so lets orphans live.
    wait_until(lambda: len(list(cluster.folder.glob("done*"))) == 4, "all have finished")
    wait_until(
        lambda: not any("touch" in line or "login" in line for line in cluster.processes().values()), "all are gone"
    )


def test_a_signal_for_the_batch_script_reaches_the_workers(cluster, head):
    script = f"trap 'echo usr1 $RANK' USR1; echo ready; {UNTIL_GO}"
    job, output = start_batch(cluster, head, "--nodes=2", wrapped("exec", *LAUNCH, *sh(script)))
    wait_until(lambda: output.read_text().count("ready") == 4, "the workers run")
    head.run("scancel", "--signal=USR1", "--batch", job)
    wait_until(lambda: output.read_text().count("usr1") >= 4, "the workers have the signal")
    cluster.write("go", "")
    assert end_of(head, job)[0] == "COMPLETED"
    assert sorted(re.findall(r"usr1 (\d)", output.read_text())) == list("0123")


def test_a_sweep_loop_in_an_allocation_keeps_the_lines_that_no_worker_reads(head):
    job = shlex.join(map(str, [*LAUNCH, *sh("[ $RANK != 0 ] || { read b; echo $0 $b; }")]))
    assert head.run(*SALLOC, *sh(f"seq 4 | while read a; do {job} $a; done")).out == "1 2\n3 4\n"


@pytest.mark.parametrize("late", ["reader", "srun"])
def test_stdout_that_is_late_for_sruns_timeout_still_arrives_whole(cluster, head, late):
    # The pause is the input here: it outlasts EioTimeout, which is else a minute.
    hasty = '{ cat "$SLURM_CONF"; echo EioTimeout=1; } >hasty.conf; export SLURM_CONF=$PWD/hasty.conf'
    pause = "until grep -qs verdict events; do sleep 0.02; done; sleep 5"
    if late == "srun":
        # The nodes' stderr overtakes their stdout, which fits into srun's buffers. The launcher itself is not behind.
        srun = head.run(*sh("command -v srun")).out.strip()
        cluster.write("late/srun", f'#!/bin/bash\nset -o pipefail\n{srun} "$@" | {{ {pause}; cat; }}\n', 0o755)
    lines, pause = (70000, pause) if late == "reader" else (20000, ":")
    job = shlex.join(map(str, [*LAUNCH, "--events", "events", "seq", lines]))
    script = f"{hasty}; PATH=$PWD/late:$PATH {job} | {{ {pause}; wc -l; }}"
    assert head.run(*SALLOC, "bash", "-o", "pipefail", "-c", script).out == f"{4 * lines}\n"


@pytest.mark.parametrize("size", [3, 1020, 3072])
def test_stdout_without_a_last_line_end_passes_srun_unchanged(head, size):
    worker = sh(f"[ $RANK != 3 ] || printf 'first\\n%{size - 1}s\\036' x")
    assert head.run(*SALLOC, *LAUNCH, *worker).out == "first\n" + "x\x1e".rjust(size)


def test_stdin_and_killing_the_remote_launcher_in_an_allocation(cluster, head):
    worker = shlex.join(map(str, [*LAUNCH, *sh("setsid sleep 1000 & echo got $RANK $(cat); sleep 1000")]))
    job = head.start(*SALLOC, *sh(f"echo text | {worker} & echo login $!; {UNTIL_GO}"))
    assert sorted(job.wait_for("^got (.*)", 4)) == ["0 text", "1", "2", "3"]
    head.run("kill", f"-{signal.SIGKILL.value}", job.wait_for(r"^login (\d+)")[0])
    wait_until(lambda: "sleep 1000 " not in cluster.processes().values(), "the workers have ended")
    cluster.write("go", "")
    job.wait()


def test_a_node_that_lacks_idistrun_ends_the_wait(cluster, head):
    cluster.nodes[1].namespaces.configure('mount -t tmpfs empty "$1"', IDISTRUN.parent)
    assert "file system that all nodes share" in head.run(*SALLOC, *LAUNCH, "true", code=125).err


def test_a_terminals_step_is_a_shell_and_the_steps_in_it_are_steps(cluster, head):
    def place(label):
        return sh(f"echo {label} $RANK/$WORLD_SIZE")

    lines = [
        [IDISTRUN, *place("alone")],
        [IDISTRUN, "--nnodes", 2, *place("login")],
        ["srun", "--overlap", IDISTRUN, *place("step")],
    ]
    shell = sh("[ $SLURM_PROCID != 0 ] || { " + " && ".join(shlex.join(map(str, line)) for line in lines) + "; }")
    terminal = Terminal(cluster, *head.namespaces.enter, f"--wd={cluster.folder}", *SRUN, "--pty", *shell).wait()
    assert sorted(re.findall(r"\w+ \d/\d", terminal.raw)) == [
        "alone 0/1",
        "login 0/2",
        "login 1/2",
        "step 0/2",
        "step 1/2",
    ]


def test_a_missing_program_is_one_report_from_an_allocation(head):
    job = head.run(*SALLOC, *LAUNCH, "./absent", code=127)
    assert "./absent" in verdict_of(job) and job.err.count("root cause") == 1


@pytest.mark.torch
@pytest.mark.parametrize(
    ("shape", "places"),
    [
        (["--nodes=3", "--ntasks=5"], [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]),
        (["--nodes=2", "--ntasks=3", "--distribution=cyclic"], [(0, 0), (1, 0), (0, 1)]),
        (["--nodes=1", "--ntasks=2", "--nodelist=n3"], [(0, 0), (0, 1)]),
    ],
    ids=["unequal", "cyclic", "smaller"],
)
def test_the_library_needs_no_launcher(cluster, head, shape, places):
    for node in cluster.nodes[1:]:
        node.set_hosts(f"127.0.1.1 {node.name}", *(f"{n.ipv4} {n.name}" for n in cluster.nodes if n is not node))
    found = reports(head.run("salloc", "--nodes=3", "--ntasks-per-node=2", "srun", *shape, SCENARIO, "join"))
    assert_one_job(found, len(places))
    assert column(found, "node_rank", "local_rank") == places


@pytest.mark.torch
def test_the_library_is_alone_in_a_batch_script_that_a_step_submitted(cluster, head):
    submit = sh(f"[ $SLURM_PROCID != 0 ] || sbatch --parsable --output=out --wrap='{SCENARIO} join'")
    job = head.run(*SRUN, "--mpi=pmi2", *submit).out.strip()
    assert end_of(head, job)[0] == "COMPLETED"
    assert_one_job(reports(head.run("cat", "out")), 1, "serial")


def random_host_list(chance):
    def ranges():
        width, low = chance.choice([0, 2, 3]), chance.choice([0, 1, 7, 9, 97, 998])
        return f"{low:0{width}}" + chance.choice(["", f"-{low + chance.randrange(4):0{width}}"])

    def bracketed():
        return (
            chance.choice(["n", "gpu-", "r1c", "a.b"]) + f"[{','.join(ranges() for _ in range(chance.randint(1, 3)))}]"
        )

    forms = [lambda: chance.choice(["a", "login01", "x-1"]), bracketed, lambda: bracketed() + bracketed()]
    return ",".join(chance.choice(forms)() for _ in range(chance.randint(1, 3)))


def test_host_lists_expand_as_scontrol_does(head):
    chance = random.Random(1)
    fixed = ["a,b[001,003],c", "n[0-2]", "n[098-101]", "r[1-2]n[08-10]"]
    for text in fixed + [random_host_list(chance) for _ in range(100)]:
        # -H reads the same lists, and counts a repeated host once.
        ours = re.findall(r"^(\S+) is started", head.run(IDISTRUN, "--dry-run", "-H", text, "true").out, re.MULTILINE)
        assert ours == list(dict.fromkeys(head.run("scontrol", "show", "hostnames", text).out.split())), text
