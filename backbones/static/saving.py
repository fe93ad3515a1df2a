"""Writing word vectors in the formats of word2vec and fastText, which hold no pickle."""

import tempfile
from pathlib import Path

from gensim.models import FastText, KeyedVectors, Word2Vec
from gensim.models.fasttext import save_facebook_model
from gensim.utils import SaveLoad

from backbones.errors import writing_to
from lightprobe.core.errors import UserError
from lightprobe.core.storage import atomic_write

SUFFIXES = (".bin", ".txt", ".vec")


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
