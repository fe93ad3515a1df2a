"""What a solver is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lightprobe.config.schema import Config
from lightprobe.outcome import Outcome

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from lightprobe.targets.base import Data, Target


class Solver(ABC):
    """Finds the weights of one bank, in one `Trainer.fit`."""

    description = ""
    """For a report's methods paragraph, after "They were". `{key}` stands for a key's values."""
    keys: Sequence[str] = ()
    """The config keys that mean nothing without it."""
    defaults: Mapping[str, object] = {}
    takes_steps = False
    """If not, the Trainer runs no epoch, and the callbacks do the work."""
    needs_dev = True
    """Whether dev rows must steer even a fit that follows cross-validation."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse a config that it cannot serve."""

    @classmethod
    def check_target(cls, target: Target[Data], data: Data) -> None:
        """Refuse labels that it cannot serve."""

    @property
    def epochs(self) -> int:
        return self.config.trainer.max_epochs if self.takes_steps else 0

    def follow(self, folds: Sequence[Sequence[Outcome]]) -> None:
        """Before a fit to all the rows, take over what each member's folds chose on dev."""

    @abstractmethod
    def callbacks(self) -> list[Callback]: ...

    @abstractmethod
    def outcome(self, member: int, trivial_loss: float) -> Outcome:
        """How one member's fit went. `training` must hold `dev_loss`, which picks layers."""
