"""What a backbone offers if it writes text: greedy replies, with or without an edit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from backbones.text import Text

MAX_NEW_TOKENS = 32
"""The length at which a reply is cut off, unless the user sets another."""


class Shift(NamedTuple):
    """An edit that adds `step` [dim] at a layer, to every token but a start token."""

    layer: int
    step: Tensor
    spares_first_token: bool = False
    """Whether any token that opens a prompt counts as a start token, as a chat's does."""


class Reply(NamedTuple):
    text: str
    confidence: float
    """The mean natural log-probability of its tokens. The end token counts only if it is alone."""
    is_cut_off: bool
    first_token: Tensor
    """[vocabulary]: the natural log-probabilities from which it began."""


class Generator(ABC):
    """Only `generate` loads weights."""

    name: str

    @property
    @abstractmethod
    def window(self) -> int:
        """The most tokens that a prompt and its reply may have."""

    @property
    @abstractmethod
    def has_chat_template(self) -> bool: ...

    @abstractmethod
    def tokenize(self, prompts: Sequence[Text]) -> list[list[int]]:
        """The ids that each reply continues."""

    @abstractmethod
    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, shift: Shift | None = None
    ) -> Iterator[dict[int, Reply]]:
        """Each batch as it ends, by the places of its prompts."""


@runtime_checkable
class Generates(Protocol):
    """A backbone that may write text."""

    def generator(self, device: torch.device) -> Generator: ...
