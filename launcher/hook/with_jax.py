"""What the hook sets up once a script has imported JAX, which knows nothing of torchrun's variables.

jax.distributed's functions only pass their arguments on to one object, so its methods are the place to step in.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hook import Connection

ASKS_FOR_PLACE = b"X"  # as in launcher/inspect/inspection.cpp
DEVICE_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def is_ready() -> bool:
    return hasattr(sys.modules.get("jax._src.distributed"), "initialize")


def begin(agent: Connection) -> None:
    # Not at the top, since this file is loaded in the middle of some import, which could be that of these.
    import inspect

    from jax_ending import Ending, defer_sigterm

    state = sys.modules["jax._src.distributed"].global_state
    plain = state.initialize
    signature = inspect.signature(plain)
    ending = Ending(agent, state)

    def initialize(*arguments: object, **options: object) -> None:
        given = signature.bind(*arguments, **options)
        place = ask_for_place(agent)
        stated = given.arguments.get("process_id"), given.arguments.get("num_processes")
        if stated[0] not in (None, place["rank"]) or stated[1] not in (None, place["world_size"]):
            plain(*arguments, **options)  # a world of the script's own making
            return
        added = missing_arguments(given.arguments, place, dict(os.environ))
        given.arguments.update({name: value for name, value in added.items() if name in signature.parameters})
        choose_gloo_interface()
        ending.watch()
        with defer_sigterm(state):
            plain(*given.args, **given.kwargs)

    state.initialize = initialize
    agent.modules.load("with_torch").start_inspector(agent)


def ask_for_place(agent: Connection) -> dict[str, Any]:
    """Not from the variables, which a script or its wrapper may have changed for PyTorch's sake."""
    import json

    connection = agent.call(ASKS_FOR_PLACE)
    try:
        connection.setblocking(True)
        return dict(json.loads(b"".join(iter(lambda: connection.recv(4096), b""))))
    finally:
        connection.close()


def missing_arguments(given: dict[str, Any], place: dict[str, Any], variables: dict[str, str]) -> dict[str, Any]:
    """JAX's own detection is turned off, since what SLURM, Open MPI or a cloud describe are launchers, not workers."""
    added = {
        "process_id": place["rank"],
        "num_processes": place["world_size"],
        "cluster_detection_method": "deactivate",
    }
    if not given.get("coordinator_address") and not variables.get("JAX_COORDINATOR_ADDRESS"):
        host, port = place["host"], variables.get("JAX_COORDINATOR_PORT") or place["port"]
        if not port:
            raise RuntimeError("idistrun found no free port for JAX's coordinator; set JAX_COORDINATOR_PORT")
        added["coordinator_address"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        # The coordinator admits anybody who can reach it.
        is_bound = given.get("coordinator_bind_address") or variables.get("JAX_COORDINATOR_BIND_ADDRESS")
        if place["is_one_node"] and not is_bound:
            added["coordinator_bind_address"] = added["coordinator_address"]
    # A script that states its rank is written for a launcher that does not choose its devices.
    is_stated = given.get("process_id") is not None or given.get("local_device_ids") is not None
    # A mask that is too short for the node's workers is this worker's own.
    is_masked = any(variables[name].count(",") + 1 < place["local_size"] for name in DEVICE_MASKS if name in variables)
    if place["local_size"] > 1 and not (is_stated or is_masked or variables.get("JAX_LOCAL_DEVICE_IDS")):
        added["local_device_ids"] = [place["local_rank"]]
    return added


def choose_gloo_interface() -> None:
    """XLA's Gloo does not read PyTorch's variable. It goes by the host name, which often resolves to loopback."""
    native: Any = sys.modules.get("jaxlib._jax")
    plain = getattr(native, "make_gloo_tcp_collectives", None)
    if plain is None or isinstance(plain, type(choose_gloo_interface)):
        return

    def make(distributed_client: object, hostname: str | None = None, interface: str | None = None) -> object:
        if hostname is None and interface is None:
            interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] or None
        return plain(distributed_client, hostname, interface)

    native.make_gloo_tcp_collectives = make
