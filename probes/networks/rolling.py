"""Rolling attention (arXiv 2601.11516): a text scores what its strongest few tokens score.

Each token has outputs s and a weight a = exp(q . h). A window of neighbouring tokens gives
sum(a s) / sum(a), and the text takes the largest. A text shorter than a window is one window.
Of two classes, the largest is the window with the highest log-odds of the second. Otherwise each
output has a window of its own.
"""

import math

import torch
from torch import Tensor, nn

from probes.networks.layers import AttentionPooling, Dropout

WINDOW = 10


class RollingAttention(AttentionPooling):
    """A whole network: `scorer` maps each token's vector to its outputs, which are then pooled.

    `dropout` acts on what the query reads.
    """

    def __init__(
        self, dim: int, scorer: nn.Module, window: int = WINDOW, dropout: float = 0, seed: int = 0
    ) -> None:
        super().__init__(dim)
        self.dropout = Dropout(dropout, seed)
        self.scorer, self.window = scorer, window  # Last, where `FrequencyStart` looks for a bias.

    def logits(self, vectors: Tensor) -> Tensor:
        return super().logits(self.dropout(vectors))

    def values(self, vectors: Tensor) -> Tensor:
        return self.scorer(vectors).to(vectors.dtype)

    def forward(self, vectors: Tensor, sizes: Tensor | None = None) -> Tensor:
        """[tokens, dim] to [examples, outputs]. Without `sizes`, they are one example's tokens."""
        sizes = torch.tensor([len(vectors)], device=vectors.device) if sizes is None else sizes
        _, _, pooled = self._windows(self.logits(vectors), self.values(vectors), sizes)
        return pooled.gather(0, self._best_ends(pooled, sizes))

    def weights(self, vectors: Tensor, sizes: Tensor) -> Tensor:
        """[tokens]: the attention inside the window of each example's highest output, else 0."""
        tokens, weights, pooled = self._windows(self.logits(vectors), self.values(vectors), sizes)
        ends = self._best_ends(pooled, sizes)
        ends = ends.gather(1, pooled.gather(0, ends).argmax(1, keepdim=True)).squeeze(1)
        spread = weights.new_zeros(len(vectors))
        return spread.index_add(0, tokens[ends].flatten(), weights[ends].flatten())

    def running(
        self, vectors: Tensor, state: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Its `Running` form: what `forward` would give if each text ended at each of its vectors.

        A state holds the last window's logits [batch, window] and values [batch, outputs, window],
        and the output so far [batch, outputs].
        """
        logits, values = self.logits(vectors), self.values(vectors).mT
        last_logits, last_values, best = state or (
            logits.new_full((len(logits), self.window), -math.inf),
            values.new_zeros(*values.shape[:2], self.window),
            values.new_zeros(values.shape[:2]),
        )
        logits = torch.cat([last_logits, logits], 1).unfold(1, self.window, 1)
        values = torch.cat([last_values, values], 2).unfold(2, self.window, 1).transpose(1, 2)
        pooled = (values * logits.softmax(2)[:, :, None]).sum(3)
        pooled[:, 0] = best
        is_short = logits[..., :1].isneginf()
        strongest = _strengths(pooled).masked_fill(is_short, -math.inf).cummax(1).indices
        so_far = pooled.where(is_short, pooled.gather(1, strongest))
        return so_far[:, 1:], (logits, values, so_far)

    def _windows(
        self, logits: Tensor, values: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The window that ends at each token, cut off at the start of its example.

        Returns its tokens and their weights, both [tokens, window], and its [tokens, outputs].
        """
        ends, back = (torch.arange(n, device=logits.device) for n in (len(logits), self.window))
        starts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes, output_size=len(logits))
        tokens = ends[:, None] - back
        is_outside, tokens = tokens < starts[:, None], tokens.maximum(starts[:, None])
        weights = logits[tokens].masked_fill(is_outside, -math.inf).softmax(1)
        return tokens, weights, (weights[..., None] * values[tokens]).sum(1)

    def _best_ends(self, pooled: Tensor, sizes: Tensor) -> Tensor:
        """[examples, outputs]: the token at which each output's strongest window ends."""
        owners = torch.repeat_interleave(sizes, output_size=len(pooled))
        tokens = torch.arange(len(pooled), device=pooled.device)
        first_ends = sizes.cumsum(0) - sizes + sizes.clamp(max=self.window) - 1
        strengths = _strengths(pooled.detach())
        strengths = strengths.masked_fill((tokens < first_ends[owners])[:, None], -math.inf)
        highest = torch.segment_reduce(strengths, "max", lengths=sizes, unsafe=True)
        # Not `==`, so that a score that is NaN is passed on.
        candidates = torch.where(strengths < highest[owners], -1, tokens[:, None])
        rows = owners[:, None].expand_as(candidates)
        return torch.zeros_like(highest).long().scatter_reduce(0, rows, candidates, "amax")


def _strengths(pooled: Tensor) -> Tensor:
    """[..., outputs]: what is maximised for each output. Two classes share their log-odds."""
    return pooled.diff().expand_as(pooled) if pooled.shape[-1] == 2 else pooled
