"""Workers' input and output, through pipes and files."""

import os
import random
import re
import signal
import subprocess

import pytest
from harness import IDISTRUN, PYTHON, wait_until
from harness.jobs import SAMPLES, UNTIL_GO, read_events, sh, status_of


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


def test_a_reader_that_leaves_is_reported_once_and_the_job_goes_on(local):
    job = f"{IDISTRUN} --nproc-per-node 2 sh -c 'seq 300000 && touch done$RANK'"
    shell = local.run("bash", "-o", "pipefail", "-c", f"{job} | head -n 1")
    assert shell.out == "1\n" and re.fullmatch("idistrun: cannot write to stdout: its reader has gone; .*\n", shell.err)
    assert len(list(local.folder.glob("done*"))) == 2


def test_a_reader_that_stalls_stops_neither_supervision_nor_the_exit_and_costs_no_memory(local):
    never_read, stdout = os.pipe()
    script = sh(f"if [ $RANK = 0 ]; then echo writer $$ >&2; exec yes; fi; {UNTIL_GO}; exit 5")
    launcher = local.start(IDISTRUN, "--nproc-per-node", 2, *script, stdout=stdout)
    writer = int(launcher.wait_for(r"writer (\d+)")[0])

    def written():
        with open(f"/proc/{writer}/io") as counters:
            return int(re.search(r"wchar: (\d+)", counters.read())[1])

    wait_until(lambda: written() > 1 << 20 and status_of(writer, "State") == "S", "the writer is held back")
    assert written() < 2 << 20
    local.write("go", "")
    assert "rank 1 on" in launcher.wait(5).err
    os.close(never_read)
    os.close(stdout)


def test_term_ends_the_wait_for_a_stalled_reader(local):
    never_read, stdout = os.pipe()
    script = sh("trap 'exit 0' TERM; head -c 500000 /dev/zero; echo ready >&2; while :; do sleep 0.05; done")
    launcher = local.start(IDISTRUN, *script, stdout=stdout)
    launcher.wait_for("ready")
    launcher.signal()
    launcher.wait()
    os.close(never_read)
    os.close(stdout)


def test_a_slow_reader_gets_all_the_output_of_a_success(local):
    late_reader = "{ until grep -qs verdict events; do sleep 0.02; done; wc -c; }"
    assert local.run(*sh(f"{IDISTRUN} --events events head -c 900000 /dev/zero | {late_reader}")).out == "900000\n"


def test_a_full_stdout_is_reported_once(local):
    with open("/dev/full", "w") as full:
        launcher = local.run(IDISTRUN, "--nproc-per-node", 2, "seq", 100000, stdout=full)
    assert launcher.err.count("\n") == 1 and "No space left on device" in launcher.err


def test_a_full_log_disk_is_reported_once_and_the_job_goes_on(cluster):
    (node,) = cluster.add_nodes("n1")
    job = f"{IDISTRUN} --nproc-per-node 2 --tee 1 --log-dir small seq 100000"
    launcher = node.run(*sh(f"mkdir small && mount -t tmpfs -o size=64k none small && {job}"))
    assert launcher.out.count("\n") == 200000
    assert launcher.err.count("\n") == 1 and "stdout.log: No space left on device" in launcher.err


def test_an_unwritable_log_folder_is_reported_once_and_no_output_is_lost(local):
    script = sh("echo try $IDIST_GENERATION; [ $IDIST_GENERATION = 1 ]")
    launcher = local.run(IDISTRUN, "--log-dir", "/proc/nowhere", "--redirects", 3, "--max-restarts", 1, *script)
    assert launcher.out == "try 0\ntry 1\n" and launcher.err.count("cannot write logs to /proc/nowhere") == 1


def test_quiet_hides_warnings_and_keeps_the_verdict(local):
    launcher = local.run(IDISTRUN, "--quiet", "--start-method", "fork", "--max-restarts", 1, "false", code=1)
    assert launcher.err.startswith("idistrun: root cause:") and "restart 1 of" not in launcher.err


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
