"""Which of a user's own modules a file imports, found without running any of them."""

import ast
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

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
