"""Breakpoints and --post-mortem, on a real terminal."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
from harness import IDISTRUN, PYTHON, wait_until
from harness.jobs import is_stopped, start_job
from harness.library import PACKAGE
from harness.terminal import Terminal

PROMPT = r"\(Pdb\) "
TURN = r"rank (\d) on \S+ is in the debugger"
STOPPING = """
    import os, sys
    rank = int(os.environ["RANK"])
    if str(rank) in sys.argv[1]:
        breakpoint()
        first = 1
        second = 2
    print("done", rank)
"""
WAITING = """
    import os, sys, time
    def wait_for(name):
        while not os.path.exists(name): time.sleep(0.01)
    if os.environ["RANK"] == "1":
        with open("pid1", "w") as file:
            file.write(str(os.getpid()))
        breakpoint()
        open("answered", "w").close()
    elif "bar" in sys.argv:
        wait_for("draw")
        for step in range(30):
            print(f"\\rbar {step}", end="", flush=True)
            time.sleep(0.05)
        open("drawn", "w").close()
    wait_for("answered")
    print("\\ndone")
"""
HERE_AND_REMOTE = [["--nproc-per-node", 2], ["-H", "localhost:1,127.0.0.1:1"]]


def answer(terminal, command, prompts):
    terminal.wait_for(PROMPT, prompts)
    terminal.type(command + "\n")


@pytest.mark.parametrize(
    "options", [[], ["--tag-output"], ["--redirects", 3], ["--preload", "pdb"]], ids=lambda words: str(words[:1])
)
def test_ranks_take_turns_and_keep_theirs_while_they_step(local, options):
    terminal = Terminal(local, IDISTRUN, "--nproc-per-node", 3, *options, local.write("a.py", STOPPING), "012")
    for turn in range(3):
        answer(terminal, "next", 3 * turn + 1)
        answer(terminal, "p 70 * 100 + rank", 3 * turn + 2)
        answer(terminal, "continue", 3 * turn + 3)
    raw = terminal.wait().raw
    assert re.findall(r"700(\d)\b", raw) == re.findall(TURN, raw) and sorted(re.findall(TURN, raw)) == list("012")


def test_a_prompt_on_another_node_reads_the_terminal(cluster, launch):
    terminal = Terminal(cluster.nodes[0], *launch, cluster.write("a.py", STOPPING), "1")
    answer(terminal, "p os.uname().nodename * 2", 1)
    terminal.wait_for("'n2n2'")
    answer(terminal, "continue", 2)
    assert "rank 1 on n2 is in the debugger" in terminal.wait().raw
    assert terminal.screen()[-3:] == ["'n2n2'", "(Pdb) continue", "done 1"] or "done 0" in terminal.screen()[-3:]


def interrupt_prompt_and_command(sandbox, terminal):
    """Leaves rank 1 at its third prompt."""
    terminal.wait_for(PROMPT)
    # Python's readline misses a signal that comes between its prompt and its wait.
    status = Path("/proc", (sandbox.folder / "pid1").read_text(), "status")
    wait_until(lambda: "(sleeping)" in status.read_text(), "it waits for a key")
    terminal.type("\x03")
    answer(terminal, "!import time; print(6000 + 1, flush=True); [time.sleep(0.01) for _ in iter(int, 1)]", 2)
    terminal.wait_for("6001")
    terminal.type("\x03")
    terminal.wait_for("KeyboardInterrupt", 2)


@pytest.mark.parametrize("options", HERE_AND_REMOTE)
def test_ctrl_c_at_a_prompt_interrupts_only_that_rank(local, options):
    terminal = Terminal(local, IDISTRUN, *options, local.write("a.py", WAITING))
    interrupt_prompt_and_command(local, terminal)
    answer(terminal, "continue", 3)
    assert terminal.wait().raw.count("done") == 2


def test_ctrl_c_at_a_prompt_spares_the_caller_of_launch(local):
    local.write("a.py", WAITING)
    code = "import idistrun, runpy; idistrun.launch(lambda: runpy.run_path('a.py') and None, nproc_per_node=2)"
    terminal = Terminal(local, PYTHON, "-c", code, env=PACKAGE)
    interrupt_prompt_and_command(local, terminal)
    answer(terminal, "continue", 3)
    assert terminal.wait().raw.count("done") == 2


@pytest.mark.parametrize("options", HERE_AND_REMOTE)
def test_sigint_that_is_not_the_terminals_ends_the_job_and_ctrl_c_then_kills_it(local, options):
    terminal = Terminal(local, IDISTRUN, *options, "--shutdown-timeout", "1h", local.write("a.py", WAITING))
    terminal.wait_for(PROMPT)
    terminal.process.signal(signal.SIGINT)
    terminal.wait_for("a second Ctrl-C ends the wait")
    terminal.type("\x03")
    terminal.wait(137)


@pytest.mark.parametrize("options", HERE_AND_REMOTE)
def test_another_ranks_bar_does_not_cut_a_prompt(local, options):
    terminal = Terminal(local, IDISTRUN, *options, local.write("a.py", WAITING), "bar")
    terminal.wait_for(PROMPT)
    terminal.type("p 7000")
    local.write("draw", "")
    wait_until((local.folder / "drawn").exists, "the bar has been redrawn for longer than a line waits")
    terminal.type(" + 1\n")
    answer(terminal, "continue", 2)
    screen = terminal.wait().screen()
    assert screen[screen.index("7001") - 1] == "(Pdb) p 7000 + 1" and screen.count("bar 29") == 1


@pytest.mark.parametrize("options", HERE_AND_REMOTE)
def test_piped_commands_go_to_one_rank_after_the_other_and_the_rest_stays(local, options):
    local.write("a.py", STOPPING)
    local.write("commands", "p 7000 + rank\nc\np 7000 + rank\nc\nthe rest\n")
    job = local.run("sh", "-c", f"cat commands | {{ idistrun {' '.join(map(str, options))} a.py 01; cat; }}")
    assert sorted(re.findall(r"700\d", job.out)) == ["7000", "7001"] and job.out.endswith("the rest\n")


def test_without_input_a_breakpoint_ends_the_job(local):
    assert "rank 1" in local.run(IDISTRUN, "--nproc-per-node", 2, local.write("a.py", STOPPING), "1", code=1).err


@pytest.mark.torch
def test_torchs_breakpoint_works_and_no_limit_runs_meanwhile(local):
    script = local.write(
        "a.py",
        """
        import idistrun, torch.distributed as dist
        dist.init_process_group("gloo")
        answer = 41 + dist.get_rank()
        dist.barrier()
        with idistrun.section("step", timeout=2):
            idistrun.heartbeat(1)
            dist.breakpoint(1)
        dist.destroy_process_group()
        """,
    )
    options = ["--nproc-per-node", 2, "--hang-warn", 0, "--hang-timeout", 5, "--preload", "torch"]
    terminal = Terminal(local, IDISTRUN, *options, script, env=PACKAGE)
    terminal.wait_for(PROMPT)

    def is_past_the_limits():
        ranks = json.loads(local.run(IDISTRUN, "--status", terminal.process.pid, "--json").out)["ranks"]
        return ranks[1]["state"] == "in a debugger" and (ranks[0]["waiting_seconds"] or 0) > 6.5

    wait_until(is_past_the_limits, "rank 0 has waited for longer than the limits")
    terminal.type("up\n")
    answer(terminal, "p answer * 1000", 2)
    terminal.wait_for("42000")
    answer(terminal, "continue", 3)
    assert "hang" not in terminal.wait().raw


FAILING = """
    import os, sys, time
    rank = int(os.environ["RANK"])
    def step(batch):
        raise ValueError(f"bad batch on rank {rank}")
    with open(f"pid{rank}", "w") as file:
        file.write(str(os.getpid()))
    while not all(os.path.exists(f"pid{each}") for each in range(int(os.environ["WORLD_SIZE"]))):
        time.sleep(0.01)
    if str(rank) in sys.argv[1]:
        step(7000 + rank)
    time.sleep(1000)
