"""The tensors and the objects with a state_dict that State() was given, however deep they lay.

The program knows them under names of its own, so they must stay the same objects. A commit's pickle refers to each by
its path, and loads its content into the object that the next run has given there. All else is pickled whole.
"""

from __future__ import annotations

from typing import Any

from idistrun.state.errors import StateError
from idistrun.state.objects import describe, is_a, is_stateful, parameters_of, walk


def given_at(path: str) -> Any:
    """In a pickle, stands for Given.take."""
    raise NotImplementedError("only Stored.values() can load this")


def load_into(value: Any, content: Any) -> None:
    if is_a(value, "torch.optim.Optimizer"):
        added, content = content
        for parameters in added:
            value.add_param_group({"params": parameters})
    if is_stateful(value):
        value.load_state_dict(content[0])
    elif describe(value) == describe(content[0]):
        value.detach().copy_(content[0])
    else:
        value.data = content[0]


def _shapes(value: Any) -> list[Any]:
    return [(path, describe(each)) for path, each in parameters_of(value).items()]


class Given:
    def __init__(self, tracked: dict[str, Any]) -> None:
        self.objects = dict(walk(tracked))
        #: What must be the same in the program that takes a commit. A buffer's size may follow the data.
        self.outline = dict.fromkeys(tracked, "a value") | {path: describe(each) for path, each in self.objects.items()}
        self.groups = {
            path: len(each.param_groups) for path, each in self.objects.items() if is_a(each, "torch.optim.Optimizer")
        }
        self.taken: dict[int, Any] = {}  # by their ids
        self._index()

    def _index(self) -> None:
        self.paths = {id(each): path for path, each in reversed(self.objects.items())}
        tensors = ((path, each) for path, each in self.objects.items() if is_a(each, "torch.Tensor") and each.is_leaf)
        self.leaves = {path: each for path, each in tensors if self.paths[id(each)] == path}

    def replace(self, name: str, value: Any) -> None:
        """A new scheduler or loader takes the place of one like it, unless the program has that under another name."""
        old = self.objects.get(name)
        if old is value or not is_stateful(value) or type(old) is not type(value) or id(value) in self.paths:
            return
        # New parameters may belong to a copy, such as the best model so far.
        is_alike = list(map(id, parameters_of(old).values())) == list(map(id, parameters_of(value).values()))
        if is_alike and sum(each is old for each in self.objects.values()) == 1:
            self.objects[name] = value
            self._index()

    def reduce(self, value: Any, content: dict[int, Any]) -> Any:
        """For a pickler. `content` remembers each state_dict, in case the commit must be made again."""
        if (path := self.paths.get(id(value))) is None:
            return None
        if id(value) not in content:
            content[id(value)] = self._content(path, value)
        return given_at, (path,), content[id(value)], None, None, load_into

    def _content(self, path: str, value: Any) -> Any:
        # In a tuple, since pickle takes None for no content.
        if not is_stateful(value):
            return (value.detach(),)
        if path in self.groups:
            return [group["params"] for group in value.param_groups[self.groups[path] :]], (value.state_dict(),)
        return (value.state_dict(),)

    def require_same_modules(self) -> None:
        """Or the commit would be refused just when it is needed."""
        for path, module in self.objects.items():
            if not is_a(module, "torch.nn.Module") or self.paths[id(module)] != path:
                continue
            for name, here in _shapes(module):
                if (there := self.outline.get(path + name, "missing")) not in (here, "a lazy tensor"):
                    raise StateError(
                        f"{path}{name} was {there} at State() and is {here} now, so no restart could load it; "
                        "make a State with a new name for the changed model"
                    )

    def take(self, path: str) -> Any:
        value = self.taken[id(self.objects[path])] = self.objects[path]
        return value
