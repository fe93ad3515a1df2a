"""Loading users' own modules, and telling when their code has changed."""

import importlib
import inspect
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from lightprobe.core.errors import UserError
from lightprobe.core.storage import file_digest, value_digest

_LOADED: dict[Path, str] = {}


def load_plugins(plugins: Iterable[str]) -> None:
    """Import each module or file. One in the working folder runs again if it has been edited."""
    for plugin in plugins:
        path = Path(plugin if plugin.endswith(".py") else f"{plugin.replace('.', '/')}.py")
        if path.expanduser().is_file():
            _run_file(path.expanduser().resolve())
            continue
        try:
            importlib.import_module(plugin)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            raise UserError(f"plugins: cannot import {plugin}: {error}.") from None


def code_digest(target: Any) -> str:
    """Of the file that defines a class or function. Code that cannot be read matches nothing."""
    file = getattr(inspect.getmodule(target), "__file__", None)
    if file and Path(file).is_file():
        return file_digest(Path(file))
    try:
        return value_digest(inspect.getsource(target))
    except (OSError, TypeError):
        return uuid.uuid4().hex


def _run_file(path: Path) -> None:
    if _LOADED.get(path) == (digest := file_digest(path)):
        return
    name = f"lightprobe_plugin_{value_digest(str(path))[:8]}"
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    # Not through importlib, whose bytecode cache misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    _LOADED[path] = digest
