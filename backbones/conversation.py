"""A chat, whatever layout it came in: its messages, its tools and its template's arguments."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

Message = dict[str, Any]
"""A turn, in OpenAI's layout. Its `role` and `content` are text. It may hold `reasoning_content`,
`tool_calls` whose `function` has a `name` and `arguments`, and whatever else a template reads."""

Kind = Literal["text", "reasoning", "call", "tool"]

_THINK_TAGS = re.compile(r"(</?think>)")


class Part(NamedTuple):
    """One thing in a chat that a template may write or drop."""

    turn: int | None
    """The index of its message. A tool's definition has none."""
    role: str
    kind: Kind
    text: str
    """Of a call or a tool, its name."""
    details: Any = None
    """A call's arguments, or the rest of a tool's definition."""

    @property
    def spelt(self) -> str:
        return f"{self.text} {_json(self.details)}" if self.details else self.text

    def __str__(self) -> str:
        if self.turn is None:
            return f"the definition of the tool {self.text[:40]!r}"
        what = {
            "text": "the tool result" if self.role == "tool" else f"the {self.role}'s text",
            "reasoning": "the reasoning",
            "call": "the tool call",
        }[self.kind]
        return f"{what} {self.text.strip()[:40]!r} in message {self.turn + 1}"


class Arguments(dict[str, Any]):
    """Those of a call that came as JSON in a string. Some templates want that string."""

    spelt: str


@dataclass(frozen=True, eq=False)
class Conversation:
    """Two are equal if a template would be given the same. `a + b` continues one with another."""

    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    given: Sequence[Any] = field(default=(), repr=False)
    """The messages as the user wrote them."""
    content_only: bool = False
    """Only `content` counts as a message, and the template may drop what it will."""

    @classmethod
    def of_turns(cls, user: str, assistant: str | None = None) -> Self:
        turns = {"user": user, "assistant": assistant}
        given = {role: text for role, text in turns.items() if text is not None}
        return cls([{"role": role, "content": text} for role, text in given.items()])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversation) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        """As JSON, with all that identifies it."""
        return _json([self.messages, self.tools, self.template_kwargs])

    def __add__(self, other: "Conversation") -> "Conversation":
        return Conversation(
            [*self.messages, *other.messages],
            self.tools or other.tools,
            {**self.template_kwargs, **other.template_kwargs},
            [*self.given, *other.given],
        )

    @property
    def text(self) -> str:
        """All that it says, a part on each line."""
        lines = [part.spelt for part in self.parts]
        return "\n".join([*lines, _json(self.template_kwargs)] if self.template_kwargs else lines)

    @property
    def parts(self) -> list[Part]:
        found: list[Part] = []

        def note(part: Part) -> Part:
            found.append(part)
            return part

        self.with_parts(note)
        return found

    def is_earlier_reasoning(self, part: Part) -> bool:
        """Whether the user has spoken since. Many templates then drop reasoning by design."""
        return part.kind == "reasoning" and any(
            message["role"] == "user" for message in self.messages[part.turn :]
        )

    def with_system(self, prompt: str) -> Self:
        """It goes before any system prompt that is there, unless it is that one."""
        first, *rest = self.messages
        if first["role"] not in ("system", "developer"):
            return replace(self, messages=[{"role": "system", "content": prompt}, first, *rest])
        if first["content"].strip() == prompt.strip():
            return self
        joined = "\n\n".join(filter(None, [prompt, first["content"]]))
        return replace(self, messages=[first | {"content": joined}, *rest])

    def with_template_kwargs(self, arguments: Mapping[str, Any]) -> Self:
        """They win over its own. As in `apply_chat_template`, `tools` is one of them."""
        merged = {**self.template_kwargs, **arguments}
        tools = merged.pop("tools", self.tools) or ()
        return replace(self, tools=tools, template_kwargs=merged)

    def with_parts(self, change: Callable[[Part], Part]) -> Self:
        """A copy in which each part is what `change` makes of it. They are visited in order."""

        def text(turn: int, role: str, kind: Kind, given: str) -> str:
            return change(Part(turn, role, kind, given)).text if given.strip() else given

        def tool(given: dict[str, Any]) -> dict[str, Any]:
            function = given.get("function", given)
            details = {key: value for key, value in function.items() if key != "name"}
            named = function | {
                "name": change(Part(None, "", "tool", function["name"], details)).text
            }
            return given | {"function": named} if "function" in given else named

        def call(turn: int, role: str, given: dict[str, Any]) -> dict[str, Any]:
            function = given["function"]
            part = change(Part(turn, role, "call", function["name"], function["arguments"]))
            return given | {"function": function | {"name": part.text, "arguments": part.details}}

        def message(turn: int, given: Message) -> Message:
            role, new = given["role"], dict(given)
            if "reasoning_content" in given and not self.content_only:
                new["reasoning_content"] = text(turn, role, "reasoning", given["reasoning_content"])
            content = given["content"]
            pieces = _THINK_TAGS.split(content) if role == "assistant" else [content]
            for n in range(0, len(pieces), 2):
                is_reasoning = pieces[n + 1 : n + 2] == ["</think>"]
                pieces[n] = text(turn, role, "reasoning" if is_reasoning else "text", pieces[n])
            if "tool_calls" in given and not self.content_only:
                new["tool_calls"] = [call(turn, role, one) for one in given["tool_calls"]]
            return new | {"content": "".join(pieces)}

        tools = list(map(tool, self.tools))
        messages = [message(turn, given) for turn, given in enumerate(self.messages)]
        return replace(self, messages=messages, tools=tools)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
