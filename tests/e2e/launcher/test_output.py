"""Workers' input and output, through pipes and files."""

import os
import random
import re
import signal
import socket
import subprocess

import pytest
from harness import IDISTRUN, PYTHON, wait_until
from harness.jobs import SAMPLES, UNTIL_GO, read_events, sh, status_of, verdict_of

# One local host alone would need no remote launcher.
REMOTE = "-H localhost:1,127.0.0.1:1"
REMOTE_AND_DIRECT = pytest.mark.parametrize("where", ["-np 2", REMOTE], ids=["alone", "remote"])


def test_a_healthy_job_prints_nothing_of_its_own_and_leaves_no_files(local):
    launcher = local.run(IDISTRUN, "--nproc-per-node", 2, *sh("echo out; echo err >&2"))
    assert (launcher.out, launcher.err) == ("out\n" * 2, "err\n" * 2)
    assert not list(local.folder.glob("tmp/*"))


def test_one_workers_bytes_pass_unchanged(local):
    data = random.Random(1).randbytes(3 << 20) + b"x" * (3 << 20)
    (local.folder / "data").write_bytes(data)
    assert local.run(IDISTRUN, "cat", "data").stdout == data


def test_long_lines_in_pieces_stay_whole_beside_a_live_bar(local):
    script = local.write(
        "noisy.py",
        """
        import os, time
        rank = os.environ["RANK"]
        if rank == "7":
            os.write(1, b"\\rbar 1%")
        while not os.path.exists("go"):
            time.sleep(0.02)
        for line in range(20):
            if rank == "7":
                os.write(1, b"\\rbar %d%%" % line)
                continue
            for piece in range(10):
                os.write(1, rank.encode() * 9000)
                os.sched_yield()
            os.write(1, b"\\n")
        os.write(1, b"\\nlast 7" if rank == "7" else b"last " + rank.encode())
        """,
    )
    launcher = local.start(IDISTRUN, "--nproc-per-node", 8, script)
    launcher.wait_for("bar 1%")
    local.write("go", "")
    lines = [line for line in re.split("[\r\n]", launcher.wait().out) if line]
    expected = [str(rank) * 90000 for rank in range(7)] * 20 + [f"last {rank}" for rank in range(8)]
    assert sorted(lines) == sorted(expected + [f"bar {n}%" for n in [1, *range(20)]])


def test_tags_carry_the_rank(local):
    launcher = local.run(IDISTRUN, "--nproc-per-node", 2, "--tag-output", *sh("printf 'a\\n\\nb\\n'; echo c >&2"))
    assert sorted(launcher.out.splitlines()) == [f"[{rank}] {text}" for rank in "01" for text in ["", "a", "b"]]
    assert sorted(launcher.err.splitlines()) == ["[0] c", "[1] c"]


@pytest.mark.parametrize(
    ("choice", "readers"), [([], "0"), (["--stdin", 2], "2"), (["--stdin", "all"], "012"), (["--stdin=none"], "")]
)
def test_stdin_goes_whole_to_the_chosen_ranks(local, choice, readers):
    with local.write("input", "line\n" * 100000).open() as source:
        launcher = local.run(IDISTRUN, "--nproc-per-node", 3, *choice, *sh("echo $RANK $(wc -l)"), stdin=source)
    assert sorted(launcher.out.splitlines()) == [f"{rank} {100000 if rank in readers else 0}" for rank in "012"]


def test_a_prompt_shows_before_its_answer_even_through_a_pipe(local):
    launcher = local.start(IDISTRUN, *sh("printf 'name? '; read name; echo hello $name"), stdin=subprocess.PIPE)
    launcher.wait_for(r"name\? ")
    launcher.popen.stdin.write(b"world\n")
    assert launcher.wait().out == "name? hello world\n"


