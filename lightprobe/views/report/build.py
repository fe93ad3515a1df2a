"""Writing a report's folder, from the figures and tables that are listed here.

Each is a function that yields what the study has the results for, which may be nothing. To add one,
write it in the file of its subject, and list it below at the place where it is to appear.
"""

import base64
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from filelock import FileLock

from lightprobe.store.study import Study
from lightprobe.views import curves
from lightprobe.views.answer import answers
from lightprobe.views.drawing import Plot, house_style
from lightprobe.views.report import (
    checkpoints,
    dibs_paper,
    interventions,
    layers,
    predictions,
    spelling_paper,
    tables,
    transfer,
    trees,
)
from lightprobe.views.report.findings import cautions, findings
from lightprobe.views.report.methods import methods_paragraph
from lightprobe.views.report.question import Question, questions_of
from lightprobe.views.report.table_formats import ReportTable, latex_text
from lightprobe.views.report.token_page import render, study_sections, token_page
from lightprobe_core.storage import atomic_write

STUDY_FIGURES: list[Callable[[Study], Iterator[Plot]]] = [checkpoints.by_step, transfer.matrices]
QUESTION_FIGURES: list[Callable[[Question], Iterator[Plot]]] = [
    checkpoints.layers_by_step,
    layers.by_layer,
    interventions.read_and_used,
    interventions.steering_curve,
    interventions.damage_by_class,
    layers.head_map,
    layers.mix_weights,
    layers.few_units,
    transfer.by_layer,
    predictions.roc,
    predictions.calibration,
    curves.curves_of_models,
    dibs_paper.dibs_against_mdl,
    layers.selectivity,
    spelling_paper.positions,
    spelling_paper.lengths,
    predictions.quantities,
    predictions.confusion,
    trees.undirected_trees,
    trees.parses,
]
TABLES: list[Callable[[Study], Iterator[ReportTable]]] = [
    tables.models,
    tables.baselines,
    tables.sources,
    checkpoints.step_table,
    interventions.effect_tables,
    interventions.reply_tables,
    transfer.transfer_table,
    tables.by_quantity,
    predictions.confident_errors,
    tables.lists,
    dibs_paper.families,
    dibs_paper.agreement_table,
    dibs_paper.quartiles,
    spelling_paper.surface,
    spelling_paper.prompts,
]

MAX_QUESTIONS_DRAWN = 12
DPI = 200
MANIFEST = ".written"


def write_report(output: str | Path) -> Path:
    """Write `report/` in a run's or a study's folder, and return its `index.html`."""
    study = Study(Path(output).expanduser())
    report_tables, paragraph = study_tables(study), methods_paragraph(study)
    files = {"methods.txt": f"{paragraph}\n", "methods.tex": f"{latex_text(paragraph)}\n"}
    for table in report_tables:
        forms = {"tex": table.latex(), "md": table.markdown(), "csv": table.csv()}
        files |= {f"tables/{table.name}.{suffix}": text for suffix, text in forms.items()}
    contents = {name: text.encode(errors="backslashreplace") for name, text in files.items()}

    if by_token := list(study_sections(study)):
        contents["tokens.html"] = token_page("What the probe reads", by_token)

    figures = []
    with house_style(font_size=7.5) as advice:
        for plot in study_plots(study):
            for suffix in ("pdf", "png"):
                plot.figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=DPI)
                contents[f"figures/{plot.name}.{suffix}"] = buffer.getvalue()
            figures.append((plot, base64.b64encode(buffer.getvalue()).decode()))
    if (questions := study.means["question"].nunique()) > MAX_QUESTIONS_DRAWN:
        advice.append(f"Figures are drawn for {MAX_QUESTIONS_DRAWN} of the {questions} tasks.")

    contents["index.html"] = render(
        "page.html",
        title=study.output.resolve().name,
        answers=answers(study),
        findings=findings(study),
        cautions=cautions(study),
        notes=[*dict.fromkeys(note for cell in study.cells for note in cell.notes), *advice],
        cells=tables.cell_table(study),
        figures=figures,
        tables=report_tables,
        methods=paragraph,
        has_tokens=bool(by_token),
    )
    _replace(study.output / "report", contents)
    return study.output / "report" / "index.html"


def study_tables(study: Study) -> list[ReportTable]:
    return [table for make in TABLES for table in make(study)]


def study_plots(study: Study) -> Iterator[Plot]:
    """A figure of one question is named after it, as in `upos-layers`."""
    yield from (plot for draw in STUDY_FIGURES for plot in draw(study))
    taken: set[str] = set()
    for question in islice(questions_of(study), MAX_QUESTIONS_DRAWN):
        stem = re.sub(r"[^a-z0-9]+", "-", question.name.lower()).strip("-")[:60]
        if stem in taken:
            stem += f"-{len(taken)}"
        taken.add(stem)
        for plot in (plot for draw in QUESTION_FIGURES for plot in draw(question)):
            yield plot._replace(name=f"{stem}-{plot.name}")


def _replace(folder: Path, contents: dict[str, bytes]) -> None:
    """What an earlier report wrote goes, and anything that the user put there stays."""
    folder.mkdir(exist_ok=True)
    with FileLock(folder / ".lock"):
        manifest = folder / MANIFEST
        earlier = set(manifest.read_text().split()) if manifest.exists() else set()
        for path in folder.rglob("*"):
            if path.relative_to(folder).as_posix() in earlier - contents.keys():
                path.unlink()
        for name, content in (contents | {MANIFEST: "\n".join(contents).encode()}).items():
            with atomic_write(folder / name) as partial:
                partial.write_bytes(content)
