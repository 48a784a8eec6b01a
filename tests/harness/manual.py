"""Reads the manual's pages, and replays the terminal sessions that they show.

A fenced block says what it is after its opening fence:

    console              commands behind a prompt, and what they print. `n2$` is a terminal on n2, `$` one on n1
    console terminal=n2  what that terminal goes on to print
    LANGUAGE title=NAME  a file that the reader is to write
    LANGUAGE test=NAME   something that the test of that name runs

In a session, `...` stands for lines that the page leaves out, and `^C` for that key. The commands of one block start
together if they are in different terminals. Lines may come in any order, since workers race to print them.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from .process import GREETING, wait_until
from .terminal import Terminal

FENCED = re.compile(r"^```(.*)\n((?s:.*?))^```\n", re.MULTILINE)
COMMAND = re.compile(r"(\w*)\$ (.*)")
PROMPT = re.compile(r"\[prompt (\d+)\]\n")

# What differs from run to run, or from the page's machine to this one.
VARYING = [
    r"(?<=pid )\d+",
    r"(?<=step )\d+",
    r"[\d.]+(?= s\b)",
    r"(?<=up )[\d:]+",
    r"(?<=id )[\da-f-]{36}",
    r"\d+ +\d+% +[\d.]+ .iB +\d+ +\d+|\d+ recent calls?",  # the figures of --status
    r"(?<![\w.:])/[\w./-]+/",  # folders
]

# What a page need not show.
OPTIONAL = [
    r"(\[\d\] \d{2,}|\[\d\]\+ .*)?",  # the shell's notes on background jobs
    r"idistrun: (.*giving up in.*|waiting for ssh.*)|on the other nodes, run.*",  # reminders, on a slow machine
    r"idistrun: hang: .*|rank \d is in .*",  # a report that comes again
    GREETING,
]


@dataclass(frozen=True)
class Block:
    language: str
    attributes: dict[str, str]
    text: str


@dataclass
class Step:
    """Something typed, or nothing, and the lines that follow it in that terminal."""

    terminal: str
    typed: str = ""
    shown: list[str] = field(default_factory=list)


def blocks_of(page):
    blocks = []
    for heading, text in FENCED.findall(page.read_text()):
        language, *attributes = heading.split(" ")
        blocks.append(Block(language, dict(attribute.split("=") for attribute in attributes), text))
    return blocks


def prose_of(page):
    return FENCED.sub("", page.read_text())


def steps_of(block):
    steps = [Step(block.attributes["terminal"])] if "terminal" in block.attributes else []
    for line in block.text.splitlines():
        if command := COMMAND.fullmatch(line):
            steps.append(Step(command[1] or "n1", command[2]))
        elif line == "^C":
            steps.append(Step(steps[-1].terminal, line))
        else:
            steps[-1].shown.append(line)
    return steps


def comparable(lines):
    return Counter(" ".join(re.sub("|".join(VARYING), "*", line).split()) for line in lines)


def is_optional(line):
    return any(re.fullmatch(pattern, line) for pattern in OPTIONAL)


class Shell:
    """An interactive bash, whose output must be what a page shows."""

    def __init__(self, node):
        variables = {"PS1": "[prompt $?]\\n", "NO_COLOR": 1, "HISTFILE": ""}
        self._terminal = Terminal(node, "sh", "-c", "stty -echo; exec bash --norc --noediting", env=variables)
        self._commands = 0
        self._has_background_job = False
        self._checked = 0  # how much of the terminal's text belongs to earlier commands
        self._shown = []

    @property
    def _text(self):
        return self._terminal.raw.replace("\r", "")

    def _printed(self):
        return comparable(PROMPT.sub("", self._text[self._checked :]).split("\n")[:-1])

    def _missing(self):
        return comparable(line for line in self._shown if line != "...") - self._printed()

    def perform(self, step):
        if step.typed == "^C":
            self._terminal.type("\x03")
        elif step.typed:
            self._finish_command()
            self._terminal.type(step.typed + "\n")
            self._commands += 1
            self._has_background_job |= step.typed.endswith("&")
        self._shown += step.shown

    def wait_for_shown_lines(self):
        try:
            wait_until(lambda: not self._missing() or self._is_idle(), "the page's lines are printed")
        finally:
            assert not self._missing(), f"not printed: {list(self._missing())}\n{self._text}"

    def _is_idle(self):
        """Whether the shell is at its prompt, and has never had a background job that could still print."""
        return len(PROMPT.findall(self._text)) > self._commands and not self._has_background_job

    def _finish_command(self):
        self._terminal.wait_for(r"\[prompt \d+\]\r\n", self._commands + 1)
        self.wait_for_shown_lines()
        surplus = [line for line in self._printed() - comparable(self._shown) if not is_optional(line)]
        assert "..." in self._shown or not surplus, f"not on the page: {surplus}\n{self._text}"
        self._checked, self._shown = self._text.rindex("\n") + 1, []

    def close(self):
        self.perform(Step("", "wait; exit 0"))
        self._terminal.wait()


def replay(sessions, nodes):
    """Types each block of steps into shells on the nodes of those names, and waits for what it shows."""
    shells = {}
    for steps in sessions:
        for step in steps:
            if step.terminal not in shells:
                shells[step.terminal] = Shell(nodes[step.terminal])
            shells[step.terminal].perform(step)
        for step in steps:
            shells[step.terminal].wait_for_shown_lines()
    for shell in shells.values():
        shell.close()
