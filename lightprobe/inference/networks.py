"""The kinds of network that `probe.kind` names, and how a saved probe's is built again.

A new kind is a function here, from sizes to a module, and a line in the registry's `PROBES`. Its
further arguments are named after `probe.*` keys, and it may take a `seed`.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from lightprobe.config import registry
from lightprobe.config.schema import ProbeConfig
from probes.networks.layers import AttentionPooling, ScalarMix, feed_forward, projection
from probes.networks.rolling import RollingAttention


def linear(inputs: int, outputs: int, **options: Any) -> nn.Module:
    return feed_forward([inputs, outputs], **options)


def mlp(inputs: int, outputs: int, hidden: int, layers: int, **options: Any) -> nn.Module:
    return feed_forward([inputs, *[hidden] * layers, outputs], **options)


def attention(inputs: int, outputs: int, **options: Any) -> nn.Module:
    return nn.Sequential(AttentionPooling(inputs), *feed_forward([inputs, outputs], **options))


def rolling(
    inputs: int, outputs: int, seed: int = 0, dropout: float = 0, **options: Any
) -> nn.Module:
    scorer = feed_forward([inputs, outputs], seed, dropout=dropout, **options)
    # What is left of random first weights is noise, which the largest of many windows picks up.
    nn.init.zeros_(scorer[-1].get_parameter("weight"))
    return RollingAttention(inputs, scorer, dropout=dropout, seed=seed)


@dataclass(frozen=True)
class Network:
    """All that is needed to build a probe's network, before it has its weights."""

    kind: str
    options: dict[str, Any]
    """The arguments of that kind, such as `hidden`."""
    inputs: int
    """If it mixes layers, this counts the numbers of them all."""
    outputs: int
    """Before any fixed readout."""
    seed: int = 0
    is_projection: bool = False
    """A linear structural probe is one matrix, with no bias."""
    mixed_layers: Sequence[int] = ()
    """If it reads several. Its inputs are [words, dim, layers], the last two axes flattened."""

    @classmethod
    def of(
        cls, probe: ProbeConfig, inputs: int, outputs: int, seed: int, default_hidden: int
    ) -> Self:
        values = vars(probe) | {"hidden": probe.hidden or default_hidden}
        options = {name: values[name] for name in registry.probe_entry(probe.kind).options}
        return cls(probe.kind, options, inputs, outputs, seed)

    def build(self) -> nn.Module:
        """It has the same first weights for the same seed."""
        if not self.mixed_layers:
            return self._on_one_vector(self.inputs)
        width = self.inputs // len(self.mixed_layers)
        return nn.Sequential(ScalarMix(self.mixed_layers), self._on_one_vector(width))

    def _on_one_vector(self, width: int) -> nn.Module:
        if self.is_projection:
            return projection(width, self.outputs, self.seed, dropout=self.options["dropout"])
        entry = registry.probe_entry(self.kind)
        make = registry.load_target(entry)
        options = {name: value for name, value in self.options.items() if name in entry.options}
        parameters = inspect.signature(make).parameters.values()
        if any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
            options["seed"] = self.seed
        # A plugin's layers draw from the global generator, which is put back afterwards.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return make(width, self.outputs, **options)
