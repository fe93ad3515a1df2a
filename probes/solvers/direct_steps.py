"""A released callback that no longer has any work."""

from lightning.pytorch import Callback


class DirectSteps(Callback):
    """Does nothing: every step goes through Lightning's own loop. It is safe to remove."""

    in_use = False
