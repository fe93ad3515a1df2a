"""The oracle is autograd in Lightning's own loop: the same fit without `DirectSteps`."""

import pytest
import torch
from synthetic import TreeOracle, trainer
from torch import nn

from datamodules import TreeDataModule, load_treebank
from probes import DirectSteps, DistanceProbe, Member, direct_steps, products, projection

pytestmark = pytest.mark.skipif(
    not direct_steps.KNOWS_THE_LOOP, reason="this release of Lightning keeps its own steps"
)


@pytest.fixture
def compare(monkeypatch):
    """Check that both fits end alike, and say whether autograd was left out."""
    calls, step = [], direct_steps.projection_step
    monkeypatch.setattr(direct_steps, "projection_step", lambda *a: calls.append(1) or step(*a))
    treebank = load_treebank("sample", limit=60)
    data = TreeDataModule(treebank, TreeOracle("noise", "random"), min_steps=1, accelerator="cpu")

    def fit(make, *callbacks, **options):
        probe = make()
        trainer(*callbacks, **options).fit(probe, datamodule=data)
        return [own.tolist() for own in probe.parameters()], probe.train_losses, probe.dev_losses

    def check(make, **options):
        assert fit(make, DirectSteps(), **options) == fit(make, **options)
        return bool(calls)

    return check


def plain():
    return DistanceProbe([Member(projection(32, 8), lr=0.01, weight_decay=0.1)])


@pytest.mark.parametrize("onednn", {False, hasattr(torch.ops.mkldnn, "_linear_pointwise")})
def test_a_lone_projection_trains_to_the_bit_as_with_autograd(onednn, compare, monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", onednn)
    monkeypatch.setattr(products, "MIN_ONEDNN_SIZE", 1)
    assert compare(plain)


@pytest.mark.parametrize(
    "options", [{"precision": "bf16-mixed"}, {"detect_anomaly": True}], ids=str
)
def test_mixed_precision_and_debugging_are_left_to_autograd(options, compare):
    assert not compare(plain, **options)


def test_a_hook_on_all_modules_is_left_to_autograd(compare):
    with nn.modules.module.register_module_forward_hook(lambda _, inputs, outputs: 2 * outputs):
        assert not compare(plain)


class Squared(DistanceProbe):
    def losses(self, outputs, labels, batch):
        return super().losses(outputs.square(), labels, batch)


def with_bias():
    torch.manual_seed(0)
    return DistanceProbe(nn.Sequential(nn.Linear(32, 8)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Squared(projection(32, 8)),
        lambda: DistanceProbe(projection(32, 8, dropout=0.5)),
        lambda: DistanceProbe([Member(projection(32, 8, seed)) for seed in (0, 1)]),
        with_bias,
    ],
)
def test_any_other_probe_is_left_to_autograd(make, compare):
    assert not compare(make)


@pytest.mark.parametrize(
    "change",
    [
        lambda probe, layer: probe.register_forward_hook(lambda _, inputs, outputs: 2 * outputs),
        lambda probe, layer: layer.register_forward_hook(lambda _, inputs, outputs: 2 * outputs),
        lambda probe, layer: layer.register_full_backward_pre_hook(lambda _, own: (-own[0],)),
        lambda probe, layer: setattr(layer, "forward", lambda x: 2 * x @ layer.weight.T),
        lambda probe, layer: setattr(layer.weight, "data", layer.weight.data.T.contiguous().T),
        lambda probe, layer: layer.weight.register_hook(torch.neg),
        lambda probe, layer: setattr(probe, "losses", Squared(projection(32, 8)).losses),
    ],
)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_hooks_and_other_changes_still_count(change, compare):
    def make():
        probe = plain()
        change(probe, probe.networks[0][0])
        return probe

    assert not compare(make)
