"""The splits of the user's own tagged sentences."""

from collections.abc import Sequence

from datamodules.formats.conllu import Sentence
from datamodules.formats.table_files import Given, digest_of, origin_of
from datamodules.splitting import SPLITS, fill_missing_splits, origins_by_split
from datamodules.tables.columns import Names, names_of
from datamodules.treebanks.annotations import UNLABELLED
from datamodules.treebanks.loading import Treebank
from datamodules.treebanks.tag_schemes import fits_scheme, marks_spans
from datamodules.treebanks.tagged import LABEL, TEXT, TaggedSentence, read_tagged
from lightprobe.core.errors import UserError, each


def load_tagged(
    train: Given,
    dev: Given | None = None,
    test: Given | None = None,
    *,
    transfer: Sequence[str] = (),
    text_column: Names = TEXT,
    label_column: Names = LABEL,
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Treebank:
    """Read files with a word on each line, or tables with a list of words and a list of tags.

    Each sentence has its `tags`. The other arguments are those of `load_treebank`.
    """
    text, label = _one(text_column, "text"), _one(label_column, "label")
    origins = origins_by_split(train, dev, test, transfer)
    splits: dict[str, list[TaggedSentence]] = {}
    digests, notes = {}, list[str]()

    def read(split: str) -> None:
        origin = origins[split]
        digests[f"{split}/{origin.name}"] = digest_of(origin)
        splits[split], own = read_tagged(origin, text, label, encoding)
        notes.extend(note for note in own if note not in notes)
        if len(splits[split]) > 1 and all(len(sentence.words) == 1 for sentence in splits[split]):
            raise UserError(
                f"Every sentence of {origin} has one word. Give a word on each line with blank "
                "lines only between sentences, or a list of words in each row. For words without "
                "a context, set task=label."
            )

    each(read, origins)
    notes += _notes_on_tags(splits)
    notes += fill_missing_splits(splits, lambda sentence: sentence.words, origins["train"], seed)
    kept = {split: list[Sentence](splits[split][:limit]) for split in (*SPLITS, *origins)}
    return Treebank(kept, digests, notes)


def read_untagged(
    source: Given, text_column: Names = TEXT, encoding: str = "utf-8"
) -> list[TaggedSentence] | None:
    """Every sentence in order, or None for a file of plain text."""
    digest_of(origin := origin_of(source))
    return read_tagged(origin, _one(text_column, "text"), None, encoding)[0] or None


def _one(given: Names, key: str) -> str:
    if len(names := names_of(given)) != 1:
        raise UserError(f"data.{key}_column must name one column with task=tag.")
    return names[0]


def _notes_on_tags(splits: dict[str, list[TaggedSentence]]) -> list[str]:
    """Why tags that seem meant to mark spans will not be scored as spans."""
    tags = {tag for sentence in splits["train"] for tag in sentence.tags} - {UNLABELLED}
    if all(tag.isdecimal() for tag in tags):
        return ["The tags are numbers, so there is no span_f1. For it, give names such as B-PER."]
    if marks_spans([tag for tag in tags if fits_scheme(tag)]):
        for split, sentences in splits.items():
            for sentence in sentences:
                for word, tag in enumerate(sentence.tags):
                    if tag != UNLABELLED and not fits_scheme(tag):
                        so = "there is no span_f1" if split == "train" else "it marks no span"
                        return [f"{sentence.where(word)}: {tag!r} is not a BIO tag, so {so}."]
    return []
