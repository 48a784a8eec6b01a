"""idistrun.State."""

from __future__ import annotations

import operator
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from idistrun import _page
from idistrun._generators import read_generators, restore_generators
from idistrun.state.errors import StateError, StateLost
from idistrun.state.given import Given
from idistrun.state.gradients import unused_gradients, watch_optimizers
from idistrun.state.in_place import InPlace
from idistrun.state.keeper import Keeper
from idistrun.state.parts import Draft, Stored
from idistrun.state.replicas import Replicas

# The states that could not be restored, and whether that was since their commits are lost.
_refused: dict[str, bool] = {}


class State:
    """Training state that outlives this process. Making it restores the job's last commit, if there is one.

    Each keyword becomes an attribute: anything with `state_dict` and `load_state_dict`, a tensor, or a value that can
    be pickled. This rank's random generators are kept too. All ranks must make it, and commit equally often.
    A program that makes several gives each a name, as the first argument.

    Raises StateError if the commit does not fit, and StateLost if the job has made commits and none is left.
    """

    #: Where the values come from. It is None if they are the ones that were given.
    restored_from: Literal["memory", "disk"] | None
    _values: dict[str, Any]
    _committer: _Committer | None

    def __init__(self, name: str = "", /, **tracked: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"State's first argument is its name; give a {type(name).__name__} as a keyword")
        if taken := [each for each in tracked if each in ("commit", "restored_from", "is_kept") or each[:1] == "_"]:
            raise ValueError(f"State uses the name {taken[0]!r} itself; choose another")
        vars(self).update(_values=tracked, restored_from=None, _committer=None)
        if not (keeper := _open(name)):
            return
        was_lost = _refused.pop(name, False)
        try:
            committer = _Committer(keeper, tracked)
            vars(self).update(restored_from=None if was_lost else committer.restore(), _committer=committer)
        except Exception as error:
            _refused[name] = isinstance(error, StateLost)
            raise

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
        if self._committer:
            self._committer.given.replace(name, value)


def _open(name: str) -> Keeper | None:
    if os.environ.get("IDIST_KEEPS_STATE") != "1":
        return None
    try:
        # Another try at the state with no name is not a second such state.
        keeper = Keeper(os.path.basename(sys.argv[0]), name if name or name in _refused else None)
    except OSError as error:
        raise StateError(f"cannot reach idistrun to keep the state: {error}; run it in the same container") from error
    return keeper if keeper.facts["status"] != "off" else None


class _Committer:
    def __init__(self, keeper: Keeper, tracked: dict[str, Any]) -> None:
        self.keeper, self.tracked = keeper, tracked
        self.given = Given(tracked)
        self.pickled_outline = pickle.dumps(self.given.outline, 5)
        self.replicas: Replicas | None = None
        self.shares = keeper.facts["ranks"] > 1
        self.is_committing = False
        if self.given.leaves:
            watch_optimizers()

    def restore(self) -> Literal["memory", "disk"] | None:
        facts = self.keeper.facts
        if facts["status"] == "none":
            return None
        remedy = "catch idistrun.StateLost to go on from a checkpoint, or start a new job"
        if facts["status"] == "unknown":
            raise StateLost(f"all nodes that had run this job are gone, with any commit that they had; {remedy}")
        if facts["status"] == "lost":
            raise StateLost(
                f"the commit of step {facts['step']} is no longer whole, since more than one node was lost or a file "
                f"of --state-dir is missing; {remedy}"
            )
        is_same_world = facts["world_size"] == facts["ranks"]
        stored = Stored(self.keeper.read, facts["rank"] % facts["world_size"], is_same_world)
        self._require_fit(stored.own.outline)
        saved = stored.values(self.given.take)
        if is_same_world and saved["bucket_orders"]:
            Replicas().replay(saved["bucket_orders"])
        in_place = InPlace(self.given.taken)
        for name, each in saved["values"].items():
            self.tracked[name] = in_place.restore(self.tracked[name], each)
        for path, gradient in saved["gradients"].items():
            self.given.objects[path].grad = gradient
        # Copies of one rank's generators would draw the same numbers.
        if facts["rank"] < facts["world_size"]:
            restore_generators(saved["generators"])
        return "disk" if facts["from_disk"] else "memory"

    def _require_fit(self, saved: dict[str, str]) -> None:
        for line in {**self.given.outline, **saved}:
            if (there := saved.get(line, "missing")) != (here := self.given.outline.get(line, "missing")):
                raise StateError(
                    f"the commit of step {self.keeper.facts['step']} is of another program: {line} is {there} there, "
                    f"and {here} here; build the same objects before State(), or choose another --state-dir"
                )

    def commit(self, step: int) -> None:
        if self.is_committing:
            raise StateError("commit() was called during a commit; let a signal's handler only set a flag")
        self.is_committing = True
        try:
            reduce = partial(self.given.reduce, content={})
            while not self._hand_over(step, reduce) and self.shares:
                self.shares = False
        finally:
            self.is_committing = False

    def _capture(self, replicas: Replicas) -> dict[str, Any]:
        orders = replicas.bucket_orders()
        self.given.require_same_modules()
        return {
            "values": self.tracked,
            "gradients": unused_gradients(self.given.leaves),
            "bucket_orders": orders,
            "generators": read_generators(),
        }

    def _hand_over(self, step: int, reduce: Callable[[Any], Any]) -> bool:
        keeper, facts = self.keeper, self.keeper.facts
        try:
            self.replicas = self.replicas or Replicas()
            captured = self._capture(self.replicas)
            draft = Draft(self.pickled_outline, captured, reduce, self.replicas.addresses() if self.shares else set())
            draft.write_own(keeper.reserve("own", draft.own_size))
            if draft.shared_size:
                draft.write_share(
                    keeper.reserve("shared", draft.shared_size), facts["local_rank"], facts["local_ranks"]
                )
            fingerprint = draft.fingerprint()
        except Exception as error:
            self._refuse(step, error)
            raise
        return keeper.commit(step, draft.own_size, draft.shared_size, fingerprint)

    def _refuse(self, step: int, error: Exception) -> None:
        """So that no rank waits for this one, and a program that catches the error can go on."""
        with suppress(StateError):
            self.keeper.commit(step, 0, 0, 0, f"rank {self.keeper.facts['rank']} cannot commit: {error}"[:1000])
