"""The user's own tag for each word."""

from collections.abc import Sequence
from typing import cast

from datamodules.formats.conllu import Sentence
from datamodules.treebanks.loading import Treebank
from datamodules.treebanks.tagged import TaggedSentence, load_tagged
from lightprobe.config.schema import Config, DataConfig
from lightprobe.targets.spans import SpanTags
from lightprobe.tasks.base import Tables
from lightprobe.tasks.tagging import TaggingTask


class TagTask(TaggingTask, SpanTags):
    expected_counts = ()

    def __init__(self, config: Config, tables: Tables | None = None) -> None:
        self.tables = tables or {}
        super().__init__(config)

    def read_sentences(self, data: DataConfig) -> Treebank:
        return load_tagged(
            self.tables.get("train", data.train),
            self.tables.get("dev", data.dev),
            self.tables.get("test", data.test),
            transfer=data.transfer,
            text_column=data.text_column,
            label_column=data.label_column,
            limit=data.limit,
            seed=data.seed,
            encoding=data.encoding,
        )

    def tags(self, sentence: Sentence) -> Sequence[str]:
        return cast(TaggedSentence, sentence).tags
