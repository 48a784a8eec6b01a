"""The same command lines under real torchrun and under idistrun: what workers see, and what is written."""

import json
import re
import shlex
import shutil

import pytest
from harness import IDISTRUN, PYTHON, TORCHRUN
from harness.jobs import WORKERS, wait_all

pytestmark = pytest.mark.torch

# Each of these is in docs/reference/torchrun.md.
ADDED_VARIABLES = {
    "IDIST_GENERATION",
    "IDIST_KEEPS_STATE",
    "GLOO_SOCKET_IFNAME",
    "TP_SOCKET_IFNAME",
    "PMI_PORT",
    "PMI_ID",
    "MPIR_CVAR_PMI_VERSION",
    *(f"PMIX_{name}" for name in ["NAMESPACE", "RANK", "SERVER_URI3", "SERVER_URI41", "SECURITY_MODE", "GDS_MODULE"]),
    *(f"OMPI_MCA_{name}" for name in ["schizo", "pmix", "mpi_yield_when_idle"]),
    *(f"OMPI_MCA_{name}_backing_directory" for name in ["btl_vader", "osc_sm", "osc_rdma", "osc_ucx"]),
}
# What importing torch, and starting Python, leave in torchrun's own environment.
NOT_THE_LAUNCHERS = re.compile(r"KMP_.*|MKL_.*|LC_CTYPE|TORCHINDUCTOR_.*|PWD|_")

ONE_NODE = {
    "defaults": "report.py",
    "standalone": "--standalone --nproc_per_node 2 --max-restarts=3 --role trainer report.py --nnodes 3 -h",
    "static": "--nproc-per-node=2 --master_addr 127.0.0.1 --master_port 2345 --rdzv_id job report.py -- a -- b",
    "c10d": "--rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id job --rdzv-conf 'join_timeout=60, x=y' "
    "--nnode=1:1 --monitor-interval 0.1 --signals-to-handle SIGTERM,SIGUSR1 --shutdown-timeout 5 -- report.py -- a",
    "ignored": "--standalone --nnodes 1:4 --rdzv-conf last_call_timeout=1 --rdzv-backend none --rdzv-endpoint : "
    "--node-rank 3 --max-restarts 1_0 --monitor-interval +1e-1 --role '-- a' report.py",
    "macros": "CUDA_VISIBLE_DEVICES=3,5 --nproc_per 2 --virtual-local-rank -mr 3 --log-dir logs "
    "report '${local_rank}' 'x$local_rank/' '$other' ''",
    "tee": "--nproc-per-node 3 --log_dir logs -t=3 --local-ranks-filter 0,2 --duplicate-stdout-filters 'loss,none' "
    "--duplicate_stderr_filters 'other,,text' report.py",
    "by rank": "--nproc-per-node 3 --log-dir logs --redirects 0:1,1:3 --tee 1:2,2:1 "
    "--log-line-prefix-template '${hostname}|${rank}|${local_rank}|${role_name} ' --no-python python -u report.py",
    "no files": "--nproc-per-node 2 --log-dir /dev/null --tee 3 --local-ranks-filter 1 report.py",
    "variables": "PET_NPROC_PER_NODE=2 PET_ROLE=pet PET_MAX_RESTARTS=9 PET_MODULE=1 PET_TEE=1 PET_LOG_DIR=logs "
    "PET_STANDALONE=0 PET_VIRTUAL_LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=5,3 OMP_NUM_THREADS=7 MASTER_PORT=1 "
    "TORCH_NCCL_ASYNC_ERROR_HANDLING=0 TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE='<${rank}>' --max-restarts 1 report",
}


def unnamed(text):
    """Without the parts of a path or an id that are random."""
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID", text)
    return re.sub(r"\b(UUID|none|job|torchelastic)_\w{6,8}\b", r"\1_RANDOM", text)


def collect(folder, launchers, port):
    """Takes what a run left in the folder, and clears it for the next."""
    result = {}
    for path in sorted(folder.glob("seen-*.json")):
        seen = json.loads(unnamed(path.read_text()))
        path.unlink()
        variables = seen.pop("environment")
        assert variables.pop("MASTER_ADDR") and (port is None or variables["MASTER_PORT"] == port)
        del variables["MASTER_PORT"]
        kept = {name for name in variables.keys() - ADDED_VARIABLES if not NOT_THE_LAUNCHERS.fullmatch(name)}
        result |= {f"{path.stem} {name}": value for name, value in seen.items()}
        result |= {f"{path.stem} ${name}": variables[name] for name in kept}
    for path in folder.glob("logs/**/*"):
        result[unnamed(str(path.relative_to(folder)))] = path.is_file() and sorted(path.read_text().splitlines())
    shutil.rmtree(folder / "logs", ignore_errors=True)
    for index, launcher in enumerate(launchers):
        for name, text in ("stdout", launcher.out), ("stderr", launcher.err):
            result[f"{name} {index}"] = sorted(
                line
                for line in text.splitlines()
                if "report " in line and "idistrun" not in line and "run: " not in line
            )
    return result


