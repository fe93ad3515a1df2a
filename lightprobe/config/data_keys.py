"""The keys of the section `data`, grouped by the tasks that read them."""

from dataclasses import dataclass
from typing import Any, Literal

from lightprobe.config.keys import key, read_by, seed_key

Files = str | dict[str, str]
"""A path, or one for each class."""


@read_by("task")
class FileKeys:
    train: Files | None = key(
        None, "A CoNLL-U file, a table, or a file for each class. Alone, it is split.", holds="path"
    )
    dev: Files | None = key(None, "The file that steers the rate and the early stop.", holds="path")
    test: Files | None = key(None, "The file that is scored.", holds="path")
    transfer: list[Files] = key(
        [], "Further treebanks or files to test the same probe on.", holds="path"
    )


@read_by("task")
class PositiveClassKeys:
    positive_class: str | None = key(
        None,
        "Of two, the one to flag. Inferred for 0/1, false/true, no/yes and negative/positive.",
        holds="class",
    )
    require_positive_class: bool = key(
        False, "Refuse two classes if neither is known to be it.", affects="execution"
    )
    false_positive_rate: float = key(0.01, "At which `recall_at_fpr` is taken.", least=0, below=1)


@read_by("task")
class FeatureKeys:
    feature: str | None = key(
        None, "The morphological feature to probe, such as `Number`.", holds="name"
    )


@read_by("task")
class ColumnKeys:
    text_column: str | list[str] = key(
        "text",
        "A name or position, or two for a pair. A lone `messages` stands for `text`.",
        holds="name",
    )
    label_column: str | list[str] = key(
        "label", "The label's column, or several of quantities or of yes and no.", holds="name"
    )


@read_by("task")
class FoldKeys:
    folds: int = key(5, "Of cross-validation. A word list has 10.", least=2, paper=10)


@read_by("task")
class TableKeys(ColumnKeys, FoldKeys):
    group_column: str | None = key(
        None,
        "Rows that share its value stay together. Null finds related rows; `''` finds only copies.",
        holds="name",
        may_be_empty=True,
    )
    split_column: str | None = key(
        None,
        "Holds each row's split. By default `split`, if there.",
        holds="name",
        may_be_empty=True,
    )
    source_column: str | None = key(
        None, "Each of its values is held out in turn, and scored apart.", holds="name"
    )
    baseline_column: list[str] = key(
        [], "Columns of scores that the probe must beat.", holds="name", role="setting"
    )
    cross_validate: Literal["auto"] | bool = key(
        "auto",
        "Test every row of a table. `auto`: under 2,000 rows, with no test of its own.",
        paper=False,
    )
    span_column: str | list[str] = key(
        "span", "Holds the marked word or phrase. Two for two spans.", holds="name"
    )
    minimal_pair: list[str] = key(
        [], "Two columns of texts: the positive class, then the other.", holds="name"
    )
    prompt: str | None = key(
        None, "Makes the text from a row's columns, as in `Is this true? {statement}`."
    )
    label_type: Literal["auto", "classes", "numbers"] = key("auto", "How to read the labels.")
    background: str | None = key(
        None, "Ordinary texts or chats: more negatives, and the threshold's source.", holds="path"
    )
    tokens: str | None = key(
        None, "Pool `all` tokens or a role's, such as `user`, not words.", holds="name"
    )
    chat: bool = key(False, "Make each plain text the user's turn. The next three imply it.")
    generation_prompt: bool = key(False, "End each chat with the opening of the model's reply.")
    system: str | None = key(None, "A system prompt for every chat.")
    template_kwargs: dict[str, Any] = key(
        {}, "For the chat template, such as `{enable_thinking: false}`."
    )


@read_by("task")
class WordListKeys:
    words: str | None = key(None, "A word list of your own.", holds="path", needs="text")


@read_by("task")
class LexiconKeys(WordListKeys, FoldKeys):
    level: Literal["subword", "word"] = key("subword", "A model's vocabulary, or a word list.")
    run_folds: int | None = key(None, "Run only the first N folds.", least=1)
    group_folds: bool = key(
        True, "Keep spellings that differ only in case in one fold.", paper=False
    )


@read_by("task")
class SubstringKeys(LexiconKeys):
    negatives: Literal["random", "length_matched"] = key("random", "For substring training.")
    max_train_pairs: int = key(2_000_000, "Above this, training pairs are sampled.", least=2)
    max_test_pairs: int = key(5_000_000, "Above this, test negatives are sampled.", least=2)


@read_by("task")
class CharacterKeys(LexiconKeys):
    positions: int = key(10, "Characters to predict from each end.", least=1, below=1001)


@read_by("task")
class PresenceKeys(LexiconKeys):
    letters: str | None = key(None, "For `presence`. By default, the 26 commonest.")


@dataclass(frozen=True)
class DataConfig(
    PresenceKeys, CharacterKeys, SubstringKeys, TableKeys, FeatureKeys, PositiveClassKeys, FileKeys
):
    name: str | None = key(
        None, "`sample`, a treebank, or a word list. Paths win over it.", holds="path", needs="text"
    )
    limit: int | None = key(
        None,
        "A treebank's first N sentences in each split, or a sample of N rows or words.",
        least=1,
    )
    encoding: str = key("utf-8", "Of your own files.", holds="name", needs="text")
    seed: int = seed_key(
        0, "Of splits, folds and samples, which stay the same across `seed`.", needs="training"
    )
    standardise: bool = key(
        True,
        "Scale features by the training data's mean and deviation.",
        needs="training",
        paper=False,
    )
    max_unknown: float = key(
        0.5, "A larger share of unknown words is an error.", least=0, needs="layer"
    )
