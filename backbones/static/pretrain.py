"""Training skip-gram word2vec and fastText on plain text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from gensim.models import FastText, Word2Vec
from gensim.models.word2vec import MAX_WORDS_IN_BATCH

from backbones.corpus import Corpus
from backbones.static.saving import check_target, save_vectors
from backbones.static.settings import SkipGramSettings
from lightprobe.core.errors import UserError
from lightprobe.core.progress import progress_bars


def pretrain_skip_gram(
    kind: Literal["word2vec", "fasttext"], train: Path, out: Path, settings: SkipGramSettings
) -> int:
    """Train on the text in `train`, save the vectors as `out`, and return how many there are."""
    if not train.is_file():
        raise UserError(f"--train: {train} is not a file.")
    check_target(out)
    build = partial(FastText, bucket=settings.buckets) if kind == "fasttext" else Word2Vec
    model = build(
        sg=1,
        vector_size=settings.dim,
        window=settings.window,
        min_count=settings.min_count,
        workers=settings.workers,
        seed=settings.seed,
    )
    with progress_bars() as progress:
        task = progress.add_task(f"Training {kind}", total=None)
        corpus = Corpus(train, settings.encoding, settings.tokenized)
        model.build_vocab(_Pieces(corpus, lambda words: None))
        if not len(model.wv):
            raise UserError(f"No word of {train} reaches --min-count {settings.min_count}.")
        progress.update(task, total=model.corpus_total_words * settings.epochs)
        pieces = _Pieces(corpus, partial(progress.advance, task))
        model.train(pieces, total_words=model.corpus_total_words, epochs=settings.epochs)
    save_vectors(model, out)
    return len(model.wv)


@dataclass(frozen=True)
class _Pieces:
    """The corpus with long lines cut up, since gensim silently drops the end of each."""

    corpus: Corpus
    advance: Callable[[int], None]

    def __iter__(self) -> Iterator[list[str]]:
        for words in self.corpus:
            for start in range(0, len(words), MAX_WORDS_IN_BATCH):
                piece = words[start : start + MAX_WORDS_IN_BATCH]
                self.advance(len(piece))
                yield piece
