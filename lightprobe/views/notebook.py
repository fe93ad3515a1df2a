"""A finished run in Python: the answer, one figure, the chosen layers and the warnings."""

import base64
import io
from html import escape

import pandas as pd

from lightprobe.metrics import rounded, written
from lightprobe.store.study import Study
from lightprobe.views.answer import answers
from lightprobe.views.chart import layer_charts
from lightprobe.views.drawing import house_style
from lightprobe.views.report.build import DPI, study_plots
from lightprobe.views.report.findings import cautions
from lightprobe_core.escapes import spelt_out


def as_text(study: Study) -> str:
    parts = ["\n".join([title, *paragraphs]) for title, paragraphs in answers(study).items()]
    parts += layer_charts(study)
    parts.append(_overview(study).to_string(index=False))
    return spelt_out("\n".join(["\n\n".join(parts), *_remarks(study)]))


def as_html(study: Study) -> str:
    parts = []
    for title, paragraphs in answers(study).items():
        parts += [f"<h4>{escape(title)}</h4>", *map(_paragraph, paragraphs)]
    with house_style(font_size=7.5):
        if plot := next(study_plots(study), None):
            plot.figure.savefig(buffer := io.BytesIO(), format="png", dpi=DPI)
            source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
            width = round(plot.figure.get_figwidth() * 120)
            parts.append(f'<img alt="{escape(plot.caption)}" width="{width}" src="{source}">')
    parts.append(_overview(study).to_html(index=False))
    return "".join([*parts, *map(_paragraph, _remarks(study))])


def _remarks(study: Study) -> list[str]:
    return [*(f"Warning: {line}" for line in cautions(study)), f"Results are in {study.output}"]


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _overview(study: Study) -> pd.DataFrame:
    table = study.overview
    scores = table.select_dtypes(float).columns.drop("layer", errors="ignore")
    shown = {name: [*map(rounded, table[name], table["low"], table["high"])] for name in scores}
    return table.assign(**shown, metric=table["metric"].map(written))
