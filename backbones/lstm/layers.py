"""A frozen LSTM as separate layers, so that each can be read and edited."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn

from backbones.base import Init
from backbones.lstm.weights import EMBEDDINGS, LAYER_PARTS, layer_widths


def build_layers(
    weights: Mapping[str, Tensor], init: Init, seed: int
) -> tuple[Tensor, nn.ModuleList]:
    """The embeddings [words, width], and one `nn.LSTM` for each layer."""
    generator = torch.Generator().manual_seed(seed)

    def load(key: str, is_random: bool, bound: float) -> Tensor:
        if is_random:
            return torch.empty(weights[key].shape).uniform_(-bound, bound, generator=generator)
        return weights[key].detach().to(torch.float32, copy=True)

    # The bounds are those with which these models begin their training.
    lstms = nn.ModuleList()
    for layer, (below, width) in enumerate(pairwise(layer_widths(weights))):
        parts = {
            f"{part}_l0": load(f"rnn.{part}_l{layer}", init != "pretrained", width**-0.5)
            for part in LAYER_PARTS
        }
        lstms.append(nn.LSTM(below, width, batch_first=True, device="meta"))
        lstms[-1].load_state_dict(parts, assign=True)
    return load(EMBEDDINGS, init == "random", 0.1), lstms.eval()


def run_layers(lstms: Iterable[nn.Module], state: Tensor) -> list[Tensor]:
    """`state` and then each layer's output, all [batch, words, width]."""
    states = [state]
    # TF32 rounding would make a vector depend on the shape of its batch.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for lstm in lstms:
            states.append(lstm(states[-1])[0])
    return states
