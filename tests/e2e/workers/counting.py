"""Counts to STEPS with a State and no torch. `counting.py STEP:RANK:CODE ...` runs CODE once, before that commit."""

import os
import random
import sys
from pathlib import Path

import idistrun

rank = int(os.environ.get("RANK", 0))
random.seed(rank)
drawn, own = [], random.Random(rank)
state = idistrun.State(step=0, drawn=drawn, own=own, maker=rank, **eval(os.environ.get("MORE", "{}")))
print(f"start rank={rank} step={state.step} maker={state.maker} from={state.restored_from} pid={os.getpid()}")
while state.step < int(os.environ.get("STEPS", 10)):
    drawn.append(random.random() + own.random())
    state.step, state.maker = state.step + 1, rank
    for number, event in enumerate(sys.argv[1:]):
        step, who, code = event.split(":", 2)
        if int(step) == state.step and who in (str(rank), "*") and not (done := Path(f"done.{number}.{who}")).exists():
            if who != "*":
                done.touch()
            exec(code)
    state.commit()
print(f"result rank={rank} {sum(drawn)!r} of {len(state.drawn)}")
