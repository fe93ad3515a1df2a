"""Building a backbone so that a later edit of its files is noticed.

A backbone takes its fingerprint early and loads its weights late, and hours may lie between.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backbones.base import Backbone, Origin
from lightprobe import registry
from lightprobe.config.plugins import check_imports
from lightprobe.core.errors import UserError
from lightprobe.core.storage import Stamp, stamp


@dataclass
class _Files(Origin):
    make: Callable[..., Backbone]
    options: Mapping[str, object]
    stamps: dict[Path, Stamp]
    code: str | None = None

    def check(self, fingerprint: Mapping[str, Any]) -> None:
        check_imports(self.code)
        if (stamps := _stamps(self.options.values())) == self.stamps:
            return
        # Only the backbone knows which of these files matter.
        with suppress(UserError, OSError):
            if self.make(**self.options).fingerprint == fingerprint:
                self.stamps = stamps
                return
        raise UserError(
            f"The model has changed since this study began: {self.options.get('name')}."
        )


def build_backbone(kind: str, options: Mapping[str, object]) -> Backbone:
    entry = registry.backbone_entry(kind)
    origin = _Files(registry.load_target(entry), options, _stamps(options.values()), entry.code)
    backbone = origin.make(**options)
    vars(backbone)["built_from"] = origin  # A plugin's dataclass may be frozen.
    return backbone


def _stamps(values: Iterable[object]) -> dict[Path, Stamp]:
    """Of the files in each folder that a value names, or beside each file, as a vocabulary is."""
    stamps: dict[Path, Stamp] = {}
    for value in (value for value in values if value and isinstance(value, str)):
        files = []
        with suppress(OSError, RuntimeError, ValueError):  # Most values are no paths.
            if (path := Path(value).expanduser()).exists():
                files = list((path if path.is_dir() else path.parent).iterdir())
        for file in files:
            with suppress(OSError):
                stamps |= {file: stamp(file.stat())} if file.is_file() else {}
    return stamps
