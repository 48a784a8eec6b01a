"""Runs idistrun, idist and their peers in turn, and writes the tables and plots of docs/reference/performance.md."""

import argparse
from collections.abc import Callable, Iterator

from benchmarks import collectives, internode, launcher, mpi, preload, recovery, scale, training
from benchmarks.programs import ROOT
from benchmarks.results import Result, Table

# Each takes the number of rounds.
SECTIONS: dict[str, Callable[[int], Iterator[Result]]] = {
    "two-nodes": internode.all_reduce,
    "two-nodes-others": internode.others,
    "more-nodes": internode.more_nodes,
    "slow-link": internode.slow_link,
    "schedules": internode.schedules,
    "all-reduce": collectives.all_reduce,
    "collectives": collectives.others,
    "crowded": collectives.crowded,
    "dead-peer": collectives.dead_peer,
    "training": training.ddp_step,
    "memory": training.memory,
    "python-backend": training.python_backend,
    "start-up": launcher.start_up,
    "start-up-limits": launcher.start_up_limits,
    "mpi-start": mpi.start,
    "python-job": preload.python_job,
    "python-restart": preload.python_restart,
    "optimizer-restart": preload.optimizer_restart,
    "trainer-restart": preload.trainer_restart,
    "commit-cost": recovery.commit_cost,
    "large-state": recovery.large_state,
    "recovery": recovery.recovery,
    "load": launcher.load,
    "rendezvous": scale.rendezvous,
    "store": scale.store,
    "lost-coordinator": scale.lost_coordinator,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how often each contender runs (default 5)")
    parser.add_argument("--print", action="store_true", help="only print the tables")
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="default: all")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for section in arguments.sections or SECTIONS:
        for result in SECTIONS[section](arguments.rounds):
            if isinstance(result, Table):
                print(f"{result.name}\n{result.markdown()}", flush=True)
            if not arguments.print:
                result.write(ROOT / "docs" / "reference" / "performance.md")


if __name__ == "__main__":
    main()
