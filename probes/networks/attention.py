"""The attention probe: a learned choice among an example's tokens, and then a linear map."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag


class AttentionPooling(nn.Module):
    """The mean of an example's vectors h, weighted by the softmax of q . h.

    q starts at zero, where this is the plain mean. Examples lie end to end, so nothing is padded.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query = nn.utils.skip_init(nn.Linear, dim, 1, bias=False)
        nn.init.zeros_(self.query.weight)

    def weights(self, vectors: Tensor, sizes: Tensor) -> Tensor:
        """vectors: [tokens, dim]. sizes: [examples]. Returns [tokens], summing to 1 in each."""
        logits = self.query(vectors).squeeze(-1).to(vectors.dtype)
        owners = torch.repeat_interleave(sizes, output_size=len(vectors))
        highest = torch.segment_reduce(logits.detach(), "max", lengths=sizes, unsafe=True)
        odds = (logits - highest[owners]).exp()
        return odds / odds.new_zeros(len(sizes)).index_add(0, owners, odds)[owners]

    def forward(self, vectors: Tensor, sizes: Tensor | None = None) -> Tensor:
        """To [examples, dim]. Without `sizes`, all the vectors are one example's."""
        sizes = torch.tensor([len(vectors)], device=vectors.device) if sizes is None else sizes
        tokens, weights = torch.arange(len(vectors)).to(sizes), self.weights(vectors, sizes)
        starts = sizes.cumsum(0) - sizes
        return embedding_bag(tokens, vectors, starts, mode="sum", per_sample_weights=weights)


def split_pooling(network: nn.Module) -> tuple[AttentionPooling | None, nn.Module]:
    """The pooling that a network begins with, if any, and all that follows it."""
    if isinstance(network, AttentionPooling):
        return network, nn.Identity()
    if not isinstance(network, nn.Sequential):
        return None, network
    first, *later = network
    pooling, rest = split_pooling(first)
    return pooling, nn.Sequential(rest, *later) if pooling else network


def run_on_bags(network: nn.Module, vectors: Tensor, sizes: Tensor) -> Tensor:
    """vectors: [tokens, dim]. sizes: [examples]. Returns [examples, outputs]."""
    pooling, rest = _attending(network)
    return rest(pooling(vectors, sizes))


def by_token(network: nn.Module, vectors: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Weights [tokens] and outputs [tokens, outputs]. Their products sum to an example's output."""
    pooling, rest = _attending(network)
    return pooling.weights(vectors, sizes), rest(vectors).to(vectors.dtype)


def _attending(network: nn.Module) -> tuple[AttentionPooling, nn.Module]:
    pooling, rest = split_pooling(network)
    if pooling is None:
        raise ValueError("A network that reads every token must begin with an AttentionPooling.")
    return pooling, rest


def token_scores(outputs: Tensor, chosen: int) -> Tensor:
    """[tokens, outputs] to [tokens]: a quantity, or how far one class leads the others' mean.

    Of two classes that is always the second, and so the score is its log-odds.
    """
    size = outputs.shape[1]
    own = outputs[:, size - 1 if size <= 2 else chosen]
    return own if size == 1 else own - (outputs.sum(1) - own) / (size - 1)
