"""The settings of skip-gram training. No gensim here: `--help` reads the defaults."""

from dataclasses import dataclass

from lightprobe.core.errors import UserError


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
        for name in ("dim", "window", "epochs", "min_count", "buckets", "workers"):
            if (value := getattr(self, name)) < 1:
                raise UserError(f"--{name.replace('_', '-')} is {value}, not above 0.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed is {self.seed}, not from 0 to 2^32 - 1.")
