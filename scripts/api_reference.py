"""The API reference: python scripts/api_reference.py > docs/api.md

It reads the source and imports nothing, so the page is the same under every version of Python.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("lightprobe", "backbones", "datamodules", "probes")
RETURNED = {
    "Finished": "lightprobe.api",
    "SavedProbe": "lightprobe.inference.saved_probe",
    "Watch": "lightprobe.inference.watch",
}
"""Classes that users are given and never import, with their modules."""
IN_FULL = (*RETURNED, "Result", "Fit", "Evidence", "Eraser")
"""These list every documented method, inherited or not. Other classes list only their other
constructors, and what a subclass must define."""
NEVER_BUILT = (*RETURNED, "Result", "Fit", "Evidence", "Lexicon", "Eraser")
"""Users do not call these constructors, which are left out."""
LEFT_OUT = {
    "Result": ("id", "is_training_file", "other_baselines", "units", "from_json", "copy"),
    "Outcome": ("states", "held_out", "scored"),
    "Lexicon": ("load", "texts"),
    "LoadedBackbone": ("like",),
    "ProbeBank": ("skips_negative_labels", "fold"),
    "BinaryProbe": ("thresholds",),
    "ClassifierProbe": ("thresholds",),
}
"""Members that only lightprobe itself has a use for, or that another page describes."""
WIDTH = 88
INTRODUCTION = """\
# API reference

This page lists the public names of each package, which you import as in `from probes import dibs`.
[Python](python.md) shows them at work. The shape of a tensor is written as [texts, classes].
A [cell](studies.md#grids-cells-and-banks) is one setting of a study. A *bank* is a set of probes
that train together, and each of those is a *member*.

It is made from the docstrings by `python scripts/api_reference.py`."""

Definition = ast.FunctionDef | ast.ClassDef


def api_page() -> str:
    blocks = [INTRODUCTION]
    for package in PACKAGES:
        stub = ast.parse((ROOT / package / "__init__.pyi").read_text("utf-8"))
        blocks += [f"## {package}", _docstring(_module(package)).splitlines()[0]]
        lines = [line for line in stub.body if isinstance(line, ast.ImportFrom)]
        for line in sorted(lines, key=lambda line: line.names[0].name[0].isupper()):
            blocks += _entry(resolve_name(f".{line.module}", package), line.names[0].name)
        if package == "lightprobe":
            blocks += ["## What lightprobe returns"]
            blocks += [block for name, module in RETURNED.items() for block in _entry(module, name)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _entry(module: str, name: str) -> list[str]:
    found = _find(module, name)
    assert found, f"{module} does not define {name}"
    module, node = found
    assert _docstring(node), f"{name} has no docstring"
    if isinstance(node, ast.FunctionDef):
        return [f"### `{name}`", _code(name + _signature(node)), _prose(node)]
    lineage = list(_lineage(module, node))
    arguments = None if name in NEVER_BUILT else _constructor(lineage)
    members: dict[str, str] = {}
    for owner in lineage if name in IN_FULL else [node]:
        for member, line in _members(owner, name in IN_FULL):
            members.setdefault(member, line)
    return [
        f"### `{name}`",
        _code(f"{name}({arguments})") if arguments else "",
        _prose(node),
        "\n".join(line for key, line in members.items() if key not in LEFT_OUT.get(name, ())),
    ]


def _members(owner: ast.ClassDef, in_full: bool) -> Iterator[tuple[str, str]]:
    """Each documented field and method, as its name and an item of a list."""
    for node, following in pairwise([*owner.body, None]):
        if isinstance(node, ast.AnnAssign | ast.Assign) and isinstance(following, ast.Expr):
            name = _name(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            shown, text = name, ast.literal_eval(following.value)
        elif isinstance(node, ast.FunctionDef):
            marks = {*map(_name, node.decorator_list)}
            if not (in_full or marks & {"abstractmethod", "classmethod"}):
                continue
            name, text = node.name, _docstring(node)
            shown = name if marks & {"property", "cached_property"} else name + _signature(node)
            text += " A subclass defines it." if "abstractmethod" in marks else ""
        else:
            continue
        if text and not name.startswith("_"):
            yield name, f"- `{shown}`: {' '.join(text.split())}"


def _constructor(lineage: list[ast.ClassDef]) -> str | None:
    for owner in lineage:
        for node in owner.body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                return _arguments(node)
    if {*map(_name, lineage[0].decorator_list + lineage[0].bases)} & {"dataclass", "NamedTuple"}:
        fields = {
            _name(node.target): node.value
            for owner in reversed(lineage)
            for node in owner.body
            if isinstance(node, ast.AnnAssign)
            and _name(node.annotation) != "ClassVar"
            and (owner is lineage[0] or owner.decorator_list)
        }
        return ", ".join(name + _default(value) for name, value in fields.items())
    return None


def _default(value: ast.expr | None) -> str:
    if value is None:
        return ""
    return "=..." if isinstance(value, ast.Call | ast.Name) else f"={ast.unparse(value)}"


def _signature(node: ast.FunctionDef) -> str:
    returns = ast.unparse(node.returns).strip("'") if node.returns else "None"
    return f"({_arguments(node)})" + ("" if returns in ("None", "Any") else f" -> {returns}")


def _arguments(node: ast.FunctionDef) -> str:
    """Without annotations, many of which are names that mean nothing outside their module."""
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))


def _prose(node: Definition) -> str:
    """A docstring as Markdown, with any `Args:` as a list."""
    text, _, arguments = _docstring(node).partition("\nArgs:\n")
    items = re.split(r"\n(?=\S)", textwrap.dedent(arguments)) if arguments else []
    listed = [re.sub(r"^(\w+):", r"- `\1`:", " ".join(item.split())) for item in items]
    text = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text)
    return "\n".join([text, *listed])


def _code(signature: str) -> str:
    call, arrow, returns = signature.partition(" -> ")
    lines = textwrap.fill(call, WIDTH, subsequent_indent="    ")
    return f"```py\n{lines}{arrow}{returns}\n```"


def _lineage(module: str, node: ast.ClassDef) -> Iterator[ast.ClassDef]:
    """A class, and then those of its ancestors that this project defines."""
    yield node
    for base in node.bases:
        if (found := _find(module, _name(base))) and isinstance(found[1], ast.ClassDef):
            yield from _lineage(found[0], found[1])


def _find(module: str, name: str) -> tuple[str, Definition] | None:
    """Follows imports to the module that defines a name, if it is one of this project's."""
    for node in reversed(_module(module).body):  # A function follows its overloads.
        if isinstance(node, Definition) and node.name == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return _find(node.module or "", name)
    return None


@cache
def _module(name: str) -> ast.Module:
    path = ROOT / name.replace(".", "/")
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(path.read_text("utf-8") if path.exists() else "")


def _name(node: ast.expr) -> str:
    """Without any arguments or subscript, as `dataclass` for `dataclass(frozen=True)`."""
    return re.split(r"[(\[]", ast.unparse(node))[0]


def _docstring(node: ast.Module | Definition) -> str:
    return ast.get_docstring(node) or ""


if __name__ == "__main__":
    print(api_page(), end="")
