"""Carries a function and its arguments to the ranks, and their values back.

As with multiprocessing, a script's functions and classes travel by name, and each rank imports the script. Those that
have no such name, as in a notebook, travel whole through cloudpickle.
"""

from __future__ import annotations

import io
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from multiprocessing import current_process, spawn
from typing import Any

_is_unpacking = False


def is_importing_script() -> bool:
    """In a rank, or in a child that multiprocessing spawns."""
    return _is_unpacking or getattr(current_process(), "_inheriting", False)


def _script() -> dict[str, str]:
    """As multiprocessing's prepare() takes it. Empty in a notebook."""
    main = sys.modules["__main__"]
    name, path = getattr(main.__spec__, "name", None), getattr(main, "__file__", "")
    if path.endswith((".py", ".pyc")) or (path and path == sys.argv[0] and not path.startswith("<")):
        is_package = name is None or name.rpartition(".")[2] == "__main__"
        return {"init_main_from_path": path} if is_package else {"init_main_from_name": str(name)}
    return {}


def _is_defined_in_main(value: Any) -> bool:
    return isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__"


class _ByName(pickle.Pickler):
    """Notes whether anything is the main module's."""

    needs_main = False

    def reducer_override(self, value: object) -> Any:
        self.needs_main |= _is_defined_in_main(value)
        return NotImplemented


def _whole(value: object) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(value))


def _whole_with_names(value: object) -> bytes:
    """Two pickles that share their objects: the value, and the main module's definitions in it, by their names."""
    import cloudpickle

    main, definitions = vars(sys.modules["__main__"]), {}

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc, unused-ignore]
        def reducer_override(self, each: Any) -> Any:
            if _is_defined_in_main(each) and main.get(name := each.__name__) is each:
                definitions[name] = each
            return super().reducer_override(each)

    pickler = Pickler(content := io.BytesIO())
    pickler.dump(value)
    pickler.dump(dict(definitions))
    return content.getvalue()


def _stand_for_script(path: str, name: str | None, definitions: dict[str, object]) -> None:
    """So that plain pickle finds the definitions: here, as torch.save(model) needs, and in a spawned child, such as a
    DataLoader's worker, which imports the script for that."""
    main = sys.modules["__main__"]
    vars(main).update(definitions)
    # Another host need not have it.
    if os.path.isfile(path):
        main.__file__ = path
        main.__spec__ = ModuleSpec(name, None, origin=path) if name else None


def pack_call(function: Callable[..., object], args: tuple[object, ...]) -> bytes:
    setting: dict[str, object] = {"sys_path": sys.path, "sys_argv": sys.argv}
    by_name = _ByName(content := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    try:
        by_name.dump((function, args))
        has_names = not by_name.needs_main or bool(_script())
    except (pickle.PicklingError, AttributeError, TypeError):
        has_names = False
    script = _script()
    if has_names:
        return pickle.dumps((setting | script if by_name.needs_main else setting, None, content.getvalue()))
    # For tracebacks. A notebook's cells are in no file, and so have no time of change.
    setting["sources"] = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
    origin = getattr(sys.modules["__main__"], "__file__", "") if script else "", script.get("init_main_from_name")
    return pickle.dumps((setting, origin, _whole_with_names((function, args))))


def unpack_call(message: bytearray) -> tuple[Callable[..., object], tuple[object, ...], Callable[[object], bytes]]:
    """Also returns what packs the result."""
    global _is_unpacking
    setting, origin, content = pickle.loads(message)
    linecache.cache.update(setting.pop("sources", {}))
    _is_unpacking = True
    spawn.prepare(setting)
    _is_unpacking = False
    pickles = pickle.Unpickler(io.BytesIO(content))
    function, args = pickles.load()
    if origin is None:
        return function, args, pickle.dumps
    path, name = origin
    _stand_for_script(path, name, pickles.load())
    return function, args, _whole
