"""What every backbone offers."""

import json
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from backbones.editor import Editor
from backbones.text import Text, TokenReader
from lightprobe_core.errors import UserError

Init = Literal["pretrained", "random", "random_above_embeddings"]
MODEL_LOCK = threading.RLock()
"""Held while a model is built, copied, hooked or read.

There is one for the process: probes may share a model, and building one changes the state of torch.
"""


@dataclass(frozen=True)
class Encoded:
    """The word vectors of some of the texts given to `Backbone.encode`."""

    indices: Sequence[int]
    """Which texts these are."""
    vectors: dict[int, Tensor]
    """For each layer, [words, dim]: the words of those texts in order, on any device."""
    counts: Counter[str] = field(default_factory=Counter)
    """What was replaced or cut, by cause. `unknown_words` are those outside the vocabulary."""
    by_text: Sequence[Counter[str]] = ()
    """The same for each text. Without it, the cache has a batch with any `counts` run again, a
    text at a time."""


@dataclass(frozen=True)
class TokenTable:
    """A model's input embeddings, for the tokens that spell some text."""

    tokens: list[str]
    """As the vocabulary writes them, such as `##ing`."""
    surfaces: list[str]
    """The text of each, such as `ing`."""
    vectors: Tensor
    """[tokens, dim], float32, on the CPU."""
    counts: Counter[str]
    """The tokens left out, by cause."""


@dataclass(frozen=True)
class Pieces:
    """How a model divides some texts into tokens, as `Backbone.pieces` returns it."""

    of_words: list[list[str]]
    """The tokens of each word, with the texts laid end to end."""
    counts: Counter[str]
    """As `Encoded.counts`."""


class BackboneFiles:
    """What a backbone was built from. This one is for a user's own, whose files are trusted."""

    code: str | None = None
    """The digest of the plugin that defines it, which joins the fingerprint in the cache's key."""

    def check(self, fingerprint: Mapping[str, Any]) -> None:
        """Raise a `UserError` if its files are no longer those that gave this fingerprint."""


class Backbone(ABC):
    """A frozen model that gives one vector per word.

    A constructor's arguments are named after the `backbone.*` config keys that it reads. Nothing
    but `encode`, `pieces` and `token_table` may load weights, so that a cache hit loads no model.
    """

    reads_running_text: ClassVar[bool] = False
    """Whether vectors depend on `Text.string`, and so on spacing, or on `Text.words` alone."""

    contextual: ClassVar[bool] = True
    """False for a table of vectors, which has no encoder to read a word with."""

    name: str
    built_from = BackboneFiles()

    @property
    @abstractmethod
    def widths(self) -> Sequence[int]:
        """The size of a vector at each layer. Layer 0 is the embeddings.

        A backbone that reads a site within the layers has 0 for those that lack it.
        """

    @property
    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """Everything but text and layer that changes the vectors, as JSON: the cache's key."""

    @abstractmethod
    def encode(
        self, texts: Sequence[Text], layers: Sequence[int], device: torch.device
    ) -> Iterator[Encoded]:
        """Yield each text's vectors exactly once, in any order. `layers` are not negative."""

    @property
    def vector_dtype(self) -> torch.dtype:
        """The one that the model computes in, and so the one in which words' vectors are kept."""
        return torch.float32

    def pieces(self, texts: Sequence[Text]) -> Pieces:
        """What `encode` would read, found without running the model. By default, whole words."""
        return Pieces([[word] for text in texts for word in text.words], Counter())

    @property
    def token_reader(self) -> TokenReader | None:
        """None for a model whose tokens are words. Otherwise `encode` honours `Text.tokens`."""
        return None

    @property
    def has_token_table(self) -> bool:
        """Whether `token_table` is on offer. A subclass offers it by overriding it."""
        return type(self).token_table is not Backbone.token_table

    def token_table(self) -> TokenTable:
        """The input embeddings and the text that each stands for."""
        raise UserError(f"{self.name} has no vocabulary of subwords. Set data.level=word.")

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """The keys in which a fingerprint that was kept as JSON differs from this one."""
        current = json.loads(json.dumps(self.fingerprint))
        return sorted(key for key in {*current, *stored} if current.get(key) != stored.get(key))

    @property
    def identity(self) -> dict[str, Any] | None:
        """What a saved probe knows the model by, as JSON, if the fingerprint will not do.

        The first call may load the weights, and so extraction makes it.
        """
        return None

    @property
    def token_table_identity(self) -> dict[str, Any] | None:
        """The same, for a probe that reads only `token_table`."""
        return None

    @property
    def cautions(self) -> list[str]:
        """Any doubt that the model is read rightly, as sentences for the user."""
        return []

    @property
    def idle_options(self) -> dict[str, str]:
        """The arguments that do nothing on this model, each with the reason: "has no effect …"."""
        return {}

    def editor(self, device: torch.device) -> Editor:
        """What runs the model on with an edit, up to its predictions. It loads no weights yet."""
        raise UserError(
            f"interventions: {self.name} gives vectors but predicts no text, so an edit has "
            "nothing to change. Use a causal or masked Hugging Face model, or an LSTM."
        )

    def split_into_heads(self) -> Sequence["Backbone"]:
        """At the site `head`, a backbone for each. They share this one's model and its cache."""
        raise UserError(f"backbone.head: {self.name} has no heads to choose from.")

    def stored_with(self, layer: int) -> tuple["Backbone", slice]:
        """The backbone whose vectors the cache keeps, and this one's columns in them."""
        return self, slice(None)

    def release(self) -> None:
        """Free the weights. A later call may load them again."""

    def resolve_layer(self, layer: int) -> int:
        """Turn a layer that may count from the top into one that counts from the embeddings."""
        count = len(self.widths)
        if not -count <= layer < count:
            raise UserError(
                f"backbone.layer: {layer} is out of range. {self.name} has layers 0 (the "
                f"embeddings) to {count - 1}, or -{count} to -1 counted from the top."
            )
        return layer % count
