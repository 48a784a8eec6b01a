"""What a terminal emulator shows in the end, against the same program run directly."""

import re

import pytest
from harness import IDISTRUN, PYTHON
from harness.jobs import WORKERS, sh
from harness.terminal import Terminal

DRAWING = WORKERS / "drawing.py"
# Through pipes and a second launcher, as over ssh.
REMOTE = ["-H", "localhost:2,127.0.0.1:1"]


def alone(local, program, rank=0, columns=80):
    return Terminal(local, PYTHON, DRAWING, program, env={"RANK": rank}, columns=columns).wait().screen()


def unwrapped(lines):
    """The one long line in drawing.py ends in wide characters."""
    return re.sub(r"\n(?=宽)", "", "\n".join(lines)).split("\n")


@pytest.mark.parametrize("options", [[], ["-H", "localhost:1"]], ids=["here", "remote"])
@pytest.mark.parametrize("program", ["nested", "live"])
def test_one_rank_leaves_the_screen_that_it_leaves_alone(local, program, options):
    assert Terminal(local, IDISTRUN, *options, DRAWING, program).wait().screen() == alone(local, program)


@pytest.mark.parametrize("options", [["--nproc-per-node", 3], REMOTE], ids=["here", "remote"])
@pytest.mark.parametrize("program", ["nested", "live"])
def test_each_of_several_ranks_leaves_its_own_lines_and_no_others(local, program, options):
    screen = Terminal(local, IDISTRUN, *options, DRAWING, program).wait().screen()
    expected = [alone(local, program, rank) for rank in range(3)]
    assert len(screen) == sum(map(len, expected)), "\n".join(screen)
    for rank, lines in enumerate(expected):
        assert [line for line in unwrapped(screen) if re.match(rf"[a-z]+{rank} ", line)] == unwrapped(lines)


@pytest.mark.parametrize("options", [["--nproc-per-node", 3], REMOTE], ids=["here", "remote"])
@pytest.mark.parametrize("program", ["nested", "live"])
def test_tagged_ranks_have_the_width_that_the_tag_leaves(local, program, options):
    screen = Terminal(local, IDISTRUN, "--tag-output", *options, DRAWING, program).wait().screen()
    expected = [unwrapped(alone(local, program, rank, 76)) for rank in range(3)]
    assert sorted(unwrapped(screen), key=lambda line: line[:4]) == [
        f"[{rank}] {line}" for rank, lines in enumerate(expected) for line in lines
    ]


@pytest.mark.parametrize("options", [["--nproc-per-node", 3], REMOTE], ids=["here", "remote"])
def test_no_line_is_lost_of_more_than_a_window_printed_above_bars(local, options):
    screen = Terminal(local, IDISTRUN, *options, DRAWING, "tall").wait().screen()
    for rank in range(3):
        printed = [f"rank{rank} {row} of {height}" for height in (21, 23, 24, 60) for row in range(height)]
        shown = [line for line in screen if line.startswith(f"rank{rank} ")]
        # A second launcher that gets half of a redraw may take its lines for finished, and show them again.
        assert (list(dict.fromkeys(shown)) if options == REMOTE else shown) == printed


def test_a_preloaded_worker_is_told_the_width_that_the_tag_leaves(local):
    script = local.write("a.py", "import os, sys; print(os.environ['COLUMNS'], 'json' in sys.modules)")
    for env, columns in ({}, 76), ({"COLUMNS": 80}, 76), ({"COLUMNS": 60}, 60):
        terminal = Terminal(local, IDISTRUN, "--tag-output", "--preload", "json", script, env=env)
        assert terminal.wait().screen() == [f"[0] {columns} True"]


def test_a_bar_for_each_rank_ends_as_one_full_bar_each(local):
    screen = Terminal(local, IDISTRUN, "--nproc-per-node", 4, DRAWING, "positions").wait().screen()
    [bar] = alone(local, "positions")
    assert sorted(screen) == [bar.replace("rank0", f"rank{rank}") for rank in range(4)]


def test_logged_streams_keep_their_lines_beside_nested_bars(local):
    options = ["--nproc-per-node", 2, "--tee", 3, "--log-dir", "logs"]
    screen = Terminal(local, IDISTRUN, *options, DRAWING, "nested").wait().screen()
    assert len([line for line in screen if re.match(r"\[default(\d)\]:rank\1 loss at", line)]) == 72
    assert [line[:24] for line in sorted(screen) if "|" in line] == [f"[default{r}]:epochs{r} 3/3 |" for r in range(2)]


def test_the_verdict_follows_the_bars_of_a_rank_that_died(local):
    screen = Terminal(local, IDISTRUN, *sh(r"printf 'one\n\router\n\rinner\033[A'; kill -9 $$")).wait(137).screen()
    assert screen[:3] == ["one", "outer", "inner"] and screen[3].startswith("idistrun: root cause")


def test_a_remote_worker_follows_the_windows_size(local):
    script = sh("trap 'stty size <&2; exit' WINCH; stty size <&2; while :; do sleep 0.05; done")
    terminal = Terminal(local, IDISTRUN, "--tag-output", "-H", "localhost:1", *script)
    terminal.wait_for("24 76")
    terminal.resize(50, 132)
    terminal.wait_for("50 128")
    terminal.process.wait(None)
