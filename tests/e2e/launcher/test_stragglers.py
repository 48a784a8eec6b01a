"""A rank that keeps the others waiting is named, and on request its node is replaced."""

import re

import pytest
from harness.elastic import ElasticJob
from harness.jobs import read_events

pytestmark = pytest.mark.torch

# The slow rank is far slower than a loaded machine makes the others.
SCRIPT = """
import os, socket, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
done = torch.zeros(1)
while not done:
    time.sleep(0.15 if socket.gethostname() == "n2" else 0)
    model(torch.ones(2)).sum().backward()
    dist.all_reduce(done.fill_(os.path.exists("go")))
dist.destroy_process_group()
"""


def test_a_straggler_is_named_on_every_node_and_gives_way_once_a_spare_comes(cluster):
    n1, n2, n3 = cluster.add_nodes("n1", "n2", "n3")
    job = ElasticJob(
        cluster, "2:2", "--straggler-warn", 2, "--swap-stragglers", program=[cluster.write("a.py", SCRIPT)]
    )
    job.start(n1, n2)
    for name in ["n1", "n2"]:
        job[name].wait_for(r"^idistrun: straggler: rank 1 on n2 has kept the others waiting for .* \d+% of that time$")
    job["n1"].wait_for("n2 keeps its place, since no spare can take it")
    job.start(n3)
    after = job.wait_for_nodes("n1", "n3")[0]
    assert (after["restarts"], after["cause"]["kind"], after["cause"]["node"]) == (0, "straggler", "n2")
    assert re.search("straggler: rank 1 on n2 .*\na spare takes the place of its node", after["reason"])
    job.finish("n1", "n2", "n3")
    causes = [event["cause"] for event in read_events(cluster.folder / "events.n2", "warning")]
    assert any((cause["kind"], cause["rank"]) == ("straggler", 1) for cause in causes)
