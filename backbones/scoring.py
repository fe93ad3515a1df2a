"""What a language model predicts, with or without edits: its answers, and its loss on texts."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from backbones.batching import length_bands, map_bands, map_batches
from backbones.editor import NOWHERE, Edit, Editor, ModelInput, Query
from backbones.ranges import Integers, cut_windows, members_of, ranges_of, sizes_of
from backbones.text import Text
from lightprobe_core.errors import UserError
from lightprobe_core.progress import progress_bars

MASKED_SHARE = 0.15
NO_WORD = -1

Floats = NDArray[np.float64]


class ProbedText(NamedTuple):
    text: Text
    words: tuple[int, int]
    """The half-open range of its words that a probe reads."""


class Question(NamedTuple):
    """A prompt and its answers, as ids. An answer follows the context's `ids`."""

    context: ModelInput
    answers: list[list[int]]
    edited: Integers = NOWHERE
    """Places in the context's `ids`."""


class TokenLosses(NamedTuple):
    bits: Floats
    """[1 + edits, tokens]: the cost of each token that is scored, first without an edit."""
    texts: Integers
    """[tokens]: the text that it is in."""
    words: Integers
    """[tokens]: its word, with the texts laid end to end, or `NO_WORD` for a bare space."""


def answer_bits(
    editor: Editor,
    prompts: Sequence[ProbedText],
    answers: Sequence[str],
    edits: Sequence[Edit],
    pooling: str,
) -> Floats:
    """[1 + edits, prompts, answers]: log2 p of each whole answer as it follows each prompt.

    The tokens that `pooling` reads are edited.
    """
    questions = []
    contexts = editor.tokenize([prompt.text for prompt in prompts])
    for prompt, context in zip(prompts, contexts, strict=True):
        probed = np.unique(members_of(context.words[slice(*prompt.words)]))
        edited = {"first": probed[:1], "last": probed[-1:]}.get(pooling, probed)
        answer_ids = [editor.answer_ids(answer, prompt.text) for answer in answers]
        questions.append(Question(context, answer_ids, edited))
    return score_questions(editor, questions, edits) / math.log(2)


def score_questions(editor: Editor, questions: Sequence[Question], edits: Sequence[Edit]) -> Floats:
    """[1 + edits, questions, answers]: the natural log-probability of each whole answer.

    A masked model fills a mask for each token of the answer, all at once.
    """
    queries, answer_of_target = [], []
    for index, question in enumerate(questions):
        # Answers of one token each, as most are, need only one sequence between them.
        by_tail: dict[tuple[int, ...], list[int]] = {}
        for number, ids in enumerate(question.answers):
            tail = ids[:-1] if editor.mask_id is None else [editor.mask_id] * len(ids)
            by_tail.setdefault(tuple(tail), []).append(number)
        for shared_tail, numbers in by_tail.items():
            answers = [question.answers[number] for number in numbers]
            queries.append(_answer_query(editor, index, question, shared_tail, answers))
            first = index * len(question.answers)
            answer_of_target += [first + number for number in numbers for _ in answers[0]]
    log_p = _run_by_length(editor, queries, edits) if edits else _run_by_prompt(editor, queries)
    sums = np.array([np.bincount(answer_of_target, row) for row in log_p], np.float64)
    return sums.reshape(len(log_p), len(questions), -1)


def token_losses(
    editor: Editor, texts: Sequence[Text], edits: Sequence[Edit], seed: int
) -> TokenLosses:
    """The model's own loss, with every token of the texts edited.

    It is taken on each next token, or in a masked model on a share of them that `seed` draws.
    """
    inputs = editor.tokenize(texts)
    if editor.mask_id is not None:
        inputs = _draw_masked(inputs, seed)
    queries, words, first_word = [], [], 0
    for index, text in enumerate(inputs):
        word_of_token = np.full(len(text.ids), NO_WORD)
        numbers = first_word + np.arange(len(text.words))
        word_of_token[members_of(text.words)] = numbers.repeat(sizes_of(text.words))
        first_word += len(numbers)
        for query, tokens in _loss_queries(editor, index, text):
            queries.append(query)
            words.append(word_of_token[tokens])
    if not queries:
        raise UserError(f"The test texts are too short for {editor.name} to predict any token.")
    bits = -_run_by_length(editor, queries, edits) / math.log(2)
    text_of_token = np.repeat([query.text for query in queries], [*map(len, words)])
    return TokenLosses(bits, text_of_token, np.concatenate(words))


