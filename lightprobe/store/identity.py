"""What makes a cell the cell that it is."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lightprobe.config.schema import FIELDS, NEUTRAL_KEYS
from lightprobe.store.result import Result, dotted_config
from lightprobe_core.storage import value_digest

UNORDERED_KEYS = {name for name, key in FIELDS.items() if key.is_unordered}


@dataclass(frozen=True)
class Identity:
    """All that decides a cell's numbers, as JSON would hold it.

    A stored result is known again by these, once it has been upgraded. Its id is only a name, so
    it is still found after a default has changed.
    """

    settings: dict[str, Any]
    """By dotted key, with every default filled in, less those that are unset."""
    data: dict[str, str]
    model: dict[str, Any]
    plugins: list[str]

    @classmethod
    def of(
        cls,
        config: Mapping[str, Any],
        layer: int | str | None,
        data: Mapping[str, str],
        model: Mapping[str, Any],
        plugins: Sequence[str],
    ) -> Self:
        """`config` is by dotted key, and `layer` is counted from the embeddings."""
        settings = {
            key: sorted(value) if key in UNORDERED_KEYS else value
            for key, value in config.items()
            if key not in NEUTRAL_KEYS and not _is_unset(value)
        }
        parts = [settings | {"backbone.layer": layer}, dict(data), dict(model), plugins]
        return cls(*json.loads(json.dumps(parts)))

    @classmethod
    def of_results(cls, result: Result) -> Self:
        origin = result.provenance
        inputs = origin.data_hashes, origin.backbone, origin.plugins
        return cls.of(dotted_config(result.config), origin.layer, *inputs)

    @property
    def inputs(self) -> list[Any]:
        return [self.data, self.model, self.plugins]

    def digest_of_settings(self, unread: Collection[str]) -> str:
        """Keys that a cell does not read are left out, so that adding one renames no cell."""
        return value_digest({key: v for key, v in self.settings.items() if key not in unread})


def _is_unset(value: object) -> bool:
    """Zero and an empty text are settings."""
    return value is None or value is False or value in ([], {})
