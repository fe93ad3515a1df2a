"""Which tokens a probe reads of a text that grows token by token, at a cost that does not grow.

Later tokens can change how the last few are read: a word goes on, or a marker turns out to close a
message. So a `Choice` says which of its units are settled, and the others come again with the next.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

from tokenizers.decoders import DecodeStream

from backbones.corpus import word_spans
from backbones.hf.marker_trials import plain_chat, signs_of_misreading
from backbones.hf.token_reader import HuggingFaceTokenReader
from backbones.text import Tokenised
from lightprobe_core.errors import UserError

OPEN_WORDS = 4
"""`U`, `.` and `S` are three words until a second full stop makes them one."""
OPEN_TOKENS = 0, 8, 16
"""A marker may be spelt in several tokens, and until its last they pass for a message's. The fewest
of these that a template needs stay unsettled."""
CONTEXT_TOKENS = 32
"""What opens a message lies within this many tokens of a special token or of the message."""

Span = tuple[int, int]


class Choice(NamedTuple):
    """Tokens count from the first that the last choice did not release."""

    units: list[Span]
    """The half-open range of tokens of each word or token to read, from the first unsettled one."""
    settled: int
    """How many of the units are final."""
    released: int
    """How many tokens no later unit will hold."""


class Chooser(Protocol):
    def add(self, ids: Sequence[int]) -> Choice: ...


class EveryToken:
    def __init__(self, skipped: int) -> None:
        self._to_skip = skipped

    def add(self, ids: Sequence[int]) -> Choice:
        units = [(token, token + 1) for token in range(self._to_skip, len(ids))]
        self._to_skip = max(self._to_skip - len(ids), 0)
        return Choice(units, len(units), len(ids))


class _Spelling:
    """The characters of each token. Those that spell a character together all have its span."""

    def __init__(self, reader: HuggingFaceTokenReader) -> None:
        if not reader.tokenizer.is_fast:
            raise UserError(
                f"The tokenizer of {reader.template.name} cannot spell a text token by token. Use "
                "a copy of the model with a tokenizer.json."
            )
        self._backend, self._stream = reader.tokenizer.backend_tokenizer, DecodeStream()
        self.pieces: list[str | None] = []
        """None for a token that ends inside a character."""

    def add(self, id_: int) -> None:
        self.pieces.append(self._stream.step(self._backend, id_))

    def spelt(self) -> tuple[str, list[int], list[int]]:
        """The text, and where in it each token starts and stops."""
        pieces = [piece or "" for piece in self.pieces]
        if self.pieces and self.pieces[-1] is None:
            pieces[-1] = "\ufffd"
        *starts, end = accumulate(map(len, pieces), initial=0)
        stops = [*starts[1:], end]
        for token in reversed(range(len(pieces) - 1)):
            if self.pieces[token] is None:
                stops[token] = stops[token + 1]
        return "".join(pieces), starts, stops


def _overlapping(spans: Sequence[Span], starts: list[int], stops: list[int]) -> list[Span]:
    return [(bisect_right(stops, start), bisect_left(starts, stop)) for start, stop in spans]


class Words:
    """The words of a plain text, after its start tokens. A special token is no word."""

    def __init__(self, reader: HuggingFaceTokenReader, skipped: int, special: set[int]) -> None:
        self._spelling, self._to_skip, self._special = _Spelling(reader), skipped, special
        self._start = 0
        """Of the first unsettled word, in the characters of the tokens that are held."""

    def add(self, ids: Sequence[int]) -> Choice:
        pieces = self._spelling.pieces
        for place, id_ in enumerate(ids):
            if place < self._to_skip or id_ in self._special:
                pieces.append(" ")
            else:
                self._spelling.add(id_)
        self._to_skip = max(self._to_skip - len(ids), 0)
        text, starts, stops = self._spelling.spelt()
        spans = [(a + self._start, b + self._start) for a, b in word_spans(text[self._start :])]
        units = _overlapping(spans, starts, stops)
        settled, released = max(len(units) - OPEN_WORDS, 0), 0
        if settled:
            released = units[settled][0]
            self._start = spans[settled][0] - starts[released]
            del pieces[:released]
        return Choice(units, settled, released)


class RoleTokens:
    """The tokens of one role's messages, found by the template's markers.

    It settles all but the last `undecided` tokens, and refuses a text with any of the `signs`.
    """

    def __init__(
        self,
        reader: HuggingFaceTokenReader,
        role: str,
        special: set[int],
        undecided: int,
        signs: Sequence[str] = (),
    ) -> None:
        self._spelling, self._special = _Spelling(reader), special
        self._template, self._role = reader.template, role
        self._undecided, self._signs = undecided, signs
        self._is_special: list[bool] = []
        self._open = 0
        self._limit = 4 * CONTEXT_TOKENS

    def add(self, ids: Sequence[int]) -> Choice:
        for id_ in ids:
            self._spelling.add(id_)
            self._is_special.append(id_ in self._special)
        text, starts, stops = self._spelling.spelt()
        for sign in filter(text.__contains__, self._signs):
            raise _unclear(self._template.name, self._role, f" in a chat that holds {sign!r}")
        messages = _overlapping(self._template.content_in(text, self._role), starts, stops)
        held = self._open + len(ids)
        first, self._open = len(starts) - held, min(held, self._undecided)
        chosen = {n - first for start, stop in messages for n in range(max(start, first), stop)}
        released = held - self._open
        if len(starts) > self._limit:
            self._shorten(messages)
        units = [(token, token + 1) for token in sorted(chosen)]
        return Choice(units, sum(token < released for token in chosen), released)

    def _shorten(self, messages: Sequence[Span]) -> None:
        """Forget the turns before the last message, and the middle of any long run of words."""
        pieces = self._spelling.pieces
        start, stop = messages[-1] if messages else (0, 0)
        markers = [n for n in range(start, len(pieces)) if self._is_special[n]]
        near = {
            token
            for at in (start, stop, *markers, len(pieces))
            for token in range(max(at - CONTEXT_TOKENS, 0), min(at + CONTEXT_TOKENS, len(pieces)))
        }
        pieces[:] = [pieces[token] for token in sorted(near)]
        self._is_special = [self._is_special[token] for token in sorted(near)]
        self._limit = len(pieces) + CONTEXT_TOKENS


def role_chooser(
    reader: HuggingFaceTokenReader, role: str, special: set[int]
) -> Callable[[], RoleTokens]:
    """Trials show where the markers do not find a role as the messages do. That is refused."""
    with suppress(UserError):
        plain = reader.of_chat(plain_chat(role), role, False)
        for undecided in OPEN_TOKENS:
            make = partial(RoleTokens, reader, role, special, undecided)
            if plain.chosen.any() and not _misread(make, plain):
                signs = signs_of_misreading(role, reader.of_chat, partial(_misread, make))
                return partial(make, signs)
    raise _unclear(reader.template.name, role)


def _misread(make: Callable[[], Chooser], chat: Tokenised) -> set[int]:
    """The tokens that a new chooser misses or adds, when it is given them one by one."""
    chooser, chosen, unsettled, first = make(), set[int](), list[int](), 0
    for id_ in chat.ids:
        units, settled, released = chooser.add([id_])
        tokens, first = [first + token for token, _ in units], first + released
        chosen, unsettled = chosen.union(tokens[:settled]), tokens[settled:]
    return chosen.union(unsettled) ^ {*chat.chosen.nonzero()[0].tolist()}


def _unclear(name: str, role: str, where: str = "") -> UserError:
    return UserError(
        f"The tokens of {name} do not show where a {role!r} message lies{where}, so this probe "
        "cannot watch it. Train one with data.tokens=all."
    )
