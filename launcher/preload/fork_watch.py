"""Follows the calls that the imports make, through Python's profile hook. Replacing the functions would not do: those
of native types cannot be replaced, and modules would keep the stand-ins.
"""

from __future__ import annotations

import dis
import os
import sys

from fork_hazards import MAPPING_MODULES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any, NoReturn

# These are not watched, nor is what they import. They use the pid, the clock or randomness only in ways that workers
# can share, and watching would slow down the large ones.
KNOWN_PACKAGES = {
    *("torch", "numpy", "sympy", "scipy", "pandas", "sklearn", "pyarrow"),
    *("transformers", "datasets", "accelerate", "huggingface_hub", "tokenizers", "safetensors"),
    *("dateutil", "filelock", "fsspec", "joblib", "psutil", "rich", "tqdm"),
}
STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"

TIME_CLOCKS = ["time", "monotonic", "perf_counter", "clock_gettime", "ctime", "asctime", "gmtime", "localtime"]
CLOCKS = [*TIME_CLOCKS, *(name + "_ns" for name in TIME_CLOCKS), "strftime", "now", "utcnow", "today"]
PID_GETTERS = {("psutil", "_init"), ("multiprocessing.process", "ident")}


def is_known(module: dict[str, Any]) -> bool:
    return str(module.get("__name__")).partition(".")[0] in KNOWN_PACKAGES


def is_standard(module: dict[str, Any]) -> bool:
    path = module.get("__file__")
    if not isinstance(path, str):
        return getattr(module.get("__spec__"), "origin", None) == "frozen"
    return path.startswith(STANDARD_LIBRARY) and "-packages/" not in path[len(STANDARD_LIBRARY) :]


def is_watched(frame: FrameType) -> bool:
    return not is_known(frame.f_globals) and not is_standard(frame.f_globals)


def place_of(frame: FrameType) -> str:
    """The line to which the user can trace a call."""
    while frame.f_back and not is_watched(frame):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')} (line {frame.f_lineno})"


def uses_variable(code: CodeType, name: str) -> bool:
    """For more than a comparison."""
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        is_read = step.opname.startswith("LOAD_") and step.argval == name
        if is_read and all(later.opname != "COMPARE_OP" for later in steps[at : at + 6]):
            return True
    return any(uses_variable(inner, name) for inner in code.co_consts if isinstance(inner, type(code)))


