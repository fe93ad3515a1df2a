"""Where a template writes each part of a chat, and which parts it drops.

The chat is written a second time, with a numbered mark at both ends of each part. A search for the
parts themselves would also find them in the template's own words, and would miss what it escapes.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, groupby, product, takewhile
from typing import Any, NamedTuple

from backbones.conversation import Arguments, Conversation, Part
from backbones.hf.chat_template import ChatTemplate, TemplateError
from backbones.ranges import common_length
from lightprobe_core.errors import UserError

Span = tuple[int, int]
Form = Callable[[Conversation], Conversation]

# No filter of a template escapes these characters, or changes their case.
_MARK = "~^7301~{}~"
_MARKS = re.compile(r"~\^7301~(\d+)~")
_THINK = re.compile(r"<think>\s*\Z")
MOST_NAMED = 6
# Keys of a message that hold part of what was said, and that only their own models' templates read.
_RARE_KEYS = ("tool_responses", "function_calls", "functions", "images", "audio")


class Written(NamedTuple):
    string: str
    """All that the template wrote."""
    places: list[tuple[Part, Span]]
    """Of the parts that it wrote."""
    dropped: list[Part]


@dataclass
class ChatWriter:
    template: ChatTemplate

    def write(self, chat: Conversation, prompts_reply: bool) -> Written:
        """Refuses a chat of which anything would vanish, other than reasoning of earlier turns."""
        if chat.content_only:
            return self._write(chat, prompts_reply, _as_it_is)._replace(dropped=[])
        for key, (turn, message) in product(
            self.template.unread(_RARE_KEYS), enumerate(chat.messages)
        ):
            if message.get(key):
                raise self._refusal(f"drops the {key!r} of message {turn + 1}")
        losses, errors = [], []
        for form in self._forms:
            try:
                written = self._write(chat, prompts_reply, form)
            except TemplateError as error:
                errors.append(error)
                continue
            if not (lost := self._lost(chat, written, form)):
                return written
            losses.append(lost)
        problem = (
            f"drops {_named(min(losses, key=len))}" if losses else self._blame(chat, errors[0])
        )
        raise self._refusal(problem)

    def _refusal(self, problem: str) -> UserError:
        return UserError(
            f"The chat template of {self.template.name} {problem}. Take that out of the chats, "
            "or choose a model or a backbone.chat_template that shows it."
        )

    def spans_of(self, written: Written, role: str) -> list[Span]:
        """One for each of a role's messages: its reasoning, its text and its calls."""
        string, spans = written.string, []
        starts = [start for _, (start, _) in written.places]
        # Some templates write a tool's result inside the turn that called it.
        in_order = sorted(written.places, key=lambda place: place[1])
        for (_, speaker), places in groupby(in_order, lambda place: place[0][:2]):
            if speaker != role:
                continue
            ordered = list(places)
            (first, (start, _)), (last, (_, stop)) = ordered[0], ordered[-1]
            if first.kind == "call":
                start -= _common_end(string[:start], self._around_calls[0])
            elif tag := _THINK.search(string, max(start - 20, 0), start):
                start = tag.start()
            if last.kind == "call":
                limit = min((other for other in starts if other >= stop), default=len(string))
                stop = self._end_of_call(string, stop, limit)
            spans.append((start, stop))
        return spans

    def _write(self, chat: Conversation, prompts_reply: bool, form: Form) -> Written:
        def render(change: Callable[[int, Part], Part]) -> str:
            numbers = count()
            changed = form(chat.with_parts(lambda part: change(next(numbers), part)))
            return self.template.render(changed, prompts_reply)

        string, parts = self.template.render(form(chat), prompts_reply), chat.parts
        marked = render(_marked)
        if _MARKS.sub("", marked) != string:  # The marks have kept it from trimming.
            marked = render(_marked_inside)
        spans = _spans(string, marked)
        lost = {n for n, part in enumerate(parts) if n not in spans or _is_cut(part, spans[n])}
        if calls := {n for n, part in enumerate(parts) if part.kind == "call" and part.details}:
            lost |= calls - set(map(int, _MARKS.findall(render(_with_marked_arguments))))
        places = [(parts[n], span) for n, span in sorted(spans.items())]
        return Written(string, places, [parts[n] for n in sorted(lost)])

    def _lost(self, chat: Conversation, written: Written, form: Form) -> list[Part]:
        """What was dropped, less the reasoning that a later message has made obsolete."""

        def is_obsolete(part: Part) -> bool:
            if part.turn is None or part.kind == "call":
                return False
            # gpt-oss takes the text beside a call for reasoning, and drops both once it answers.
            if part.kind == "text" and "tool_calls" not in chat.messages[part.turn]:
                return False
            if chat.is_earlier_reasoning(part):
                return True
            opening = takewhile(lambda message: message["role"] != "assistant", chat.messages)
            alone = [*opening, chat.messages[part.turn]]
            try:
                dropped = self._write(replace(chat, messages=alone), False, form).dropped
            except TemplateError:
                return False
            return part._replace(turn=len(alone) - 1) not in dropped

        return [part for part in written.dropped if not is_obsolete(part)]

    def _blame(self, chat: Conversation, error: TemplateError) -> str:
        """Name the first message that the template cannot take, and what it drops before that."""
        culprits, before = [part for part in chat.parts if part.turn in (None, 0)], ""
        for stop, form in product(range(len(chat.messages) - 1, 0, -1), self._forms):
            opening = replace(chat, messages=chat.messages[:stop])
            try:
                lost = self._lost(opening, self._write(opening, False, form), form)
            except TemplateError:
                continue
            culprits = [part for part in chat.parts if part.turn == stop]
            before = f"drops {_named(lost)}, and " if lost else ""
            break
        return f"{before}refuses {_named(culprits) or 'the chat'} ({error.cause})"

    def _end_of_call(self, string: str, name_end: int, limit: int) -> int:
        """Its arguments lie between its name and what closes it, before the next part begins."""
        _, closing, end_of_turn = self._around_calls
        ending = closing + end_of_turn
        for size in range(len(ending), 0, -1):  # A turn may end otherwise if it is not the last.
            if (at := string.rfind(ending[:size], name_end, limit)) >= 0:
                return at + min(size, len(closing))
        return limit

    @cached_property
    def _forms(self) -> list[Form]:
        """The ways of giving it a chat, in the order that they are tried.

        Parts go only to a template that takes no string. Another might print them as a list.
        """
        return (
            [_as_it_is, _with_spelt_arguments]
            if self.template.sample
            else [_with_typed_parts, _as_it_is]
        )

    @cached_property
    def _around_calls(self) -> tuple[str, str, str]:
        """What comes before a call's name, what closes the call, and what then ends the turn."""
        mark = _MARK.format(0)
        plain = Conversation.of_turns("a", mark)

        def with_call(form: Form, id_: str, arguments: dict[str, Any]) -> str:
            call = {
                "id": id_,
                "type": "function",
                "function": {"name": mark, "arguments": arguments},
            }
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            return self.template.render(form(Conversation([plain.messages[0], reply])))

        for form in self._forms:
            try:
                text = self.template.render(form(plain))
                first, second = with_call(form, 9 * "a", {"a": "b"}), with_call(form, 9 * "b", {})
            except TemplateError:
                continue
            if mark in first:
                opening = first[common_length(first, text) : first.index(mark)]
                ending = first[len(first) - _common_end(first.partition(mark)[2], second) :]
                cut = len(ending) - _common_end(ending, text)
                return opening, ending[:cut], ending[cut:]
        return "", "", ""


