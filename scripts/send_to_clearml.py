"""Sends a finished run of `train` to ClearML: its options, its metrics and its best models."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

RUN_JSON_VERSION = 1


def read_run(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    try:
        run = json.loads(path.read_bytes())
    except FileNotFoundError:
        sys.exit(f"{path} is missing; give the --output folder of a run that has finished")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path}: {error}; run the same train command again to rewrite it")
    if not isinstance(run, dict) or not {"version", "config", "history", "result"} <= run.keys():
        sys.exit(f"{path} was not written by train")
    if run["version"] != RUN_JSON_VERSION:
        sys.exit(f"{path} has version {run['version']}, and this script reads version {RUN_JSON_VERSION}")
    return run


def number(value: float | None) -> float:
    """JSON has no NaN, so train writes null for the loss of a run that diverged."""
    return float("nan") if value is None else value


def send(folder: Path, run: dict[str, Any], project: str, name: str, offline: bool) -> None:
    try:
        from clearml import Task
        from clearml.backend_api.session.defs import MissingConfigError
    except ImportError:
        sys.exit("this needs the package clearml; .tools/env/bin/python has it")

    if offline:
        Task.set_offline(True)
    # What ClearML would record by itself describes this script and this machine, not the run.
    try:
        task = Task.init(
            project_name=project,
            task_name=name,
            reuse_last_task_id=False,
            auto_connect_arg_parser=False,
            auto_connect_frameworks={"detect_repository": False},
            auto_connect_streams=False,
            auto_resource_monitoring=False,
        )
    except MissingConfigError:
        sys.exit("ClearML has no server set up; run clearml-init, or pass --offline")
    task.set_parameters_as_dict({"train": run["config"]})
    logger = task.get_logger()
    for tag, points in run["history"].items():
        series, _, title = tag.partition("/")
        for step, value in points:
            logger.report_scalar(title, series, number(value), step)
    for key, value in run["result"].items():
        logger.report_single_value(key, number(value))
    # Artifacts, since ClearML 2.1 cannot give an OutputModel its weights offline.
    for path in sorted(folder.glob("best_*.pt")):
        if not task.upload_artifact(path.stem, path.resolve(), wait_on_upload=not Task.is_offline()):
            sys.exit(f"ClearML did not take {path}")
    task.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the run's --output folder")
    parser.add_argument("--project", default="idistrun")
    parser.add_argument("--name", help="of the task; default: the folder's name")
    parser.add_argument("--offline", action="store_true", help="write a session to import later, with no server")
    arguments = parser.parse_args()
    folder = arguments.output
    send(folder, read_run(folder), arguments.project, arguments.name or folder.resolve().name, arguments.offline)


if __name__ == "__main__":
    main()
