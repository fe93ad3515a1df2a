"""Testing what the config suggests against how the loaded model behaves."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from backbones.batching import is_out_of_memory
from backbones.devices import is_gpu_failure
from backbones.errors import cause_of
from backbones.hf.architectures import Architecture
from backbones.hf.states import StateReader
from lightprobe_core.errors import UserError

NO_CHANGE = 1e-6
ROUNDING = {torch.float32: 1e-3}
HALF_ROUNDING = 0.2
"""Experts see other batches when other tokens change, which can move a state this much."""


class Influence(NamedTuple):
    """How far states move, as a share of their length, when other tokens are replaced."""

    of_later_tokens: float
    of_earlier_tokens: float
    on_layer_0: float

    @property
    def is_causal(self) -> bool:
        return self.of_later_tokens < NO_CHANGE < self.of_earlier_tokens


def check_architecture(read_states: StateReader) -> None:
    """Refuse a model that is not what it was taken for, and warn of one that is unknown."""
    architecture = read_states.architecture
    conventions = architecture.conventions
    if conventions.layers_as_listed and conventions.objective_as_listed:
        return
    name, influence = architecture.config.name_or_path, _influence(read_states)
    # MobileBERT's embeddings also look at their neighbours, hence the second trial.
    may_be_shifted = influence.on_layer_0 > NO_CHANGE and not conventions.layers_as_listed
    if may_be_shifted and read_states.begins_after_a_block():
        raise UserError(
            f"backbone.name: {architecture.config.model_type} models are not supported, because "
            "their hidden states do not begin with the embeddings."
        )
    if conventions.objective_as_listed:
        return
    if architecture.objective == "unknown":
        warnings.warn(describe_unknown(architecture), stacklevel=2)
    elif architecture.objective != "causal":
        if influence.is_causal:
            raise UserError(
                f"backbone.name: the config of {name} describes a model that reads in both "
                "directions, but its tokens do not see later ones. If it is causal, set "
                '"is_decoder": true in its config.json.'
            )
    elif influence.of_later_tokens > ROUNDING.get(read_states.model.dtype, HALF_ROUNDING):
        raise UserError(
            f"backbone.name: the config of {name} describes a causal model, but its tokens see "
            'later ones. If it reads in both directions, set "is_causal": false in its config.json.'
        )


def check_summary(read_states: StateReader) -> None:
    """An unknown model's summary is its opening token, which has to see the rest."""
    architecture = read_states.architecture
    if architecture.conventions.objective_as_listed:
        return
    if architecture.objective == "unknown" and _influence(read_states).is_causal:
        raise UserError(
            f"backbone.pooling: the summary position of {architecture.config.model_type} models "
            "is not known, and their opening token sees no other. Use last or mean."
        )


def describe_unknown(architecture: Architecture) -> str:
    return (
        f"lightprobe cannot tell whether {architecture.config.model_type} models are causal or "
        "masked. This one gets the special tokens that its tokenizer adds, whatever "
        "backbone.start_token says, and reads long texts with context on both sides."
    )


def _influence(read_states: StateReader) -> Influence:
    architecture, device = read_states.architecture, read_states.model.device
    # The ends of a vocabulary hold reserved tokens, whose embeddings can be all alike.
    rows = getattr(architecture.text_config, "vocab_size", None) or 256
    ids = torch.linspace(0.3 * rows, 0.7 * rows, 7, device=device).long().repeat(3, 1)
    ids[1, 3:6] = ids[0, :3]
    ids[2, :3] = ids[0, 3:6]
    mask = torch.ones_like(ids)
    mask[:, -1] = 0  # Some models choose their attention by whether there is padding.
    top = len(architecture.widths) - 1
    try:
        states = read_states(ids, mask, [0, top])
    except Exception as error:  # A model that needs pictures or sound fails in any way.
        if isinstance(error, UserError) or is_gpu_failure(error) or is_out_of_memory(error):
            raise
        raise UserError(
            f"backbone.name: {architecture.config.name_or_path} does not run on text alone: "
            f"{cause_of(error)}"
        ) from error
    return Influence(
        _moved(states[top][0, :3], states[top][1, :3]),
        _moved(states[top][0, 3:6], states[top][2, 3:6]),
        _moved(states[0][0, 3:6], states[0][2, 3:6]),
    )


def _moved(before: Tensor, after: Tensor) -> float:
    """The most that any of the states [tokens, dim] moves."""
    before, after = before.float(), after.float()
    return float(((after - before).norm(dim=1) / before.norm(dim=1).clamp(min=1e-30)).max())
