"""idistrun.State."""

from __future__ import annotations

import operator
import os
import pickle
import sys
from contextlib import suppress
from typing import Any, Literal

from idistrun import _agent, _page
from idistrun._generators import read_generators, restore_generators
from idistrun.state import values
from idistrun.state.errors import StateError, StateLost
from idistrun.state.keeper import Keeper
from idistrun.state.parts import Draft, Stored
from idistrun.state.replicas import Replicas


class State:
    """Training state that outlives this process. Making it restores the job's last commit, if there is one.

    Each keyword becomes an attribute: anything with `state_dict` and `load_state_dict`, a tensor, or a value that can
    be pickled. This rank's random generators are kept too. All ranks must make it, and commit equally often.

    Raises StateError if the commit does not fit, and StateLost if the job has made commits and none is left.
    """

    #: Where the values come from. It is None if they are the ones that were given.
    restored_from: Literal["memory", "disk"] | None
    _values: dict[str, Any]
    _committer: _Committer | None

    def __init__(self, **tracked: Any) -> None:
        if taken := [name for name in tracked if name in ("commit", "restored_from", "is_kept") or name[:1] == "_"]:
            raise ValueError(f"State uses the name {taken[0]!r} itself; choose another")
        vars(self).update(_values=tracked, restored_from=None, _committer=None)
        if keeper := _open():
            committer = _Committer(keeper, tracked)
            vars(self).update(restored_from=committer.restore(), _committer=committer)

    @property
    def is_kept(self) -> bool:
        """False if nothing could ever read a commit: the job cannot restart, or has another launcher."""
        return self._committer is not None

    def commit(self) -> None:
        """Returns once all ranks have made this commit, and it would outlive any worker or any one node."""
        step = 0
        with suppress(KeyError, TypeError):
            step = operator.index(self._values["step"])
            if page := _page.own():
                page.set_step(step)
        if self._committer:
            self._committer.commit(step)
        if page := _page.own():
            page.beat()

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_values", ()):
            raise AttributeError(f"this State has no {name!r}; give it to State() first")
        return self._values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.__getattr__(name)
        self._values[name] = value


def _open() -> Keeper | None:
    try:
        keeper = Keeper(os.path.basename(sys.argv[0])) if _agent.is_launcher() else None
    except OSError as error:
        if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
            return None
        raise StateError(f"cannot reach idistrun to keep the state: {error}; run it in the same container") from error
    return keeper if keeper and keeper.facts["status"] != "off" else None


class _Committer:
    def __init__(self, keeper: Keeper, tracked: dict[str, Any]) -> None:
        self.keeper, self.tracked = keeper, tracked
        self.outline = {
            line: text for name, each in tracked.items() for line, text in values.outline(each, name).items()
        }
        self.pickled_outline = pickle.dumps(self.outline, 5)
        self.replicas: Replicas | None = None
        self.shares = True
        self.commits = 0
        self.versions = self._versions()

    def _parameters(self) -> list[Any]:
        return list(values.parameters_of(self.tracked))

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters()]

    def restore(self) -> Literal["memory", "disk"] | None:
        facts = self.keeper.facts
        if facts["status"] == "none":
            return None
        if facts["status"] == "lost":
            raise StateLost(
                f"the commit of step {facts['step']} is no longer whole, since more than one node was lost or a file "
                "of --state-dir is missing; catch idistrun.StateLost to go on from a checkpoint, or start a new job"
            )
        is_same_world = facts["world_size"] == facts["ranks"]
        stored = Stored(self.keeper.read, facts["rank"] % facts["world_size"], is_same_world)
        self._require_fit(stored.own.outline)
        saved = stored.values()
        if is_same_world and saved["bucket_orders"]:
            Replicas().replay(saved["bucket_orders"])
        for name, each in saved["values"].items():
            self.tracked[name] = values.restore(self.tracked[name], each, name)
        for parameter, gradient in zip(self._parameters(), saved["gradients"]):
            parameter.grad = gradient
        # Copies of one rank's generators would draw the same numbers.
        if facts["rank"] < facts["world_size"]:
            restore_generators(saved["generators"])
        self.versions = self._versions()
        return "disk" if facts["from_disk"] else "memory"

    def _require_fit(self, saved: dict[str, str]) -> None:
        for line in {**self.outline, **saved}:
            if (there := saved.get(line, "missing")) != (here := self.outline.get(line, "missing")):
                raise StateError(
                    f"the commit of step {self.keeper.facts['step']} is of another program: {line} is {there} there, "
                    f"and {here} here; build the same objects before State(), or choose another --state-dir"
                )

    def commit(self, step: int) -> None:
        self.commits += 1
        try:
            captured = self._capture()
        except Exception as error:
            self._refuse(step, error)
            raise
        if not self._hand_over(step, captured):
            self.shares = False
            self._hand_over(step, captured)

    def _capture(self) -> dict[str, Any]:
        self.replicas = self.replicas or Replicas()
        parameters, earlier = self._parameters(), self.versions
        self.versions = [parameter._version for parameter in parameters]
        # The gradient of a parameter that has not changed since the last commit may still be accumulating.
        gradients = [each.grad if old == new else None for each, old, new in zip(parameters, earlier, self.versions)]
        return {
            "values": {name: values.capture(each) for name, each in self.tracked.items()},
            "gradients": gradients,
            "bucket_orders": self.replicas.bucket_orders(),
            "generators": read_generators(),
        }

    def _hand_over(self, step: int, captured: dict[str, Any]) -> bool:
        keeper, facts = self.keeper, self.keeper.facts
        try:
            replicas = self.replicas.addresses() if self.replicas and self.shares else set()
            draft = Draft(self.pickled_outline, captured, replicas)
            draft.write_own(keeper.reserve("own", draft.own_size))
            if draft.shared_size:
                draft.write_share(
                    keeper.reserve("shared", draft.shared_size), facts["local_rank"], facts["local_ranks"]
                )
            fingerprint = draft.fingerprint(self.commits)
        except Exception as error:
            self._refuse(step, error)
            raise
        return keeper.commit(step, draft.own_size, draft.shared_size, fingerprint)

    def _refuse(self, step: int, error: Exception) -> None:
        """So that no rank waits for this one, and a program that catches the error can go on."""
        with suppress(StateError):
            self.keeper.commit(step, 0, 0, 0, f"rank {self.keeper.facts['rank']} cannot commit: {error}"[:1000])
