"""What the hook sets up once a script has imported torch."""

from __future__ import annotations

import atexit
import os
import sys

import child_stack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from hook import Connection

RECORDER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def is_ready() -> bool:
    """Whether torch has imported all that the hook needs. The last comes after torch.distributed, if that is built."""
    return all(name in sys.modules for name in ("json", "multiprocessing", "torch.nn.parallel", "torch.utils.data"))


def begin(agent: Connection) -> None:
    start_recorder()
    separate_initialisations(agent)
    offer_childrens_stacks(agent)
    start_inspector(agent)


def start_recorder() -> None:
    """From 2.9 on, PyTorch's flight recorder has this size by default."""
    if sys.modules["torch"].__version__ < "2.9" and not any(name in os.environ for name in RECORDER_SIZES):
        os.putenv(RECORDER_SIZES[0], "2000")


def separate_initialisations(agent: Connection) -> None:
    """The launcher's store outlives a process group, and PyTorch uses the same keys for the next. A rank that came
    early would read a peer's old address. So each later init_process_group of a rank gets keys of its own."""
    handlers = getattr(sys.modules.get("torch.distributed.rendezvous"), "_rendezvous_handlers", {})
    port = os.environ.get("MASTER_PORT")
    sizes: list[int] = []

    def separating(handler: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        def handle(*arguments: object, **options: object) -> Iterator[Any]:
            for store, rank, world_size in handler(*arguments, **options):
                is_for_group = sys._getframe(1).f_code.co_name == "init_process_group"
                if is_for_group and str(getattr(store, "port", "")) == port and os.getpid() == agent.pid:
                    # A smaller world counts for itself, and its ranks have all been in the first.
                    count = store.add(f"idistrun/initialised/{world_size}/{rank}", 1)
                    sizes.append(world_size)
                    if count > 1 or world_size < sizes[0]:
                        prefix = f"idistrun/{world_size}/{count}"
                        store = sys.modules["torch.distributed"].PrefixStore(prefix, store)
                yield store, rank, world_size

        return handle

    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        handlers.update({scheme: separating(handlers[scheme]) for scheme in ("env", "tcp") if scheme in handlers})


def offer_childrens_stacks(agent: Connection) -> None:
    arguments = (agent.descriptor, agent.stack_signal)

    class InSpawnedChild:
        def __reduce__(self) -> tuple[Any, ...]:
            return exec, (agent.modules.sources["child_stack"] + f"offer{arguments}".encode(), {})

    os.register_at_fork(after_in_child=lambda: child_stack.offer(*arguments))
    # multiprocessing pickles this table into every child that it does not fork.
    sys.modules["multiprocessing"].current_process()._config["idistrun"] = InSpawnedChild()


def start_inspector(agent: Connection) -> None:
    def serve() -> None:
        try:
            agent.modules.load("inspector").serve(agent)
        except Exception as error:
            if not isinstance(error, OSError):
                agent.say(f"!{error!r}")

    def fall_silent() -> None:
        """A thread that is inside PyTorch when the interpreter ends would abort the process."""
        if os.getpid() == agent.pid:
            agent.calling_torch.acquire(timeout=5)

    if agent.has_inspector:
        return
    agent.has_inspector = True
    atexit.register(fall_silent)
    signals = sys.modules["_signal"]
    # The thread inherits the mask, so that it never takes a signal that the script waits for.
    mask = signals.pthread_sigmask(signals.SIG_BLOCK, signals.valid_signals())
    try:
        agent.start_thread(serve, ())
    finally:
        signals.pthread_sigmask(signals.SIG_SETMASK, mask)
