"""The command line, PET_* variables, config files and the limits of the machine."""

import json
import os
import re
import shlex
import subprocess

import pytest
from harness import IDISTRUN, PYTHON, ROOT
from harness.jobs import SAMPLES, sh

SHOW_ARGUMENTS = "import json, sys; print(json.dumps(sys.argv[1:]))"


def test_arguments_arrive_byte_for_byte(local):
    arguments = [
        "--r=16",
        "--help",
        "",
        "a b",
        "'\"",
        "line\nline",
        "a$$b",
        "$HOME",
        "$local_ranks",
        "--",
        "\udcff",
        "[a,b]",
    ]
    script = local.write("show.py", SHOW_ARGUMENTS)
    assert json.loads(local.run(IDISTRUN, script, *arguments).out) == arguments


@pytest.mark.parametrize(
    ("name", "content", "mode", "expected"),
    [
        ("train", "print('python')", 0o644, "python"),
        ("job", "#!/usr/bin/env python3\nprint('python')", 0o755, "python"),
        ("./train", "#!/bin/sh\necho shell", 0o755, "shell"),
        ("package/__main__.py", "print('python')", 0o644, "python"),
    ],
)
def test_the_program_decides_whether_python_runs_it(local, name, content, mode, expected):
    local.write(name, content, mode)
    assert local.run(IDISTRUN, name.removesuffix("/__main__.py")).out == expected + "\n"


def test_python_exec_and_the_legacy_local_rank(local):
    local.write("train.py", "")
    command = [IDISTRUN, "--legacy-local-rank", "train.py", "x"]
    assert local.run(*command, env={"PYTHON_EXEC": "echo"}).out == "-u train.py --local-rank=0 x\n"
    assert local.run(IDISTRUN, "--use-env", *command[1:], env={"PYTHON_EXEC": "echo"}).out == "-u train.py x\n"
    assert "PYTHON_EXEC" in local.run(*command, env={"PYTHON_EXEC": "python9"}, code=127).err


def test_a_links_name_chooses_the_defaults(local):
    for name in "torchrun", "horovodrun":
        (local.folder / name).symlink_to(IDISTRUN)
    local.write("train", "#!/bin/sh\n'''true'\necho shell; exit\n'''\nprint('python')\n", 0o755)
    assert local.run("./torchrun", "./train").out == "python\n"
    assert sorted(local.run("./horovodrun", "-np", 2, "./train").out.split()) == [
        "[0]<stdout>:shell",
        "[1]<stdout>:shell",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "no program was given"),
        ("--nproc-per-nod3 2 true", "unknown option --nproc-per-nod3; did you mean --nproc-per-node?"),
        ("-nproc_per_node 2 true", "did you mean --nproc-per-node?"),
        ("--master n1 true", "could be --master-addr or --master-port"),
        ("--nnodes", "--nnodes needs a value"),
        ("--role --standalone true", "--role needs a value"),
        ("--standalone=1 true", "--standalone takes no value"),
        ("--nnodes 3:2 true", "--nnodes 3:2: expected N or MIN:MAX"),
        ("--nnodes 2 --standalone true", "--standalone means one node"),
        ("--nproc-per-node 0 true", "expected a number from 1 to 4096"),
        ("--nproc-per-node 99999999999999999999 true", "expected a number from 1 to 4096"),
        ("--nnodes 2 --node-rank 2 true", "must be below --nnodes"),
        ("--master-port 65536 true", "from 0 to 65535"),
        ("--nnodes 2 --rdzv-endpoint n1:http true", "the port of --rdzv-endpoint http"),
        ("--nnodes 2 --master-addr 'n[1-2]' true", "expected one host name"),
        ("--nnodes 2 --rdzv-backend file true", "need --rdzv-endpoint PATH"),
        ("--rdzv-conf timeout true", "expected KEY=VALUE"),
        ("--max-restarts -1 true", "--max-restarts -1: expected a whole number"),
        ("--same-failure-limit 1 true", "give 2 or more, or 0 for no limit"),
        ("--fatal-exit-codes 78-64 true", "expected exit codes from 1 to 255"),
        ("--health-check true --health-check-timeout 0 true", "expected a time above zero"),
        ("--straggler-warn 0.1 true", "expected at least 1s"),
        ("--straggler-warn 0 --swap-stragglers true", "leave one of them out"),
        ("--health-port n1:9099 true", "or an IP address and a port"),
        ("--master-port 9099 --health-port 9099 true", "the job's nodes meet at that port"),
        ("--shutdown-timeout soon true", "expected a time such as"),
        ("--time-limit nan true", "expected a time such as"),
        ("--exit-barrier-timeout -1 true", "expected a time such as"),
        ("--tee 4 true", "expected 0 (none)"),
        ("--stdin 1 true", "the job's last rank is 0"),
        ("--store-allow 10.0.0.0/33 true", "expected an address or a network"),
        ("--network-interface nosuch0 true", "no such interface"),
        ("--bind socket true", "expected one of none, core, numa"),
        ("-m --no-python true", "leave one of them out"),
        ("--events nowhere/events true", "--events nowhere/events: cannot write it: No such file"),
        ("--secret-file /dev/null true", "the file is empty"),
        ("--secret-file /dev/zero true", "above the limit of 64 KiB"),
        ("--config tmp true", "--config tmp: cannot read it: Is a directory"),
        ("--log-dir /etc/passwd true", "that is a file"),
        ("--nnodes '2\n\x1b[2J' true", r"--nnodes $'2\012\033[2J': expected"),
    ],
)
def test_a_wrong_option_is_one_line_and_exit_2(local, options, message):
    launcher = local.run(IDISTRUN, *shlex.split(options), code=2)
    assert message in launcher.err and launcher.err.count("\n") == 1 and not launcher.out


