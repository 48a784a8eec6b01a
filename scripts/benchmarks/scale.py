"""One real launcher as the coordinator of thousands of agents, and as the store of thousands of ranks."""

import os
import resource
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.nodes import namespace_nodes
from benchmarks.processes import Running, free_port, running
from benchmarks.programs import BUILD, IDISTRUN, PYTHON
from benchmarks.results import Table, figure, ratio
from benchmarks.rounds import medians_in_turn, samples_in_turn

LOAD = str(BUILD / "test-bin" / "idist-load")
FEW, MANY = 410, 4096
STORE_CLIENTS = 16384
# The founder of an elastic job waits 1.5 s for a job that may be running already. That would hide the growth.
FOUNDER_WAIT_S = 1.6
# For all agents to connect to the voters, as they do in a job that has run for a while.
SETTLING_S = 5

PYTORCH_SERVER = """
import resource, sys, torch.distributed
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, use_libuv=True)
print(store.port, flush=True)
sys.stdin.read()
"""

Figures = dict[str, float]


def require_open_files(count: int) -> None:
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < count + 100:
        raise SystemExit(f"this benchmark needs {count + 100} open files; raise the hard limit (ulimit -Hn)")


def medians(samples: list[Figures]) -> Figures:
    return {name: median(sample[name] for sample in samples) for name in samples[0]}


def run_job(nodes: int, elastic: bool) -> Figures:
    steps = {"All join": f"join {nodes - 1}", "Restart after a failure": "fail"}
    if elastic:
        steps |= {"Half leave": f"leave {nodes // 2}", "As many new ones join": f"join {nodes // 2}"}
    line = [f"--nnodes={f'2:{nodes}' if elastic else nodes}", "--rdzv-backend=c10d", "--max-restarts=1", "--quiet"]
    line += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "cat"]
    figures = {}
    with running([IDISTRUN, *line]) as coordinator, running([LOAD, "agents", *line]) as agents:
        time.sleep(FOUNDER_WAIT_S if elastic else 0.2)
        idle = coordinator.megabytes("VmHWM")
        for name, step in steps.items():
            before = coordinator.cpu_seconds()
            agents.write_line(step)
            figures[f"{name}: time, ms"] = float(agents.read_line().split()[1]) * 1000
            figures[f"{name}: coordinator's CPU, ms"] = (coordinator.cpu_seconds() - before) * 1000
        figures["Coordinator's peak memory, MB"] = peak = coordinator.megabytes("VmHWM")
        figures["The same, less that of one that waits alone"] = peak - idle
        for program in (agents, coordinator):
            program.end_input()
        for program in (agents, coordinator):
            program.expect_success()
    return figures


def rendezvous(rounds: int) -> Iterator[Table]:
    require_open_files(3 * MANY)
    for kind in ("fixed", "elastic"):
        sizes = {f"{nodes:,} nodes": partial(run_job, nodes, kind == "elastic") for nodes in (FEW, MANY)}
        few, many = map(medians, samples_in_turn(rounds, sizes).values())
        rows = [[name, figure(few[name]), figure(many[name]), f"{figure(many[name] / few[name])}x"] for name in few]
        yield Table(f"rendezvous-{kind}", ["", *sizes, "Growth"], rows)


def seconds_to_replace_coordinator(nodes: int) -> float:
    """The first nodes, who are the voters, are real launchers. The rest need more descriptors than one process has."""
    real, processes = 6, 5
    counts = [len(range(real + index, nodes, processes)) for index in range(processes)]
    # Agents with names of their own do not call each other at a loopback address.
    line = [f"--nnodes=2:{nodes}", "--rdzv-backend=c10d", "--rdzv-endpoint=n1", "--trust-network", "--quiet", "cat"]
    with namespace_nodes(1) as place, ExitStack() as stack:

        def start(*program: str) -> Running:
            command = [*place.nodes[0].namespaces.enter, *program, *line]
            started = stack.enter_context(running(command, stderr=subprocess.DEVNULL))
            # Asked to leave, each would first wait for the nodes that have just vanished.
            stack.callback(started.process.kill)
            return started

        coordinator = start(IDISTRUN)
        time.sleep(FOUNDER_WAIT_S)
        for _ in range(real - 1):
            start(IDISTRUN)
        time.sleep(FOUNDER_WAIT_S)
        crowds = [start(LOAD, "agents") for _ in counts]
        for crowd, count in zip(crowds, counts, strict=True):
            crowd.write_line(f"others {nodes - count}\njoin {count}\noutlive")
        for crowd in 2 * crowds:
            crowd.read_line()
        time.sleep(SETTLING_S)
        began = time.perf_counter()
        os.kill(coordinator.own_pids()[1], signal.SIGKILL)
        for crowd in crowds:
            crowd.read_line()
        return time.perf_counter() - began


def lost_coordinator(rounds: int) -> Iterator[Table]:
    require_open_files(4 * MANY)
    sizes = {f"{nodes:,} nodes": partial(seconds_to_replace_coordinator, nodes) for nodes in (FEW, MANY)}
    yield Table(
        "lost-coordinator", [*sizes], [[f"{figure(took)} s" for took in medians_in_turn(rounds, sizes).values()]]
    )


def serve_clients(command: list[str], clients: int) -> Figures:
    # PyTorch warns of each client that leaves.
    with running(command, stderr=subprocess.DEVNULL) as server:
        port = server.read_line()
        cpu, memory = server.cpu_seconds(), server.megabytes("VmHWM")
        with running([LOAD, "store", port, str(clients)]) as load:
            figures = {
                "time, ms": float(load.read_line().split()[1]) * 1000,
                "server's CPU, ms": (server.cpu_seconds() - cpu) * 1000,
                "growth of the server's peak memory, MB": server.megabytes("VmHWM") - memory,
            }
            load.end_input()
            load.expect_success()
    return figures


def store(rounds: int) -> Iterator[Table]:
    require_open_files(STORE_CLIENTS)
    servers = {
        "idistrun": [IDISTRUN, "sh", "-c", "echo $MASTER_PORT; exec cat"],
        # It asks the name server about each client until that fails once, which this makes it do without a query.
        "PyTorch's TCPStore (libuv)": ["env", "RES_OPTIONS=attempts:0", PYTHON, "-c", PYTORCH_SERVER],
    }
    rows = []
    for clients in (STORE_CLIENTS // 10, STORE_CLIENTS):
        contenders = {name: partial(serve_clients, command, clients) for name, command in servers.items()}
        ours, peer = map(medians, samples_in_turn(rounds, contenders).values())
        for name in ours:
            theirs = f"{figure(peer[name])} ({ratio(peer[name], ours[name])})"
            rows.append([f"{clients:,} clients: {name}", figure(ours[name]), theirs])
    yield Table("store", ["", *servers], rows)
