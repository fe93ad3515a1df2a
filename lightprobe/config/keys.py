"""What a config key says about itself. Each one is declared with `key`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar, dataclass_transform

Keys = TypeVar("Keys", bound=type)


@dataclass(frozen=True)
class Key:
    """The defaults are the cautious ones: a key changes everything, and its text is private."""

    default: Any
    doc: str
    least: float | None = None
    below: float | None = None
    paper: Any = None
    """The default under `protocol: paper`, where that differs."""
    affects: Literal["data", "fit", "member", "execution", "study"] = "data"
    """What changes with it:

    - `data`: which examples are read, or how they are labelled, split or tokenised.
    - `fit`: only the numbers. Cells that differ in it share one pass over their files.
    - `member`: only one probe of a bank. Cells that differ in it share a job.
    - `execution`: no number, so it is no part of a cell's identity.
    - `study`: no number, and it holds for a whole study, so a grid cannot vary it.
    """
    needs: Literal["training", "steps", "text", "layer"] | None = None
    """It is ignored unless a probe is trained, the solver takes steps, the model is run on text
    (and is not just a table of embeddings), or a layer is probed."""
    holds: Literal["text", "name", "path", "model", "class"] = "text"
    """What a text in it is, and so what W&B may see. A `model` is a path or an id on the hub."""
    role: Literal["question", "setting", "apart"] | None = None
    """In a report. Scores do not compare across a `question`, a `setting` tells rows apart, and the
    others have a place of their own. By default, keys of `data` are questions, and others settings.
    """
    is_unordered: bool = False
    """Whether another order of its list makes the same cell."""
    may_be_empty: bool = False
    """Whether an empty text is a value of its own, and not null."""

    # The schema fills these in, from where the key stands.
    type: Any = None
    owner: Any = None
    """The dataclass that declares it."""
    read_by: str | None = None
    """The key that chooses the pieces that may read it. None if every cell does."""


def key(default: Any, doc: str, **traits: Any) -> Any:
    """A field of a config's dataclass. `traits` are fields of `Key`."""
    metadata = {"key": Key(default, doc, **traits)}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


seed_key = partial(key, least=0, below=2**32)
fit_key = partial(key, affects="fit", needs="training")
step_key = partial(key, affects="fit", needs="steps")
study_key = partial(key, affects="study")


@dataclass_transform(frozen_default=True)
def read_by(choice: str) -> Callable[[Keys], Keys]:
    """Make a frozen dataclass of keys that only some tasks, backbones or other pieces read.

    `choice` is the key that chooses among those pieces. Each that reads them says so in its entry
    in the registry.
    """

    def declare(keys: Any) -> Any:
        keys.read_by = choice
        return dataclass(frozen=True)(keys)

    return declare