def test_each_worker_sees_its_own_amd_gpu(local):
    worker = sh("echo $RANK $HIP_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES")
    masks = {"HIP_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "0"}
    launcher = local.run(IDISTRUN, "--nproc-per-node", 2, "--virtual-local-rank", *worker, env=masks)
    assert sorted(launcher.out.splitlines()) == ["0 4 4", "1 5 5"]


def test_torchruns_log_level_makes_the_launcher_talk(local):
    assert "every worker succeeded" in local.run(IDISTRUN, "true", env={"LOGLEVEL": "INFO"}).err
    assert local.run(IDISTRUN, "true", env={"LOGLEVEL": "WARNING"}).err == ""
    assert local.run(IDISTRUN, "--quiet", "true", env={"LOGLEVEL": "DEBUG"}).err == ""


def test_a_wrong_variable_is_named(local):
    assert "PET_NNODES many: expected" in local.run(IDISTRUN, "true", env={"PET_NNODES": "many"}, code=2).err


def test_the_command_line_wins_over_variables_and_those_over_the_config_file(local):
    command = [IDISTRUN, "--config", SAMPLES / "config-v1.toml"]
    show = sh("[ $RANK != 0 ] || echo $WORLD_SIZE $TORCHELASTIC_MAX_RESTARTS $ROLE_NAME")
    assert local.run(*command, *show).out == "[0] 2 3 trainer\n"
    variables = {"PET_NPROC_PER_NODE": 4, "PET_ROLE": "reader"}
    assert local.run(*command, "--role", "writer", *show, env=variables).out == "[0] 4 3 writer\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# jobs\nnnodse = 2\n", "job.toml:2: nnodse: no such option; did you mean nnodes?"),
        ("\n\nmaster-addr = n1\n", "job.toml:3: not valid TOML"),
        ("max-restarts = 'often'\n", "job.toml:1: max-restarts often: expected a whole number"),
        ("узлы = 2\n", "job.toml:1: not valid TOML"),
        ("nnodes = [1, 2]\n", "job.toml:1: nnodes: expected one value"),
        ("[job]\nnnodes = 1\n", "job.toml:1: job: options go at the top level"),
        ("log-dir = 'a'\nlog_dir = 'b'\n", "job.toml:2: log_dir: also set at job.toml:1"),
        ("version = 2\nnew-option = 1\n", "job.toml:1: version: this idistrun reads version 1 only"),
    ],
)
def test_a_wrong_config_line_is_named(local, text, message):
    (local.folder / "job.toml").write_text(text)
    launcher = local.run(IDISTRUN, "--config", "job.toml", "true", code=2)
    assert message in launcher.err and launcher.err.count("\n") == 1


def test_dry_run_shows_what_workers_get_and_starts_nothing(local):
    options = ["--nproc-per-node", 2, "--master-port", 0, "--rdzv-id", "dry", "--log-dir", "logs", "--events", "events"]
    script = sh("[ $local_rank = 0 ] || env")
    plan = local.run(IDISTRUN, "--dry-run", *options, *script).out
    assert [path.name for path in local.folder.iterdir()] == ["tmp"]
    command, *variables = plan.split("rank 1: ")[1].splitlines()
    assert shlex.split(command) == sh("[ 1 = 0 ] || env")
    settled = {"".join(shlex.split(line)) for line in variables if "(chosen" not in line}
    assert len(settled) > 15 and settled <= set(local.run(IDISTRUN, *options, *script).out.splitlines())


