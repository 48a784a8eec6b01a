"""The short text that a user sends us, from pytest's results."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

SHOWN_CHARACTERS = 240


def gist_of(message: str) -> str:
    """The launcher's root cause says more than the failed assertion that quotes it."""
    cause = re.search(r"root cause: .*(\n .*)?", message)
    return " ".join((cause[0] if cause else message.partition("\n")[0]).split())[:SHOWN_CHARACTERS]


@dataclass
class Outcome:
    part: str
    build_s: float = 0
    test_s: float = 0
    passed: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def read(self, junit: Path) -> None:
        # An interrupted test leaves an entry without a name.
        for case in ElementTree.parse(junit).iterfind(".//testcase[@name]"):
            self.notes += [f"{one.get('name')}: {one.get('value')}" for one in case.iter("property")]
            ending = next((one for one in case if one.tag in ("failure", "error", "skipped")), None)
            if ending is None:
                self.passed += 1
                continue
            reason = gist_of(ending.get("message", ""))
            if ending.tag == "skipped":
                self.notes.append(f"skipped {case.get('name')}: {reason}")
            else:
                self.problems.append(f"{case.get('name')}: {reason}")


def render(mode: str, facts: dict[str, str], outcomes: list[Outcome]) -> str:
    verdict = "FAILED" if any(outcome.problems for outcome in outcomes) else "passed"
    lines = [f"idistrun's GPU kit, {mode}: {verdict}", "", *(f"{name:<9} {text}" for name, text in facts.items()), ""]
    for one in outcomes:
        times = f"built in {one.build_s:.0f} s, ran in {one.test_s:.0f} s"
        lines.append(f"{one.part:<13} {one.passed} passed, {len(one.problems)} failed; {times}")
        lines += [f"    FAILED {problem}" for problem in one.problems]
        lines += [f"    {note}" for note in one.notes]
    return "\n".join(lines) + "\n"
