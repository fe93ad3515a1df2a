"""What the tasks of Hiraoka and Okazaki (2024) share: a lexicon, cut into folds."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from backbones.base import Backbone
from backbones.text import Text
from datamodules.formats.word_lists import WordList, load_word_list
from datamodules.spelling.lexicon import Lexicon, make_folds, require_encoder, sample_texts
from datamodules.spelling.tokens import FoldDataModule, FoldOptions
from datamodules.splitting import Fold
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config, DataConfig
from lightprobe.outcome import Record
from lightprobe.tasks.base import Preview, TrainedTask

PAPER_WIDTH = 2096

FoldData = TypeVar("FoldData", bound=FoldDataModule)


def read_word_list(data: DataConfig) -> tuple[WordList, dict[str, str]]:
    """The list that the config names, and its file's digest."""
    words = load_word_list(data.name or "wiktionary", path=data.words, encoding=data.encoding)
    return words, {words.path.name: words.digest}


class SurfaceTask(TrainedTask[FoldData]):
    has_folds = True
    default_hidden = PAPER_WIDTH

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.word_list = None
        if config.data.level == "word":
            self.word_list, self.files = read_word_list(config.data)

    @abstractmethod
    def fold_data(self, lexicon: Lexicon, fold: Fold, options: FoldOptions) -> FoldData: ...

    def prepare(self, sources: Sequence[Source]) -> Mapping[str, Sequence[Text]]:
        backbone, data = sources[0].backbone, self.config.data
        if self.word_list is None:
            if not backbone.has_token_table:
                Backbone.token_table(backbone)  # Raises the refusal.
            return {}
        require_encoder(backbone)
        texts = sample_texts(self.word_list, data.limit, data.seed)
        self._cut([text.string for text in texts])
        return {"list": texts}

    def preview(self, sources: Sequence[Source]) -> Preview:
        """Of the first fold."""
        data, listed = self.config.data, self.prepare(sources)
        if self.word_list is None:
            lexicon = Lexicon.of_subwords(sources, limit=data.limit, seed=data.seed)
        else:
            words = [text.string for text in listed["list"]]
            lexicon = Lexicon(words, words, list(sources), [], [self.word_list.counts])
        first = self.fold_data(lexicon, self._cut(lexicon.surfaces)[0], self.data_options(()))
        first.labelled_rows()  # Refuses too few words, and counts what is left out.
        texts = {k: [Text.from_words([word]) for word in own] for k, own in first.surfaces.items()}
        labels = self.shown_labels(first.surfaces["train"])
        tokens = None if self.word_list else [lexicon.tokens[row] for row in first.fold["train"]]
        counts = lexicon.source_counts[0] + first.counts
        return Preview(texts, ([x] for x in labels), Counter(labels), counts, tokens, True)

    def shown_labels(self, surfaces: Sequence[str]) -> list[str]:
        """For `lightprobe check`. Empty if a word has no one label."""
        return []

    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[FoldData]:
        data = self.config.data
        if self.word_list is None:
            lexicon = Lexicon.of_subwords(sources, limit=data.limit, seed=data.seed)
        else:
            lexicon = Lexicon.of_words(
                self.word_list,
                sources,
                limit=data.limit,
                seed=data.seed,
                max_unknown=data.max_unknown,
                accelerator=self.config.trainer.accelerator,
            )
        for fold in self._cut(lexicon.surfaces)[: data.run_folds]:
            yield self.fold_data(lexicon, fold, self.data_options(controls))

    def data_options(self, controls: Sequence[str]) -> FoldOptions:
        return {**super().data_options(controls), "sample_seed": self.config.data.seed}

    def repeated(self, data: FoldData) -> float:
        known = {surface.casefold() for surface in data.surfaces["train"]}
        test = data.surfaces["test"]
        return sum(surface.casefold() in known for surface in test) / len(test)

    def test_tokens(self, data: FoldData) -> Iterator[tuple[Record, str]]:
        """How each line of the predictions begins, and its surface."""
        for row, surface in zip(data.fold["test"], data.surfaces["test"], strict=True):
            yield {"token": data.lexicon.tokens[row], "surface": surface}, surface

    def _cut(self, surfaces: Sequence[str]) -> list[Fold]:
        data = self.config.data
        return make_folds(surfaces, data.folds, grouped=data.group_folds, seed=data.seed)
