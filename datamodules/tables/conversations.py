"""Chats as people save them, in OpenAI's, Anthropic's, ShareGPT's or TRL's layout, as one type."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any
from unicodedata import normalize

from backbones.conversation import Arguments, Conversation, Message
from datamodules.formats.frames import without_nulls
from datamodules.formats.json_rows import Numeral
from datamodules.formats.sheets import Field, parse_list
from datamodules.tables.rows import MISSING
from lightprobe_core.errors import UserError

CHAT_COLUMNS = ("system", "history", "tools", "chat_template_kwargs")
"""Those that belong to the chat beside them."""

_SPEAKER = r"(system|developer|user|human|assistant|gpt)\b"
_LIKE_A_CHAT = re.compile(
    r"""\s*\[\s*\{\s*(?=["']).*["'](role|content|from)["']\s*:"""
    # In an object, a code fence or a second string, with other quotes or none, or as pairs.
    rf"""|[\s"'\[(]*(```\w*\n[\s\[]*)?\{{.*\b(role|from|speaker)\W{{0,2}}:\W{{0,3}}{_SPEAKER}"""
    rf"""|\s*\[\s*[\[(]\s*["']{_SPEAKER}["']\s*,""",
    re.DOTALL | re.IGNORECASE,
)
_CALL = "function_call"
_SPELLINGS = {
    "system": (),
    "developer": (),
    "user": ("human",),
    "assistant": ("gpt", "model", "bot", "ai", "chatgpt"),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
    _CALL: ("tool_call",),
}
_ROLES = {name: role for role, others in _SPELLINGS.items() for name in (role, *others)}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_THOUGHTS = ("thought", "thoughts")
"""Agents write these, as reasoning or as a copy of a part of the reply."""
_REASONING_PARTS = ("reasoning_details", "thinking_blocks")
"""OpenRouter and LiteLLM write these, usually as a copy of the reasoning."""
_CALLS = ("tool_calls", "toolCalls", "tool_call", _CALL)
_TEXT = (None, "text", "input_text", "output_text", "refusal")
_READ = ("role", "content", "reasoning_content", "tool_calls")
_ABOUT_A_MESSAGE = re.compile(
    r"(.*_)?(u?uids?|ids?|name|type|role|model|lang|language|date|time|timestamp|at|status|hash"
    r"|created|updated|metadata|channel|recipient)|finish_reason|stop_reason|cache_control",
    re.IGNORECASE,
)


def chats_among(fields: Sequence[Field]) -> list[int]:
    """The rows that look like chats, rightly written or not."""
    return [
        row
        for row, field in enumerate(fields)
        if not isinstance(field, str) or _LIKE_A_CHAT.match(field)
    ]


def read_chat(field: Field, where: str) -> Conversation:
    """From a list of messages, an object that holds one as `messages`, or the JSON of either."""
    given = _parsed(field)
    if given is None:
        return Conversation([])
    if isinstance(given, dict):
        if not isinstance(given.get("messages"), list):
            raise UserError(
                f"{where}: expected one text or a list of messages, and found an object."
            )
        return with_columns(read_chat(given["messages"], where), given, where)
    if not isinstance(given, list):
        raise UserError(
            f"{where}: the column holds chats, but {str(field)[:60]!r} is not a JSON list of "
            "messages."
        )
    turns = (_messages(turn, f"{where}: message {n}") for n, turn in enumerate(given, start=1))
    return Conversation([message for turn in turns for message in turn], given=given)


def with_columns(chat: Conversation, row: Mapping[str, Any], where: str) -> Conversation:
    """With whichever of `CHAT_COLUMNS` its row holds."""
    if not chat.messages:
        return chat
    row = {name: row[name] for name in CHAT_COLUMNS if not _is_missing(row.get(name))}
    if history := _parsed(row.get("history")):
        chat = _after(_history(history, where), chat)
    if system := row.get("system"):
        parts = _parts(system, f"{where}: its system prompt")
        chat = chat.with_system("\n".join(_text(part, f"{where}: system") for part in parts))
    arguments = _parsed(row.get("chat_template_kwargs") or {})
    if not isinstance(arguments, dict | None):
        raise UserError(f"{where}: chat_template_kwargs must be a JSON object.")
    chat = chat.with_template_kwargs(without_nulls(arguments or {}))
    return replace(chat, tools=read_tools(row.get("tools") or chat.tools, where))


def unread_keys(chats: Sequence[Conversation]) -> list[str]:
    """The further keys of messages that hold words, unless they are plainly about the message."""
    items = (item for chat in chats for message in chat.messages for item in message.items())
    return sorted({key for key, value in items if key not in _READ and _says_anything(key, value)})


def _says_anything(key: str, value: Any) -> bool:
    if _ABOUT_A_MESSAGE.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key))):
        return False
    if isinstance(value, dict):
        return any(_says_anything(*item) for item in value.items())
    if isinstance(value, list):
        return any(_says_anything(key, item) for item in value)
    return isinstance(value, str) and not _is_missing(value) and any(map(str.isalpha, value))


