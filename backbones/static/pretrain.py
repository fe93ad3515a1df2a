"""Training skip-gram word2vec and fastText on plain text, and saving vectors without a pickle."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from gensim.models import FastText, KeyedVectors, Word2Vec
from gensim.models.fasttext import save_facebook_model
from gensim.models.word2vec import MAX_WORDS_IN_BATCH
from gensim.utils import SaveLoad

from backbones.corpus import Corpus
from backbones.errors import writing_to
from backbones.pretrain_settings import SkipGramSettings
from lightprobe_core.errors import UserError
from lightprobe_core.progress import progress_bars
from lightprobe_core.storage import atomic_write

SUFFIXES = (".bin", ".txt", ".vec")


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
        model.build_vocab(_ShortLines(corpus, lambda words: None))
        if not len(model.wv):
            raise UserError(f"No word of {train} reaches --min-count {settings.min_count}.")
        progress.update(task, total=model.corpus_total_words * settings.epochs)
        pieces = _ShortLines(corpus, partial(progress.advance, task))
        model.train(pieces, total_words=model.corpus_total_words, epochs=settings.epochs)
    save_vectors(model, out)
    return len(model.wv)


@dataclass(frozen=True)
class _ShortLines:
    """The corpus with long lines cut up, since gensim silently drops the end of each."""

    corpus: Corpus
    advance: Callable[[int], None]

    def __iter__(self) -> Iterator[list[str]]:
        for words in self.corpus:
            for start in range(0, len(words), MAX_WORDS_IN_BATCH):
                piece = words[start : start + MAX_WORDS_IN_BATCH]
                self.advance(len(piece))
                yield piece


def check_target(out: Path) -> None:
    """Refuse, before any long work, a file that `save_vectors` should not write."""
    if out.suffix not in SUFFIXES:
        raise UserError(f"--out: {out} must end in {' or '.join(SUFFIXES)}.")
    if out.exists():
        raise UserError(f"{out} already exists. Choose another --out.")
    with writing_to(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()


def save_vectors(model: Word2Vec | KeyedVectors, out: Path) -> None:
    """A `.bin` is binary, and keeps a fastText model's n-grams. Any other name is text."""
    with writing_to(out), atomic_write(out.absolute()) as partial:
        if isinstance(model, FastText) and out.suffix == ".bin":
            save_facebook_model(model, str(partial))
        else:
            vectors = model if isinstance(model, KeyedVectors) else model.wv
            vectors.save_word2vec_format(str(partial), binary=out.suffix == ".bin")


def convert_pickle(source: Path, out: Path) -> None:
    """Unpickle a gensim model or its vectors, running whatever it holds, and save it safely."""
    check_target(out)
    try:
        model = SaveLoad.load(str(source.absolute()))
    except Exception as error:  # A damaged file can raise nearly anything.
        raise UserError(f"Cannot read {source} as a gensim model: {error}") from None
    if not isinstance(model, Word2Vec | KeyedVectors):
        raise UserError(f"{source} holds a {type(model).__name__}, not word vectors.")
    vectors = model if isinstance(model, KeyedVectors) else model.wv
    if out.suffix == ".bin" and any(" " in str(key) for key in vectors.index_to_key):
        raise UserError(f"{source} has keys with spaces, so --out must end in .txt.")
    save_vectors(model, out)
