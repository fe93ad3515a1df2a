"""What a tokenizer's chat template writes, and where in that each message lies."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from backbones.ranges import common_length
from backbones.text import Message
from lightprobe.core.errors import UserError

# Stands for a message's content. It is of private use, so no template or text begins or ends so.
GAP = "\U000f0000"
ROLES = ("system", "user", "assistant")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.name = tokenizer, tokenizer.name_or_path or "the model"

    def render(self, messages: Sequence[Message], prompts_reply: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{self.name} has no chat template, so it cannot read messages. Choose a chat "
                "model, or give each chat as one text."
            )
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=prompts_reply
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"The chat template of {self.name} refuses it: {error}") from None

    def content_of(
        self, messages: Sequence[Message], role: str, prompts_reply: bool
    ) -> list[tuple[int, int]]:
        """The characters that change when a message of this role is given other content.

        A search for the content would also find it in the template's own words, and would miss
        what the template has trimmed.
        """
        whole, spans = self.render(messages, prompts_reply), []
        for index, message in enumerate(messages):
            if message["role"] == role and (content := message.get("content")):
                gap = GAP if isinstance(content, str) else [{"type": "text", "text": GAP}]
                others = [*messages[:index], message | {"content": gap}, *messages[index + 1 :]]
                other = self.render(others, prompts_reply)
                start = common_length(whole, other)
                stop = len(whole) - common_length(whole[::-1], other[::-1])
                spans += [(start, stop)] * (start < stop)
        return spans

    def content_in(self, string: str, role: str) -> list[tuple[int, int]]:
        """The same, in a text that the template has written: between that role's markers."""
        if role not in self._borders:
            raise UserError(
                f"data.tokens: the markers of {self.name} do not show where a {role!r} message "
                "lies. Give the chat as a list of messages."
            )
        before, after = map(re.escape, self._borders[role])
        return [own.span(1) for own in re.finditer(rf"{before}(.+?)(?={after}|\Z)", string, re.S)]

    def markers_in(self, string: str) -> list[str]:
        return [marker for marker in self._markers if marker in string]

    @cached_property
    def _markers(self) -> list[str]:
        """The special tokens that the template writes."""
        added = self.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special and token.content in self.sample]

    @cached_property
    def sample(self) -> str:
        """A chat with every role that the template takes. Empty if there is no template."""
        return next(reversed(self._turns.values()), "")

    @cached_property
    def _turns(self) -> dict[tuple[str, ...], str]:
        """By their roles, ever longer chats. Some templates refuse a system message."""
        for first in (0, 1):
            roles, turns = (*ROLES[first:], "user"), {}
            for count in range(1, len(roles) + 1):
                try:
                    chat = [{"role": role, "content": GAP} for role in roles[:count]]
                    turns[roles[:count]] = self.render(chat)
                except UserError:
                    continue
            if turns.get(roles, "").count(GAP) == len(roles):
                return turns
        return {}

    @cached_property
    def _borders(self) -> dict[str, tuple[str, str]]:
        """By role, what stands before and after a message's content."""
        # A start token that recurs is part of each turn's marker.
        borders, start = {}, self.tokenizer.bos_token or ""
        closing = start if self.sample.count(start) == 1 else ""
        for roles, chat in self._turns.items():
            if GAP not in chat:
                continue
            *_, between, after = chat.split(GAP)
            before = between.removeprefix(closing)
            before = before if before.strip() else between  # A turn may have no opening of its own.
            if before.strip() and after.strip():
                borders[roles[-1]] = before, after.rstrip()
            closing = after
        return borders
