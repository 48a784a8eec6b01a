"""Contenders take turns, so that a machine that slows down or speeds up treats them alike."""

import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def samples_in_turn(rounds: int, contenders: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    samples: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return samples


def medians_in_turn(rounds: int, contenders: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in samples_in_turn(rounds, contenders).items()}


def output_of(command: Sequence[str], variables: Mapping[str, str] | None = None, limit: float = 600) -> str:
    """Raises TimeoutError after `limit` seconds."""
    pipe = subprocess.PIPE
    began = time.monotonic()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, env=variables) as run:
        # subprocess's own timeout polls for the exit, which would add to a short run's time.
        watchdog = threading.Timer(limit, run.kill)
        watchdog.start()
        try:
            output, errors = run.communicate()
        finally:
            watchdog.cancel()
    if time.monotonic() - began >= limit:
        raise TimeoutError(f"{' '.join(command)} did not end within {limit} s:\n{errors}")
    if run.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} returned {run.returncode}:\n{errors}")
    return output


def seconds_of(command: Sequence[str], limit: float = 600) -> float:
    began = time.perf_counter()
    output_of(command, limit=limit)
    return time.perf_counter() - began
