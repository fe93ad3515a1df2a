"""Finding every substring pair of the Sudachi list, against comparing all pairs."""

import time

import numpy as np

from datamodules import load_word_list
from datamodules.spelling.substrings import positive_pairs

SAMPLED_WORDS = 100


def main() -> None:
    words = load_word_list("sudachi").words
    started = time.perf_counter()
    pairs = positive_pairs(words)
    indexed = time.perf_counter() - started

    sample = np.random.default_rng(0).choice(len(words), SAMPLED_WORDS, replace=False)
    started = time.perf_counter()
    compared = {
        (row, other)
        for row, word in ((row, words[row]) for row in sample)
        for other, part in enumerate(words)
        if part in word and part != word
    }
    brute_force = (time.perf_counter() - started) * len(words) / SAMPLED_WORDS
    if compared != set(map(tuple, pairs[np.isin(pairs[:, 0], sample)])):
        raise SystemExit("The index and the comparison disagree.")
    print(f"{len(pairs):,} pairs among {len(words):,} words in {indexed:.1f} s")
    print(
        f"{brute_force / indexed:,.0f} times as fast as comparing, timed on {SAMPLED_WORDS} words"
    )


if __name__ == "__main__":
    main()
