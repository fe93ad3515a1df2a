"""Trials that show where a template's markers give part of a chat to the wrong role.

Markers are all that a written chat has. Some templates put a tool's result in the user's turn, or
give reasoning and calls markers of their own.
"""

from collections.abc import Callable, Iterator

from backbones.conversation import Conversation
from backbones.text import Tokenised
from lightprobe_core.errors import UserError

_WORD = "Zebra"
_CALL = {"id": 9 * "a", "type": "function", "function": {"name": _WORD, "arguments": {"a": _WORD}}}
_TOOL = {"type": "function", "function": {"name": _WORD, "description": _WORD, "parameters": {}}}
_SYSTEM, _USER, _REPLY, _RESULT = (
    {"role": role, "content": _WORD} for role in ("system", "user", "assistant", "tool")
)
_RICH_CHATS = (
    Conversation([_USER, _REPLY | {"reasoning_content": _WORD}]),
    Conversation([_USER, _REPLY | {"content": "", "tool_calls": [_CALL]}, _RESULT, _REPLY]),
    Conversation([_USER, _REPLY], [_TOOL]),
)


def plain_chat(role: str) -> Conversation:
    """One that holds nothing but text, some of which is the role's."""
    system = [_SYSTEM] if role == "system" else []
    return Conversation([*system, _USER, _REPLY, _USER, _REPLY])


def signs_of_misreading(
    role: str,
    read: Callable[[Conversation, str, bool], Tokenised],
    misread: Callable[[Tokenised], set[int]],
) -> list[str]:
    """The template's own words at each place where a chat with tools or reasoning is misread.

    `read` is `TokenReader.of_chat`. `misread` gives the tokens that the markers miss or add.
    """

    def signs(chat: Conversation) -> Iterator[str]:
        try:
            trial = read(chat, role, False)
        except UserError:  # The template has no way to write it.
            return
        wrong = misread(trial)
        for at in (trial.offsets[token, 0] for token in wrong if token - 1 not in wrong):
            before = trial.string[:at].rpartition(_WORD)[2]
            after = trial.string[at:].partition(_WORD)[0]
            yield (before + after[:16])[-32:].strip()

    plain = read(plain_chat(role), role, False).string
    return sorted({sign for chat in _RICH_CHATS for sign in signs(chat) if sign not in plain})
