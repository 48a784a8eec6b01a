"""faulty.py FAULT CULPRIT: a script that knows nothing of idistrun, and in which that rank has that fault."""

import atexit
import copyreg
import ctypes
import datetime
import os
import signal
import sys
import threading
import time
import traceback
import types

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

FAULT, RANK, SIZE = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_CULPRIT = int(sys.argv[2]) == RANK
TIMEOUT = datetime.timedelta(seconds=int(os.environ.get("GROUP_TIMEOUT", "600")))
SHORT = datetime.timedelta(seconds=5)


def join(backend="gloo"):
    dist.init_process_group(backend, timeout=TIMEOUT)
    dist.barrier()


def check_loss():
    raise FloatingPointError("loss is nan")


def read_from_bucket():
    time.sleep(3600)


def train(fault, step_of=lambda: dist.all_reduce(torch.ones(8))):
    for step in range(6):
        if step == 3 and IS_CULPRIT:
            fault()
        step_of()


def train_model(fault, wrap=DistributedDataParallel):
    model = wrap(torch.nn.Linear(4, 4))
    train(fault, lambda: model(torch.ones(4)).sum().backward())


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))


class Samples:
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 3 and IS_CULPRIT:
            self.fault()
        return torch.ones(8)


def train_on_loader(fault, start="fork"):
    for batch in DataLoader(Samples(fault), num_workers=2 if start == "fork" else 1, multiprocessing_context=start):
        dist.all_reduce(batch)


def exception():
    train(check_loss)


def slow_to_exit():
    try:
        train(check_loss)
    finally:
        dist.destroy_process_group()
        time.sleep(2 * IS_CULPRIT)


def noise_at_exit():
    class Writer:
        def __del__(self):
            raise ValueError("flush of closed file")

    def close():
        dist.destroy_process_group()
        time.sleep(2 * IS_CULPRIT)
        raise OSError("the logger is closed already")

    globals()["writer"] = Writer()
    atexit.register(close)
    train(check_loss)


def long_exception():
    train(lambda: torch.nn.Linear(1, 1).load_state_dict({f"layers.{i}.weight": 0 for i in range(5000)}))


def live_thread():
    threading.Thread(target=read_from_bucket).start()
    train(check_loss)


def own_excepthook():
    sys.excepthook = lambda *_: print("Something went wrong.", file=sys.stderr)
    live_thread()


def hidden_stderr():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    slow_to_exit()


def exit_code():
    train(lambda: sys.exit(3))


def caught_and_printed():
    try:
        train(check_loss)
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def caught_with_live_thread():
    threading.Thread(target=read_from_bucket).start()
    caught_and_printed()


def exit_while_others_handle():
    try:
        next(iter([]))
    except StopIteration:
        quick_exit()


def wrapped_by_framework():
    try:
        slow_to_exit()
    except Exception as error:
        raise RuntimeError("the training step failed") from error


def failed_download():
    def download():
        raise ConnectionResetError(104, "Connection reset by peer")

    train(download)


def missing_module():
    if IS_CULPRIT:
        __import__("flash_attention_9")
    join()


def error_in_backward():
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    train(
        lambda: model.module.weight.register_hook(lambda _: torch.ones(2) @ torch.ones(3)),
        lambda: model(torch.ones(4)).sum().backward(),
    )


def error_under_fsdp():
    train_model(check_loss, shard)


def error_in_loader():
    train_on_loader(check_loss)


def killed_loader():
    train_on_loader(lambda: os.kill(os.getpid(), signal.SIGKILL))


def full_disk_at_checkpoint():
    import torch.distributed.checkpoint as checkpoint

    class Writer(checkpoint.FileSystemWriter):
        def write_data(self, *arguments):
            if IS_CULPRIT:
                raise OSError(28, "No space left on device")
            return super().write_data(*arguments)

    # Older torch fails to send a traceback of Python 3.13 to the other ranks, since it holds code objects.
    copyreg.pickle(types.CodeType, lambda _: (str, ()))
    checkpoint.save({"weights": torch.ones(4)}, storage_writer=Writer("checkpoint"))


