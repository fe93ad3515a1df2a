"""What a backbone was built from."""

from collections.abc import Mapping
from typing import Any


class Origin:
    """This one stands for a backbone that its user built, and whose fingerprint is trusted."""

    code: str | None = None
    """The digest of the plugin that defines it, which joins the fingerprint in the cache's key."""

    def check(self, fingerprint: Mapping[str, Any]) -> None:
        """Raise a `UserError` if its files are no longer those that gave this fingerprint."""