def only_notes_result(frame: FrameType) -> bool:
    """Whether the call under way is a `pid = os.getpid()` that serves to notice a fork, and so is right in one."""
    step = next(each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return step.opname == "STORE_NAME" and not uses_variable(frame.f_code, step.argval)


class Watch:
    """While it is entered, it calls the actions that were registered with it."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self.refuse = refuse
        # By the profiler's event and the function's name. An action gets the frame, and the event's argument.
        self.actions: dict[str, dict[str, Callable[[FrameType, Any], None]]] = {
            event: {} for event in ("call", "return", "c_call", "c_return", "c_exception")
        }
        self.loaded: dict[str, Callable[[Any], None]] = {}  # each is called once, with the module of that name
        self.command: str | None = None  # said only if the command has left no child process
        self.is_in_known_package = False
        self.on_known_package: Callable[[], None] = lambda: None  # when that has changed
        self.bootstrap: Any = sys.modules["_frozen_importlib"]
        self.plain_call = self.bootstrap._call_with_frames_removed

        self.actions["c_call"].update(dict.fromkeys(CLOCKS, self.on_clock), getpid=self.on_pid)
        self.actions["call"]["__iter__"] = self.on_iteration
        self.actions["call"]["_execute_child"] = self.on_command
        self.actions["call"]["uuid1"] = lambda frame, _: self.reject(frame, "makes a UUID")

    def reject(self, frame: FrameType, what: str) -> NoReturn:
        self.refuse(f"{place_of(frame)} {what} when it is imported, and all workers and restarts would get the same")

    def on_clock(self, frame: FrameType, function: Any) -> None:
        owner = function.__self__
        is_date = isinstance(owner, type) and any(base.__module__ == "datetime" for base in owner.__mro__)
        if (is_date or function.__module__ == "time") and is_watched(frame):
            self.reject(frame, "reads the clock")

    def on_pid(self, frame: FrameType, _: object) -> None:
        asks_for_caller = (frame.f_globals.get("__name__"), frame.f_code.co_name) in PID_GETTERS
        if asks_for_caller or (is_watched(frame) and not only_notes_result(frame)):
            self.reject(frame, "uses its pid")

    def on_command(self, frame: FrameType, _: object) -> None:
        """Its result may be a temporary name, the time or a random number."""
        while frame.f_back and frame.f_globals.get("__name__") in ("subprocess", "os"):
            frame = frame.f_back
        if is_watched(frame):
            self.command = f"runs a command in {place_of(frame)}, whose result all workers and restarts would share"

    def on_iteration(self, frame: FrameType, _: object) -> None:
        """A copy of the variables would lack the worker's own."""
        if frame.f_code is not type(os.environ).__iter__.__code__:
            return
        while frame.f_back and frame.f_globals.get("__name__") in MAPPING_MODULES:
            frame = frame.f_back
        if is_watched(frame):
            self.reject(frame, "goes through all of os.environ")

    def switch(self, is_on: bool) -> bool:
        """Returns whether it was on. A profiler that a module has started stays."""
        current = sys.getprofile()
        if current is None or current is self.observe:
            sys.setprofile(self.observe if is_on else None)
        return current is self.observe

    def set_in_known_package(self, is_inside: bool) -> None:
        if is_inside != self.is_in_known_package:
            self.is_in_known_package = is_inside
            self.on_known_package()

    def announce(self, name: str) -> None:
        if name in sys.modules and (action := self.loaded.pop(name, None)):
            action(sys.modules[name])

    def __enter__(self) -> None:
        actions = self.actions

        def observe(frame: FrameType, event: str, argument: Any) -> None:
            name = frame.f_code.co_name if event == "call" or event == "return" else argument.__name__
            if name in actions[event]:
                actions[event][name](frame, argument)

        def call(function: Any, *arguments: Any, **keywords: Any) -> Any:
            if function is not exec:
                return function(*arguments, **keywords)
            module, was_in_known = arguments[1], self.is_in_known_package
            was_on = self.switch(False)
            self.set_in_known_package(was_in_known or is_known(module))
            self.switch(not self.is_in_known_package and not is_standard(module))
            try:
                exec(*arguments)
                self.switch(False)
                self.announce(module.get("__name__"))
            finally:
                self.set_in_known_package(was_in_known)
                self.switch(was_on)

        # Warnings and tracebacks skip the frames of importlib by these names.
        plain = self.plain_call.__code__
        call.__code__ = call.__code__.replace(co_filename=plain.co_filename, co_name=plain.co_name)
        for name in list(self.loaded):
            self.announce(name)
        self.observe = observe
        self.bootstrap._call_with_frames_removed = call
        self.switch(True)

    def __exit__(self, *error: object) -> None:
        self.switch(False)
        self.bootstrap._call_with_frames_removed = self.plain_call


class TemporaryFiles:
    """Those that the imports make. Each worker must have its own."""

    def __init__(self) -> None:
        self.paths: list[str] = []

    def attach(self, watch: Watch) -> None:
        def on_made(frame: FrameType, result: Any) -> None:
            if frame.f_globals["__name__"] != "tempfile" or not result:
                return
            if frame.f_code.co_name == "mktemp":
                watch.reject(frame, "chooses a temporary name")
            self.paths.append(os.path.abspath(os.fsdecode(result[1] if isinstance(result, tuple) else result)))

        watch.actions["return"].update(dict.fromkeys(("_mkstemp_inner", "mkdtemp", "mktemp"), on_made))

    def hazard(self) -> str | None:
        path = next(filter(os.path.lexists, self.paths), None)
        return path and f"has made the temporary {path}, which the workers would share"

    def remove(self) -> None:
        """No worker knows them, and a server that gives up runs no finaliser."""
        for path in filter(os.path.lexists, self.paths):
            if os.path.isdir(path):
                sys.modules["shutil"].rmtree(path, ignore_errors=True)
            else:
                os.unlink(path)