@pytest.mark.parametrize("name", ONE_NODE)
def test_one_node(cluster, name):
    (node,) = cluster.add_nodes("n1")
    shutil.copy(WORKERS / "report.py", cluster.folder)
    words = shlex.split(ONE_NODE[name])
    environment = dict(word.split("=", 1) for word in words if re.match("[A-Z_]+=", word))
    port = "2345" if name == "static" else None
    theirs, ours = (
        collect(cluster.folder, [node.run(launcher, *words[len(environment) :], env=environment)], port)
        for launcher in (TORCHRUN, IDISTRUN)
    )
    assert "seen-0 $RANK" in theirs
    assert ours == theirs


@pytest.mark.parametrize(
    ("meeting", "port"),
    [("--master-addr n1 --master-port 2345", "2345"), ("--rdzv-backend c10d --rdzv-endpoint n1 --rdzv-id job", None)],
)
def test_two_unequal_nodes_with_roles(cluster, meeting, port):
    nodes = cluster.add_nodes("n1", "n2")
    shutil.copy(WORKERS / "report.py", cluster.folder)

    def run(launcher):
        own = [f"--node-rank {i} --nproc-per-node {i + 1} --role role{i} --tee 3 report.py".split() for i in range(2)]
        started = [
            node.start(launcher, "--nnodes", 2, *meeting.split(), *words)
            for node, words in zip(nodes, own, strict=True)
        ]
        return collect(cluster.folder, wait_all(started), port)

    theirs = run(TORCHRUN)
    assert "seen-2 $RANK" in theirs
    assert run(IDISTRUN) == theirs


def test_a_recorded_error_is_written_shown_and_handed_up(cluster):
    (node,) = cluster.add_nodes("n1")
    script = cluster.write(
        "train.py",
        """
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            raise ValueError("boom")
        main()
        """,
    )
    records = []
    for launcher in TORCHRUN, IDISTRUN:
        handed_up = cluster.folder / f"{launcher.name}.json"
        options = ["--log-dir", launcher.name, "--redirects", 3]
        assert (
            "ValueError: boom"
            in node.run(
                launcher, *options, script, env={"TORCHELASTIC_ERROR_FILE": handed_up, "PYTHON_EXEC": PYTHON}, code=1
            ).err
        )
        (written,) = cluster.folder.glob(f"{launcher.name}/*/attempt_0/0/error.json")
        records.append([json.loads(re.sub(r'"\d{10}"', '"TIME"', path.read_text())) for path in (written, handed_up)])
    assert records[0] == records[1] and records[1][1]["message"]["errorCode"] == 1


def test_every_option_of_torchrun_is_accepted(local):
    def options(text):
        return set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text))

    source = "from torch.distributed.run import get_args_parser as p; print(*p()._option_string_actions)"
    theirs = options(local.run(PYTHON, "-c", source).out)
    assert len(theirs) > 50
    ours = options(local.run(IDISTRUN, "--print-completion", "bash").out)
    assert theirs - ours == set()


def test_every_abbreviation_keeps_the_meaning_that_torchrun_gives_it(local):
    source = """
import json
from torch.distributed.run import get_args_parser
actions = get_args_parser()._option_string_actions
print(json.dumps({name: [each for each in it.option_strings if each[1] == "-"][0] for name, it in actions.items()}))
"""
    names = json.loads(local.run(PYTHON, "-c", source).out)
    meanings = {}
    for name, meaning in names.items():
        for end in range(3, len(name) + 1):
            meanings.setdefault(name[:end], set()).add(meaning)
    accepted = {prefix: meant.pop() for prefix, meant in meanings.items() if len(meant) == 1}
    # An option lacks its value in the first word, and a switch refuses one in the second. Both errors name it in full.
    script = 'idistrun=$0; for word; do "$idistrun" "$word" "$word=1" 2>&1; done; true'
    lines = local.run("sh", "-c", script, IDISTRUN, *accepted).out.splitlines()
    assert len(accepted) > 400
    understood = [re.search(r"(--\S+) (takes no|needs a) value", line)[1] for line in lines]
    assert dict(zip(accepted, understood, strict=True)) == accepted
