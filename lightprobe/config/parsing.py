"""From YAML and command-line overrides to dotted keys, and from their text to typed values.

Every scalar stays text until its key's type is known, so that `no` and `007` survive as names.
OmegaConf then converts it. Layers of dotted keys merge as plain dicts do.
"""

import difflib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import make_dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from omegaconf import OmegaConf, ValidationError

from lightprobe.config.data_keys import Files
from lightprobe.config.schema import FIELDS, SECTIONS
from lightprobe_core.errors import UserError, each
from lightprobe_core.lines import read_lines

NULLS = ("", "~", "null", "Null", "NULL", "None")
TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
PROMPT_KEYS = ("data.prompt", "data.system", "ask.prompt")
OPEN_MAPPINGS = ("data.template_kwargs.", "cluster.slurm.")
"""Their keys belong to a template or another library, so no schema gives their types."""
PLAIN_VALUE = r"(?i)true|false|yes|no|on|off|-?(0|[1-9]\d{0,17})(\.(0|\d*[1-9]))?"
MAX_YAML_CHARACTERS = 1_000_000
MAX_YAML_VALUES = 200_000
MAX_YAML_DEPTH = 20

Overrides = Sequence[str] | Mapping[str, Any]


def shipped_configs() -> Path:
    """The checkout's `configs/`, or its copy inside the installed package."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def find_config(name: str | Path) -> Path:
    """A file, or a shipped config by its bare name."""
    path = Path(name).expanduser()
    shipped = {file.stem: file for file in shipped_configs().glob("*.yaml")}
    shipped |= {f"papers/{file.stem}": file for file in shipped_configs().glob("papers/*.yaml")}
    if path.is_file():
        return path
    if found := shipped.get(str(name).removesuffix(".yaml")):
        return found
    raise UserError(
        f"--config: {name} is not a file, nor one of the shipped configs: "
        f"{', '.join(sorted(shipped))}."
    )


def read_config(path: Path) -> dict[str, Any]:
    text = ""
    for _, line in read_lines(path, encoding_option="your editor's settings"):
        text += f"{line}\n"
        if len(text) > MAX_YAML_CHARACTERS:
            raise UserError(f"{path} is longer than {MAX_YAML_CHARACTERS:,} characters.")
    tree = parse_yaml(text, str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold lines of `key: value`.")
    try:
        return dotted(tree)
    except UserError as error:
        raise UserError(*(f"{path}: {mistake}" for mistake in error.args)) from None


def parse_yaml(text: str, origin: str, prefix: str = "") -> Any:
    """Dicts and lists of text, in which only an unquoted null is None.

    `prefix` is the dotted key, with a last dot, of which this is the value.
    """
    values = count()

    def build(node: yaml.Node, depth: int, prefix: str) -> Any:
        where = f"{origin}, line {node.start_mark.line + 1}"
        if depth > MAX_YAML_DEPTH or next(values) > MAX_YAML_VALUES:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _unquoted(node.value, prefix)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1, prefix) for item in node.value]
        mapping: dict[str, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise UserError(f"{where}: a key must be plain text.")
            if name.value in mapping:
                raise UserError(f"{origin}, line {name.start_mark.line + 1}: {name.value} repeats.")
            inner = prefix if name.value == "<<" else f"{prefix}{name.value}."
            mapping[name.value] = build(value, depth + 1, inner)
        merged = mapping.pop("<<") if isinstance(mapping.get("<<"), dict) else {}
        return merged | mapping

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return root and build(root, 0, prefix)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{origin}: not valid YAML: {error}") from None
    except RecursionError:
        raise UserError(
            f"{origin} is over the limit of {MAX_YAML_DEPTH} levels or {MAX_YAML_VALUES:,} values."
        ) from None


def _unquoted(text: str, prefix: str) -> Any:
    """In an open mapping, a plain number or a boolean has its type. 4:00:00 and 007 stay text."""
    if prefix.removeprefix("grid.").startswith(OPEN_MAPPINGS) and re.fullmatch(PLAIN_VALUE, text):
        return yaml.safe_load(text.lower())
    return None if text in NULLS else text


def dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten sections. A grid's axes and SLURM's options become keys of their own."""
    flat: dict[str, Any] = {}
    for name, value in _leaves(tree, prefix):
        if name in flat:
            raise UserError(f"{name} is set twice.")
        flat[name] = value
    return flat


def _leaves(tree: Mapping[str, Any], prefix: str) -> list[tuple[str, Any]]:
    def under(written: str) -> list[tuple[str, Any]]:
        name, value = f"{prefix}{written}", tree[written]
        key = name.removeprefix("grid.")
        if name.startswith("cluster.slurm."):
            return [(name, value)]
        if isinstance(value, Mapping) and key in (*SECTIONS, "grid", "cluster.slurm"):
            return _leaves(value, f"{name}.")
        if key in ("grid", "cluster.slurm") or name in SECTIONS:
            if value is not None:
                raise UserError(f"{name} takes keys of its own, as in {name}.KEY=VALUE.")
            return []
        if key in FIELDS or key in SECTIONS:
            return [(name, value)]
        raise UserError(f"{name} is not a config key. {_suggest(key)}")

    return [leaf for leaves in each(under, tree) for leaf in leaves]


