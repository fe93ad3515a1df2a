"""What may leave the machine: numbers, the names of things, and the base names of paths.

Any other text goes as a digest, which tells cells apart. So does the text of a key that is added
to the schema, until it says what it `holds`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, Literal, get_args, get_origin

from lightprobe.config.schema import FIELDS, STUDY_KEYS, Config, flatten, keys_holding
from lightprobe.store.files import Cell
from lightprobe.store.result import Caution, Result
from lightprobe_core.storage import value_digest

MODEL_KEYS = keys_holding("model")
"""A path, or else an id on the hub."""
PATH_KEYS = keys_holding("path", "model")
NAME_KEYS = keys_holding("name")
CLASS_KEYS = keys_holding("class")
TESTS_OF_FILES = ("transfer", "unseen")
WORDED_SCORES = (".verdict", ".fresh_metric")
"""The ends of the score columns that hold one of lightprobe's fixed words."""


def shared_settings(config: Config) -> dict[str, Any]:
    flat = flatten(config)
    return {key: shared_setting(key, flat[key]) for key in flat if key not in STUDY_KEYS}


def shared_setting(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [shared_setting(key, item) for item in value]
    if not value or isinstance(value, int | float) or key in NAME_KEYS:
        return value
    if key in PATH_KEYS and isinstance(value, Mapping):
        return {class_name(name): base_name(path) for name, path in value.items()}
    if key in PATH_KEYS:
        return value if key in MODEL_KEYS and _is_hub_id(value) else base_name(value)
    if key in CLASS_KEYS:
        return class_name(value)
    return value if key in FIELDS and value in _choices(FIELDS[key].type) else _digest(value)


def run_name(cell: Cell) -> str:
    """In a study, a folder's name quotes the grid's values. If one is a text, the cell's id."""
    if not cell.study:
        return cell.folder.name
    flat = flatten(cell.config)
    withheld = [
        key.rpartition(".")[2]
        for key, shared in shared_settings(cell.config).items()
        if shared != flat[key] and (key not in PATH_KEYS or _names_classes(flat[key]))
    ]
    return cell.id if any(f"{key}=" in cell.folder.name for key in withheld) else cell.folder.name


def with_shared_names(result: Result) -> Result:
    """Renames the tests and classes, whose names become parts of the names of scores.

    A warning loses its message, which may quote a row, and steering loses its replies.
    """
    tests, shared = distinct_names(result.other_tests, _test_name), result.copy()
    shared.other_tests = {tests[name]: scores for name, scores in result.other_tests.items()}
    shared.warnings = [
        Caution(code=warning.code, message="", test=tests.get(warning.test, ""))
        for warning in result.warnings
    ]
    shared.interventions = {name: effect.copy() for name, effect in result.interventions.items()}
    for effect in shared.interventions.values():
        effect.by_class = {class_name(name): part for name, part in effect.by_class.items()}
        effect.pop("replies", None)
    return shared


def shared_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in scores.items() if is_shared_score(name, value)}


def is_shared_score(name: str, value: Any) -> bool:
    return value is None or isinstance(value, int | float) or name.endswith(WORDED_SCORES)


def distinct_names(values: Iterable[Any], shorten: Callable[[Any], Any]) -> dict[Any, Any]:
    """Each value's short name. Two files of one base name are told apart by a digest."""
    names = {value: shorten(value) for value in values}
    counts = Counter(names.values())
    return {
        value: f"{name}-{value_digest(value)[:8]}" if counts[name] > 1 else name
        for value, name in names.items()
    }


def base_name(path: str) -> str:
    return PurePath(path).name


def class_name(name: str) -> str:
    """One short word is a name. A longer label may be a text, such as a reply."""
    return name if re.fullmatch(r"[!-~]{1,24}", name) and "/" not in name else _digest(name)


def _names_classes(files: Any) -> bool:
    """Whether it is a file for each class, or a list with such."""
    return (
        any(map(_names_classes, files)) if isinstance(files, list) else isinstance(files, Mapping)
    )


def _test_name(name: str) -> str:
    kind, colon, origin = name.partition(":")
    if not colon:
        return name
    return f"{kind}:{base_name(origin) if kind in TESTS_OF_FILES else class_name(origin)}"


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.exists()


def _choices(kind: Any) -> list[Any]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for option in get_args(kind) for choice in _choices(option)]


def _digest(value: Any) -> str:
    return f"text-{value_digest(value)[:8]}"
