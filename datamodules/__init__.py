"""Files to batches: examples, labels, splits and the vector cache.

The public names are listed in `__init__.pyi`. They load on first use, which keeps torch out of
`--help` and config errors.
"""

import lazy_loader

from lightprobe.core.moved import keep_importable

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
keep_importable(
    __name__,
    "conllu folds labelled_texts lexicon sentences sources spelling substrings tables tensors "
    "treebank word_lists",
)
