"""The options of `lightprobe pretrain`. No torch or gensim here: `--help` reads the defaults."""

import math
from dataclasses import dataclass

from lightprobe_core.errors import UserError


@dataclass(frozen=True)
class LstmSettings:
    """Everything but the text that decides the weights. Each is a command-line option."""

    layers: int = 2
    hidden: int = 256
    epochs: int = 6
    batch_size: int = 32
    bptt: int = 32
    lr: float = 0.006
    dropout: float = 0.2
    samples: int = 1024
    min_count: int = 2
    max_vocab: int = 50_000
    tokenized: bool = False
    encoding: str = "utf-8"
    seed: int = 0

    def __post_init__(self) -> None:
        _check(self, "layers", "hidden", "epochs", "batch_size", "bptt", "lr", "min_count")
        _require(self, "dropout", 0 <= self.dropout < 1, "at least 0 and below 1")
        _require(self, "samples", self.samples >= 0, "at least 0")
        _require(self, "max_vocab", self.max_vocab > 2, "above 2")


@dataclass(frozen=True)
class SkipGramSettings:
    """Everything but the text that decides the vectors. Each is a command-line option."""

    dim: int = 300
    window: int = 5
    epochs: int = 5
    min_count: int = 5
    buckets: int = 2_000_000
    workers: int = 1
    tokenized: bool = False
    encoding: str = "utf-8"
    seed: int = 0

    def __post_init__(self) -> None:
        _check(self, "dim", "window", "epochs", "min_count", "buckets", "workers")


def _check(settings: LstmSettings | SkipGramSettings, *positive: str) -> None:
    for name in positive:
        _require(settings, name, 0 < getattr(settings, name) < math.inf, "above 0")
    _require(settings, "seed", 0 <= settings.seed < 2**32, "from 0 to 2^32 - 1")


def _require(settings: object, name: str, holds: bool, rule: str) -> None:
    if not holds:
        raise UserError(f"--{name.replace('_', '-')} is {getattr(settings, name)}, not {rule}.")
