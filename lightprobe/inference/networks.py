"""From `probe.*` keys to a network."""

import inspect
from typing import Any

import torch
from torch import nn

from lightprobe.config import registry
from lightprobe.config.schema import ProbeConfig
from probes.networks.layers import AttentionPooling, feed_forward


def linear(inputs: int, outputs: int, **options: Any) -> nn.Module:
    return feed_forward([inputs, outputs], **options)


def mlp(inputs: int, outputs: int, hidden: int, layers: int, **options: Any) -> nn.Module:
    return feed_forward([inputs, *[hidden] * layers, outputs], **options)


def attention(inputs: int, outputs: int, **options: Any) -> nn.Module:
    return nn.Sequential(AttentionPooling(inputs), *feed_forward([inputs, outputs], **options))


def make_network(
    probe: ProbeConfig, inputs: int, outputs: int, seed: int, default_hidden: int
) -> nn.Module:
    """A network of the kind that the config names, the same for the same seed."""
    entry = registry.probe_entry(probe.kind)
    make = registry.load_target(entry)
    values = vars(probe) | {"hidden": probe.hidden or default_hidden}
    options = {name: values[name] for name in entry.options}
    parameters = inspect.signature(make).parameters.values()
    if any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
        options["seed"] = seed
    # A plugin's layers draw from the global generator, which is put back afterwards.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return make(inputs, outputs, **options)
