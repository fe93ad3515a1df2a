"""`UserError` is public as `backbones.UserError`."""

from lightprobe.core.errors import UserError

__all__ = ["UserError"]