def _as_it_is(chat: Conversation) -> Conversation:
    return chat


def _with_spelt_arguments(chat: Conversation) -> Conversation:
    """As OpenAI's interface has them, and as DeepSeek's templates need them."""

    def spell(part: Part) -> Part:
        if isinstance(part.details, Arguments):
            return part._replace(details=part.details.spelt)
        if part.kind != "call" or isinstance(part.details, str):
            return part
        return part._replace(details=json.dumps(part.details, ensure_ascii=False, default=str))

    spelt = chat.with_parts(spell)
    for message in spelt.messages:
        for call in message.get("tool_calls", ()):
            call.setdefault("type", "function")
    return spelt


def _with_typed_parts(chat: Conversation) -> Conversation:
    """As the templates of some models that also see images need it."""
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat.messages]
    return replace(chat, messages=parts)


def _marked(number: int, part: Part) -> Part:
    return part._replace(text=_MARK.format(2 * number) + part.text + _MARK.format(2 * number + 1))


def _marked_inside(number: int, part: Part) -> Part:
    core = part._replace(text=part.text.strip())
    return part._replace(text=part.text.replace(core.text, _marked(number, core).text, 1))


def _with_marked_arguments(number: int, part: Part) -> Part:
    return part._replace(details={"a": _MARK.format(number)}) if part.kind == "call" else part


def _spans(string: str, marked: str) -> dict[int, Span]:
    """By the number of each part that kept both its marks, where it first lies in `string`."""
    pieces = _MARKS.split(marked)
    marks, spans, at = [-1, *map(int, pieces[1::2]), -1], dict[int, Span](), 0
    for before, piece, after in zip(marks, pieces[::2], marks[1:], strict=False):
        if before % 2 or after != before + 1:  # The template's own words.
            is_there = string.startswith(piece, at)
            at += len(piece) if is_there else common_length(piece, string[at:])
        elif (start := string.find(piece, at)) >= 0:
            at = start + len(piece)
            spans.setdefault(before // 2, (start, at))
    return spans


def _is_cut(part: Part, span: Span) -> bool:
    """From a system prompt, a template may take its own switches, such as `/no_think`."""
    return part.role != "system" and span[1] - span[0] < len("".join(part.text.split()))


def _common_end(first: str, second: str) -> int:
    size = min(len(first), len(second))
    return common_length(first[len(first) - size :][::-1], second[len(second) - size :][::-1])


def _named(parts: Sequence[Part]) -> str:
    """The first of each kind."""
    firsts = {(part.role, part.kind): part for part in reversed(parts)}.values()
    named = [part for part in parts if part in firsts][:MOST_NAMED]
    more = f" (and {len(parts) - len(named):,} more)" if len(parts) > len(named) else ""
    return ", ".join(map(str, named)) + more
