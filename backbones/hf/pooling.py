"""From the states of tokens to one vector for each word, on the model's device."""

from typing import Literal

from torch.nn.functional import embedding_bag

from backbones.base import Encoded
from backbones.devices import to_device
from backbones.hf.alignment import Alignment
from backbones.hf.forward import TokenStates
from backbones.ranges import members_of, ranges_of, sizes_of

WordPooling = Literal["mean", "max", "first", "last"]
Pooling = Literal[WordPooling, "summary"]
"""`summary` gives every word the state of the position that has seen the whole text."""


def pool_words(alignment: Alignment, pooling: WordPooling, batch: TokenStates) -> Encoded:
    """Its `indices` count the texts of `alignment`."""
    text_tokens, text_words = alignment.text_tokens[batch.texts], alignment.text_words[batch.texts]
    words = members_of(text_words)
    # Each word's range among the tokens of this batch alone.
    shifts = (ranges_of(sizes_of(text_tokens)) - text_tokens).repeat(sizes_of(text_words), axis=0)
    word_tokens = alignment.word_tokens[words] + shifts
    if pooling == "first":
        word_tokens[:, 1] = word_tokens[:, 0] + 1
    elif pooling == "last":
        word_tokens[:, 0] = word_tokens[:, 1] - 1
    tokens = members_of(word_tokens)
    device = next(iter(batch.states.values())).device
    rows = to_device(tokens if batch.rows is None else batch.rows[tokens], device)
    starts = to_device(ranges_of(sizes_of(word_tokens))[:, 0].copy(), device)
    mode = "max" if pooling == "max" else "mean"
    vectors = {
        layer: embedding_bag(rows.to(states.device), states, starts.to(states.device), mode=mode)
        for layer, states in batch.states.items()
    }
    counts, by_text = alignment.count(words), alignment.count_by_text(batch.texts)
    if batch.is_windowed:
        counts["windowed_texts"] = by_text[0]["windowed_texts"] = 1
    return Encoded(batch.texts.tolist(), vectors, counts, by_text)
