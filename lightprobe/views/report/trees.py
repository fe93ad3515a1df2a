"""A few predicted trees beside the gold ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Arc

from lightprobe.store.study import Study
from lightprobe.views.drawing import COLOURS, PAGE, Legend, Plot, short

STYLES: dict[str, dict[str, Any]] = {
    "right": {"color": COLOURS[0]},
    "wrong relation": {"color": COLOURS[3], "linestyle": "-."},
    "wrong head": {"color": COLOURS[1], "linestyle": "--"},
    "gold": {"color": "0.3"},
}
SIDES = {"predicted": 1, "gold": -1}
TREE_WORDS = 10
TREES = 3
INCHES_PER_LEVEL = 0.135
GAP = 0.6
"""Between a word's middle and its arrows, in levels."""

Tree = Sequence[Sequence[Any]]
"""Each word's head, counted from 1, and its relation."""


def parses(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    row, subject = study.best_of(question)
    lines = study.predictions(row.cell) if "las" in study.cells[row.cell]["metrics"] else []
    if not lines:
        return
    chosen = _typical_sentences(lines, "las")
    trees = [[_levels(line[key][: 2 * TREE_WORDS]) for key in SIDES] for line in chosen]
    heights = [sum(max(own.values(), default=0) + GAP + 1 for own in both) for both in trees]
    figure = Figure(figsize=(PAGE, INCHES_PER_LEVEL * sum(heights) + 0.3), layout="constrained")
    all_axes = figure.subplots(len(chosen), squeeze=False, height_ratios=heights)[:, 0]
    for axes, line, both in zip(all_axes, chosen, trees, strict=True):
        words = line["words"][: 2 * TREE_WORDS]
        for x, word in enumerate(words, start=1):
            axes.text(x, 0, short(word, 110 // max(len(words), 4)), ha="center", va="center")
        for (key, side), levels in zip(SIDES.items(), both, strict=True):
            for word, level in levels.items():
                own, gold = line[key][word - 1], line["gold"][word - 1]
                verdict = "wrong relation" if own[0] == gold[0] else "wrong head"
                kind = "gold" if side < 0 else "right" if own == gold else verdict
                _arrow(axes, word, own[0], own[1], side * (GAP + level), STYLES[kind])
        top, bottom = (max(own.values(), default=0) + GAP + 1 for own in both)
        axes.set(xlim=(0.4, len(words) + 0.6), ylim=(-bottom, top))
        axes.axis("off")
    Legend(STYLES).draw(figure)
    caption = f"{subject}: predicted trees above the words and gold ones below, for the sentences "
    caption += f"at the quartiles of LAS among those of {len(chosen[0]['words'])} words. "
    yield Plot("parses", caption + "An arrow points from a head to its dependent.", figure)


def _typical_sentences(lines: list[dict[str, Any]], score: str) -> list[dict[str, Any]]:
    """Those at the quartiles of a score, the best first, among the ones of a legible length."""
    near = sorted(lines, key=lambda line: abs(len(line["words"]) - TREE_WORDS))
    near = [line for line in near if len(line["words"]) == len(near[0]["words"])]
    near.sort(key=lambda line: -line[score])
    places = sorted({len(near) * (n + 1) // (TREES + 1) for n in range(TREES)})
    return [near[place] for place in places]


def undirected_trees(lines: list[dict[str, Any]], subject: str) -> Plot:
    near = _typical_sentences(lines, "uuas_with_punctuation")
    figure = Figure(figsize=(PAGE, 1.15 * len(near) + 0.3), layout="constrained")
    styles: dict[str, dict[str, Any]] = {
        "gold": {"color": "0.2"},
        "predicted, right": {"color": COLOURS[0]},
        "predicted, wrong": {"color": COLOURS[1], "linestyle": "--"},
    }
    for axes, line in zip(figure.subplots(len(near), squeeze=False)[:, 0], near, strict=True):
        words, gold = line["words"][: 2 * TREE_WORDS], line["gold"]
        for x, word in enumerate(words):
            axes.text(x, 0, short(word, 120 // max(len(words), 4)), ha="center", va="center")
        for side, edges in ((1, gold), (-1, line["predicted_with_punctuation"])):
            for a, b in (edge for edge in edges if edge[1] < len(words)):
                kind = (
                    "gold" if side > 0 else f"predicted, {'right' if [a, b] in gold else 'wrong'}"
                )
                height, angles = 2 * ((b - a) / len(words)) ** 0.6, (0, 180)[::side]
                arc = Arc(((a + b) / 2, side * 0.2), b - a - 0.08, height, **styles[kind])
                arc.theta1, arc.theta2 = angles[0], angles[1] or 360
                axes.add_patch(arc)
        axes.set(xlim=(-0.6, len(words) - 0.4), ylim=(-1.2, 1.2))
        axes.axis("off")
    Legend(styles).draw(figure)
    caption = f"{subject}: gold trees above the words and predicted ones below, for the sentences "
    return Plot(
        "trees",
        caption + f"at the quartiles of UUAS among those of {len(near[0]['words'])} words.",
        figure,
    )


def _levels(tree: Tree) -> dict[int, int]:
    """By word, the height of its arrow: above all the shorter ones that it overlaps."""
    spans = {
        word: sorted((word, head or word))
        for word, (head, _) in enumerate(tree, start=1)
        if head <= len(tree)
    }
    levels: dict[int, int] = {}
    for word, (start, end) in sorted(spans.items(), key=lambda x: x[1][1] - x[1][0] or len(tree)):
        if start == end:  # The root's arrow clears those of its dependents.
            start, end = start - 1, end + 1
        under = (x for own, x in levels.items() if spans[own][0] < end and start < spans[own][1])
        levels[word] = 1 + max(under, default=0)
    return levels


def _arrow(
    axes: Any, word: int, head: int, relation: str, height: float, style: dict[str, Any]
) -> None:
    side = 1 if height > 0 else -1
    # Arrows leave a head off its middle, and the higher the nearer to it, so that none cross.
    start = (
        head + (1 if word > head else -1) * max(0.34 - 0.045 * abs(height), 0.04) if head else word
    )
    xs, ys = [start, start, word, word], [side * GAP, height, height, side * (GAP + 0.15)]
    axes.plot(xs[0 if head else 2 :], ys[0 if head else 2 :], linewidth=0.7, **style)
    axes.plot(word, ys[-1], marker="v" if side > 0 else "^", color=style["color"])
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
    text = {"ha": "center", "va": "center", "size": 5.5, "color": "0.1", "bbox": box}
    axes.text((start + word) / 2, height, short(relation, 12), **text)
