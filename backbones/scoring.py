"""What a language model predicts under edits: its loss on texts, and its choice of answers."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from backbones.batching import length_bands, map_bands
from backbones.editor import Edit, Editor, Query, Spelling
from backbones.ranges import Integers, cut_windows, members_of, ranges_of, sizes_of
from backbones.text import Text
from lightprobe.core.errors import UserError
from lightprobe.core.progress import progress_bars


def loss_queries(
    editor: Editor, owner: int, spelling: Spelling, scored: Integers
) -> Iterator[tuple[Query, Integers]]:
    """A query for each window that has a token to score, with those tokens' places in the text."""
    prefix, suffix, is_causal = spelling.prefix, spelling.suffix, editor.mask_id is None
    given, room = spelling.ids.copy(), editor.window - len(prefix) - len(suffix)
    if editor.mask_id is not None:
        given[scored] = editor.mask_id
    read = kept = np.array([[0, len(given)]])
    if len(given) > room:
        read, kept = cut_windows(0, len(given), room, is_causal)
    for (start, stop), (first, last) in zip(read, kept, strict=True):
        shift = len(prefix) - start
        tokens = scored[(first <= scored) & (scored < last) & (scored + shift >= is_causal)]
        if not len(tokens):
            continue
        ids = np.array([*prefix, *given[start:stop], *suffix])
        places = tokens + shift - is_causal
        if is_causal:
            ids = ids[: places[-1] + 1]
        edited = np.arange(len(prefix), min(stop + shift, len(ids)))
        types = _types(spelling, start, len(ids))
        yield Query(owner, ids, edited, places, spelling.ids[tokens], types), tokens


def answer_query(
    editor: Editor,
    owner: int,
    spelling: Spelling,
    read: Integers,
    tail: Sequence[int],
    answers: Sequence[Sequence[int]],
) -> Query:
    """The answers are of one length. A text that is too long loses its beginning."""
    room = editor.window - len(spelling.prefix) - len(tail) - len(spelling.suffix)
    start = max(len(spelling.ids) - room, 0)
    if len(read) and read[-1] < start:
        raise UserError(
            f"A test text has {len(spelling.ids):,} tokens, and {editor.name} reads at most "
            f"{editor.window:,}, so it cannot see both the steered tokens and the answer."
        )
    opening = [*spelling.prefix, *spelling.ids[start:]]
    places = len(opening) - (editor.mask_id is None) + np.arange(len(answers[0]))
    ids = np.array([*opening, *tail, *spelling.suffix])
    return Query(
        owner,
        ids,
        read[read >= start] - start + len(spelling.prefix),
        np.tile(places, len(answers)),
        np.concatenate(answers),
        _types(spelling, start, len(ids)),
    )


def _types(spelling: Spelling, start: int, size: int) -> Integers | None:
    """Of a query that reads a text from `start`. What follows the text has its last type."""
    if spelling.types is None:
        return None
    types = np.pad(spelling.types[start:], (len(spelling.prefix), 0))
    return np.pad(types, (0, size), mode="edge")[:size]


MASKED_SHARE = 0.15
NO_WORD = -1

Floats = NDArray[np.float64]


class Losses(NamedTuple):
    bits: Floats
    """[1 + edits, tokens]: the cost of each token that is scored, first without an edit."""
    texts: Integers
    """[tokens]: the text that it is in."""
    words: Integers
    """[tokens]: its word, with the texts laid end to end, or `NO_WORD` for a bare space."""


class Prompt(NamedTuple):
    text: Text
    words: tuple[int, int]
    """The half-open range of its words that a probe reads."""


