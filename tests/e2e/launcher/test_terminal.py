"""The launcher on a real terminal."""

import shutil

import pytest
from harness import IDISTRUN, wait_until
from harness.jobs import UNTIL_GO, is_stopped, sh
from harness.terminal import Terminal


def test_workers_see_a_terminal_and_its_size(local):
    script = sh(
        "[ -t 1 ] && [ -t 2 ] || exit 1; trap 'stty size <&2; exit' WINCH; stty size <&2; while :; do sleep 0.05; done"
    )
    terminal = Terminal(local, IDISTRUN, "--nproc-per-node", 2, *script)
    terminal.wait_for("24 80\r\n", 2)
    terminal.resize(50, 132)
    terminal.wait_for("50 132\r\n", 2)
    terminal.process.wait(None)


def test_a_remote_launcher_passes_on_typed_lines_and_the_end_of_input(local):
    terminal = Terminal(
        local,
        IDISTRUN,
        "-H",
        "localhost:1,127.0.0.1:1",
        *sh("[ $RANK = 1 ] && exit; while read a; do echo got $a; done; echo over"),
    )
    for word in ["one", "two"]:
        terminal.type(word + "\n")
        terminal.wait_for("got " + word)
    terminal.type("\x04")
    assert "over" in terminal.wait().raw


def test_a_tqdm_bar_is_live_and_lines_scroll_past_it(local):
    script = local.write(
        "bar.py",
        """
        import os, time, tqdm
        def wait_for(name):
            while not os.path.exists(name):
                time.sleep(0.02)
        if os.environ["RANK"] == "1":
            wait_for("half")
            print("a line from rank 1")
        else:
            for step in tqdm.trange(2, mininterval=0):
                if step == 1:
                    wait_for("go")
        """,
    )
    terminal = Terminal(local, IDISTRUN, "--nproc-per-node", 2, script)
    terminal.wait_for("1/2 .*\\]")
    local.write("half", "")
    terminal.wait_for("a line from rank 1\r\n 50%")
    local.write("go", "")
    assert "100%" in terminal.wait().raw


def test_ctrl_c_reaches_each_worker_once_and_a_second_kills(local):
    script = sh("trap 'echo interrupted' INT; echo ready; while :; do sleep 0.05; done")
    terminal = Terminal(local, IDISTRUN, "--nproc-per-node", 2, "--shutdown-timeout", "1h", *script)
    terminal.wait_for("ready", 2)
    terminal.type("\x03")
    terminal.wait_for("interrupted", 2)
    terminal.type("\x03")
    assert terminal.wait(137).raw.partition("idistrun:")[0].count("interrupted") == 2


def test_ctrl_z_suspends_the_workers_and_fg_resumes_them(local):
    local.write("worker", f"echo worker $$; {UNTIL_GO}; echo finished")
    terminal = Terminal(local, "bash", "--norc", "-i")
    terminal.type("idistrun sh worker\n")
    worker = int(terminal.wait_for(r"worker (\d+)\r")[0])
    terminal.type("\x1a")
    terminal.wait_for("Stopped")
    # A shell that is in the middle of vfork shows as D until its stopped child goes on.
    wait_until(lambda: is_stopped(worker), "the worker has stopped")
    local.write("go", "")
    terminal.type("fg; exit\n")
    assert "finished" in terminal.wait().raw


def test_a_killed_worker_does_not_leave_the_terminal_without_echo(local):
    terminal = Terminal(local, *sh(f"{IDISTRUN} sh -c 'stty -echo; kill -9 $$'; echo back; {UNTIL_GO}"))
    terminal.wait_for("back")
    assert terminal.echoes
    local.write("go", "")
    terminal.wait()


def test_less_pages_all_of_the_output_at_the_readers_pace(local):
    if not shutil.which("less"):
        pytest.skip("less is not installed")
    terminal = Terminal(local, "bash", "-o", "pipefail", "-c", f"{IDISTRUN} seq 400000 | less")
    terminal.wait_for("23\r\n")
    terminal.type("G")
    terminal.wait_for("400000")
    terminal.type("q")
    assert "idistrun" not in terminal.wait().raw


@pytest.mark.parametrize(("environment", "coloured"), [({}, True), ({"NO_COLOR": 1}, False)])
def test_the_verdict_is_coloured_unless_told_otherwise(local, environment, coloured):
    raw = Terminal(local, IDISTRUN, "false", env=environment).wait(1).raw
    assert "root cause" in raw and ("\x1b[" in raw) == coloured
