"""What each built-in task is, and which keys it reads. Its code is in `lightprobe/tasks/`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightprobe.config import backbone_keys, data_keys, schema
from lightprobe.config.schema import keys_of

TWINS = ("random", "random_above_embeddings")
"""The controls that probe a randomly initialised model."""


@dataclass(frozen=True)
class TaskEntry:
    """All that is known of a task without importing it."""

    target: Any
    """The `Task` class, or its import path."""
    description: str
    """Completes "We probed the model for ..."."""
    keys: frozenset[str]
    """The config keys that it reads, beyond those that all tasks do."""
    controls: Sequence[str] = ("word_type", "shuffle", *TWINS)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    required: Sequence[str] = ()
    """The keys of `data` that have to be set."""
    trains: bool = True
    has_classes: bool = True
    """Whether its labels can be classes, as some scores need."""
    is_structural: bool = False
    """Whether it probes a sentence's tree, with a map of rank `probe.rank`."""
    reads_table: bool = False
    labels_rows: bool = False
    """Whether a label is about a whole text or a span, which is pooled."""
    reads_lexicon: bool = False
    """Whether it probes single tokens or words, in folds."""
    code: str | None = None
    """A plugin's digest, taken when it registers."""

    def reads_embeddings(self, level: str) -> bool:
        """Whether, at this `data.level`, it reads only the backbone's table of tokens."""
        return self.reads_lexicon and level == "subword"

    def reads_layer(self, level: str) -> bool:
        return self.trains and not self.reads_embeddings(level)


def _tagging(name: str, description: str, *more_keys: type) -> TaskEntry:
    keys = keys_of(
        data_keys.FileKeys, backbone_keys.SpacingKeys, data_keys.PositiveClassKeys, *more_keys
    )
    return TaskEntry(f"lightprobe.tasks.tagging:{name}", description, keys)


def _trees(name: str, description: str) -> TaskEntry:
    return TaskEntry(
        f"lightprobe.tasks.trees:{name}",
        description,
        keys_of(data_keys.FileKeys, backbone_keys.SpacingKeys, schema.StructuralKeys),
        controls=TWINS,
        has_classes=False,
        is_structural=True,
    )


def _spelling(name: str, description: str, keys: type, has_classes: bool = True) -> TaskEntry:
    return TaskEntry(
        f"lightprobe.tasks.spelling:{name}",
        description,
        keys_of(keys),
        controls=("shuffle", *TWINS),
        defaults={
            "scores": ["dibs"],
            "data.folds": 10,
            "probe.kind": "mlp",
            "probe.layers": 2,
            "trainer.batch_size": 256,
            "trainer.precision": "auto",
        },
        has_classes=has_classes,
        reads_lexicon=True,
    )


_HEWITT = "with the structural probe of Hewitt and Manning (2019)"
_HIRAOKA = "as in Hiraoka and Okazaki (2024)"

TASKS: dict[str, TaskEntry] = {
    "upos": _tagging("UposTask", "universal part-of-speech tags"),
    "xpos": _tagging("XposTask", "the treebank's own part-of-speech tags"),
    "deprel": _tagging("RelationTask", "dependency relations"),
    "feature": replace(
        _tagging("FeatureTask", "a morphological feature", data_keys.FeatureKeys),
        required=["feature"],
    ),
    "distance": _trees("DistanceTask", f"tree distances, {_HEWITT}"),
    "depth": _trees("DepthTask", f"tree depths, {_HEWITT}"),
    "parse": _trees(
        "ParseTask", "labelled dependency trees, as in DepProbe (Müller-Eberstein et al. 2022)"
    ),
    "label": TaskEntry(
        "lightprobe.tasks.table:TableTask",
        "the labels of a table",
        keys_of(
            data_keys.FileKeys,
            data_keys.TableKeys,
            data_keys.PositiveClassKeys,
            schema.TextBaselineKeys,
            schema.AskConfig,
        ),
        required=["train"],
        reads_table=True,
        labels_rows=True,
    ),
    "tag": TaskEntry(
        "lightprobe.tasks.tagging:TagTask",
        "a tag for each word",
        keys_of(data_keys.FileKeys, data_keys.ColumnKeys, data_keys.PositiveClassKeys),
        # The config `table` asks for text_only. Here the look-up baseline is what the text gives.
        defaults={"headline": "auto", "text_only": True},
        required=["train"],
        reads_table=True,
    ),
    "length": _spelling(
        "LengthTask", f"token length, {_HIRAOKA}", data_keys.LexiconKeys, has_classes=False
    ),
    "substring": _spelling("SubstringTask", f"substrings, {_HIRAOKA}", data_keys.SubstringKeys),
    "character": _spelling(
        "CharacterTask", f"the character at each position, {_HIRAOKA}", data_keys.CharacterKeys
    ),
    "presence": _spelling(
        "PresenceTask",
        "the presence of each letter, as in Kaushal and Mahowald (2022)",
        data_keys.PresenceKeys,
    ),
    "length_prompt": TaskEntry(
        "lightprobe.tasks.length_prompt:LengthPromptTask",
        f"word length by prompting, {_HIRAOKA}",
        keys_of(data_keys.WordListKeys, schema.PromptKeys),
        controls=TWINS,
        defaults={"scores": [], "data.limit": 1000},
        trains=False,
    ),
}
