"""Fitting a text into the sequences that a model can read, with the places to edit and score."""

from collections.abc import Iterator, Sequence

import numpy as np

from backbones.editing.base import Editor, Query, Spelling
from backbones.ranges import Integers
from backbones.windows import cut_windows
from lightprobe.core.errors import UserError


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
