"""A page of texts, with each token coloured by its score."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from lightprobe.store.study import Study
from lightprobe.views.report.question import Line, questions_of

MAX_REPORT_TEXTS = 200


class Shaded(NamedTuple):
    text: str
    shade: float = 0
    """From -1 to 1."""
    tip: str = ""


def token_page(title: str, sections: Sequence[Mapping[str, Any]]) -> bytes:
    return render("tokens.html", title=title, sections=sections)


def study_sections(study: Study) -> Iterator[dict[str, Any]]:
    """For each question, the best probe's test texts: its errors first, and the surest first."""
    for question in questions_of(study):
        lines = [line for line in question.predictions if "tokens" in line]
        lines.sort(key=lambda line: (not _is_wrong(line), -line.get("probability", 0)))
        title = question.best_title
        if len(lines) > MAX_REPORT_TEXTS:
            title += f": {MAX_REPORT_TEXTS} of {len(lines):,} test texts"
        if lines:
            yield section(lines[:MAX_REPORT_TEXTS], question.best_result.classes, title)


def section(lines: Sequence[Line], classes: Sequence[str], title: str = "") -> dict[str, Any]:
    """A line has `shown`, the text, and `tokens`: their starts, ends, scores and any weights."""
    scores = [token[2] for line in lines for token in line["tokens"]]
    centre = 0 if classes else fmean(scores)
    if attends := len(lines[0]["tokens"][0]) > 3:
        key = "The shade is a token's score times its attention, against the strongest in its text."
    else:
        key = "The shade is the probe's score for that token alone, against the strongest of all."
    strongest = None if attends else max(abs(score - centre) for score in scores)
    up, down = ("the predicted class", "against it") if classes else ("a high value", "for a low")
    if len(classes) == 2:
        up, down = repr(classes[1]), f"for {classes[0]!r}"
    texts = [
        {
            "pieces": _pieces(line, centre, strongest),
            "verdict": _verdict(line),
            "is_wrong": _is_wrong(line),
        }
        for line in lines
    ]
    return {"title": title, "up": up, "down": down, "key": key, "texts": texts}


def _pieces(line: Line, centre: float, strongest: float | None) -> list[Shaded]:
    string, pieces, done = line["shown"], list[Shaded](), 0
    for start, end, score, *weight in line["tokens"]:
        shade = (score - centre) * (weight[0] if weight else 1)
        tip = f"score {score:.3g}" + (f", attention {weight[0]:.3g}" if weight else "")
        if end > done:
            pieces += [
                Shaded(string[done:start]),
                Shaded(string[max(start, done) : end], shade, tip),
            ]
            done = end
        elif pieces:  # The bytes of one character can be several tokens.
            last = pieces[-1]
            total = last.shade + shade if weight else max(last.shade, shade, key=abs)
            pieces[-1] = Shaded(last.text, total, f"{last.tip}; {tip}")
    scale = strongest or max((abs(piece.shade) for piece in pieces), default=0) or 1
    scaled = [piece._replace(shade=piece.shade / scale) for piece in pieces]
    return [*scaled, Shaded(string[done:])]


def _is_wrong(line: Line) -> bool:
    return isinstance(line.get("gold"), str) and line["gold"] != line["predicted"]


def _verdict(line: Line) -> str:
    def shown(value: object) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name} {shown(part)}" for name, part in value.items())
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    text = f"Predicted {shown(line['predicted'])}"
    text += f" with probability {line['probability']:.3f}" if "probability" in line else ""
    return text + (f". The label is {shown(line['gold'])}." if "gold" in line else ".")


def render(name: str, **values: object) -> bytes:
    """Fill an HTML template beside this file. Users' text stays text in it."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_name(name).read_text("utf-8"))
    return template.render(values).encode(errors="backslashreplace")
