"""The score above which a probe says yes. A saved probe needs this, so it imports little."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def log_odds(logits: Tensor) -> Tensor:
    """[words, classes]: each class against the rest, in nats and float64.

    These keep their order where probabilities would round to 0 or 1.
    """
    padded = functional.pad(logits.double(), (1, 1), value=-math.inf)
    before = padded.logcumsumexp(-1)[:, :-2]
    after = padded.flip(-1).logcumsumexp(-1).flip(-1)[:, 2:]
    return logits - torch.logaddexp(before, after)


class Threshold(NamedTuple):
    """A score strictly above `log_odds` answers yes."""

    log_odds: float
    negatives: int
    """How many negatives set it."""


def threshold_at(negatives: Tensor, rate: float, *, in_sample: bool = False) -> Threshold | None:
    """The lowest threshold that a new negative exceeds with a chance of at most `rate`.

    `negatives` are the scores, [n], of rows that the probe did not train on. A new one is as likely
    to fall in any of the n + 1 gaps between them, so this is the k-th highest, with
    k = floor(rate x (n + 1)). Where k is 0 there is none. With `in_sample`, the rate holds only
    for these very negatives, and there always is one.
    """
    count = len(negatives)
    # Not floor(rate * gaps), which rounding can put off by one.
    ranks = np.arange(1, count + 1)
    shares = (ranks - 1) / max(count, 1) if in_sample else ranks / (count + 1)
    rank = int(np.count_nonzero(shares <= rate))
    return Threshold(float(negatives.kthvalue(count + 1 - rank).values), count) if rank else None


def describe_shortfall(negatives: int, rate: float) -> str:
    """Why `threshold_at` gave none, and the rate that this many negatives do allow."""
    if not rate:
        reason = "No threshold can promise a false-positive rate of 0."
    else:
        needed = math.ceil(round(1 / rate, 9)) - 1
        reason = (
            f"A false-positive rate of {rate:g} takes {needed:,} negatives that the probe did not "
            f"train on, and there are {negatives:,}."
        )
    if not negatives:
        return reason
    # Rounded up to two digits, so that it can be typed back in.
    scale = 10 ** (len(str(negatives)) + 1)
    lowest = -(-scale // (negatives + 1)) / scale
    return f"{reason} The lowest rate that {negatives:,} allow is {lowest:g}."