"""


def test_post_mortem_opens_on_the_rank_that_raised_and_holds_those_of_other_nodes(cluster, login):
    script = cluster.write("a.py", FAILING)
    terminal = Terminal(login, IDISTRUN, "-H", "n1:2,n2:1", "--post-mortem", script, "1")
    answer(terminal, "p batch", 1)
    terminal.wait_for("7001")
    for rank in (0, 2):
        wait_until(lambda rank=rank: is_stopped((cluster.folder / f"pid{rank}").read_text()), "it is held")
    answer(terminal, "quit", 2)
    assert "root cause: rank 1 on n1" in terminal.wait(1).raw


@pytest.mark.parametrize("options", HERE_AND_REMOTE)
def test_ctrl_c_does_not_end_a_post_mortem(local, options):
    terminal = Terminal(local, IDISTRUN, *options, "--post-mortem", local.write("a.py", FAILING), "1")
    interrupt_prompt_and_command(local, terminal)
    answer(terminal, "p batch", 3)
    answer(terminal, "quit", 4)
    assert "7001" in terminal.wait(1).raw and "root cause: rank 1" in terminal.raw


def test_of_ranks_that_all_raise_the_one_that_is_blamed_gets_the_only_prompt(local):
    terminal = Terminal(local, IDISTRUN, "--nproc-per-node", 4, "--post-mortem", local.write("a.py", FAILING), "0123")
    answer(terminal, "continue", 1)
    [rank] = re.findall(TURN, terminal.wait(1).raw)
    assert f"root cause: rank {rank}" in terminal.raw


@pytest.mark.torch
def test_a_rank_that_only_lost_its_peer_gets_no_post_mortem(cluster):
    script = cluster.write(
        "a.py",
        """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            os._exit(0)
        dist.barrier()
        """,
    )
    launchers = start_job(cluster.add_nodes("n1", "n2"), "--post-mortem", PYTHON, script, stdin=subprocess.PIPE)
    assert "root cause: rank 1" in launchers[0].wait(1).err and "debugger" not in launchers[0].err
    launchers[1].wait(1)
