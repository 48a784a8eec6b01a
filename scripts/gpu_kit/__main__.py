"""Builds and runs parts of the kit, and writes its report and fixtures."""

import argparse
import contextlib
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_kit import ROOT, KitError, build
from gpu_kit.machine import Machine, describe, look
from gpu_kit.parts import PARTS
from gpu_kit.report import Outcome, render

# The tests start their processes in a clean environment, but for these, which may be what makes torch and NCCL work.
KEPT = ("CUDA_", "LD_LIBRARY_PATH", "NCCL_", "PYTHONPATH", "PYTHONUSERBASE", "TORCH_")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/test-gpu", description="Run it with --prepare first, where there is a network."
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all, if none is named")
    parser.add_argument("--cpu", action="store_true", help="run the same tests without a GPU")
    parser.add_argument("--output", type=Path, default=build.FOLDER, help="the folder for the report and the fixtures")
    parser.add_argument("--time-limit", type=float, metavar="S", help="report what is known after this many seconds")
    parser.add_argument("--built", type=Path, metavar="FOLDER", help="use this build, and this Python's pytest")
    parser.add_argument("-k", default="", metavar="WORDS", help="run only the tests that match, as in pytest")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part '{unknown[0]}'; the parts are {', '.join(PARTS)}")
    return arguments


class Run:
    def __init__(self, arguments: argparse.Namespace, machine: Machine, scratch: Path) -> None:
        self.arguments, self.machine, self.fixtures = arguments, machine, scratch / "fixtures"
        self.deadline = arguments.time_limit and time.monotonic() + arguments.time_limit
        self.is_cut_short = False
        self.folder = arguments.built.resolve() if arguments.built else build.make_folder(machine)
        self.fixtures.mkdir()

    def call(self, command: list[str], log: str, variables: dict[str, str] | None = None) -> int:
        """Appends the output to a log among the fixtures. Ctrl-C and the time limit both interrupt the command."""
        with (self.fixtures / log).open("a") as output:
            process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=output, process_group=0)
        try:
            return process.wait(self.deadline and max(0, self.deadline - time.monotonic()))
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            self.is_cut_short = True
        # pytest then ends the processes of its test, and writes the results so far.
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(15)
        os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def test_variables(self, name: str) -> dict[str, str]:
        variables = dict(os.environ, PYTHONUSERBASE=site.getuserbase(), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        if not self.arguments.built:
            variables["PYTHONPATH"] = f"{build.TOOLS / 'python'}:{variables['PYTHONPATH']}"
        variables.setdefault("IDIST_TEST_TIMEOUT", str(PARTS[name].patience_s))
        return variables | {
            "IDIST_BUILD_DIR": str(self.folder),
            "IDIST_TEST_GPUS": str(len(self.machine.gpus)),
            "IDIST_TEST_FIXTURES": str(self.fixtures),
            "IDIST_TEST_KEEP": " ".join(variable for variable in variables if variable.startswith(KEPT)),
        }

    def build_part(self, outcome: Outcome) -> None:
        targets, log = PARTS[outcome.part].targets, f"{outcome.part}-build.log"
        for command in build.commands(self.machine, self.folder, targets) if targets else []:
            if self.call(command, log) != 0:
                lines = (self.fixtures / log).read_text(errors="replace").splitlines()
                first = next((line.strip() for line in lines if "error" in line.lower()), "")
                outcome.problems.append(f"the build, of which {log} has more: {first}")
                return

    def test_part(self, outcome: Outcome) -> None:
        part, junit = PARTS[outcome.part], self.fixtures / f"{outcome.part}.xml"
        selection = " and ".join(f"({words})" for words in (part.selection, self.arguments.k) if words)
        command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", f"tests/e2e/{part.file}"]
        command += ["-m", "kit and not gpu" if self.arguments.cpu else "kit and gpu", "-k", selection]
        command += [f"--junitxml={junit}", "-o", "junit_family=xunit1"]
        code = self.call(command, f"{outcome.part}.log", self.test_variables(outcome.part))
        if junit.exists():
            outcome.read(junit)
        if self.is_cut_short:
            outcome.problems.append("interrupted before its last test ended")
        elif code != 0 and not outcome.problems:
            outcome.problems.append(f"pytest returned {code}; {outcome.part}.log says why")

    def part(self, name: str) -> Outcome:
        outcome, start = Outcome(name), time.monotonic()
        if self.is_cut_short:
            return Outcome(name, problems=["not started"])
        if not self.arguments.built:
            print(f"==> Building {name}", file=sys.stderr)
            self.build_part(outcome)
        outcome.build_s = time.monotonic() - start
        if not outcome.problems:
            print(f"==> Testing {name}", file=sys.stderr)
            self.test_part(outcome)
        outcome.test_s = time.monotonic() - start - outcome.build_s
        return outcome


def main() -> int:
    arguments = parse_arguments()
    # A shell starts background jobs with INT ignored, which pytest would inherit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not arguments.built:
        build.unpack()
    machine = look()
    if not machine.gpus and not arguments.cpu:
        raise KitError(f"torch {machine.torch} sees no GPU; check the driver and CUDA_VISIBLE_DEVICES, or give --cpu")
    arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(arguments, machine, Path(scratch))
        outcomes = [run.part(name) for name in arguments.parts or PARTS]
        fixtures = shutil.make_archive(str(arguments.output / "fixtures"), "gztar", scratch, "fixtures")
    report = render("on the CPU" if arguments.cpu else "on NCCL", describe(machine, ROOT), outcomes)
    (arguments.output / "report.txt").write_text(report)
    print(f"{report}\nThis is {arguments.output / 'report.txt'}. What every process printed is in {fixtures}.")
    return 1 if any(outcome.problems for outcome in outcomes) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (KitError, OSError) as error:
        sys.exit(f"test-gpu: {error}")
