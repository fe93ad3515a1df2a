"""What an intervention is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightprobe.interventions.bench import Bench, Subject

Measured = dict[str, Any]
"""An entry of `interventions` in `results.json`.

It has `intervals`, `chance_bits`, a `verdict` and its `reason`.
"""


class Intervention(ABC):
    """One is made for each bank, whose cells share their clean passes through the model."""

    description: str
    """For a report's methods paragraph."""
    keys: Sequence[str] = ()
    """The config keys that mean nothing without it."""
    effect: str
    control: str
    """The keys of its two leading numbers, which tables and figures set side by side."""
    unit: str
    doing: str
    """As in "by erasing"."""
    control_label: str

    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse a config that it cannot serve."""
        task, backbone = registry.task_entry(config.task), config.backbone
        if task.reads_lexicon or not (task.trains and task.has_classes):
            raise UserError(
                f"interventions need labels of words or of texts, and task={config.task} has none."
            )
        if backbone.init != "pretrained":
            raise UserError(
                f"interventions: with backbone.init={backbone.init} the model has no trained "
                "predictions to change. To probe a twin too, list it under controls."
            )
        if backbone.pooling == "summary":
            raise UserError(
                "interventions edit the tokens of a text, and backbone.pooling=summary reads none."
            )
        if registry.probe_entry(config.probe.kind).pools_tokens:
            raise UserError(
                f"interventions need one vector for each label, which probe.kind="
                f"{config.probe.kind} does not read."
            )

    def check_data(self) -> None:
        """Refuse data or a model that it cannot serve. This extracts and loads nothing."""

    @abstractmethod
    def measure(self, subjects: Sequence[Subject]) -> list[Measured]:
        """One result for each."""

    @classmethod
    @abstractmethod
    def finding(cls, measured: Mapping[str, Any]) -> str:
        """What a result says, in plain sentences."""


def in_bits(measured: Mapping[str, Any], key: str) -> str:
    """A number with its interval. Small ones get the places that they need."""
    places = 2 if abs(measured[key]) >= 1 else 3 if abs(measured[key]) >= 0.01 else 4
    value, low, high = (f"{x:z.{places}f}" for x in (measured[key], *measured["intervals"][key]))
    return f"{value} bits ({low} to {high})"
