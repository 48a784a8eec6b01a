"""Runs cells in a real Jupyter kernel, and interrupts one."""

import re
from pathlib import Path

from jupyter_client.manager import KernelManager

DEFINITIONS = """
import os, time, torch, torch.distributed as dist, idistrun
scale = 10
class Net(torch.nn.Linear):
    def forward(self, x): return super().forward(x) * scale
def train(how):
    dist.init_process_group("gloo")
    net = Net(1, 1)
    torch.save(net, os.devnull)
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} has {total} in pid {os.getpid()}\\n", end="")
    if how == "fail" and dist.get_rank() == 1: raise ValueError("bad batch")
    if how != "return": time.sleep(1000)
    dist.destroy_process_group()
    return net, total * scale
"""

manager = KernelManager(transport="ipc")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready()


def run(cell, interrupts=False):
    printed = []

    def hear(message):
        nonlocal interrupts
        printed.append(message["content"].get("text", ""))
        if interrupts and "".join(printed).count(" in pid ") == 2:
            interrupts = False  # A second could come after the cell, and cost the kernel its reply.
            manager.interrupt_kernel()

    return client.execute_interactive(cell, output_hook=hear)["content"], "".join(printed)


try:
    assert run(DEFINITIONS)[0]["status"] == "ok"
    reply, printed = run("for net, total in idistrun.launch(train, ['return'], 2): print(type(net) is Net, total)")
    assert printed.count("has 3") == 2 and printed.endswith("True tensor(30)\n" * 2), (reply, printed)

    reply, _ = run("idistrun.launch(train, ['fail'], 2)")
    assert reply["ename"] == "JobError", reply
    assert re.search(
        r"(?s)root cause: rank 1 .*in train\n.*raise ValueError.*ValueError: bad batch", reply["evalue"]
    ), reply

    reply, printed = run("idistrun.launch(train, ['wait'], 2)", interrupts=True)
    assert reply["ename"] == "KeyboardInterrupt", reply
    assert not any(Path("/proc", pid).exists() for pid in re.findall(r"in pid (\d+)", printed))
finally:
    client.stop_channels()
    manager.shutdown_kernel()
