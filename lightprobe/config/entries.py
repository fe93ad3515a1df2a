"""What the registry knows of a piece without importing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TaskEntry:
    target: Any
    """The `Task` class, or its import path."""
    description: str
    """Completes "We probed the model for ..."."""
    keys: frozenset[str]
    """The config keys that it reads, beyond those that all tasks do."""
    controls: Sequence[str]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    required: Sequence[str] = ()
    """The keys of `data` that have to be set."""
    trains: bool = True
    has_classes: bool = True
    """Whether its labels can be classes, as some scores need."""
    code: str | None = None
    """A plugin's digest, taken when it registers."""

    @property
    def reads_lexicon(self) -> bool:
        """Whether it probes single tokens or words, in folds."""
        return "data.level" in self.keys

    def reads_embeddings(self, level: str) -> bool:
        """Whether, at this `data.level`, it reads only the backbone's table of tokens."""
        return self.reads_lexicon and level == "subword"

    def reads_layer(self, level: str) -> bool:
        return "backbone.layer" in self.keys and not self.reads_embeddings(level)

    @property
    def is_structural(self) -> bool:
        return "probe.rank" in self.keys

    @property
    def labels_rows(self) -> bool:
        """Whether a label is about a whole text or a span, which is pooled."""
        return "data.tokens" in self.keys

    @property
    def reads_table(self) -> bool:
        return "data.label_column" in self.keys


@dataclass(frozen=True)
class Factory:
    """A class or a function, or its import path."""

    target: Any
    options: Sequence[str] = ()
    """The keys of its config section that it takes as arguments."""
    reads_running_text: bool = False
    code: str | None = None
    pools_tokens: bool = False
    """Of a probe: whether it is given all the tokens of a text, in place of one pooled vector."""
