"""A chat template, pinned so that it always writes the same, and the markers that it writes."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from backbones.conversation import Conversation
from backbones.hf.checkpoint import Checkpoint
from backbones.hf.tokenizer import special_added_tokens
from backbones.ranges import common_length
from lightprobe_core.errors import UserError

# Stands for a message's content. It is of private use, so no template or text begins or ends so.
GAP = "\U000f0000"
ROLES = ("system", "user", "assistant", "user", "assistant")
DATE = "2024-07-26"
"""Llama 3's templates write this one where they have no clock."""
CLOCK = "strftime_now"
"""What a template calls for the date. As an argument, it names another than the pinned one."""
MAX_TEMPLATE_BYTES = 10_000_000
# The other arguments of `apply_chat_template` choose the template, or the form of its output.
_PASSED_ON = ("tools", "documents", "continue_final_message")


@dataclass(frozen=True)
class PinnedTemplate:
    """All that decides what is written for a chat, as JSON holds it."""

    source: str | dict[str, str] | None
    """In Jinja. Some models have several, by name, and a base model has none."""
    tokens: dict[str, str] = field(default_factory=dict)
    """The special tokens that it asks for by name, such as `eos_token`."""
    date: str = DATE

    @classmethod
    def of(cls, tokenizer: Any, source: str | None = None) -> Self:
        source = source or tokenizer.chat_template
        named = tokenizer.special_tokens_map.items()
        return cls(source, {name: token for name, token in named if name in str(source)})

    @classmethod
    def lent_by(cls, name: str) -> Self:
        """That of another model, by hub id or folder, or the one in a file."""
        lender, path = Checkpoint(name, key="backbone.chat_template"), Path(name).expanduser()
        if path.is_file():
            with lender.reading("text"):
                found = cls(_template_in(path))
        elif path.suffix in (".jinja", ".j2", ".json", ".txt"):
            raise UserError(f"backbone.chat_template: there is no file {name}.")
        else:
            found = cls.of(lender.tokenizer)
        if "messages" not in str(found.source):
            raise UserError(f"backbone.chat_template: {name} holds no chat template.")
        return found


class TemplateError(UserError):
    """A template is a program, and may raise anything."""

    cause = ""


class ChatTemplate:
    """Ranges of characters are half-open, and lie in the text that the template writes.

    A `lent` template takes the place of the tokenizer's own.
    """

    def __init__(self, tokenizer: Any, lent: PinnedTemplate | None = None) -> None:
        self.tokenizer, self.name = tokenizer, tokenizer.name_or_path or "the model"
        self.pinned = PinnedTemplate.of(tokenizer)
        if lent:
            tokens = PinnedTemplate.of(tokenizer, str(lent.source)).tokens | lent.tokens
            self.pinned = PinnedTemplate(lent.source, tokens, lent.date)

    def render(self, chat: Conversation, prompts_reply: bool = False) -> str:
        """Whatever it writes. `ChatWriter` also checks that nothing is dropped."""
        if not (source := self.pinned.source):
            raise UserError(
                f"{self.name} has no chat template, so it cannot read a chat. Choose a chat "
                "model, or lend it one with backbone.chat_template."
            )
        if isinstance(source, dict):
            source = source.get("tool_use" if chat.tools else "default") or source["default"]
        arguments = {**self.pinned.tokens, **chat.template_kwargs}
        if reserved := sorted(arguments.keys() & self._reserved):
            raise UserError(f"{reserved[0]} cannot be an argument of a chat template. Remove it.")
        day = str(arguments.pop(CLOCK, self.pinned.date))
        source = _clock_stopped_on(day) + source if CLOCK in source else source
        # Templates differ in what they call it.
        messages = [
            turn | {"thinking": turn["reasoning_content"]} if "reasoning_content" in turn else turn
            for turn in chat.messages
        ]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=list(chat.tools) or None,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=prompts_reply,
                **arguments,
            )
        except Exception as error:
            refusal = TemplateError(f"The chat template of {self.name} refuses it: {error}")
            refusal.cause = str(error)
            raise refusal from None

    def unread(self, arguments: Iterable[str]) -> list[str]:
        """Those that can have no effect, as the template never names them."""
        return [name for name in arguments if name not in self._words]

    def is_closed(self, string: str) -> bool:
        """Whether a text that it wrote stops where a turn ends, with no reply opened."""
        closing = self._samples.get(("user",), "").rpartition(GAP)[2].rstrip()
        return bool(closing) and string.rstrip().endswith(closing)

    def content_in(self, string: str, role: str) -> list[tuple[int, int]]:
        """A role's messages in a text that the template has written: between their markers."""
        if role not in self._borders:
            raise UserError(
                f"data.tokens: the markers of {self.name} do not show where a {role!r} message "
                "lies. Give the chat as a list of messages."
            )
        return _found(self._borders[role], string)

    def markers_in(self, string: str) -> list[str]:
        return [marker for marker in self._markers if marker in string]

    @cached_property
    def _words(self) -> set[str]:
        source = self.pinned.source or ""
        text = " ".join(source.values()) if isinstance(source, dict) else source
        return {*re.findall(r"\w+", text), "tools", "continue_final_message"}

    @cached_property
    def _reserved(self) -> set[str]:
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        return {*parameters, "messages"} - {*_PASSED_ON}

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
                turns = [{"role": role, "content": GAP} for role in roles]
                samples[roles] = self.render(Conversation(turns))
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


def _template_in(path: Path) -> str | dict[str, str] | None:
    """Jinja as it is, or from a tokenizer's JSON."""
    if path.stat().st_size > MAX_TEMPLATE_BYTES:
        return None
    text = path.read_text("utf-8-sig")
    source = json.loads(text).get("chat_template") if path.suffix == ".json" else text
    return {one["name"]: one["template"] for one in source} if isinstance(source, list) else source


@cache
def _clock_stopped_on(day: str) -> str:
    """Jinja that hides the clock behind a macro, since a template is passed no functions."""
    try:
        today = date.fromisoformat(day)
    except ValueError:
        raise UserError(f"{CLOCK} must be a date such as {DATE}, not {day!r}.") from None
    fields = {f"%{code}": today.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"}
    fields |= {"%-d": str(today.day), "%-m": str(today.month)}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in fields.items())
    return "{% macro " + CLOCK + "(format) %}{{ format" + filters + " }}{% endmacro %}\n"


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
