"""What a tokenizer's chat template writes, and where in that each message lies."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from backbones.hf.tokenizer import special_added_tokens
from backbones.ranges import common_length
from backbones.text import Message
from lightprobe_core.errors import UserError

# Stands for a message's content. It is of private use, so no template or text begins or ends so.
GAP = "\U000f0000"
ROLES = ("system", "user", "assistant", "user", "assistant")


class ChatTemplate:
    """Ranges of characters are half-open, and lie in the text that the template writes."""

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
                if start < stop:
                    spans.append((start, stop))
        return spans

    def content_in(self, string: str, role: str) -> list[tuple[int, int]]:
        """The same, in a text that the template has written: between that role's markers."""
        if role not in self._borders:
            raise UserError(
                f"data.tokens: the markers of {self.name} do not show where a {role!r} message "
                "lies. Give the chat as a list of messages."
            )
        return _found(self._borders[role], string)

    def markers_in(self, string: str) -> list[str]:
        return [marker for marker in self._markers if marker in string]

    @cached_property
    def _markers(self) -> list[str]:
        """The special tokens that the template writes."""
        special = special_added_tokens(self.tokenizer).values()
        return [token for token in special if token in self.sample]

    @cached_property
    def sample(self) -> str:
        """A chat with every role that the template takes. Empty if there is no template."""
        return max(self._samples.values(), key=len, default="")

    @cached_property
    def _samples(self) -> dict[tuple[str, ...], str]:
        """By their roles, chats of each length. A template may write a first or last turn apart."""
        samples = {}
        for roles in (ROLES[first:stop] for first in (0, 1) for stop in range(2, len(ROLES) + 1)):
            with suppress(UserError):  # Some refuse a system message.
                samples[roles] = self.render([{"role": role, "content": GAP} for role in roles])
        return {roles: chat for roles, chat in samples.items() if chat.count(GAP) == len(roles)}

    @cached_property
    def _borders(self) -> dict[str, re.Pattern[str]]:
        """By role, a pattern that finds its content, and nothing else, in every sample.

        Where a system message is written into the user's turn, no pattern can tell the two apart.
        """
        start = self.tokenizer.bos_token or ""
        # A start token that recurs is part of each turn's marker.
        start = start if self.sample.count(start) == 1 else ""
        plain = {roles: chat for roles, chat in self._samples.items() if "system" not in roles}
        return _patterns(plain, start) | _patterns(self._samples, start)


def _patterns(samples: Mapping[tuple[str, ...], str], start: str) -> dict[str, re.Pattern[str]]:
    closings: dict[str, str] = {"": start}
    for roles, chat in samples.items():
        for role, after in zip(roles, chat.split(GAP)[1:], strict=True):
            closings[role] = after[: common_length(after, closings.get(role, after))]
    openings: dict[str, set[str]] = {}
    for roles, chat in samples.items():
        for last, role, before in zip(("", *roles), roles, chat.split(GAP), strict=False):
            opening = before.removeprefix(closings[last])
            openings.setdefault(role, set()).add(opening if opening.strip() else before)
    patterns = {}
    for role, ways in openings.items():
        choices = "|".join(map(re.escape, sorted(ways, key=len, reverse=True)))
        closing = re.escape(closings[role].rstrip()) or r"\Z"
        pattern = re.compile(rf"(?:{choices})(.*?)(?={closing}|\Z)", re.S)
        if all(
            _found(pattern, chat) == _gaps(role, roles, chat) for roles, chat in samples.items()
        ):
            patterns[role] = pattern
    return patterns


def _found(pattern: re.Pattern[str], string: str) -> list[tuple[int, int]]:
    return [match.span(1) for match in pattern.finditer(string) if match[1]]


def _gaps(role: str, roles: Sequence[str], chat: str) -> list[tuple[int, int]]:
    gaps = zip(roles, re.finditer(GAP, chat), strict=True)
    return [gap.span() for speaker, gap in gaps if speaker == role]
