"""Turning one key's value into its type."""

import json
import math
from dataclasses import make_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from omegaconf import OmegaConf, ValidationError

from lightprobe.config.schema import FIELDS
from lightprobe_core.errors import UserError

NULLS = ("", "~", "null", "Null", "NULL", "None")
EMPTY_MEANS_NONE = ("data.group_column", "data.split_column")
"""For these, null finds a column by itself, and an empty name says that there is none."""
TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def takes_text(name: str, text: str) -> bool:
    """Whether an override's value is meant as it is written, and not as YAML."""
    kind = FIELDS[name].type if name in FIELDS else None
    is_list = text.startswith("[") and text.endswith("]")
    return kind in (str, str | None) or (kind == str | list[str] and not is_list)


def describe_type(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " * (len(get_args(kind)) > 1) + ", ".join(get_args(kind))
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
    if kind == dict[str, str]:
        value = {} if value is None else value
        if not isinstance(value, dict) or not all(isinstance(x, str) for x in value.values()):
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


def _typed(name: str, kind: Any, value: Any, error: UserError) -> Any:
    least, below = FIELDS[name].metadata["least"], FIELDS[name].metadata["below"]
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