def test_help_is_grouped_and_the_manual_lists_every_option(local):
    text = local.run(IDISTRUN, "--help").out
    assert "\nSpan several nodes:\n" in text and "\nExamples:\n" in text
    options = set(re.findall(r"^ {2,12}(?:-[\w-]+, *)?(--[\w-]+)", text.replace("[no-]", ""), re.MULTILINE))
    manual = "".join((ROOT / "docs" / "reference" / page).read_text() for page in ["options.md", "horovod.md"])
    assert len(options) > 40 and not {option for option in options if not re.search(f"`{option}[ `]", manual)}


def test_bash_completes_options(local):
    script = 'eval "$(idistrun --print-completion bash)"\n'
    script += 'COMP_WORDS=(x --max-r); COMP_CWORD=1; _idistrun; echo "${COMPREPLY[@]}"'
    assert local.run("bash", "-c", script).out == "--max-restarts\n"
    assert local.run("bash", "-c", script.replace("--max-r", "--max_r")).out == "--max_restarts\n"


@pytest.mark.parametrize(
    "binding", ["--bind=core", "--bind=numa", "--numa-binding=exclusive", "--numa-binding=core-complex"]
)
def test_binding_stays_within_the_inherited_cpus(local, binding):
    show = [PYTHON, "-c", "import os; print(sorted(os.sched_getaffinity(0)))"]
    cpu = max(os.sched_getaffinity(0))
    assert local.run("taskset", "-c", cpu, IDISTRUN, "--nproc-per-node", 2, binding, *show).out == f"[{cpu}]\n" * 2


def test_bind_core_shares_out_all_cpus(local):
    show = [PYTHON, "-c", "import os; print(*os.sched_getaffinity(0))"]
    out = local.run(IDISTRUN, "--nproc-per-node", "cpu", "--bind", "core", *show).out
    assert sorted(map(int, out.splitlines())) == sorted(os.sched_getaffinity(0))


def test_gpus_are_counted_by_asking_the_driver(local):
    source = """
        #include <stdlib.h>
        extern "C" {
        int cuInit(unsigned) { return 0; }
        int cuDeviceGetCount(int* count) { *count = getenv("CUDA_VISIBLE_DEVICES") ? 1 : 3; return 0; }
        int cuDeviceGetPCIBusId(char*, int, int) { return 1; }
        }"""
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-o", local.folder / "libcuda.so.1", local.write("driver.cpp", source)], check=True
    )
    for word in "gpu", "auto":
        launcher = local.run(IDISTRUN, "--nproc-per-node", word, "echo", env={"LD_LIBRARY_PATH": local.folder})
        assert launcher.out == "\n" * 3
    masked = [IDISTRUN, "-x", "CUDA_VISIBLE_DEVICES=2", "--nproc-per-node", "gpu", "echo"]
    assert local.run(*masked, env={"LD_LIBRARY_PATH": local.folder}).out == "\n"


@pytest.mark.release
def test_running_out_of_descriptors_names_the_limit(local):
    launcher = local.run("prlimit", "--nofile=64", IDISTRUN, "--nproc-per-node", 100, "sleep", 1000, code=125)
    assert "ulimit -Hn" in launcher.err


@pytest.mark.release
@pytest.mark.parametrize("limit", [1, 2, 3, 4, 5, 6, 12])
def test_running_out_of_processes_names_the_limit(local, limit):
    if os.geteuid() != 0:
        pytest.skip("takes root, to become a user that has no other processes")
    # Through descriptors, since that user may not be able to enter the checkout.
    user = ["setpriv", f"--reuid={1_000_000 + os.getpid()}", "--regid=65534", "--clear-groups"]
    with open(IDISTRUN) as binary:
        launcher = [f"/proc/self/fd/{binary.fileno()}", "--log-dir", "/dev/null", "--nproc-per-node", 20, "sleep", 1000]
        result = local.run(*user, "prlimit", f"--nproc={limit}", *launcher, code=125, pass_fds=[binary.fileno()])
    assert "ulimit -u" in result.err


@pytest.mark.release
def test_the_binary_needs_only_libc(local):
    libraries = local.run("ldd", IDISTRUN).out
    needed = set(re.findall(r"^\s*(lib\w+)\.so", libraries, re.MULTILINE))
    assert "libc" in needed and needed <= {"libc", "libm", "libdl", "libpthread", "librt"}
    assert str(PYTHON.parents[1]) not in libraries and b"/.tools/env/lib\0" not in IDISTRUN.read_bytes()
