import pytest
import torch

from probes.modules.bank import BankAdam


def weights_after_training(kind, set_to_none, **settings):
    torch.manual_seed(0)
    weights = [torch.randn(5, requires_grad=True) for _ in range(3)]
    groups = [{"params": [w], "lr": lr} for w, lr in zip(weights, (0.1, 0.01, 0.1), strict=True)]
    optimiser = kind(groups, **settings)
    for step in range(6):
        optimiser.zero_grad(set_to_none)
        # The last member leaves halfway. Only a gradient of None keeps its momentum from moving it.
        sum((w**2).sum() for w in weights[: 3 if step < 3 else 2]).backward()
        optimiser.step()
        optimiser.param_groups[0]["lr"] /= 2
    return torch.stack(weights).detach()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_steps_and_cleared_gradients_match_torch(set_to_none):
    ours = weights_after_training(BankAdam, set_to_none)
    assert torch.equal(ours, weights_after_training(torch.optim.Adam, set_to_none))
    assert not torch.equal(ours, weights_after_training(torch.optim.Adam, not set_to_none))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_decay": 0.5, "betas": (0.5, 0.6), "eps": 0.1},
        {"maximize": True},
        {"amsgrad": True, "betas": (0.1, 0.1)},
        {"weight_decay": 0.5, "decoupled_weight_decay": True},
        {"fused": False},
    ],
    ids=str,
)
def test_merged_groups_match_torch_to_the_bit(settings):
    settings = {"fused": True} | settings
    ours = weights_after_training(BankAdam, True, **settings)
    assert torch.equal(ours, weights_after_training(torch.optim.Adam, True, **settings))