@pytest.mark.parametrize("options", [REMOTE, f"{REMOTE} --stdin all", "-np 2 --stdin all"])
@pytest.mark.parametrize("kind", ["pipe", "file", "socket"])
def test_what_no_worker_reads_is_left_for_the_next_command(local, options, kind):
    lines = "".join(f"{number}\n" for number in range(3000))
    skip = "[ $RANK != 0 ] || dd bs=9999 count=1 iflag=fullblock status=none"
    job = f"{IDISTRUN} {options} sh -c"
    script = sh(f"{job} true && {job} '[ $RANK != 0 ] || {{ read a; echo $a; }}' && {job} '{skip}' && cat")
    if kind == "file":
        source = local.write("input", lines).open()
    else:
        read_end, write_end = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
        with open(write_end, "w") as writer:
            writer.write(lines)
        source = open(read_end)  # noqa: SIM115
    with source:
        assert local.run(*script, stdin=source).out == lines


def test_much_input_from_a_pipe_arrives_whole_and_the_rest_stays(local):
    data = random.Random(1).randbytes(5 << 20)
    (local.folder / "data").write_bytes(data)
    job = f"{IDISTRUN} {REMOTE} sh -c '[ $RANK = 1 ] || head -c 3333333'"
    assert local.run(*sh(f"cat data | {{ {job} && cat; }}")).stdout == data


def test_a_restart_goes_on_with_the_input_that_is_left(local):
    script = sh("[ $RANK = 1 ] && exit; read line; echo $IDIST_GENERATION $line; [ $IDIST_GENERATION = 2 ]")
    with local.write("input", "a\nb\nc\nd\n").open() as source:
        job = local.run(IDISTRUN, *REMOTE.split(), "--max-restarts", 2, *script, stdin=source)
        assert (job.out, source.read()) == ("0 a\n1 b\n2 c\n", "d\n")


def test_a_rank_that_reads_nothing_does_not_hold_back_anothers_lines(local):
    script = sh(f"if [ $RANK = 0 ]; then cat; touch go; else {UNTIL_GO}; fi")
    job = local.start(IDISTRUN, *REMOTE.split(), "--stdin", "all", *script, stdin=subprocess.PIPE)
    for word in ["one", "two"]:
        job.popen.stdin.write(f"{word}\n".encode())
        job.wait_for(word)
    job.popen.stdin.close()
    assert job.wait().out == "one\ntwo\n"


def test_a_worker_that_enlarges_its_stdin_gets_all_of_it(local):
    data = random.Random(1).randbytes(3 << 20)
    (local.folder / "data").write_bytes(data)
    script = local.write(
        "copy_input.py",
        """
        import fcntl, os, sys
        if os.environ["RANK"] == "0":
            fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, 1 << 18)
            sys.stdout.buffer.write(sys.stdin.buffer.read())
        """,
    )
    with (local.folder / "data").open() as source:
        assert local.run(IDISTRUN, *REMOTE.split(), script, stdin=source).stdout == data


@REMOTE_AND_DIRECT
def test_a_reader_that_leaves_ends_no_worker_and_the_job_returns_141(local, where):
    job = f"{IDISTRUN} {where} sh -c 'seq 300000 && touch done$RANK'"
    shell = local.run("bash", "-o", "pipefail", "-c", f"{job} | head -n 1", code=141)
    assert shell.out == "1\n" and "cannot write to stdout: its reader has gone" in verdict_of(shell)
    assert len(list(local.folder.glob("done*"))) == 2


def written_by(pid):
    with open(f"/proc/{pid}/io") as counters:
        return int(re.search(r"wchar: (\d+)", counters.read())[1])


def test_a_reader_that_stalls_stops_no_supervision_and_costs_no_memory(local):
    never_read, stdout = os.pipe()
    script = sh(f"if [ $RANK = 0 ]; then echo writer $$ >&2; exec yes; fi; {UNTIL_GO}; exit 5")
    launcher = local.start(IDISTRUN, "--nproc-per-node", 2, *script, stdout=stdout)
    writer = int(launcher.wait_for(r"writer (\d+)")[0])
    wait_until(lambda: written_by(writer) > 1 << 20 and status_of(writer, "State") == "S", "the writer is held back")
    assert written_by(writer) < 2 << 20
    local.write("go", "")
    launcher.wait_for("rank 1 on")
    os.close(never_read)
    os.close(stdout)
    launcher.wait(5)


