"""A few predicted trees beside the gold ones."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Arc

from lightprobe.views.drawing import COLOURS, PAGE, Plot, Style, legend_below, short
from lightprobe.views.report.question import Line, Question

ARROWS: dict[str, Style] = {
    "right": {"color": COLOURS[0]},
    "wrong relation": {"color": COLOURS[3], "linestyle": "-."},
    "wrong head": {"color": COLOURS[1], "linestyle": "--"},
    "gold": {"color": "0.3"},
}
ARCS: dict[str, Style] = {
    "gold": {"color": "0.2"},
    "predicted, right": {"color": COLOURS[0]},
    "predicted, wrong": {"color": COLOURS[1], "linestyle": "--"},
}
SIDES = {"predicted": 1, "gold": -1}
TREE_WORDS = 10
MAX_WORDS = 20
TREES = 3
INCHES_PER_LEVEL = 0.135
GAP = 0.6
"""Between a word's middle and its arrows, in levels."""

Tree = Sequence[Sequence[Any]]
"""Each word's head, counted from 1, and its relation."""


def parses(question: Question) -> Iterator[Plot]:
    if not question.predicts("las"):
        return
    chosen = _typical_sentences(question.predictions, "las")
    trees = [[_levels(line[key][:MAX_WORDS]) for key in SIDES] for line in chosen]
    heights = [sum(map(_height, both)) for both in trees]
    figure = Figure(figsize=(PAGE, INCHES_PER_LEVEL * sum(heights) + 0.3), layout="constrained")
    all_axes = figure.subplots(len(chosen), squeeze=False, height_ratios=heights)[:, 0]
    for axes, line, both in zip(all_axes, chosen, trees, strict=True):
        words = line["words"][:MAX_WORDS]
        for x, word in enumerate(words, start=1):
            axes.text(x, 0, short(word, 110 // max(len(words), 4)), ha="center", va="center")
        for (key, side), levels in zip(SIDES.items(), both, strict=True):
            for word, level in levels.items():
                (head, relation), gold = line[key][word - 1], line["gold"][word - 1]
                error = "wrong relation" if head == gold[0] else "wrong head"
                kind = "gold" if key == "gold" else "right" if [head, relation] == gold else error
                _arrow(axes, word, head, relation, side * (GAP + level), ARROWS[kind])
        top, bottom = map(_height, both)
        axes.set(xlim=(0.4, len(words) + 0.6), ylim=(-bottom, top))
        axes.axis("off")
    legend_below(figure, ARROWS)
    caption = (
        f"{question.best_title}: predicted trees above the words and gold ones below, for the "
        f"sentences at the quartiles of LAS among those of {len(chosen[0]['words'])} words. An "
        "arrow points from a head to its dependent."
    )
    yield Plot("parses", caption, figure)


def undirected_trees(question: Question) -> Iterator[Plot]:
    if not question.predicts("gold", "predicted_with_punctuation"):
        return
    chosen = _typical_sentences(question.predictions, "uuas_with_punctuation")
    figure = Figure(figsize=(PAGE, 1.15 * len(chosen) + 0.3), layout="constrained")
    for axes, line in zip(figure.subplots(len(chosen), squeeze=False)[:, 0], chosen, strict=True):
        words, gold = line["words"][:MAX_WORDS], line["gold"]
        for x, word in enumerate(words):
            axes.text(x, 0, short(word, 120 // max(len(words), 4)), ha="center", va="center")
        for side, edges in ((1, gold), (-1, line["predicted_with_punctuation"])):
            for left, right in (edge for edge in edges if edge[1] < len(words)):
                verdict = "right" if [left, right] in gold else "wrong"
                style = ARCS["gold" if side > 0 else f"predicted, {verdict}"]
                height = 2 * ((right - left) / len(words)) ** 0.6
                arc = Arc(((left + right) / 2, side * 0.2), right - left - 0.08, height, **style)
                arc.theta1, arc.theta2 = (0, 180) if side > 0 else (180, 360)
                axes.add_patch(arc)
        axes.set(xlim=(-0.6, len(words) - 0.4), ylim=(-1.2, 1.2))
        axes.axis("off")
    legend_below(figure, ARCS)
    caption = (
        f"{question.best_title}: gold trees above the words and predicted ones below, for the "
        f"sentences at the quartiles of UUAS among those of {len(chosen[0]['words'])} words."
    )
    yield Plot("trees", caption, figure)


def _typical_sentences(lines: list[Line], score: str) -> list[Line]:
    """Those at the quartiles of a score, the best first, among the ones of a legible length."""
    near = sorted(lines, key=lambda line: abs(len(line["words"]) - TREE_WORDS))
    near = [line for line in near if len(line["words"]) == len(near[0]["words"])]
    near.sort(key=lambda line: -line[score])
    places = sorted({len(near) * (n + 1) // (TREES + 1) for n in range(TREES)})
    return [near[place] for place in places]


def _levels(tree: Tree) -> dict[int, int]:
    """By word, the height of its arrow: above all the shorter ones that it overlaps."""
    spans = {
        word: sorted((word, head or word))
        for word, (head, _) in enumerate(tree, start=1)
        if head <= len(tree)
    }
    levels: dict[int, int] = {}
    for word in sorted(spans, key=lambda word: spans[word][1] - spans[word][0] or len(tree)):
        start, end = spans[word]
        if start == end:  # The root's arrow clears those of its dependents.
            start, end = start - 1, end + 1
        under = (
            levels[other] for other in levels if spans[other][0] < end and start < spans[other][1]
        )
        levels[word] = 1 + max(under, default=0)
    return levels


def _height(levels: dict[int, int]) -> float:
    return max(levels.values(), default=0) + GAP + 1


def _arrow(axes: Axes, word: int, head: int, relation: str, height: float, style: Style) -> None:
    side = 1 if height > 0 else -1
    # Arrows leave a head off its middle, and the higher the nearer to it, so that none cross.
    offset = (1 if word > head else -1) * max(0.34 - 0.045 * abs(height), 0.04)
    start = head + offset if head else word
    xs, ys = [start, start, word, word], [side * GAP, height, height, side * (GAP + 0.15)]
    axes.plot(xs[0 if head else 2 :], ys[0 if head else 2 :], linewidth=0.7, **style)
    axes.plot(word, ys[-1], marker="v" if side > 0 else "^", color=style["color"])
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
    text: Style = {"ha": "center", "va": "center", "size": 5.5, "color": "0.1", "bbox": box}
    axes.text((start + word) / 2, height, short(relation, 12), **text)
