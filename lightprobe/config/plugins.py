"""Loading users' own modules, and the digest by which a cell knows their code.

A plugin's code is its file and every module of the user's that it imports. The digest must stand
for the code that really runs. So `load_plugins` imports an edited plugin anew, and `check_imports`
is asked before anything is stored, since a function may import a module long after the digest.
"""

import ast
import importlib
import importlib.util
import inspect
import py_compile
import sys
import time
import traceback
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from lightprobe_core.errors import UserError
from lightprobe_core.storage import file_digest, value_digest

PREFIX = "lightprobe_plugin_"
"""Of the module name of a plugin that is given as a file."""
# These are no part of a plugin, even where they are installed from a checkout.
LIBRARIES = {"lightprobe", "lightprobe_core", "backbones", "datamodules", "probes"}
LIBRARIES |= {"torch", "lightning", "transformers", "__main__", *sys.stdlib_module_names}
INSTALL_FOLDERS = {"site-packages", "dist-packages"}


class _Snapshot(NamedTuple):
    """A module's file, as it was at one moment."""

    name: str
    path: Path
    digest: str | None
    module: ModuleType | None
    """None if it was not imported yet."""

    def is_edited(self) -> bool:
        return _digest(self.path) != self.digest


_STARTED = time.time_ns()
_LOADED: dict[Path, list[_Snapshot]] = {}
"""By plugin, its code when it last ran."""
_DIGESTED: dict[str, list[_Snapshot]] = {}
"""By `code_digest`, the imports that went into it."""


def load_plugins(plugins: Iterable[str]) -> None:
    """Import each module or file. It runs again if it, or a module that it imports, was edited."""
    for plugin in plugins:
        path = Path(plugin if plugin.endswith(".py") else f"{plugin.replace('.', '/')}.py")
        if path.expanduser().is_file():
            path = path.expanduser().resolve()
            _load(f"{PREFIX}{value_digest(str(path))[:8]}", path)
            continue
        try:
            if file := _module_file(plugin):
                _load(plugin, file)
            importlib.import_module(plugin)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            raise UserError(f"plugins: cannot import {plugin}: {error}.") from None


def code_digest(target: Any) -> str:
    """Of the files that define and register a class or function, and of what they import.

    Code that cannot be read matches nothing, nor does a module that was edited after its import.
    """
    if isinstance(target, partial):
        parts = {"": target.func} | {str(n): arg for n, arg in enumerate(target.args)}
        parts |= target.keywords
        codes = {name: code_digest(part) for name, part in parts.items() if callable(part)}
        spelt = {name: getattr(part, "__qualname__", repr(part)) for name, part in parts.items()}
        digest = value_digest([codes, spelt])
        _DIGESTED[digest] = _DIGESTED.get(codes[""], [])
        return digest
    module = inspect.getmodule(target)
    file = getattr(module, "__file__", None)
    if not (module and file and Path(file).is_file()):
        try:
            return value_digest(inspect.getsource(target))
        except (OSError, TypeError):
            return uuid.uuid4().hex
    roots = {Path(file).resolve(): module.__package__ or ""} | dict.fromkeys(_running_plugin(), "")
    imports = [seen for root in roots for seen in _snapshots(_user_imports(root, roots[root]))]
    imported = [*roots, *(seen.path for seen in imports if seen.module)]
    if any(_is_newer_than_bytecode(path, since=_STARTED) for path in imported):
        return uuid.uuid4().hex
    digests = sorted(file_digest(path) for path in {*roots, *(seen.path for seen in imports)})
    digest = digests[0] if len(digests) == 1 else value_digest(digests)
    _DIGESTED[digest] = imports
    return digest


def check_imports(code: str | None) -> None:
    """Refuse a plugin that may since have imported other code than its digest stands for."""
    for seen in _DIGESTED.get(code or "", ()):
        is_in_memory = seen.module and sys.modules.get(seen.name) is seen.module
        if not is_in_memory and seen.is_edited():
            raise UserError(f"A plugin has changed since this study began: {seen.path}.")


