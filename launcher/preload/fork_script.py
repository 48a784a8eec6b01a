"""Reads the script and its own modules, without running them, for what they import and which variables they set.

It may miss or misplace either, which costs speed or gives an error: fork_variables.py checks what really happens.
"""

from __future__ import annotations

import _ast
import io
import os
import sys

from fork_plan import Assignment, Import, Outline, parents_of
from fork_watch import STANDARD_LIBRARY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

MOST_FILES = 2000
FUNCTIONS = (_ast.FunctionDef, _ast.AsyncFunctionDef)
CONDITIONAL_EXPRESSIONS = (_ast.BoolOp, _ast.IfExp, _ast.Lambda, _ast.comprehension)


def children(node: Any) -> Iterator[Any]:
    for field in node._fields:
        value = getattr(node, field, None)
        yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, _ast.AST))


def descendants(node: Any) -> list[Any]:
    found = [node]
    for each in found:
        found.extend(children(each))
    return found


def last_name(node: Any) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def text_of(node: Any) -> str | None:
    if type(node).__name__ == "Index":  # Python 3.8
        node = node.value
    return node.value if isinstance(node, _ast.Constant) and isinstance(node.value, str) else None


def parse(source: str | bytes) -> list[Any]:
    """Python will give the warnings and errors when it reads the source itself."""
    stream, sys.stderr = sys.stderr, io.StringIO()
    try:
        tree: Any = compile(source, "<preload>", "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        return list(tree.body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    finally:
        sys.stderr = stream


def locate(name: str, is_own: bool = False) -> tuple[str, str | None, list[str]]:
    """A top-level module's kind, as in Import, its file and its folders."""
    if name in sys.builtin_module_names:
        return "standard", None, []
    spec = next(
        filter(None, (each.find_spec(name, None) for each in sys.meta_path if hasattr(each, "find_spec"))), None
    )
    if spec is None:
        return "missing", None, []
    folders = list(spec.submodule_search_locations or [])
    place = str(spec.origin or next(iter(folders), ""))
    if "-packages/" in place:
        return "own" if is_own else "installed", spec.origin, folders
    return "standard" if place == "frozen" or place.startswith(STANDARD_LIBRARY) else "own", spec.origin, folders


def edits_in(node: Any) -> Iterator[tuple[str | None, str, str | None]]:
    """The variable, the verb as in Assignment, and the value, for each edit of the environment that a node is."""
    if isinstance(node, _ast.Subscript) and last_name(node.value) == "environ" and not isinstance(node.ctx, _ast.Load):
        yield text_of(node.slice), "unset" if isinstance(node.ctx, _ast.Del) else "set", None
    if not isinstance(node, _ast.Call):
        return
    method, (first, second) = last_name(node.func), [*node.args, None, None][:2]
    if method in ("putenv", "unsetenv"):
        yield text_of(first), "set", None
    elif last_name(getattr(node.func, "value", None)) != "environ":
        return
    elif method in ("setdefault", "pop"):
        yield text_of(first), "unset" if method == "pop" else "default", text_of(second)
    elif method == "update":
        if isinstance(first, _ast.Dict):
            yield from ((text_of(key), "set", text_of(first.values[at])) for at, key in enumerate(first.keys))
        yield from ((keyword.arg, "set", text_of(keyword.value)) for keyword in node.keywords)


class Source:
    """The script, or one of its own modules."""

    def __init__(self, name: str, package: str, path: str, body: list[Any]) -> None:
        self.name, self.package, self.path, self.body = name, package, path, body
        self.functions: dict[str, tuple[Source, Any]] = {}
        self.modules: dict[str, Source] = {}

    def function_called(self, callee: Any) -> tuple[Source, Any] | None:
        owner = self.modules.get(last_name(callee.value) or "") if isinstance(callee, _ast.Attribute) else self
        return owner.functions.get(last_name(callee) or "") if owner else None


class Reader:
    """Follows the statements in the order in which they run. `is_sure` says that one runs whenever the script does."""

    def __init__(self, listed: list[str], left_out: list[str]) -> None:
        self.outline = Outline()
        self.preloaded = {parent for name in listed for parent in parents_of(name)} - {*left_out}
        self.left_out = left_out
        self.places: dict[str, tuple[str, str | None, list[str]]] = {}
        self.sources: dict[str, Source] = {}
        self.most_files = MOST_FILES
        self.entered: set[tuple[int, bool]] = set()
        self.definitions: list[tuple[Source, Any]] = []

    def place_of(self, name: str) -> tuple[str, str | None, list[str]]:
        parent, _, last = name.rpartition(".")
        if name not in self.places and not parent:
            self.places[name] = locate(name)
        elif name not in self.places:
            kind, _, folders = self.place_of(parent)
            stems = [os.path.join(folder, last) for folder in folders]
            files = (stem + end for stem in stems for end in ("/__init__.py", ".py"))
            self.places[name] = kind, next(filter(os.path.isfile, files), None), list(filter(os.path.isdir, stems))
        return self.places[name]

    def read_file(self, name: str, package: str, path: str | None) -> Source | None:
        # Reading a pipe would take the script away from Python.
        if name not in self.sources and path and os.path.isfile(path) and len(self.sources) < self.most_files:
            try:
                with open(path, "rb") as file:
                    self.sources[name] = Source(name, package, path, parse(file.read()))
            except OSError:
                return None
        return self.sources.get(name)

    def enter(self, source: Source, body: list[Any], is_sure: bool) -> None:
        if not {(id(body), True), (id(body), is_sure)} & self.entered:
            self.entered.add((id(body), is_sure))
            self.follow(source, body, is_sure)

    def load(self, module: str, names: list[str], is_sure: bool) -> None:
        kind = self.place_of(module)[0]
        if kind != "own":
            self.outline.events.append(Import(module, names, kind, is_sure))
            if parents_of(module)[0] not in self.left_out:
                return
            # Each worker will run it, and it may set variables for the modules that are preloaded.
            is_sure = False
        for name in (*parents_of(module), *(f"{module}.{each}" for each in names)):
            _, path, folders = self.place_of(name)
            if name in self.preloaded and parents_of(name)[0] not in self.left_out:
                self.outline.events.append(Import(name, [], kind, is_sure))
            elif str(path).endswith(".py"):
                source = self.read_file(name, name if folders else name.rpartition(".")[0], path)
                if source:
                    self.enter(source, source.body, is_sure)

    def follow_import(self, source: Source, node: Any, is_sure: bool) -> None:
        module = getattr(node, "module", None) or ""
        if getattr(node, "level", 0):
            module = ".".join(filter(None, [source.package.rsplit(".", node.level - 1)[0], module]))
        if module:
            self.load(module, [each.name for each in node.names if each.name != "*"], is_sure)
        for each in node.names:
            if isinstance(node, _ast.Import):
                self.load(each.name, [], is_sure)
            if own := self.sources.get(f"{module}.{each.name}" if module else each.name):
                source.modules[each.asname or each.name.rpartition(".")[2]] = own
            if module in self.sources and each.name in self.sources[module].functions:
                source.functions[each.asname or each.name] = self.sources[module].functions[each.name]

    def follow_simple(self, source: Source, statement: Any, is_sure: bool) -> None:
        nodes = descendants(statement)
        is_sure &= not any(isinstance(node, CONDITIONAL_EXPRESSIONS) for node in nodes)
        for node in nodes:
            self.outline.words.add(last_name(node) or "")
            for name, verb, value in edits_in(node):
                if isinstance(statement, _ast.Assign) and node in statement.targets:
                    value = text_of(statement.value)
                is_known = is_sure and (value is not None or verb == "unset")
                if name:
                    place = f"{os.path.basename(source.path)} (line {node.lineno})"
                    self.outline.events.append(Assignment(name, verb, value, is_known, place))
            if isinstance(node, _ast.Call) and (called := source.function_called(node.func)):
                self.enter(called[0], called[1].body, is_sure)

    def follow_if(self, source: Source, node: Any, is_sure: bool) -> None:
        test = node.test
        if last_name(test) == "TYPE_CHECKING":
            return self.follow(source, node.orelse, is_sure)
        is_equality = isinstance(test, _ast.Compare) and isinstance(test.ops[0], _ast.Eq)
        if is_equality and last_name(test.left) == "__name__" and text_of(test.comparators[0]) == "__main__":
            return self.follow(source, node.body if source.name == "__main__" else node.orelse, is_sure)
        self.follow(source, list(children(node)), False)

    def follow_try(self, source: Source, node: Any, is_sure: bool) -> None:
        goes_on = is_sure
        for each in node.body + node.orelse:
            for single in [_ast.Import([name]) for name in each.names] if isinstance(each, _ast.Import) else [each]:
                count = len(self.outline.events)
                self.follow(source, [single], goes_on)
                if isinstance(single, (_ast.Import, _ast.ImportFrom)):
                    goes_on &= all(getattr(one, "kind", "") != "missing" for one in self.outline.events[count:][:1])
        self.follow(source, node.handlers, False)
        self.follow(source, node.finalbody, is_sure)

    def follow(self, source: Source, body: list[Any], is_sure: bool) -> None:
        for node in body:
            if isinstance(node, (_ast.Import, _ast.ImportFrom)):
                self.follow_import(source, node, is_sure)
            elif isinstance(node, FUNCTIONS):
                source.functions[node.name] = source, node
                self.definitions.append((source, node))
            elif isinstance(node, _ast.If):
                self.follow_if(source, node, is_sure)
                is_sure &= not any(isinstance(each, _ast.Return) for each in descendants(node))
            elif isinstance(node, _ast.Try):
                self.follow_try(source, node, is_sure)
            elif isinstance(node, _ast.ClassDef):
                methods = Source(source.name, source.package, source.path, [])
                self.follow(methods, list(children(node)), is_sure)
            elif isinstance(node, _ast.expr) or not (hasattr(node, "body") or hasattr(node, "cases")):
                self.follow_simple(source, node, is_sure)
            else:
                self.follow(source, list(children(node)), is_sure and isinstance(node, _ast.With))

    def read_main(self, program: str) -> Source | None:
        if sys.argv[0] not in ("-c", "-m"):
            return self.read_file("__main__", "", program + "/__main__.py" if os.path.isdir(program) else program)
        if program.startswith("-"):  # as in -umtrain
            program = program.lstrip("-bBdOPqRsuv")[1:]
        if sys.argv[0] == "-c":
            return Source("__main__", "", "-c", parse(program))
        package = program.partition(".")[0]
        if self.place_of(package)[0] == "installed":
            self.places[package] = locate(package, is_own=True)
        if self.place_of(program)[2]:
            program += ".__main__"
        if parent := program.rpartition(".")[0]:
            self.load(parent, [], True)
        return self.read_file("__main__", parent, self.place_of(program)[1])


def read_script(program: str, listed: list[str], left_out: list[str]) -> Outline:
    """`program` is the script, module or code on Python's command line. Preloaded modules are not read."""
    reader = Reader(listed, left_out)
    try:
        if main := reader.read_main(program):
            reader.enter(main, main.body, True)
        reader.outline.in_order = len(reader.outline.events)
        reader.most_files = 0
        # The list grows meanwhile.
        for source, function in reader.definitions:
            reader.enter(source, function.body, False)
    except RecursionError:
        pass  # What it has found so far is still true.
    return reader.outline
