"""Prompts with a slot, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from backbones.hf.chat_template import ChatTemplate
from backbones.hf.tokenizing import PlainTokenizer
from backbones.ranges import common_length
from lightprobe.core.errors import UserError

SLOT = "{answer}"


@dataclass(frozen=True)
class Question:
    """The ids that lead up to a slot, and those of each answer in it."""

    context: list[int]
    answers: list[list[int]]


def split_at_slot(prompt: str) -> tuple[str, str]:
    """The text before the last slot and after it. An earlier one belongs to the user's word."""
    before, slot, after = prompt.rpartition(SLOT)
    if not slot:
        raise UserError(f"The prompt {prompt!r} has no {SLOT} to show where the answer goes.")
    return before, after


def plain_question(tokenizer: PlainTokenizer, before: str, answers: Sequence[str]) -> Question:
    """The answers as they continue the text `before`, with no special tokens."""
    return _divide(tokenizer.ids(_continuations(before, answers)))


def chat_question(tokenizer: PlainTokenizer, before: str, answers: Sequence[str]) -> Question:
    """The text `before` as the user's turn, and the answers as the start of the reply."""
    chat = tokenizer.tokenizer
    turns = [{"role": "user", "content": "{user}"}, {"role": "assistant", "content": SLOT}]
    rendered = ChatTemplate(chat).render(turns)
    opening, _, closing = rendered.rpartition(SLOT)[0].rpartition("{user}")
    message = before.strip()

    def with_specials(strings: list[str]) -> list[list[int]]:
        return chat(strings, add_special_tokens=False)["input_ids"]

    if not any(token.content in message for token in chat.added_tokens_decoder.values()):
        return _divide(with_specials(_continuations(opening + message + closing, answers)))
    # Only the template's special tokens are real, so the message is tokenised apart from it.
    start = with_specials([opening.rstrip(" ")])[0] + tokenizer.ids([message])[0]
    return _divide([start + ids for ids in with_specials(_continuations(closing, answers))])


def _continuations(before: str, answers: Sequence[str]) -> list[str]:
    """The context, then the context with each answer. The space between goes with the answer."""
    return [before.rstrip(" "), *(before + answer for answer in answers)]


def _divide(sequences: list[list[int]]) -> Question:
    """The first sequence is the context alone. Answers start where any of the others departs."""
    shared = common_length(min(sequences), max(sequences))
    answers = [ids[shared:] for ids in sequences[1:]]
    if not all(answers):
        raise UserError("An answer to the prompt is empty, or gives no token in this model.")
    return Question(sequences[0][:shared], answers)
