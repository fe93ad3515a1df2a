"""What a solver is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from lightprobe.config.schema import Config
from lightprobe.outcome import Outcome

if TYPE_CHECKING:
    from lightning.pytorch import Callback


class Solver(ABC):
    """Finds the weights of one bank, in one `Trainer.fit`."""

    epochs = 0
    """How many the Trainer may run. A solver that takes no steps works in its callbacks."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse a config that it cannot serve."""

    @abstractmethod
    def callbacks(self) -> list[Callback]: ...

    @abstractmethod
    def outcome(self, member: int, trivial_loss: float) -> Outcome:
        """How one member's fit went. `training` must hold `dev_loss`, which picks layers."""