@REMOTE_AND_DIRECT
def test_term_ends_the_wait_for_a_stalled_reader_and_the_job_is_no_success(local, where):
    never_read, stdout = os.pipe()
    # The handler writes more than fits before workers are held back.
    handler = "trap 'head -c 5000000 /dev/zero; touch saved; exit 0' TERM"
    script = sh(f"{handler}; echo ready >&2; while :; do sleep 0.05; done")
    launcher = local.start(IDISTRUN, *where.split(), *script, stdout=stdout)
    launcher.wait_for("ready", 2)
    launcher.signal()
    assert "SIGTERM ended the wait for stdout" in verdict_of(launcher.wait(143))
    assert (local.folder / "saved").exists()
    os.close(never_read)
    os.close(stdout)


def test_a_slow_reader_gets_all_the_output_of_a_success(local):
    late_reader = "{ until grep -qs verdict events; do sleep 0.02; done; wc -c; }"
    assert local.run(*sh(f"{IDISTRUN} --events events head -c 900000 /dev/zero | {late_reader}")).out == "900000\n"


def test_a_slow_reader_gets_all_the_output_of_a_failure_and_the_report(local):
    # The pause is the input here: it outlasts both the node timeout and the timeout that follows a stop signal.
    reader = "{ until grep -qs verdict events; do sleep 0.02; done; sleep 7; cat; }"
    # Each node holds this much without making its worker wait. A remote launcher cannot hold that of both.
    worker = (
        "sh -c 'seq 150000; touch done$RANK; until [ $(ls done* | wc -l) = $WORLD_SIZE ]; do sleep 0.02; done; exit 3'"
    )
    jobs = {
        ranks: local.start(
            *sh(f"mkdir {ranks}; cd {ranks}; {IDISTRUN} {where} --events events {worker} 2>&1 | {reader}")
        )
        for ranks, where in [(1, ""), (2, f"{REMOTE} --node-timeout 3")]
    }
    for ranks, job in jobs.items():
        numbers = sorted(map(int, re.findall(r"(?m)^\d+$", job.wait().out)))
        assert numbers == sorted([*range(1, 150001)] * ranks) and re.search("root cause: rank .* code 3", job.out)


def test_output_that_is_lost_after_the_verdict_is_in_the_event_log_and_the_report(local):
    job = f"{IDISTRUN} --events events head -c 900000 /dev/zero"
    local.run("bash", "-o", "pipefail", "-c", f"{job} | until grep -qs verdict events; do sleep 0.02; done", code=141)
    assert [event["code"] for event in read_events(local.folder / "events", "lost_output")] == [141]
    assert "its reader has gone" in local.run(IDISTRUN, "--report", "events").out


@REMOTE_AND_DIRECT
@pytest.mark.parametrize(("ending", "code"), [("exit 0", 125), ("exit 3", 3)])
def test_a_full_stdout_is_no_success_and_a_workers_own_code_wins(local, where, ending, code):
    with open("/dev/full", "w") as full:
        job = local.run(IDISTRUN, "--quiet", *where.split(), *sh(f"echo result; {ending}"), stdout=full, code=code)
    assert ("stdout: No space left on device" in verdict_of(job)) == (code == 125)


@pytest.mark.parametrize("streams", ["", ">/dev/null 2>&1"], ids=["holding its streams", "without them"])
def test_lost_output_does_not_end_what_a_success_left_running(local, streams):
    with open("/dev/full", "w") as full:
        job = local.start(IDISTRUN, *sh(f"({UNTIL_GO}; touch uploaded) {streams} & echo result"), stdout=full)
    wait_until(lambda: job.code is not None, "the launcher has returned")
    local.write("go", "")
    job.wait(125)
    local.wait_until_empty()
    assert (local.folder / "uploaded").exists()


def test_a_full_stderr_counts_only_if_a_worker_wrote_to_it(local):
    with open("/dev/full", "w") as full:
        local.run(IDISTRUN, "--verbose", "true", stderr=full)
        local.run(IDISTRUN, *sh("echo warning >&2"), stderr=full, code=125)


def test_a_full_event_log_only_warns(local):
    assert "cannot write to /dev/full" in local.run(IDISTRUN, "--events", "/dev/full", "true").err