def _answer_query(
    editor: Editor, index: int, question: Question, tail: Sequence[int], answers: list[list[int]]
) -> Query:
    """For answers that are all predicted from `tail`. A text too long loses its beginning."""
    context, edited = question.context, question.edited
    room = editor.window - len(context.prefix) - len(tail) - len(context.suffix)
    start = max(len(context.ids) - room, 0)
    if len(edited) and edited[-1] < start:
        raise UserError(
            f"A test text has {len(context.ids):,} tokens, and {editor.name} reads at most "
            f"{editor.window:,}, so it cannot see both the steered tokens and the answer."
        )
    opening = [*context.prefix, *context.ids[start:]]
    places = len(opening) - (editor.mask_id is None) + np.arange(len(answers[0]))
    ids = np.array([*opening, *tail, *context.suffix])
    return Query(
        index,
        ids,
        edited[edited >= start] - start + len(context.prefix),
        np.tile(places, len(answers)),
        np.concatenate(answers),
        _types(context, start, len(ids)),
        context.encoder_ids,
    )


def _loss_queries(editor: Editor, index: int, text: ModelInput) -> Iterator[tuple[Query, Integers]]:
    """A query for each window that has a token to score, with those tokens' places in the text."""
    prefix, suffix, scored = text.prefix, text.suffix, text.scored
    is_causal = editor.mask_id is None
    given, room = text.ids.copy(), editor.window - len(prefix) - len(suffix)
    if editor.mask_id is not None:
        given[scored] = editor.mask_id
    windows = supplied = np.array([[0, len(given)]])
    if len(given) > room:
        windows, supplied = cut_windows(0, len(given), room, is_causal)
    for (start, stop), (first, last) in zip(windows, supplied, strict=True):
        shift = len(prefix) - start
        tokens = scored[(first <= scored) & (scored < last) & (scored + shift >= is_causal)]
        if not len(tokens):
            continue
        ids = np.array([*prefix, *given[start:stop], *suffix])
        places = tokens + shift - is_causal
        if is_causal:
            ids = ids[: places[-1] + 1]
        edited = np.arange(len(prefix), min(stop + shift, len(ids)))
        types = _types(text, start, len(ids))
        yield Query(index, ids, edited, places, text.ids[tokens], types), tokens


def _types(text: ModelInput, start: int, size: int) -> Integers | None:
    """Of a query that reads a text from `start`. What follows the text has its last type."""
    if text.types is None:
        return None
    types = np.pad(text.types[start:], (len(text.prefix), 0))
    return np.pad(types, (0, size), mode="edge")[:size]


def _draw_masked(texts: Sequence[ModelInput], seed: int) -> list[ModelInput]:
    """The same texts, with only a share of all their tokens left to score."""
    sizes = np.array([len(text.scored) for text in texts])
    is_drawn = np.random.default_rng(seed).permutation(sizes.sum()) < MASKED_SHARE * sizes.sum()
    return [
        text._replace(scored=text.scored[is_drawn[start:stop]])
        for text, (start, stop) in zip(texts, ranges_of(sizes), strict=True)
    ]


def _run_by_length(editor: Editor, queries: Sequence[Query], edits: Sequence[Edit]) -> Floats:
    """[1 + edits, targets]: natural log-probabilities, in the order of the queries."""
    ranges = ranges_of(np.array([len(query.targets) for query in queries]))
    log_p = np.empty((1 + len(edits), ranges[-1, 1]))
    lengths = np.array([len(query.ids) for query in queries])
    # A causal model may read the openings only once, and then their lengths hardly matter.
    openings = [query.opening if editor.mask_id is None else 0 for query in queries]

    def run(batch: Integers) -> int:
        log_p[:, members_of(ranges[batch])] = _run(editor, [queries[n] for n in batch], edits)
        return int(lengths[batch].sum())

    with progress_bars() as bars:
        doing = f"Running {len(edits):,} edits" if edits else "Scoring texts"
        bar = bars.add_task(doing, total=int(lengths.sum()))
        bands = length_bands(lengths - openings, editor.max_tokens)
        for tokens in map_bands(run, lengths, bands, editor.max_tokens):
            bars.advance(bar, tokens)
    return log_p


def _run_by_prompt(editor: Editor, queries: Sequence[Query]) -> Floats:
    """[1, targets]. A prompt's queries stay together, so that a model can share their tokens."""
    by_prompt: dict[int, list[Query]] = {}
    for query in queries:
        by_prompt.setdefault(query.text, []).append(query)
    with progress_bars() as bars:
        bar = bars.add_task("Scoring prompts", total=len(by_prompt))

        def run(batch: list[int]) -> Floats:
            log_p = _run(editor, [query for index in batch for query in by_prompt[index]], [])
            bars.advance(bar, len(batch))
            return log_p

        # Each prompt counts as one, so the batches come back in order.
        parts = map_batches(run, [1] * len(by_prompt), editor.prompts_per_pass, item="prompt")
        return np.concatenate(list(parts), axis=1)


def _run(editor: Editor, queries: Sequence[Query], edits: Sequence[Edit]) -> Floats:
    log_p = editor.run(queries, edits).numpy()
    if not np.isfinite(log_p).all():
        raise UserError(
            f"{editor.name} gave a probability of zero or NaN, which can mean an overflow. Try "
            "backbone.dtype=float32 or, with an edit, smaller steer.strengths."
        )
    return log_p
