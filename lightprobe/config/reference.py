"""The config reference: python -m lightprobe.config.reference > docs/config.md"""

import json
from collections.abc import Iterable
from typing import Any

from lightprobe.config.parsing import describe_type
from lightprobe.config.registry import SOLVERS, TASKS, solver_of
from lightprobe.config.schema import DEFAULTS, FIELDS, PAPER_PROTOCOL, SECTIONS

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

This page is made from the schema by `python -m lightprobe.config.reference`.
"""


def reference_page() -> str:
    lines = [INTRODUCTION.rstrip()]
    lines += ["", "## Tasks", "", "| `task` | Probes for | Its own keys | Controls |"]
    lines.append("| --- | --- | --- | --- |")
    tasks = {name: task for name, task in TASKS.items() if task.code is None}
    for name, task in tasks.items():
        keys = _names(key for key in FIELDS if key in task.keys)
        lines.append(f"| `{name}` | {task.description} | {keys} | {_names(task.controls)} |")
    for section in ("", *SECTIONS):
        lines += ["", f"## {section or 'Top level'}", "", "| Key | Takes | Default | Meaning |"]
        lines.append("| --- | --- | --- | --- |")
        # The section's own keys come first, and then those of its pieces.
        for name, field in sorted(FIELDS.items(), key=lambda item: bool(item[1].read_by)):
            if name.rpartition(".")[0] == section:
                kind = describe_type(field.type).removesuffix(", such as [a, b]")
                lines.append(f"| `{name}` | {kind} | {_code(DEFAULTS[name])} | {field.doc} |")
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


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _code(value: Any) -> str:
    return f"`{json.dumps(value)}`"


def _settings(values: Any) -> str:
    return ", ".join(f"`{name}` to {_code(value)}" for name, value in values.items())


if __name__ == "__main__":
    print(reference_page(), end="")
