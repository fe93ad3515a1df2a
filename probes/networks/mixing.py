"""The scalar mix of Peters et al. (2018), as Tenney et al. (2019) read it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from probes.parts import Member

# Adam moves a number by about its rate in a step. Unscaled, the weights would still be nearly equal
# when the probe above them stops, and every centre of gravity would be the middle of the model.
LOGIT_SCALE = 20


class ScalarMix(nn.Module):
    """gamma x the sum over layers l of softmax(a)_l x h_l. It starts as their mean.

    `layers` are the numbers of those that it mixes.
    """

    def __init__(self, layers: Sequence[int]) -> None:
        super().__init__()
        self.layers = list(layers)
        self.logits = nn.Parameter(torch.zeros(len(layers)))
        self.gamma = nn.Parameter(torch.ones(()))

    @property
    def weights(self) -> Tensor:
        """[layers], summing to 1."""
        return (LOGIT_SCALE * self.logits).softmax(0)

    @property
    def centre_of_gravity(self) -> float:
        weights = self.weights.detach().double()
        return float(weights @ weights.new_tensor(self.layers))

    def forward(self, inputs: Tensor) -> Tensor:
        """[..., dim, layers] to [..., dim]. The last two axes may come flattened into one."""
        if inputs.shape[-1] != len(self.layers):
            inputs = inputs.unflatten(-1, (-1, len(self.layers)))
        return torch.tensordot(self.gamma * self.weights, inputs.movedim(-1, 0), dims=1)


def mix_in(network: nn.Module) -> ScalarMix | None:
    return next((own for own in network.modules() if isinstance(own, ScalarMix)), None)


@dataclass(frozen=True)
class MixingMember(Member):
    """Its network begins with a `ScalarMix` of the sources."""

    source: tuple[int, ...] = ()

    def read(self, features: Tensor) -> Tensor:
        """[sources, words, dim] to [words, dim, layers]. Neighbouring sources are not copied."""
        run = range(self.source[0], self.source[0] + len(self.source))
        is_run = self.source == tuple(run)
        own = features[run.start : run.stop] if is_run else features[list(self.source)]
        return own.movedim(0, -1)
