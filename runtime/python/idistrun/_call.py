"""Carries a function and its arguments to the ranks, and their values back.

As with multiprocessing, a script's functions and classes travel by name, and each rank imports the script. Those that
have no such name, as in a notebook, travel whole through cloudpickle.
"""

from __future__ import annotations

import io
import linecache
import pickle
import sys
import types
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

is_importing_script = False


def _script() -> dict[str, str]:
    """As multiprocessing's prepare() takes it. Empty in a notebook."""
    main = sys.modules["__main__"]
    name, path = getattr(main.__spec__, "name", None), getattr(main, "__file__", "")
    if path.endswith((".py", ".pyc")) or (path and path == sys.argv[0] and not path.startswith("<")):
        is_package = name is None or name.rpartition(".")[2] == "__main__"
        return {"init_main_from_path": path} if is_package else {"init_main_from_name": str(name)}
    return {}


class _ByName(pickle.Pickler):
    """Notes whether anything is the main module's."""

    needs_main = False

    def reducer_override(self, value: object) -> Any:
        self.needs_main |= isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__"
        return NotImplemented


def _whole(value: object) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(value))


def pack_call(function: Callable[..., object], args: tuple[object, ...]) -> bytes:
    setting: dict[str, object] = {"sys_path": sys.path, "sys_argv": sys.argv}
    by_name = _ByName(content := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    try:
        by_name.dump((function, args))
        has_names = not by_name.needs_main or bool(_script())
    except (pickle.PicklingError, AttributeError, TypeError):
        has_names = False
    if has_names and by_name.needs_main:
        setting.update(_script())
    if not has_names:
        # For tracebacks. A notebook's cells are in no file, and so have no time of change.
        setting["sources"] = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
    return pickle.dumps((setting, has_names, content.getvalue() if has_names else _whole((function, args))))


def unpack_call(message: bytearray) -> tuple[Callable[..., object], tuple[object, ...], Callable[[object], bytes]]:
    """Also returns what packs the result."""
    global is_importing_script
    setting, has_names, content = pickle.loads(message)
    linecache.cache.update(setting.pop("sources", {}))
    is_importing_script = True
    spawn.prepare(setting)
    is_importing_script = False
    function, args = pickle.loads(content)
    if has_names:
        return function, args, pickle.dumps
    # So that plain pickle finds them by their names, as torch.save(model) needs.
    for name, value in getattr(function, "__globals__", {}).items():
        if isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__":
            setattr(sys.modules["__main__"], name, value)
    return function, args, _whole
