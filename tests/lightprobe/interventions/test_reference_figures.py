"""DistilGPT2, against figures from a separate implementation in plain transformers."""

import pytest

import lightprobe

pytestmark = [pytest.mark.slow, pytest.mark.hub]


def test_steering_number_at_layer_5_flips_nearly_every_verb(quick):
    settings = ["backbone.layer=5", "steer.strengths=[1]", "data.limit=60", "wandb.mode=disabled"]
    steer = lightprobe.run("steer_number", settings).results[0]["interventions"]["steer"]
    assert steer["flipped"] > 0.95
    assert steer["control_flipped"] == 0
    assert steer["effect_bits"] == pytest.approx(steer["clean_gap_bits"], rel=0.15)
