"""Runs every fault of the table under idistrun and under torchrun, and prints how often each blames the right rank."""

import argparse
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Cluster

from . import trial
from .table import FAULTS

LIMIT_S = 60


def grade(fault, outcome):
    named = {rank for rank in outcome.blamed if rank is not None}
    if fault.culprit in named:
        return "right" if len(named) == 1 else "split"
    return "wrong" if named else "none"


def score(launcher, fault, logs):
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        outcome = trial.run(cluster, launcher, fault, LIMIT_S)
    if logs:
        (logs / f"{fault.id}.{launcher}.log").write_text("\n".join(outcome.errors))
    result = grade(fault, outcome)
    if launcher == "idistrun" and result == "right" and not re.search(fault.shown, outcome.errors[0]):
        result = "unexplained"
    print(f"{launcher:9} {fault.id:40} {result:11} rank {fault.culprit}; blamed {outcome.blamed}", file=sys.stderr)
    return result


def summary(launchers, faults, results):
    def row(label, chosen):
        cells = []
        for launcher in launchers:
            grades = [results[launcher, fault] for fault in chosen]
            split = f" (+{grades.count('split')})" if "split" in grades else ""
            cells.append(f"{grades.count('right')}{split}")
        return f"| {label} | {len(chosen)} | {' | '.join(cells)} |"

    lines = [f"| Kind of fault | Faults | {' | '.join(launchers)} |", "|---" * (2 + len(launchers)) + "|"]
    for kind in dict.fromkeys(fault.kind for fault in faults):
        lines.append(row(kind.capitalize(), [fault for fault in faults if fault.kind == kind]))
    return "\n".join([*lines, row("All", faults)])


def main():
    parser = argparse.ArgumentParser(prog="scripts/score-blame", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only faults whose name matches, such as Python-stuck")
    parser.add_argument("--launchers", nargs="+", choices=trial.ROOT_CAUSE, default=list(trial.ROOT_CAUSE))
    parser.add_argument("--jobs", type=int, default=1, help="how many faults run at a time")
    parser.add_argument("--logs", type=Path, help="a folder for each run's stderr")
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if re.search(options.pattern, fault.id)]
    if reason := Cluster.why_unavailable() or (not faults and f"no fault matches '{options.pattern}'"):
        sys.exit(reason)
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    if any(fault.name.endswith("shm") for fault in faults):
        trial.build_shm_backend()
    runs = [(launcher, fault) for launcher in options.launchers for fault in faults]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = dict(zip(runs, pool.map(lambda run: score(*run, options.logs), runs), strict=True))
    print(summary(options.launchers, faults, results))
    sys.exit(any(result != "right" for (launcher, _), result in results.items() if launcher == "idistrun"))


if __name__ == "__main__":
    main()
