"""The score by layer, as a few lines of text."""

from collections.abc import Mapping
from functools import partial

from lightprobe.metrics import rounded, written
from lightprobe.store.choice import best_first
from lightprobe.store.study import Study
from lightprobe.views.report.question import along_layers

BLOCKS = " ▁▂▃▄▅▆▇█"
PLAIN_BLOCKS = " ...:::##"
HEIGHT = 5
WIDTH = 70
MAX_CHARTS = 3
MIN_LAYERS = 4


def layer_charts(study: Study, is_plain: bool = False) -> list[str]:
    """One for each model, on one scale for a question. `is_plain` keeps to ASCII."""
    if len(study.leading) > MAX_CHARTS:
        return []
    charts = []
    for question, leading in study.leading.groupby("question"):
        lines = along_layers(study, study.means[study.means["question"] == question])
        curves = []
        for row in leading.itertuples():
            of_model = lines[(lines["model"] == row.model) & (lines["init"] == row.init)]
            if of_model["layer"].nunique() >= MIN_LAYERS:
                of_model = of_model[of_model["setting"] == best_first(of_model)["setting"].iloc[0]]
                curves.append((row, dict(zip(of_model["layer"], of_model["score"], strict=True))))
        scores = [score for _, curve in curves for score in curve.values()]
        for row, curve in curves:
            about = f", {question}" if study.leading["question"].nunique() > 1 else ""
            title = f"{written(row.headline)} by layer of {row.label}{about}"
            shown = partial(rounded, low=row.low, high=row.high)
            if len(levels := {*map(shown, curve.values())}) == 1:
                charts.append(f"{title}: {levels.pop()} at all {len(curve)} layers")
                continue
            height = HEIGHT if len(study.leading) == 1 else HEIGHT - 2
            bars = chart(curve, row.layer, {end: shown(end) for end in scores}, height)
            if is_plain:
                bars = bars.translate(str.maketrans(BLOCKS, PLAIN_BLOCKS))
            charts.append(f"{title}\n{bars}")
    return charts


def chart(
    scores: Mapping[int, float], chosen: object, scale: Mapping[float, str], height: int
) -> str:
    """A bar for each layer, in order, and under them the first, the chosen and the last layer.

    The bars run from the least to the greatest key of `scale`, which has their labels.
    """
    layers, low, high = sorted(scores), min(scale), max(scale)
    width = min(max(WIDTH // len(layers), 1), 4)
    steps = len(BLOCKS) - 1
    shares = [(scores[layer] - low) / (high - low) for layer in layers]
    levels = [1 + round(share * (height * steps - 1)) for share in shares]
    top, bottom = scale[high], scale[low]
    margin = max(len(top), len(bottom))
    lines = []
    for line in reversed(range(height)):
        label = {height - 1: top, 0: bottom}.get(line, "")
        bars = (BLOCKS[min(max(level - line * steps, 0), steps)] * width for level in levels)
        lines.append(f"{label:>{margin}} {''.join(bars)}")
    marks = {layer: str(layer) for layer in (layers[0], layers[-1])}
    marks |= {layer: f"^ {layer}" for layer in layers if layer == chosen}
    axis = ""
    for layer in sorted(marks):
        start = layers.index(layer) * width
        if layer == chosen:  # It displaces a number that is in its way.
            axis = (axis if len(axis) < start else "").ljust(start) + marks[layer]
        elif not axis or len(axis) < start:
            axis = axis.ljust(start) + marks[layer]
    return "\n".join(line.rstrip() for line in [*lines, f"{'':{margin}} {axis}"])
