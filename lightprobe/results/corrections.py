"""Which stored results were made by a method that has since been corrected."""

from collections.abc import Mapping
from typing import Any

from lightprobe.results.upgrade import METHOD as METHOD


def corrections_since(results: Mapping[str, Any]) -> list[str]:
    return results.get("older", [])
