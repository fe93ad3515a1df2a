"""gensim's named sets of vectors."""

import os
from pathlib import Path

from backbones.downloads import fetch

URL = "https://github.com/RaRe-Technologies/gensim-data/releases/download"
NAMES = (
    *(f"glove-wiki-gigaword-{width}" for width in (50, 100, 200, 300)),
    *(f"glove-twitter-{width}" for width in (25, 50, 100, 200)),
    "word2vec-google-news-300",
    "word2vec-ruscorpora-300",
    "fasttext-wiki-news-subwords-300",
    "conceptnet-numberbatch-17-06-300",
)


def fetch_named(name: str) -> Path:
    """The set's data file alone: `gensim.downloader` would also fetch Python, and run it."""
    gensim_data = Path(os.environ.get("GENSIM_DATA_DIR", "~/gensim-data")).expanduser()
    if (earlier := gensim_data / name / f"{name}.gz").is_file():
        return earlier
    return fetch(f"vectors/{name}.gz", f"{URL}/{name}/{name}.gz", sha256=None)