def _history(given: Any, where: str) -> list[Message]:
    """Alpaca's pairs of a request and its reply, pairs of a role and its text, or messages."""
    if not isinstance(given, list):
        raise UserError(
            f"{where}: history must be a list of earlier turns, and is {str(given)[:60]!r}. If it "
            "is no part of the chat, rename it."
        )
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in given):
        if not all(str(first) in _ROLES for first, _ in given):
            roles = "user", "assistant"
            given = [turn for pair in given for turn in zip(roles, pair, strict=True)]
        given = [{"role": role, "content": content} for role, content in given]
    return list(read_chat(given, f"{where}: its history").messages)


def _after(history: list[Message], chat: Conversation) -> Conversation:
    """It follows the chat's system prompt. A chat that repeats its history has it once."""
    opening = list(takewhile(lambda turn: turn["role"] in ("system", "developer"), chat.messages))
    earlier, later = (
        [turn for turn in history if turn not in opening],
        chat.messages[len(opening) :],
    )
    if later[: len(earlier)] == earlier:
        return chat
    return replace(chat, messages=[*opening, *earlier, *later])


def read_tools(given: Any, where: str) -> list[dict[str, Any]]:
    tools = [_tool(_parsed(tool)) for tool in _listed(_parsed(given))]
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UserError(
                f"{where}: tools must be a list of JSON schemas that each have a name, and holds "
                f"{str(tool)[:60]!r}."
            )
    return tools


def without_padding(chats: Sequence[Conversation]) -> list[Conversation] | None:
    """A file that was once an Arrow table gives each call the arguments of all the others, as null.

    Anywhere else, a null is an argument like any other, and this gives None.
    """
    calling = (chat for chat in chats if any("tool_calls" in turn for turn in chat.messages))
    calls = [part for chat in calling for part in chat.parts if part.kind == "call"]
    shapes = {tuple(call.details) if type(call.details) is dict else None for call in calls}
    if len(shapes) > 1 or None in shapes or len({call.text for call in calls}) < 2:
        return None
    return [
        chat.with_parts(lambda part: part._replace(details=without_nulls(part.details)))
        for chat in chats
    ]


def _messages(given: Any, which: str) -> Iterator[Message]:
    """One, unless it holds the results of tools as parts. Each of those is a turn of its own."""
    if isinstance(given, str):  # `datasets` stores each message of mixed shapes as JSON.
        given = _parsed(given)
    if not isinstance(given, dict):
        hint = " For a label on each word, set task=tag." if isinstance(given, str) else ""
        raise UserError(
            f"{which} must have a role and a content, and is {str(given)[:60]!r}.{hint}"
        )
    rest = {key: value for key, value in given.items() if value is not None}
    if isinstance(further := _parsed(rest.get("additional_kwargs")), dict):
        # LangChain keeps the provider's own keys here, and a copy of the calls that it has parsed.
        del rest["additional_kwargs"]
        rest |= {key: value for key, value in further.items() if value and not rest.get(key)}
        if _CALL in further and rest.get("tool_calls"):
            rest.pop(_CALL, None)
    if "role" not in rest and "from" in rest:
        rest["role"] = str(rest.pop("from"))
        if "value" in rest and not rest.get("content"):
            rest["content"] = rest.pop("value")
    role, content = rest.pop("role", None), rest.pop("content", None)
    if not isinstance(role, str) or not role.strip():
        raise UserError(f"{which} has no role.")
    role = _ROLES.get(normalize("NFKC", role).casefold().strip(" .:"), role.strip())

    if rest.get("channel") == "analysis" or rest.get("recipient") not in (None, "all", "assistant"):
        raise UserError(
            f"{which} is reasoning or a call by its channel or recipient, which a template does "
            "not read. Give it as the reply's thinking or tool_calls."
        )

    calls = [call for key in _CALLS for call in _listed(_parsed(rest.pop(key, [])))]
    thoughts = [_text(rest.pop(key), which) for key in _REASONING if key in rest]
    blocks = [part for key in _REASONING_PARTS for part in _listed(_parsed(rest.pop(key, [])))]
    thoughts = thoughts if any(thoughts) else [*thoughts, *(_text(part, which) for part in blocks)]
    asides = [rest.pop(key) for key in _THOUGHTS if isinstance(rest.get(key), str)]
    thoughts += [text for text in asides if not (isinstance(content, str) and text in content)]
    texts = [_text(rest.pop("refusal"), which)] if rest.get("refusal") else []
    if content is None and not (calls or thoughts or texts):
        raise UserError(f"{which} has no content.")
    if role == _CALL:
        role, (content, called) = "assistant", _sharegpt_calls(content)
        calls += called
    if role == "tool":
        content = _result(content)

    has_results = False
    for part in _parts(content, which):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _REASONING:
            thoughts.append(_text(part, which))
        elif kind in ("tool_use", "tool_call", _CALL):
            calls.append({key: value for key, value in part.items() if key != "type"})
        elif kind == "tool_result":
            result = {"tool_call_id": part.get("tool_use_id"), "content": part.get("content") or ""}
            yield from _messages({"role": "tool", **result}, which)
            has_results = True
        else:
            texts.append(_text(part, which))

    message = {"role": role, "content": "\n".join(texts), **rest}
    if reasoning := "\n".join(dict.fromkeys(filter(None, thoughts))):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(call, which) for call in calls]
    if texts or reasoning or calls or not has_results:
        yield message


