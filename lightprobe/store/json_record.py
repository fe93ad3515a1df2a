"""A JSON object that our code reads by typed attribute, and users read as the dict that it is."""

import json
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, field
from functools import cache
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Self,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
class JsonRecord(dict[str, Any]):
    """A subclass declares its keys as a dataclass does, and `record.name` is `record["name"]`.

    A key with a default is optional, and the constructor leaves it out if it has that value. Keys
    that are not declared, such as a later release's, are kept.
    """

    _defaults: ClassVar[dict[str, Callable[[], Any]]] = {}

    def __init_subclass__(cls) -> None:
        cls._defaults = dict(cls._defaults)
        for name in cls.__annotations__.keys() & vars(cls).keys():
            default = vars(cls)[name]
            delattr(cls, name)  # Or it would hide the key.
            cls._defaults[name] = _factory(default)

    def __init__(self, **parts: Any) -> None:
        for name, value in parts.items():
            if name not in self._defaults or value != self._defaults[name]():
                self[name] = value

    if not TYPE_CHECKING:  # Or mypy would allow any attribute.

        def __getattr__(self, name: str) -> Any:
            if name in self:
                return self[name]
            if name in self._defaults:
                return self._defaults[name]()
            raise AttributeError(f"This {type(self).__name__} has no {name}.")

        def __setattr__(self, name: str, value: Any) -> None:
            self[name] = value

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Raises `KeyError` for a missing key, and `TypeError` for a part of another shape."""
        record = cls.__new__(cls)
        record.update(_checked(dict, stored))
        for name, read in _readers(cls).items():
            if name in stored or name not in cls._defaults:
                record[name] = read(stored[name])
        return record

    def to_dict(self) -> dict[str, Any]:
        """A copy made of plain dicts and lists, for libraries that refuse a subclass of dict."""
        return json.loads(json.dumps(self))

    def copy(self) -> Self:
        """Its parts are shared, as with any dict's copy."""
        copied = self.__new__(type(self))
        copied.update(self)
        return copied


def _factory(default: Any) -> Callable[[], Any]:
    if isinstance(default, Field) and default.default_factory is not MISSING:
        return default.default_factory
    return lambda: default


@cache
def _readers(kind: type[JsonRecord]) -> dict[str, Callable[[Any], Any]]:
    hints = get_type_hints(kind).items()
    return {name: _reader(hint) for name, hint in hints if get_origin(hint) is not ClassVar}


def _reader(hint: Any) -> Callable[[Any], Any]:
    """What makes a value of this type from its JSON. Numbers are taken as they come."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is dict:
        read = _reader(arguments[1])
        return lambda stored: {key: read(part) for key, part in _checked(dict, stored).items()}
    if origin is list:
        read = _reader(arguments[0])
        return lambda stored: [read(part) for part in _checked(list, stored)]
    if origin is UnionType and arguments[1:] == (NoneType,):
        read = _reader(arguments[0])
        return lambda stored: None if stored is None else read(stored)
    if hint is str:
        return lambda stored: _checked(str, stored)
    if isinstance(hint, type) and issubclass(hint, JsonRecord):
        return hint.from_json
    return lambda stored: stored


def _checked(kind: type, stored: Any) -> Any:
    if not isinstance(stored, kind):
        raise TypeError(f"Expected a {kind.__name__}, and found a {type(stored).__name__}.")
    return stored