def other_model():
    DistributedDataParallel(torch.nn.Linear(4, 4, bias=not IS_CULPRIT))


def shared_failure():
    errors = []
    try:
        train(check_loss, lambda: None)
    except FloatingPointError as error:
        errors.append(error)
    failed = torch.tensor(len(errors))
    dist.all_reduce(failed)
    if errors:
        time.sleep(0.05)
        raise errors[0]
    if failed:
        raise RuntimeError("another worker has failed")


def crash():
    ctypes.string_at(0)


def segfault():
    train(crash)


def segfault_in_thread():
    train(lambda: (threading.Thread(target=crash).start(), read_from_bucket()))


def abort():
    train(os.abort)


def killed():
    train(lambda: os.kill(os.getpid(), signal.SIGKILL))


def quick_exit():
    train(lambda: os._exit(0))


def fewer_batches():
    for _ in range(5 if IS_CULPRIT else 6):
        dist.all_reduce(torch.ones(8))


def exit_before_joining():
    if IS_CULPRIT:
        sys.exit(0)
    join()


def stuck():
    train(read_from_bucket)


def stuck_before_joining():
    if IS_CULPRIT:
        read_from_bucket()
    join()


def stuck_before_ddp():
    train(read_from_bucket, lambda: DistributedDataParallel(torch.nn.Linear(4, 4)))


def stuck_under_ddp():
    train_model(read_from_bucket)


def stuck_under_fsdp():
    train_model(read_from_bucket, shard)


def stuck_on_shm():
    import idistrun.torch  # noqa: F401

    join("shm")
    train_model(read_from_bucket)


def stuck_stage():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(torch.nn.Linear(4, 4), RANK, SIZE, torch.device("cpu"))
    schedule, batch = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss), torch.ones(8, 4)
    train(read_from_bucket, lambda: schedule.step(*[batch][RANK:], target=batch if RANK == SIZE - 1 else None))


def stuck_before_setting_key():
    store = dist.distributed_c10d._get_default_store()
    if IS_CULPRIT:
        read_from_bucket()
        store.set("vocabulary", "ready")
    store.get("vocabulary")


def stuck_in_subgroup():
    pair = dist.new_group([1, 2], timeout=TIMEOUT)
    train(read_from_bucket, lambda: (RANK == 0 or dist.all_reduce(torch.ones(8), group=pair), dist.barrier()))


def stuck_loader():
    train_on_loader(read_from_bucket)


def stuck_spawned_loader():
    train_on_loader(read_from_bucket, "spawn")


def endless_loop():
    def search():
        while True:
            pass

    train(search)


def holding_the_gil():
    def call_extension():
        os.mkfifo("fifo")
        ctypes.PyDLL(None).open(b"fifo", os.O_RDONLY)

    train(call_extension)


def stopped():
    train(lambda: os.kill(os.getpid(), signal.SIGSTOP))


def stray_call():
    def log_metrics():
        dist.barrier()

    train_model(log_metrics)


def barrier_in_finally():
    try:
        train(check_loss)
    finally:
        dist.barrier()


def stray_asynchronous_call():
    def send_metrics():
        return dist.broadcast(torch.ones(3), (RANK + 1) % SIZE, async_op=True)

    train(lambda: send_metrics().wait())


def timeout_of_collective():
    group = dist.new_group(timeout=SHORT)
    train(read_from_bucket, lambda: dist.all_reduce(torch.ones(8), group=group))


def timeout_of_monitored_barrier():
    train(read_from_bucket, lambda: dist.monitored_barrier(timeout=SHORT))


def main():
    if not FAULT.endswith(("_joining", "_on_shm", "missing_module")):
        join()
    globals()[FAULT]()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RECORD_ERRORS" in os.environ:
        from torch.distributed.elastic.multiprocessing.errors import record

        main = record(main)
    main()