@REMOTE_AND_DIRECT
def test_a_full_log_disk_ends_no_worker_and_is_no_success(cluster, where):
    (node,) = cluster.add_nodes("n1")
    job = f"{IDISTRUN} {where} --tee 1 --log-dir small --events events seq 100000"
    launcher = node.run(*sh(f"mkdir small && mount -t tmpfs -o size=64k none small && {job}"), code=125)
    assert launcher.out.count("\n") == 200000
    assert "stdout.log: No space left on device" in verdict_of(launcher)
    assert 125 in [event.get("code") for event in read_events(cluster.folder / "events")]


def test_an_unwritable_log_folder_is_reported_once_and_no_output_is_lost(local):
    script = sh("echo try $IDIST_GENERATION; [ $IDIST_GENERATION = 1 ]")
    launcher = local.run(IDISTRUN, "--log-dir", "/proc/nowhere", "--redirects", 3, "--max-restarts", 1, *script)
    assert launcher.out == "try 0\ntry 1\n" and launcher.err.count("cannot write logs to /proc/nowhere") == 1


def test_quiet_hides_warnings_and_keeps_the_verdict(local):
    launcher = local.run(IDISTRUN, "--quiet", "--start-method", "fork", "--max-restarts", 1, "false", code=1)
    assert launcher.err.startswith("idistrun: root cause:") and "restart 1 of" not in launcher.err


def test_a_programs_arguments_reach_no_message_log_or_page(cluster):
    (node,) = cluster.add_nodes("n1")
    program = cluster.write("python_trainer", f"#!/bin/sh\necho ready\n{UNTIL_GO}\nexit 3\n", mode=0o755)
    line = [program, "hidden-1", "--token", "hidden-2"]
    options = [IDISTRUN, "--verbose", "--events", "events", "--log-dir", "logs", "--tee", 3]
    waiting = node.start(*options, "--nnodes", 2, "--master-addr", "n1", *line)
    running = node.start(*options, *REMOTE.split(), *line)
    waiting.wait_for("python_trainer ARGUMENTS")
    running.wait_for("ready")
    status = node.run(IDISTRUN, "--status", code=None)
    waiting.signal()
    cluster.write("go", "")
    texts = [waiting.wait(None).err, running.wait(3).err, status.out + status.err]
    texts += [(cluster.folder / "events").read_text(), node.run(IDISTRUN, "--report", "events").out]
    assert "python_trainer" in texts[-1] and [text for text in texts if "hidden-" in text] == []


def test_the_event_log_tells_the_whole_story(local):
    script = "import os, sys; data = b'x' * (64 << 20); sys.exit(3 - 3 * int(os.environ['IDIST_GENERATION']))"
    local.run(IDISTRUN, "--max-restarts", 1, "--events", "events", "--rdzv-id", "story", PYTHON, "-c", script)
    launcher = local.start(IDISTRUN, "--events", "events", *sh("echo up; exec sleep 1000"))
    launcher.wait_for("up")
    launcher.signal(signal.SIGTERM)
    launcher.wait(143)

    events = read_events(local.folder / "events")
    first = "launch join generation start exit warning generation start exit verdict"
    assert [event["event"] for event in events] == f"{first} launch join generation start signal exit verdict".split()
    assert [event["time"] for event in events] == sorted(event["time"] for event in events)
    failure, killed, verdict = events[4], events[-2], events[-1]
    assert (failure["run_id"], failure["code"], failure["signal"]) == ("story", 3, None)
    assert failure["cpu_seconds"] > 0 and 64 << 20 < failure["peak_memory_bytes"] < 1 << 30
    assert (killed["code"], killed["signal"], verdict["code"], verdict["rank"]) == (None, "SIGTERM", 143, None)

    # Readers of version 1 may rely on every field that the stored sample has.
    sample = read_events(SAMPLES / "events-v1.jsonl")
    promised = {(event["version"], event["event"]): set(event) for event in sample}
    assert all(set(event) >= promised[event["version"], event["event"]] for event in events)


def test_a_command_in_quotes_keeps_its_arguments_out_of_the_log(local):
    job = local.run(IDISTRUN, "--events", "events", "./train --token /hidden", code=127)
    assert "leave out its quotes" in job.err and "hidden" not in (local.folder / "events").read_text()
