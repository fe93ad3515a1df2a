"""How numbers are written into a prediction, in training and by a saved probe."""

from collections.abc import Sequence

from torch import Tensor

Record = dict[str, object]
"""A line of `predictions.jsonl`."""


def rounded(probabilities: Tensor) -> list[float]:
    """[n], for a record. Significant digits, since the smallest still rank the surest answers."""
    return [float(f"{value:.5g}") for value in probabilities.tolist()]


def token_record(
    string: str, spans: Sequence[tuple[int, int]], scores: Tensor, weights: Tensor | None = None
) -> Record:
    """Each token's start and end in `shown`, its score, and any weight. Tensors are [tokens]."""
    columns = [rounded(own) for own in (scores, weights) if own is not None]
    tokens = [[*span, *numbers] for span, *numbers in zip(spans, *columns, strict=True)]
    return {"shown": string, "tokens": tokens}
