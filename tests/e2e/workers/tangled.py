"""A State whose objects refer to each other, and are replaced or added to. `tangled.py [KILL_AT...]`."""

import copy
import dataclasses
import os
import sys
from collections import OrderedDict, namedtuple
from pathlib import Path

import idistrun
import torch
from torch import nn


@dataclasses.dataclass(frozen=True)
class Parts:
    __slots__ = ("heads",)
    heads: OrderedDict

    def __reduce_ex__(self, protocol):
        return Parts, (self.heads,)


class Average:
    def __init__(self, model):
        self.itself, self.model = self, model
        self.pairs = [[each, each.detach().clone()] for each in model.parameters()]

    def update(self):
        for pair in self.pairs:
            pair[1] = (pair[0].detach() + pair[1]) / 2


Pair = namedtuple("Pair", "head count")
torch.manual_seed(0)
model, head, count, total = nn.Linear(4, 4), nn.Linear(4, 1), torch.zeros(()), torch.zeros(())
optimizer, average, other = torch.optim.Adam(model.parameters(), 0.1), Average(model), copy.deepcopy(model)
parts = Parts(OrderedDict(only=Pair(head, count)))
state = idistrun.State(
    best=model, weights=model.state_dict(), model=model, optimizer=optimizer, average=average, parts=parts,
    other=other, late=None, total=total, step=0,
)  # fmt: skip
print(f"start rank=0 step={state.step}")
while state.step < 12:
    loss = head(model(torch.randn(8, 4))).square().mean()
    loss.backward()
    state.step += 1
    count += 1
    state.total = total = total + loss.detach()
    if state.step % 4 == 0:
        for each in filter(None, (optimizer, state.late)):
            each.step()
            each.zero_grad()
        average.update()
    if state.step == 3:
        state.best, state.weights = copy.deepcopy(model), copy.deepcopy(model.state_dict())
        state.late = torch.optim.SGD([head.bias], 0.1, momentum=0.9)
    if state.step == 5:
        optimizer.add_param_group({"params": [head.weight], "lr": 0.01})
        state.other = other = copy.deepcopy(model)
    if str(state.step) in sys.argv and not (killed := Path(f"killed.{state.step}")).exists():
        killed.touch()
        os.kill(os.getpid(), 9)
    if state.step % 3:
        state.commit()

assert average.model is model and average.itself is average and parts.heads["only"].head is head
tensors = [each for module in (model, head, state.best, other) for each in module.parameters()]
tensors += [*state.weights.values(), *(pair[1] for pair in average.pairs), count, total]
print("result", [each.tolist() for each in tensors])
model.bias = nn.Parameter(torch.zeros(5))
try:
    state.commit()
except idistrun.StateError as error:
    print(error)
