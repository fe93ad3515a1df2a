"""Tags that mark spans: BIO and IOB1, with BIOES, BILOU and BMES."""

import re
from collections.abc import Collection, Sequence

OUTSIDE = "O"

Span = tuple[int, int, str]
"""A half-open range of words, and its type."""

_TAG = re.compile(r"([BIMELSU])(?:[-_](.+))?")


def fits_scheme(tag: str) -> bool:
    return tag == OUTSIDE or bool(_TAG.fullmatch(tag))


def marks_spans(tags: Collection[str]) -> bool:
    """Bare letters, such as S and O for subject and object, need a B and an I among them."""
    return all(map(fits_scheme, tags)) and (any(len(x) > 1 for x in tags) or {"B", "I"} <= {*tags})


def spans_of(tags: Sequence[str]) -> set[Span]:
    """As conlleval reads them: an `I-` that continues nothing opens a span."""
    spans: list[Span] = []
    open_type = None
    for index, tag in enumerate(tags):
        if not (match := _TAG.fullmatch(tag)):
            open_type = None
            continue
        place, kind = match[1], match[2] or ""
        start = spans.pop()[0] if place in "IMEL" and kind == open_type else index
        spans.append((start, index + 1, kind))
        open_type = kind if place in "BIM" else None
    return set(spans)
