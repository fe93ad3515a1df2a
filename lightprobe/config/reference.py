"""The config reference: python -m lightprobe.config.reference > docs/config.md"""

import json
from collections.abc import Iterable
from typing import Any

from lightprobe.config.parsing import describe_type
from lightprobe.config.registry import SOLVERS, TASKS, pieces_chosen_by, solver_of
from lightprobe.config.schema import FIELDS, PAPER_PROTOCOL, SECTIONS

INTRODUCTION = """\
# Config reference

This page lists every key of a *config*, which is a YAML file or the name of a shipped one.
Any key can be overridden after it, as `key=value` or `--key=value`:

```
lightprobe train --config pos_lstm backbone.layer=1 "scores=[dibs]"
```

Later layers win: the defaults below, the protocol's, the task's, the solver's, the file, then the
overrides.

- Paths are relative to the working folder.
- `${backbone.name}` and `${oc.env:HOME}` are interpolated, as in OmegaConf.
- A misspelt key is refused, and so is a value that the task, backbone or probe would ignore.
  The column "Only with" names the tasks or other pieces that read a key.

This page is made from the schema by `python -m lightprobe.config.reference`.
"""


def reference_page() -> str:
    lines = [INTRODUCTION.rstrip()]
    tasks = {name: task for name, task in TASKS.items() if task.code is None}
    lines += _table("Tasks", "`task`", "Probes for", "Needs", "Controls")
    for name, task in tasks.items():
        required = _names(f"data.{key}" for key in task.required)
        lines.append(_row(f"`{name}`", task.description, required, _names(task.controls)))
    for section in ("", *SECTIONS):
        lines += _table(section or "Top level", "Key", "Takes", "Default", "Meaning", "Only with")
        for name, key in FIELDS.items():
            if name.rpartition(".")[0] == section:
                kind = describe_type(key.type).removesuffix(", such as [a, b]")
                lines.append(_row(f"`{name}`", kind, _code(key.default), key.doc, _readers(name)))
    lines += ["", "## Defaults that depend on other keys", ""]
    lines.append(f"- `protocol: paper` sets {_settings(PAPER_PROTOCOL)}.")
    groups: dict[str, list[str]] = {}
    for name, task in tasks.items():
        if task.defaults:
            groups.setdefault(_settings(task.defaults), []).append(f"`{name}`")
    lines += [
        f"- With {', '.join(names)}, the task sets {settings}."
        for settings, names in groups.items()
    ]
    lines.append(
        '- Under `protocol: sound`, tables and tensors set `probe.solver` to `"auto"`. That is '
        "`exact`, unless a score or key [needs Adam](tables.md#solvers)."
    )
    for name in SOLVERS:
        if defaults := solver_of(name).defaults:
            lines.append(
                f"- `probe.solver: {name}` sets {_settings(defaults)}, where the task reads them. "
                "It also takes `dibs` out of the default `scores`."
            )
    lines.append('- `data.level: word` sets `backbone.pooling` to `"summary"`.')
    return "\n".join(lines) + "\n"


def _table(title: str, *columns: str) -> list[str]:
    return ["", f"## {title}", "", _row(*columns), _row(*("---" for _ in columns))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _readers(name: str) -> str:
    """The built-in pieces that read a key, where not all do."""
    choice = FIELDS[name].read_by
    pieces = pieces_chosen_by(choice) if choice else {}
    built_in = [reader for reader, piece in pieces.items() if piece.code is None]
    readers = [reader for reader in built_in if name in pieces[reader].keys]
    return "" if readers == built_in else _names(readers)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _code(value: Any) -> str:
    return f"`{json.dumps(value)}`"


def _settings(values: Any) -> str:
    return ", ".join(f"`{name}` to {_code(value)}" for name, value in values.items())


if __name__ == "__main__":
    print(reference_page(), end="")
