"""A run's logs, as real TensorBoard and the real ClearML client see them."""

import json
import shutil
import zipfile

import numpy as np
import pytest
from harness import PYTHON, ROOT
from training import FOLDER, TOOLS, TRAIN

pytestmark = pytest.mark.torch
COMMAND = [TRAIN, "--dataset", "synthetic", "--model", "mlp", "--log_every", 4, "--validate_every", 1]
SEND = [PYTHON, ROOT / "scripts/send_to_clearml.py"]

ASK_TENSORBOARD = """
import json, sys, time, urllib.parse, urllib.request

def get(path, **query):
    return json.load(urllib.request.urlopen(f"http://127.0.0.1:6006/data/{path}?{urllib.parse.urlencode(query)}"))

def scalars():
    tags = get("plugin/scalars/tags").get("tensorboard", {})
    return {tag: [point[1:] for point in get("plugin/scalars/scalars", run="tensorboard", tag=tag)] for tag in tags}

# TensorBoard loads in the background, and tells nobody when it is done.
while scalars().get("validation/accuracy", [[0]])[-1][0] != int(sys.argv[1]):
    time.sleep(0.1)
print(json.dumps([scalars(), get("plugin/text/text", run="tensorboard", tag="config")[-1]["text"]]))
"""


def test_tensorboard_shows_a_resumed_run_with_each_step_once(cluster):
    tensorboard = TOOLS / "tensorboard/bin/tensorboard"
    if not tensorboard.exists():
        pytest.skip("needs the environment that scripts/test installs")
    (node,) = cluster.add_nodes("n1")
    node.run(*COMMAND, "--epochs", 2, "--checkpoint_every", 10)
    (cluster.folder / "output/checkpoint_32.pt").unlink()
    node.run(*COMMAND, "--epochs", 3)
    history = json.loads((cluster.folder / "output/run.json").read_text())["history"]

    server = node.start(tensorboard, "--logdir", "output", "--host", "127.0.0.1", "--port", 6006, "--load_fast=false")
    server.wait_for("TensorBoard .* at http")
    scalars, config = json.loads(node.run(PYTHON, "-c", ASK_TENSORBOARD, 48).out)
    server.signal()
    server.wait(None)

    assert scalars.keys() == history.keys() and len(history) == 6
    for tag, points in history.items():
        np.testing.assert_allclose(scalars[tag], points, rtol=1e-6)
    assert '"epochs":3' in config


def test_clearml_gets_the_config_metrics_and_models(cluster):
    (node,) = cluster.add_nodes("n1")
    assert "output/run.json is missing" in node.run(*SEND, "output", "--offline", code=1).err
    node.run(*COMMAND, "--epochs", 3)
    report = cluster.folder / "output/run.json"
    sample = json.loads((FOLDER / "samples/run-v1.json").read_text())
    fresh = json.loads(report.read_text())
    assert (fresh["version"], fresh["config"] | {"backend": ""}) == (1, sample["config"] | {"backend": ""})
    assert all(fresh[part].keys() == sample[part].keys() for part in ["history", "result"])

    shutil.copy(FOLDER / "samples/run-v1.json", report)
    node.run(*SEND, "output", "--offline", "--name", "trial")
    (session,) = cluster.folder.glob(".clearml/cache/offline/*.zip")
    with zipfile.ZipFile(session) as archive:
        task = json.loads(archive.read("task.json"))
        events = [event for line in archive.read("metrics.jsonl").splitlines() for event in json.loads(line)]
        models = {archive.read(name) for name in archive.namelist() if name.endswith(".pt")}

    assert task["name"] == "trial"
    assert task["hyperparams"]["train"]["lr"]["value"] == "0.1"
    sent = {(event["variant"], event["metric"], event["iter"]): event["value"] for event in events}
    for tag, points in sample["history"].items():
        assert [[step, sent[*tag.split("/"), step]] for step, _ in points] == points
    assert [value for key, value in sent.items() if key[:2] == ("samples", "Summary")] == [1000]
    assert models == {path.read_bytes() for path in cluster.folder.glob("output/best_*.pt")}
    assert len(models) == len(task["execution"]["artifacts"]) == 2

    report.write_text(json.dumps(sample | {"version": 2}))
    assert "has version 2" in node.run(*SEND, "output", "--offline", code=1).err
