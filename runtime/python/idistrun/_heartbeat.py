"""What a training loop tells the launcher. Under other launchers these do nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, SupportsFloat, SupportsInt

from idistrun import _page


def heartbeat(step: SupportsInt | None = None, **numbers: SupportsFloat | None) -> None:
    """Says that this rank is making progress. From the first call to the script's end, it is a hang if they stop.

    `--status` and `--report` show the step and the numbers. Each keeps its value until it is given again, and what is
    not a number is left out. A tensor on a GPU makes the call wait for that GPU.
    """
    page = _page.own()
    if page is None:
        return
    # A job that runs under other launchers must not fail here.
    if step is not None:
        try:  # noqa: SIM105
            page.set_step(int(step))
        except Exception:
            pass
    for name, value in numbers.items():
        try:  # noqa: SIM105
            page.set_number(name, _as_float(value))
        except Exception:
            pass
    page.words[_page.IS_WATCHED] = 1
    page.beat()


def _as_float(value: Any) -> float:
    # float() warns of a tensor that requires a gradient.
    return float(value.item() if hasattr(value, "item") else value)


def end_heartbeats() -> None:
    """Silence is no hang until the next heartbeat."""
    _page.end_watch()


@contextmanager
def section(name: str, timeout: float | timedelta | None = None) -> Iterator[None]:
    """Names a phase in reports. Use it in a `with` statement, or as a decorator.

    A timeout, in seconds, takes the place of the job's hang limits: the job fails if the phase lasts longer, and not
    before. With 0 or `math.inf` it may take any time.
    """
    page = _page.own()
    if page is None:
        yield
        return
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    place = page.open_section(name, 0 if seconds is None else float(seconds) or math.inf)
    page.beat()
    try:
        yield
    finally:
        if page is _page.own():
            page.beat()
            if place is not None:
                page.words[place] = 0
