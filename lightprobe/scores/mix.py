"""What a learned mix of layers weighs. Every cell with `backbone.layer: mix` has this score."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightprobe.config import registry
from lightprobe.config.schema import MIX, Config
from lightprobe.metrics import Curve, Metric
from lightprobe.outcome import Outcome
from lightprobe.scores.base import Score
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightprobe.fitting.fit import Fit

NEED_ONE_LAYER = ("conditional", "variational", "neurons")


class MixWeights(Score):
    description = (
        "the weights and the centre of gravity of a scalar mix of the standardised layers, which "
        "was learned with the probe (Tenney et al. 2019)"
    )
    metrics = (Metric("centre_of_gravity", "centre of gravity"),)
    curves = (
        Curve(
            MIX,
            "Mix: the weight of each layer",
            "layer",
            "layer",
            "weight",
            "weight",
            trivial="equal",
            trivial_label="equal weights",
            is_logarithmic=False,
        ),
    )

    @classmethod
    def check(cls, config: Config) -> None:
        if config.backbone.layer != MIX:
            raise UserError("scores: mix follows from backbone.layer=mix. Set that instead.")
        if not registry.solver_of(config.probe.solver).takes_steps:
            raise UserError(
                f"backbone.layer=mix learns its weights in steps, and probe.solver="
                f"{config.probe.solver} takes none. Set probe.solver=adam."
            )
        if not config.data.standardise:
            raise UserError(
                "backbone.layer=mix needs data.standardise=true. Otherwise its weights would show "
                "how long each layer's vectors are."
            )
        if registry.probe_entry(config.probe.kind).pools_tokens:
            raise UserError(
                f"backbone.layer=mix mixes pooled vectors, and probe.kind={config.probe.kind} "
                "pools for itself. Choose one layer, or another kind."
            )
        if config.interventions:
            raise UserError(
                "interventions edit one layer, and backbone.layer=mix reads vectors that the model "
                "never holds. Set backbone.layer=N."
            )
        for name in config.scores:
            if name in NEED_ONE_LAYER:
                raise UserError(f"scores: {name} needs one layer, and backbone.layer is mix.")

    def measure(self, fit: Fit) -> Iterator[Outcome]:
        from probes.networks.layers import mix_in

        for network in fit.bank.networks:
            if (mix := mix_in(network)) is None:
                raise UserError("backbone.layer=mix needs a model's layers, and not bare vectors.")
            points = [
                {"layer": layer, "weight": weight, "equal": 1 / len(mix.layers)}
                for layer, weight in zip(mix.layers, mix.weights.tolist(), strict=True)
            ]
            yield Outcome({"centre_of_gravity": mix.centre_of_gravity}, curves={MIX: points})
