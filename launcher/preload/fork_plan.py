"""Decides what the fork server imports, and in which order. It is the script's own order as far as that is known, so
that each module finds the variables that the script has set by then.
"""

from __future__ import annotations

# What a package imports only when it is used, and the words in a script that lead to that use.
LATE_IMPORTS = {
    "transformers.modeling_utils": {"from_pretrained", "from_config"},
    "transformers.modeling_layers": {"from_pretrained", "from_config"},
    "transformers.trainer": {"Trainer", "Seq2SeqTrainer"},
}
# Only for `auto`, since it makes a worker's exit slower.
LATE_IMPORTS_OF_TORCH = {"torch._dynamo": {"optim", "DistributedDataParallel"}}
# Each costs a new server, and the parts of a package tend to fail for one cause.
MOST_LEFT_OUT_OF_A_PACKAGE = 3


class Import:
    """A statement. The module's `kind` is "standard", "installed", "missing", or "own" for one of the user's."""

    def __init__(self, module: str, names: list[str], kind: str, is_sure: bool) -> None:
        self.module, self.names, self.kind, self.is_sure = module, names, kind, is_sure


class Assignment:
    """`verb` is "set", "default" or "unset". If it `is_known`, it always happens, and with this value."""

    def __init__(self, name: str, verb: str, value: str | None, is_known: bool, place: str) -> None:
        self.name, self.verb, self.value, self.is_known, self.place = name, verb, value, is_known, place

    def doubted(self) -> Assignment:
        return Assignment(self.name, self.verb, self.value, False, self.place)


class Outline:
    def __init__(self) -> None:
        self.events: list[Import | Assignment] = []
        self.in_order = 0  # how many of them; the rest are in functions that were not seen to be called
        self.words: set[str] = set()


class Step:
    """Imports one module, whose parent an earlier step has imported, or else takes a name from that parent."""

    def __init__(self, name: str, is_attribute: bool = False) -> None:
        self.name, self.is_attribute = name, is_attribute
        self.is_in_script = False  # which is sure to import it too


def parents_of(name: str) -> list[str]:
    """From the outermost, and with the name itself."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def steps_to(name: str) -> list[Step]:
    return [Step(each) for each in parents_of(name)]


def steps_for(statement: Import, listed: list[str], is_auto: bool) -> list[Step]:
    steps = steps_to(statement.module) + [Step(f"{statement.module}.{name}", True) for name in statement.names]
    is_wanted = is_auto or any(name in listed for name in parents_of(statement.module))
    if not (is_wanted and statement.kind == "installed" and statement.is_sure):
        needed = {parent for name in listed for parent in parents_of(name)}
        steps = [Step(step.name) for step in steps if step.name in needed]
    for step in steps:
        step.is_in_script = statement.is_sure
    return steps


def place_the_rest(slots: list[list[Step]], listed: list[str], last_unseen: int | None) -> None:
    """The listed modules that no statement names. They keep the order of the list. One whose package is not named
    either is probably imported by a module that is not preloaded, at `last_unseen` or before."""

    def slot_of(name: str) -> int | None:
        return next((at for at, steps in enumerate(slots) if any(step.name == name for step in steps)), None)

    earliest, end = 0, len(slots) - 1
    for position, name in enumerate(listed):
        at = slot_of(name)
        if at is None:
            is_indirect = last_unseen is not None and slot_of(parents_of(name)[0]) is None
            at = max(earliest, last_unseen or 0) if is_indirect else end
            later = [slot for slot in map(slot_of, listed[position + 1 :]) if slot is not None]
            at = min([at, *later])
            before = (index for index, step in enumerate(slots[at]) if step.name in listed[position + 1 :])
            index = next(before, len(slots[at]))
            slots[at][index:index] = steps_to(name)
        earliest = max(earliest, at)


def plan_imports(outline: Outline, modules: list[str], left_out: list[str]) -> list[Step | Assignment]:
    """`modules` is the option's list. An assignment that stays known is to be made, and any other to be watched for."""
    is_auto, listed = "auto" in modules, [name for name in modules if name != "auto"]
    slots = [steps_for(each, listed, is_auto) if isinstance(each, Import) else [] for each in outline.events]
    last_named = max((at for at, steps in enumerate(slots) if steps), default=-1)
    unseen, packages = [], set()
    for at, event in enumerate(outline.events[: outline.in_order]):
        packages |= {step.name for step in slots[at]}
        if isinstance(event, Import) and event.kind == "installed" and parents_of(event.module)[0] not in packages:
            unseen.append(at)
    slots.append([])
    place_the_rest(slots, listed, max(unseen, default=None))
    for name, words in {**LATE_IMPORTS, **(LATE_IMPORTS_OF_TORCH if is_auto else {})}.items():
        if words & outline.words and any(step.name == parents_of(name)[0] for steps in slots for step in steps):
            slots[-1].append(Step(name, is_attribute=True))  # which a release may lack

    plan: list[Step | Assignment] = []
    done: set[str] = set()
    dropped: list[str] = []
    for at, steps in enumerate(slots):
        assignment = outline.events[at] if at < len(outline.events) else None
        if isinstance(assignment, Assignment):
            # A module that the server skips may have imported any other by now.
            is_in_order = at < min([last_named, *unseen]) and not dropped
            plan.append(assignment if is_in_order else assignment.doubted())
        for step in steps:
            if step.name in done:
                continue
            done.add(step.name)
            package = parents_of(step.name)[0]
            if step.name in left_out:
                dropped.append(package)
            elif not {*parents_of(step.name)} & {*left_out} and dropped.count(package) < MOST_LEFT_OUT_OF_A_PACKAGE:
                plan.append(step)
    return plan
