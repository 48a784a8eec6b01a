"""Draws on the terminal in the way that its argument names. Nothing in what it draws depends on time."""

import os
import sys
import time

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BAR = {"mininterval": 0, "bar_format": "{desc} {n}/{total} |{bar}|"}


def take_turn(name):
    """So that the ranks' output is sure to alternate."""
    open(f"{name}.{RANK}", "w").close()
    while not all(os.path.exists(f"{name}.{rank}") for rank in range(SIZE)):
        time.sleep(0.002)


def nested():
    from tqdm import tqdm

    for epoch in tqdm(range(3), desc=f"epochs{RANK}", **BAR):
        for step in tqdm(range(12), desc=f"steps{RANK}", leave=False, **BAR):
            take_turn(f"{epoch}.{step}")
            tqdm.write(f"rank{RANK} loss at {epoch}.{step} " + "宽" * 45 * (step == 5))
    print(f"rank{RANK} done")


def positions():
    from tqdm import tqdm

    for step in tqdm(range(20), desc=f"rank{RANK}", position=RANK, **BAR):
        take_turn(step)


def live():
    from rich.progress import BarColumn, Progress

    with Progress("{task.description}", BarColumn(None), "{task.completed}", expand=True, auto_refresh=False) as bars:
        tasks = [bars.add_task(f"{name}{RANK}", total=30) for name in ("train", "valid")]
        for step in range(30):
            take_turn(step)
            for task in tasks:
                bars.advance(task)
            bars.refresh()
            if step % 2:
                bars.console.print(f"rank{RANK} [bold]loss[/bold] at {step}")
    print(f"rank{RANK} done")


def tall():
    """rich erases its bars, prints and draws them again in one write."""
    from rich.progress import Progress

    with Progress("{task.description}", "{task.completed}", auto_refresh=False) as bars:
        for name in ("train", "valid"):
            bars.add_task(f"{name}{RANK}")
        for height in (21, 23, 24, 60):
            take_turn(height)
            bars.console.print("\n".join(f"rank{RANK} {row} of {height}" for row in range(height)), highlight=False)


globals()[sys.argv[1]]()
