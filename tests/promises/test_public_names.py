"""A program written against a release keeps working. `released.json` may grow, and never shrink.

To add what is new to it: python tests/promises/test_public_names.py
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path

import pytest

from lightprobe import registry
from lightprobe.cli import build_parser
from lightprobe.config.reading import shipped_configs
from lightprobe.config.schema import DEFAULTS

RELEASED = Path(__file__).with_name("released.json")
PACKAGES = ("lightprobe", "datamodules", "backbones", "probes")


def parameters(function):
    """As they would be written: `*` before keyword-only ones, and `=` after optional ones."""
    return [
        "*" * (p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD))
        + p.name
        + "=" * (p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        for p in inspect.signature(function).parameters.values()
    ]


def python_names():
    from lightprobe.saved_probe import SavedProbe

    public = {"SavedProbe": SavedProbe}
    for package in map(importlib.import_module, PACKAGES):
        public |= {f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__}
    for name, value in public.items():
        yield name, [] if name.endswith("Error") else parameters(value)
        for method, function in inspect.getmembers(value, inspect.isroutine):
            ours = (getattr(function, "__module__", None) or "").partition(".")[0] in PACKAGES
            if inspect.isclass(value) and ours and not method.startswith(("_", "on_")):
                yield f"{name}.{method}", parameters(function)


def commands(parser, name="lightprobe"):
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for command, own in action.choices.items():
                yield from commands(own, f"{name} {command}")
        else:
            yield from (f"{name} {option}" for option in action.option_strings or [action.dest])


def today():
    names = [*commands(build_parser()), *(path.name for path in shipped_configs().glob("*.yaml"))]
    for key, entries in (
        ("task", registry.TASKS),
        ("probe", registry.PROBES),
        ("backbone", registry.BACKBONES),
    ):
        names += [f"{key}={name}" for name, entry in entries.items() if not entry.code]
    # A changed default would also change what a stored cell's id stands for.
    found = {f"key {name}": json.dumps(value) for name, value in DEFAULTS.items()}
    return found | dict.fromkeys(names, "") | {f"def {k}": " ".join(x) for k, x in python_names()}


def accepts_the_same_calls(old, new):
    old, new = old.split(), new.split()
    by_place = [[p.rstrip("=") for p in own if not p.startswith("*")] for own in (old, new)]
    return (
        by_place[0] == by_place[1][: len(by_place[0])]
        and all(p.strip("*=") in {q.strip("*=") for q in new} for p in old)
        and all(p.endswith("=") or p in old for p in new)
    )


def test_everything_released_is_still_there_and_everything_there_is_recorded():
    released, now = json.loads(RELEASED.read_text()), today()
    assert released.keys() == now.keys()
    for name, was in released.items():
        same = accepts_the_same_calls if name.startswith("def ") else str.__eq__
        assert same(was, now[name]), name


@pytest.mark.parametrize(
    ("new", "fine"),
    [
        ("a b= c= *k=", True),
        ("b= a *k=", False),
        ("a b *k=", False),
        ("a b=", False),
        ("a b= *k= *n", False),
    ],
)
def test_a_break_is_noticed(new, fine):
    assert accepts_the_same_calls("a b= *k=", new) == fine


if __name__ == "__main__":
    earlier = json.loads(RELEASED.read_text()) if RELEASED.exists() else {}
    RELEASED.write_text(json.dumps(today() | earlier, indent=0, sort_keys=True) + "\n")
