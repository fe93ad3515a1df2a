"""A prompt with a slot for a number, as the ids that each kind of model was trained to fill."""

from collections.abc import Sequence

import numpy as np

from backbones.conversation import Conversation
from backbones.editor import END_OF_NUMBER, ModelInput
from backbones.hf.token_reader import HuggingFaceTokenReader
from backbones.ranges import common_length
from backbones.scoring import Question
from lightprobe_core.errors import UserError

SLOT = "{answer}"

Continuations = tuple[list[int], list[list[int]]]
"""The ids that lead up to a slot, and those of each answer in it."""


def question_of(
    reader: HuggingFaceTokenReader, prompt: str, answers: Sequence[str], window: int
) -> Question:
    """The answers go in the last slot. An earlier one belongs to the user's word.

    Where a model writes an answer token by token, it must also end it: `1` is not `12`.
    """
    before, slot, after = prompt.rpartition(SLOT)
    if not slot:
        raise UserError(f"The prompt {prompt!r} has no {SLOT} to show where the answer goes.")
    architecture = reader.architecture
    is_chat = architecture.objective == "causal" and reader.template.pinned.source
    ids, answer_ids = (_as_chat if is_chat else _as_text)(reader, before, answers)
    suffix, encoder_ids = [], []
    if architecture.objective == "causal":
        if not ids:
            raise UserError("A causal model needs some text before the prompt's {answer}.")
    else:
        gap = _gap_id(reader)
        suffix = reader.plain.ids_after(after) + reader.frame.suffix
        if architecture.objective == "seq2seq":
            encoder_ids, suffix = [*ids, gap, *suffix], []
            # T5 writes only what fills the gap, after its sentinel. BART writes the whole text.
            written = [gap] if architecture.quirks.sentinel else ids
            ids = [architecture.config.decoder_start_token_id, *written]

    architecture.check_ids(max(ids + suffix + encoder_ids + [*map(max, answer_ids)]))
    length = max(len(ids) + max(map(len, answer_ids)) + len(suffix), len(encoder_ids))
    if length > window:
        raise UserError(f"A prompt has {length} tokens, and the model reads at most {window}.")
    if architecture.objective != "masked":
        answer_ids = [[*answer, END_OF_NUMBER] for answer in answer_ids]
    context = ModelInput((), np.array(ids, np.int64), suffix, encoder_ids=encoder_ids)
    return Question(context, answer_ids)


def _as_text(reader: HuggingFaceTokenReader, before: str, answers: Sequence[str]) -> Continuations:
    """The answers continue the text `before`."""
    ids, answer_ids = _divide(reader.plain.ids(_with_each_answer(before, answers)))
    return reader.frame.prefix + ids, answer_ids


def _as_chat(reader: HuggingFaceTokenReader, before: str, answers: Sequence[str]) -> Continuations:
    """The text `before` is the user's turn, and the answers start the reply."""
    turns = Conversation.of_turns("{user}", SLOT)
    opening, _, closing = reader.template.render(turns).rpartition(SLOT)[0].rpartition("{user}")
    message = before.strip()

    def with_markers(strings: list[str]) -> list[list[int]]:
        return reader.tokenizer(strings, add_special_tokens=False)["input_ids"]

    added = reader.tokenizer.added_tokens_decoder.values()
    if not any(token.content in message for token in added):
        return _divide(with_markers(_with_each_answer(opening + message + closing, answers)))
    # Only the template's special tokens are real, so the message is tokenised apart from it.
    start = with_markers([opening.rstrip(" ")])[0] + reader.plain.ids([message])[0]
    return _divide([start + ids for ids in with_markers(_with_each_answer(closing, answers))])


def _with_each_answer(before: str, answers: Sequence[str]) -> list[str]:
    """The context, then the context with each answer. The space between goes with the answer."""
    return [before.rstrip(" "), *(before + answer for answer in answers)]


def _divide(sequences: list[list[int]]) -> Continuations:
    """The first sequence is the context alone. Answers start where any of the others departs."""
    shared = common_length(min(sequences), max(sequences))
    answers = [ids[shared:] for ids in sequences[1:]]
    if not all(answers):
        raise UserError("An answer to the prompt is empty, or gives no token in this model.")
    return sequences[0][:shared], answers


def _gap_id(reader: HuggingFaceTokenReader) -> int:
    tokenizer = reader.tokenizer
    gap = reader.architecture.quirks.sentinel or tokenizer.mask_token
    if gap is None or (id_ := tokenizer.convert_tokens_to_ids(gap)) == tokenizer.unk_token_id:
        raise UserError(f"backbone.name: {tokenizer.name_or_path} has no token to mark a gap.")
    return id_
