"""Steering, erasing or ablating with a saved probe, in a model that the user holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from backbones.base import MODEL_LOCK
from backbones.hf.architectures import Architecture
from backbones.hf.in_memory import transformers_model
from backbones.hf.live_editing import editing_live, editing_stream
from backbones.hf.sites import RESIDUAL, Site, site_of
from lightprobe.inference.model_check import warn_of_other_weights
from lightprobe.inference.probe_file import ProbeRecord
from lightprobe_core.errors import UserError


@contextmanager
def editing(
    model: Any, record: ProbeRecord, widths: Tensor | None, change: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Apply `change` to the states that the probe reads. `widths` [layers] were its own model's."""
    model, layer, site = _probed_part(model, record, widths)
    with editing_live(model, layer, change, site, record.texts.spares_first_token):
        yield


@contextmanager
def ablating(
    model: Any, record: ProbeRecord, widths: Tensor | None, direction: Tensor
) -> Iterator[None]:
    """Keep a unit `direction` [dim] out of the whole residual stream (Arditi et al. 2024)."""
    model, _, site = _probed_part(model, record, widths)
    if site or len(set(Architecture(model.config).widths)) > 1:
        raise UserError(
            "Ablation needs a probe of backbone.site=residual, in a model whose layers are all "
            "of one width."
        )

    def project(states: Tensor) -> Tensor:
        exact = states.to(torch.promote_types(states.dtype, torch.float32))
        unit = direction.to(exact)
        return (exact - (exact * unit).sum(-1, keepdim=True) * unit).to(states.dtype)

    with editing_stream(model, project):
        yield


def _probed_part(
    model: Any, record: ProbeRecord, widths: Tensor | None
) -> tuple[Any, int, Site | None]:
    """The model of transformers, and the layer and site that the probe reads in it."""
    trained = record.model
    if not trained or trained.kind in ("lstm", "static") or trained.layer is None or widths is None:
        raise UserError("Only a probe of a transformers model can edit one as it runs.")
    model = transformers_model(model)
    with MODEL_LOCK:
        site = site_of(model, trained.options.get("site", RESIDUAL), trained.options.get("head"))
    given, expected = site.widths if site else Architecture(model.config).widths, widths.tolist()
    if given != expected:
        raise UserError(
            f"This probe was trained on {trained.name}, with layers 0 to {len(expected) - 1} of "
            f"width {max(expected)}. This model has 0 to {len(given) - 1} of width {max(given)}."
        )
    warn_of_other_weights(model, trained)
    layer = site.resolve_layer(trained.layer) if site else trained.layer % len(expected)
    return model, layer, site