def _load(name: str, path: Path) -> None:
    earlier = _LOADED.get(path, [])
    if earlier and earlier[0].name in sys.modules and not any(map(_Snapshot.is_edited, earlier)):
        return
    importlib.invalidate_caches()
    is_file = name.startswith(PREFIX)
    files = {name: path} | _user_imports(path, "" if is_file else _package_of(name, path))
    _forget_edited(files)
    for file in files.values():
        if _is_newer_than_bytecode(file):
            _recompile(file)
    _LOADED[path] = _snapshots(files)  # Even if it fails, some of these stay imported.
    if not is_file:
        importlib.import_module(name)
        return
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        # From the source, so that no bytecode is left beside the user's file.
        exec(spec.loader.source_to_code(path.read_bytes(), path), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _LOADED[path] += _snapshots(_user_imports(path))  # It may have widened `sys.path`.


def _forget_edited(wanted: Mapping[str, Path]) -> None:
    """All of a plugin's modules go if one must, since the others hold what they took from it."""
    edited = [path for path, code in _LOADED.items() if any(map(_Snapshot.is_edited, code))]
    names = [seen.name for path in edited for seen in _LOADED.pop(path)]
    known = {seen.name for code in _LOADED.values() for seen in code}
    others = [file for name, file in wanted.items() if name in sys.modules and name not in known]
    if any(file.stat().st_mtime_ns > _STARTED for file in others):
        names += wanted  # Something else imported it, perhaps before the edit.
    packages = {name.partition(".")[0] for name in names} - LIBRARIES
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def _running_plugin() -> list[Path]:
    """The file under `plugins` that is itself registering something, if one is."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        name = frame.f_globals.get("__name__", "")
        if not name.startswith("lightprobe."):
            return [Path(frame.f_globals["__file__"])] if name.startswith(PREFIX) else []
    return []


def _snapshots(files: Mapping[str, Path]) -> list[_Snapshot]:
    return [
        _Snapshot(name, path, _digest(path), sys.modules.get(name)) for name, path in files.items()
    ]


def _digest(path: Path) -> str | None:
    try:
        return file_digest(path)
    except OSError:
        return None


def _is_newer_than_bytecode(path: Path, since: int = 0) -> bool:
    """Whether it was edited after its last import, which would have written the bytecode anew."""
    try:
        imported = Path(importlib.util.cache_from_source(str(path))).stat().st_mtime_ns
        # A date in the future is from an archive or another host's clock, and marks no edit.
        return max(imported, since) < path.stat().st_mtime_ns <= time.time_ns()
    except OSError:
        return False


def _recompile(path: Path) -> None:
    """An import would miss an edit that keeps a file's size and falls within one second."""
    try:
        with suppress(OSError):
            py_compile.compile(str(path), doraise=True)
    except py_compile.PyCompileError as error:
        raise error.exc_value from None


def _user_imports(path: Path, package: str = "") -> dict[str, Path]:
    """By name, each module that this file of `package` imports, directly or through another.

    None is run. An installed library is left out, unless the file is part of it.
    """
    home, found, waiting = package.partition(".")[0], dict[str, Path](), [(path, package)]
    while waiting:
        for name in _imported_names(*waiting.pop()):
            top = name.partition(".")[0]
            if name in found or top in LIBRARIES or not (file := _module_file(name)):
                continue
            if top == home or INSTALL_FOLDERS.isdisjoint(file.parts):
                found[name] = file
                waiting.append((file, _package_of(name, file)))
    return found


def _package_of(name: str, file: Path) -> str:
    return name if file.name == "__init__.py" else name.rpartition(".")[0]


def _module_file(name: str) -> Path | None:
    """The source of a module. `find_spec` alone would import the packages above it."""
    top, *below = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    files = [Path(spec.origin)] if spec and spec.origin and not below else []
    for folder in (spec.submodule_search_locations or ()) if spec and below else ():
        inside = Path(folder, *below)
        files += [inside / "__init__.py", inside.with_suffix(".py")]
    return next((file.resolve() for file in files if file.suffix == ".py" and file.is_file()), None)


def _imported_names(path: Path, package: str) -> Iterator[str]:
    """Inside functions too. Some are not modules, such as `a.b` for `from a import b`."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # Importing it will say what is wrong.
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{alias.name}" for alias in node.names]
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[:size]) for size in range(1, len(parts) + 1))
