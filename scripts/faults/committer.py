"""A worker that does little but commit, so that most faults strike within a commit or a transfer."""

import os
import sys

import idistrun

SIZE = 1 << 20


def content(step: int, rank: int) -> bytes:
    return f"{step:09}{rank:07}".encode() * (SIZE // 16)


rank, generation = int(os.environ["RANK"]), os.environ["IDIST_GENERATION"]
state = idistrun.State(step=0, maker=rank, ranks=1 << 20, content=content(0, rank))
is_whole = state.maker == rank % state.ranks and state.content == content(state.step, state.maker)
print(f"rank {rank} resumed at step {state.step}{'' if is_whole else ', which is torn'}", file=sys.stderr)

returned = os.open(f"returned.{generation}.{rank}", os.O_WRONLY | os.O_CREAT)
with open("epochs") as last_step:
    steps = int(last_step.read())
while state.step < steps:
    state.step += 1
    state.maker, state.ranks, state.content = rank, int(os.environ["WORLD_SIZE"]), content(state.step, rank)
    state.commit()
    os.pwrite(returned, state.step.to_bytes(8, "little"), 0)