def _parts(content: Any, which: str) -> list[Any]:
    if not isinstance(content, str | list | dict | None):
        raise UserError(f"{which} has content that is not text.")
    return [] if content is None else content if isinstance(content, list) else [content]


def _text(part: Any, which: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in (*_TEXT, *_REASONING, "reasoning.text"):
        for key in ("text", kind, "content"):
            if isinstance(part.get(key), str):
                return part[key]
    raise UserError(f"{which} has content that is not text{f' ({kind})' if kind else ''}.")


def _result(content: Any) -> Any:
    """A tool may return any JSON."""
    is_parts = isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in ("text", "image", "image_url")
        for part in content
    )
    if is_parts or isinstance(content, str):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)


def _sharegpt_calls(value: Any) -> tuple[str, list[Any]]:
    """Any reasoning, and then the JSON of one call or several, or just a function's name."""
    thought = ""
    if isinstance(value, str):
        before, tag, value = value.rpartition("</think>")
        thought = before + tag
    calls = _listed(_parsed(value))
    return thought, [{"name": call.strip()} if isinstance(call, str) else call for call in calls]


def _call(given: Any, which: str) -> dict[str, Any]:
    if not isinstance(given := _parsed(given), dict):
        raise UserError(f"{which} has a tool call that is no JSON object: {str(given)[:60]!r}.")
    call = {key: value for key, value in given.items() if value is not None}
    if isinstance(call.get("function"), str):  # As Inspect writes it.
        call["name"] = call.pop("function")
    if "function" not in call:
        outer = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = outer | {"type": "function", "function": call}
    function = call["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"{which} has a tool call with no name.")
    function = {key: value for key, value in function.items() if value is not None}
    for other in ("input", "parameters", "args"):
        if other in function and "arguments" not in function:
            function["arguments"] = function.pop(other)
    arguments = function.get("arguments") or {}
    # A model may write broken JSON, which stays as it was written.
    if isinstance(arguments, str) and isinstance(parsed := _parsed(arguments), dict):
        spelt, arguments = arguments, Arguments(parsed)
        arguments.spelt = spelt
    return call | {"function": function | {"arguments": arguments}}


def _tool(schema: Any) -> Any:
    """Without the nulls that Arrow pads it with. A schema's own are defaults and constants."""
    if isinstance(schema, list):
        return list(map(_tool, schema))
    if not isinstance(schema, dict):
        return schema
    kept = (
        key for key, value in schema.items() if value is not None or key in ("default", "const")
    )
    return {key: _tool(schema[key]) for key in kept}


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.casefold() in {"none", *MISSING})


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _parsed(value: Any) -> Any:
    """What a string spells, if that is a list or an object, in JSON or as pandas writes them."""
    if not isinstance(value, str):
        return _typed(value)
    found = parse_list(f"[{value}]") if value.lstrip().startswith(("[", "{")) else None
    return found[0] if found and len(found) == 1 else value if value.strip() else None


def _typed(value: Any) -> Any:
    """A template writes the arguments of a tool out again, so their numbers must be numbers."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return json.loads(value) if isinstance(value, Numeral) else value