def token_losses(editor: Editor, texts: Sequence[Text], edits: Sequence[Edit], seed: int) -> Losses:
    """The model's own loss, with every token of the texts edited.

    It is taken on each next token, or in a masked model on a share of them that `seed` draws.
    """
    spellings = editor.spell(texts)
    chosen = [own.scored for own in spellings]
    if editor.mask_id is not None:
        chosen = _draw(chosen, seed)
    queries, words, first_word = [], [], 0
    for index, (spelling, scored) in enumerate(zip(spellings, chosen, strict=True)):
        word_of = np.full(len(spelling.ids), NO_WORD)
        numbers = first_word + np.arange(len(spelling.words))
        word_of[members_of(spelling.words)] = numbers.repeat(sizes_of(spelling.words))
        first_word += len(numbers)
        for query, tokens in loss_queries(editor, index, spelling, scored):
            queries.append(query)
            words.append(word_of[tokens])
    if not queries:
        raise UserError(f"The test texts are too short for {editor.name} to predict any token.")
    owners = np.repeat([query.owner for query in queries], [len(own) for own in words])
    return Losses(-_log2_probabilities(editor, queries, edits), owners, np.concatenate(words))


def answer_bits(
    editor: Editor,
    prompts: Sequence[Prompt],
    answers: Sequence[str],
    edits: Sequence[Edit],
    pooling: str,
) -> Floats:
    """[1 + edits, prompts, answers]: log2 p of each whole answer as it follows each prompt.

    The tokens that `pooling` reads are edited, and their owner is the prompt's index. A masked
    model fills a mask for each token of the answer.
    """
    queries, slots = [], []
    spellings = editor.spell([prompt.text for prompt in prompts])
    for index, (prompt, spelling) in enumerate(zip(prompts, spellings, strict=True)):
        read = np.unique(members_of(spelling.words[slice(*prompt.words)]))
        read = {"first": read[:1], "last": read[-1:]}.get(pooling, read)
        # Answers of one token each, as most are, need only one sequence between them.
        alike: dict[tuple[int, ...], list[tuple[int, list[int]]]] = {}
        for number, answer in enumerate(answers):
            ids = editor.spell_answer(answer, prompt.text)
            given = ids[:-1] if editor.mask_id is None else [editor.mask_id] * len(ids)
            alike.setdefault(tuple(given), []).append((number, ids))
        for tail, own in alike.items():
            spelt = [ids for _, ids in own]
            queries.append(answer_query(editor, index, spelling, read, tail, spelt))
            slots += [index * len(answers) + number for number, ids in own for _ in ids]
    bits = _log2_probabilities(editor, queries, edits)
    sums = np.array([np.bincount(slots, row) for row in bits], np.float64)
    return sums.reshape(len(bits), len(prompts), -1)


def _draw(candidates: Sequence[Integers], seed: int) -> list[Integers]:
    sizes = np.array([len(own) for own in candidates])
    is_drawn = np.random.default_rng(seed).permutation(sizes.sum()) < MASKED_SHARE * sizes.sum()
    return [own[is_drawn[a:b]] for own, (a, b) in zip(candidates, ranges_of(sizes), strict=True)]


def _log2_probabilities(editor: Editor, queries: Sequence[Query], edits: Sequence[Edit]) -> Floats:
    """[1 + edits, targets], in the order of the queries."""
    ranges = ranges_of(np.array([len(query.targets) for query in queries]))
    found = np.empty((1 + len(edits), ranges[-1, 1]))
    lengths = np.array([len(query.ids) for query in queries])
    # A causal model may read the openings only once, and then their lengths hardly matter.
    openings = [query.opening * (editor.mask_id is None) for query in queries]
    bands = length_bands(lengths - openings)

    def run(batch: Integers) -> int:
        values = editor.run([queries[index] for index in batch], edits)
        found[:, members_of(ranges[batch])] = values.numpy()
        return int(lengths[batch].sum())

    with progress_bars() as bars:
        bar = bars.add_task(f"Running {len(edits):,} edits", total=int(lengths.sum()))
        for tokens in map_bands(run, lengths, bands, editor.max_tokens):
            bars.advance(bar, tokens)
    if not np.isfinite(found).all():
        raise UserError(
            f"{editor.name} gave a probability of zero or NaN. With an edit, that can mean an "
            "overflow: try backbone.dtype=float32, or smaller steer.strengths."
        )
    return found / math.log(2)
