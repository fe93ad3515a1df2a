"""Loading users' own modules, and telling when their code has changed."""

import ast
import importlib
import importlib.util
import inspect
import sys
import time
import traceback
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from lightprobe_core.errors import UserError
from lightprobe_core.storage import file_digest, value_digest

# These are no part of a plugin, even where they are installed from a checkout.
LIBRARIES = {"lightprobe", "backbones", "datamodules", "probes"}
LIBRARIES |= {"torch", "lightning", "transformers", "__main__", *sys.stdlib_module_names}
INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def own_imports(path: Path, package: str = "") -> dict[str, Path]:
    """By name, each module that this file of `package` imports, directly or through another.

    An installed library is left out, unless the file is part of it.
    """
    home, found, waiting = package.partition(".")[0], dict[str, Path](), [(path, package)]
    while waiting:
        for name in _imported_names(*waiting.pop()):
            top = name.partition(".")[0]
            if name in found or top in LIBRARIES or not (file := module_file(name)):
                continue
            if top == home or INSTALL_FOLDERS.isdisjoint(file.parts):
                found[name] = file
                waiting.append((file, package_of(name, file)))
    return found


def package_of(name: str, file: Path) -> str:
    return name if file.name == "__init__.py" else name.rpartition(".")[0]


def module_file(name: str) -> Path | None:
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
    nodes: Sequence[ast.AST] = ()
    with suppress(OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    for node in nodes:
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{alias.name}" for alias in node.names]
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[:size]) for size in range(1, len(parts) + 1))


PREFIX = "lightprobe_plugin_"


class _Import(NamedTuple):
    name: str
    path: Path
    digest: str | None
    module: ModuleType | None
    """None if only a function imports it, and has not yet."""


_STARTED = time.time_ns()
_LOADED: dict[Path, tuple[str | None, list[_Import]]] = {}
"""By plugin, its digest and its imports when it ran."""
_IMPORTS_OF: dict[str, list[_Import]] = {}
"""By `code_digest`."""


def load_plugins(plugins: Iterable[str]) -> None:
    """Import each module or file. It runs again if it, or a module that it imports, was edited."""
    for plugin in plugins:
        path = Path(plugin if plugin.endswith(".py") else f"{plugin.replace('.', '/')}.py")
        if path.expanduser().is_file():
            _load(path.expanduser().resolve())
            continue
        try:
            if file := module_file(plugin):
                _load(file, plugin)
            importlib.import_module(plugin)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            raise UserError(f"plugins: cannot import {plugin}: {error}.") from None


def code_digest(target: Any) -> str:
    """Of the files that define and register a class or function, and their `own_imports`.

    Code that cannot be read matches nothing, nor does a module that was edited after its import.
    """
    if isinstance(target, partial):
        given = {"": target.func} | {str(n): x for n, x in enumerate(target.args)} | target.keywords
        codes = {key: code_digest(x) for key, x in given.items() if callable(x)}
        spelt = {key: getattr(x, "__qualname__", repr(x)) for key, x in given.items()}
        _IMPORTS_OF[digest := value_digest([codes, spelt])] = _IMPORTS_OF.get(codes[""], [])
        return digest
    module = inspect.getmodule(target)
    file = getattr(module, "__file__", None)
    if not (module and file and Path(file).is_file()):
        try:
            return value_digest(inspect.getsource(target))
        except (OSError, TypeError):
            return uuid.uuid4().hex
    roots = {Path(file).resolve(): module.__package__ or ""} | dict.fromkeys(_running_plugin(), "")
    names = {k: x for root, package in roots.items() for k, x in own_imports(root, package).items()}
    imports = _as_now(names)
    if any(map(_has_older_bytecode, [*roots, *(own.path for own in imports if own.module)])):
        return uuid.uuid4().hex
    digests = sorted(file_digest(path) for path in {*roots, *names.values()})
    digest = digests[0] if len(digests) == 1 else value_digest(digests)
    _IMPORTS_OF[digest] = imports
    return digest


def check_imports(code: str | None) -> None:
    """Refuse a plugin that may since have imported other code than its digest stands for."""
    for name, path, digest, module in _IMPORTS_OF.get(code or "", ()):
        if (module is None or sys.modules.get(name) is not module) and _digest(path) != digest:
            raise UserError(f"A plugin has changed since this study began: {path}.")


def _load(path: Path, name: str | None = None) -> None:
    """Without a `name`, the file runs as a module that nothing else can import."""
    digest, (was, imports) = file_digest(path), _LOADED.get(path, (None, []))
    if digest == was and not _any_edited(imports):
        return
    importlib.invalidate_caches()
    modules = own_imports(path, package_of(name, path) if name else "")
    modules |= {name: path} if name else {}
    _forget_edited(modules)
    for file in (path, *modules.values()):
        _drop_older_bytecode(file)
    _LOADED[path] = None, (imports := _as_now(modules))  # Even if it fails, these stay imported.
    if name:
        importlib.import_module(name)
    else:
        own = f"{PREFIX}{value_digest(str(path))[:8]}"
        sys.modules[own] = module = ModuleType(own)
        module.__file__ = str(path)
        # Not through importlib, whose bytecode cache misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        imports += _as_now(own_imports(path))  # It may have widened `sys.path`.
    _LOADED[path] = digest, imports


def _as_now(modules: Mapping[str, Path]) -> list[_Import]:
    return [_Import(name, x, _digest(x), sys.modules.get(name)) for name, x in modules.items()]


def _any_edited(imports: Iterable[_Import]) -> bool:
    return any(_digest(own.path) != own.digest for own in imports)


def _forget_edited(wanted: Mapping[str, Path]) -> None:
    """All of a plugin's imports go if one must, since the others hold what they took from it."""
    plugins = [path for path, (_, imports) in _LOADED.items() if _any_edited(imports)]
    names = [own.name for path in plugins for own in _LOADED.pop(path)[1]]
    known = {own.name for _, imports in _LOADED.values() for own in imports}
    others = [file for name, file in wanted.items() if name in sys.modules and name not in known]
    if any(file.stat().st_mtime_ns > _STARTED for file in others):
        names += wanted  # Something else imported it, perhaps before the edit.
    packages = {name.partition(".")[0] for name in names} - LIBRARIES
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def _running_plugin() -> list[Path]:
    """The file under `plugins` that is itself registering something, if one is."""
    frames = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next((x for x in frames if not x.get("__name__", "").startswith("lightprobe.")), {})
    return [Path(caller["__file__"])] if caller.get("__name__", "").startswith(PREFIX) else []


def _has_older_bytecode(path: Path, since: int = _STARTED) -> bool:
    """Whether it was edited after its last import, which would have written the bytecode anew."""
    try:
        imported = Path(cache_from_source(str(path))).stat().st_mtime_ns
        # A date in the future is from an archive or another host's clock, and marks no edit.
        return max(imported, since) < path.stat().st_mtime_ns <= time.time_ns()
    except OSError:
        return False


def _drop_older_bytecode(path: Path) -> None:
    if _has_older_bytecode(path, since=0):
        with suppress(OSError):
            Path(cache_from_source(str(path))).unlink()


def _digest(path: Path) -> str | None:
    try:
        return file_digest(path)
    except OSError:
        return None