def _suggest(name: str) -> str:
    section, _, last = name.rpartition(".")
    close = [key for key in FIELDS if key.rpartition(".")[2] == last]
    close = close or difflib.get_close_matches(name, [*FIELDS, *SECTIONS], n=1)
    if section in SECTIONS:
        valid = [key.partition(".")[2] for key in FIELDS if key.startswith(f"{section}.")]
    else:
        section, valid = "a config", list(dict.fromkeys(key.split(".")[0] for key in FIELDS))
    guess = f"Did you mean {' or '.join(close)}? " if close else ""
    return f"{guess}The keys of {section} are: {', '.join(valid)}."


def apply_overrides(flat: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Later values win. Setting `grid` replaces it, and setting one of its keys pins that axis."""
    flat = dict(flat)
    pairs = overrides.items() if isinstance(overrides, Mapping) else each(_split, overrides)
    for name, leaves in each(lambda pair: (pair[0], dotted(dict([pair]))), pairs):
        if name == "grid":
            flat = {key: old for key, old in flat.items() if not key.startswith("grid.")}
        for key, new in leaves.items():
            flat.pop(key.removeprefix("grid.") if key.startswith("grid.") else f"grid.{key}", None)
            flat[key] = new
    return flat


def _split(override: str) -> tuple[str, Any]:
    name, equals, text = override.removeprefix("--").partition("=")
    if not equals:
        raise UserError(f"{override!r} is not an override. Write key=value, with no spaces.")
    if not text and name in FIELDS and FIELDS[name].may_be_empty:
        return name, ""  # A shell leaves nothing of key=''.
    if _takes_text(name, text):
        if name in PROMPT_KEYS:  # A shell's quotes keep the backslash of a line break.
            text = re.sub(r"\\([n\\])", lambda found: found[1].replace("n", "\n"), text)
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return name, text[1:-1] if quoted else None if text in NULLS else text
    return name, parse_yaml(text, name, f"{name}.")


def _takes_text(name: str, text: str) -> bool:
    """Whether an override's value is meant as it is written, and not as YAML."""
    kind = FIELDS[name].type if name in FIELDS else None
    if kind == Files | None:
        return not (text.startswith("{") and text.endswith("}"))
    is_list = text.startswith("[") and text.endswith("]")
    return kind in (str, str | None) or (kind == str | list[str] and not is_list)


def describe_type(kind: Any) -> str:
    if get_origin(kind) is Literal:
        first, *others = get_args(kind)
        return f"one of {', '.join([first, *others])}" if others else first
    if get_origin(kind) in (list, dict):
        return "a list, such as [a, b]" if get_origin(kind) is list else "a mapping"
    return " or ".join(map(describe_type, get_args(kind))) or TYPE_NAMES.get(kind, "null")


def convert(name: str, value: Any) -> Any:
    """The value as its key's type and within its range, or an error that names the key."""
    return _convert(name, json.dumps(value, default=str))


@cache
def _convert(name: str, serialised: str) -> Any:
    # Cached, because a large grid repeats a few values and OmegaConf takes a millisecond for each.
    value, kind = json.loads(serialised), FIELDS[name].type
    error = UserError(f"{name} must be {describe_type(kind)}, not {value!r}.")
    if kind == dict[str, Any]:
        if not isinstance(value, dict | None):
            raise error
        return dict(sorted((value or {}).items()))
    if kind == Files | None:
        return None if value is None else _files(name, value)
    if kind == list[Files]:
        listed = value if isinstance(value, list) else [] if value is None else [value]
        return list(
            {json.dumps(files): files for files in map(partial(_files, name), listed)}.values()
        )
    if kind == dict[str, str]:
        value = {} if value is None else value
        if not isinstance(value, dict) or not all(isinstance(text, str) for text in value.values()):
            raise UserError(f"{name} must map names to text, as in {{a: b}}, not {value!r}.")
        return dict(sorted(value.items()))
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else ()
    if any(get_origin(option) in (Literal, list) for option in options):
        if any(value in get_args(option) for option in options if get_origin(option) is Literal):
            return value
        # One value, or a list of them. A list of one is that value, and so the same cell.
        [kind] = [option for option in options if get_origin(option) is None]
        if isinstance(value, list) and value and list[kind] in options:  # type: ignore[valid-type]
            items = list(dict.fromkeys(_typed(name, kind, item, error) for item in value))
            return items if len(items) > 1 else items[0]
    return _typed(name, kind, value, error)


def _files(name: str, value: Any) -> Files:
    if isinstance(value, dict) and value and all(isinstance(path, str) for path in value.values()):
        return dict(sorted(value.items()))
    if isinstance(value, str | int | float):
        return str(value)
    raise UserError(
        f"{name} takes a path, or a path for each class as in {{a: a.json, b: b.json}} with a "
        f"space after each colon, not {value!r}."
    )


def _typed(name: str, kind: Any, value: Any, error: UserError) -> Any:
    least, below = FIELDS[name].least, FIELDS[name].below
    if get_origin(kind) is list and not isinstance(value, list | dict):
        value = [] if value is None else [value]
    items = value if isinstance(value, list) and get_origin(kind) is list else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise error
    holder = OmegaConf.structured(make_dataclass("Holder", [("value", kind)]))
    try:
        OmegaConf.update(holder, "value", value, merge=False)
    except ValidationError:
        raise error from None
    value = OmegaConf.to_container(holder)["value"]  # type: ignore[index,call-overload]
    if isinstance(value, list):
        return list(dict.fromkeys(value))
    if least is not None and value is not None:
        if isinstance(value, str):
            raise error
        if not least <= value < (below or math.inf):
            upper = f" and below {below:,}" if below else ""
            raise UserError(f"{name} must be at least {least:g}{upper}, not {value}.")
    return value
