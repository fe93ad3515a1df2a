"""What a saved probe keeps in order to steer or erase in a model that the user holds."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from backbones.base import MODEL_LOCK
from backbones.hf.architectures import Architecture
from backbones.hf.in_memory import name_of, transformers_model
from backbones.hf.live_editing import editing_live
from backbones.hf.sites import site_of
from datamodules.vectors.examples import Examples
from lightprobe.config.schema import Config
from lightprobe_core.errors import UserError
from probes.erasure import Eraser

PREFIX = "edits."
"""Of the names of its tensors in a probe's file."""


@dataclass
class ProbeEdits:
    widths: Tensor | None = None
    """[layers]: those of the model that was probed."""
    mean_difference: Tensor | None = None
    """[dim]: of two classes, the second's mean training vector less the first's."""
    eraser: Eraser | None = None

    def tensors(self) -> dict[str, Tensor]:
        found = {"widths": self.widths, "mean_difference": self.mean_difference}
        found |= vars(self.eraser) if self.eraser else {}
        return {PREFIX + name: own for name, own in found.items() if own is not None}

    @classmethod
    def taken_from(cls, tensors: dict[str, Tensor]) -> Self:
        """Removes its own tensors from those of a file."""
        own = {k.removeprefix(PREFIX): tensors.pop(k) for k in [*tensors] if k.startswith(PREFIX)}
        parts = [own[part.name] for part in fields(Eraser) if part.name in own]
        return cls(own.get("widths"), own.get("mean_difference"), Eraser(*parts) if parts else None)

    def step(self, direction: Tensor) -> Tensor:
        """[dim]: along a unit `direction`, it moves the first class's mean onto the second's."""
        if self.mean_difference is None:
            raise UserError(
                "This probe holds no class means to steer by. Train one that reads one vector "
                "for each label."
            )
        return direction.detach() * float(direction @ self.mean_difference.to(direction))

    def steer(
        self, model: Any, config: Config, shift: Tensor, spares_first_token: bool
    ) -> AbstractContextManager[None]:
        if not shift.isfinite().all():
            raise UserError("strength must be a finite number.")
        return self._editing(
            model, config, lambda states: states + shift.to(states), spares_first_token
        )

    def erase(
        self, model: Any, config: Config, spares_first_token: bool
    ) -> AbstractContextManager[None]:
        if self.eraser is None:
            raise UserError("This probe has no eraser. Train it with interventions=[erase].")
        return self._editing(model, config, self.eraser, spares_first_token)

    @contextmanager
    def _editing(
        self,
        model: Any,
        config: Config,
        change: Callable[[Tensor], Tensor],
        spares_first_token: bool,
    ) -> Iterator[None]:
        if config.backbone.kind in ("lstm", "static") or self.widths is None:
            raise UserError("Only a probe of a transformers model can edit one as it runs.")
        model = transformers_model(model)
        with MODEL_LOCK:
            site = site_of(model, config.backbone.site, config.backbone.head)
        given = site.widths if site else Architecture(model.config).widths
        own, layer = self.widths.tolist(), int(config.backbone.layer)
        if given != own:
            raise UserError(
                f"This probe was trained on {config.backbone.name}, with layers 0 to "
                f"{len(own) - 1} of width {max(own)}. This model has 0 to {len(given) - 1} of "
                f"width {max(given)}."
            )
        if Path(name_of(model)).name != Path(str(config.backbone.name)).name:
            warnings.warn(
                f"This probe was trained on {config.backbone.name}, and is editing "
                f"{name_of(model)}. Its directions may mean nothing there.",
                stacklevel=3,
            )
        layer = site.resolve_layer(layer) if site else layer % len(own)
        with editing_live(model, layer, change, site, spares_first_token):
            yield


def mean_difference(train: Examples, source: int) -> Tensor | None:
    """[dim], for two classes. None unless each label has one vector, and both classes occur."""
    labels, vectors = train.labels[0], train.vectors.matrices[source]
    sizes = [np.count_nonzero(labels == label) for label in (0, 1)]
    if type(train) is not Examples or train.rows.ndim > 1 or not all(sizes):
        return None
    shares = (labels == 1) / sizes[1] - (labels == 0) / sizes[0]
    weights = torch.from_numpy(np.bincount(train.rows, shares, len(vectors)))
    return (weights.to(vectors) @ vectors).cpu()
