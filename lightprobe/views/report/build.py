"""Writing a report's folder."""

import base64
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightprobe.store.frames import varied_keys
from lightprobe.store.study import Study, value_name
from lightprobe.views.drawing import Plot, house_style
from lightprobe.views.report import effort as effort_plots
from lightprobe.views.report import interventions as effect_plots
from lightprobe.views.report import layers as score_plots
from lightprobe.views.report import layers as where_plots
from lightprobe.views.report.checkpoints import by_step, layers_by_step
from lightprobe.views.report.findings import cautions, findings
from lightprobe.views.report.methods import methods_paragraph
from lightprobe.views.report.predictions import calibration, from_predictions, roc
from lightprobe.views.report.table import Table, latex_text, text_table
from lightprobe.views.report.tables import all_tables
from lightprobe.views.report.token_page import render, study_sections, token_page
from lightprobe.views.report.transfer import transfer_by_layer, transfer_matrices
from lightprobe.views.report.trees import parses
from lightprobe_core.storage import atomic_write

PLOTTERS = (
    layers_by_step,
    score_plots.by_layer,
    effect_plots.read_and_used,
    effect_plots.steering_curve,
    effect_plots.damage_by_class,
    where_plots.head_map,
    where_plots.mix_weights,
    where_plots.few_units,
    transfer_by_layer,
    roc,
    calibration,
    effort_plots.curves,
    effort_plots.dibs_against_mdl,
    score_plots.selectivity,
    score_plots.by_position,
    from_predictions,
    parses,
)
MAX_QUESTIONS_DRAWN = 12
DPI = 200
MANIFEST = ".written"


def write_report(output: str | Path) -> Path:
    """Write `report/` in a run's or a study's folder, and return its `index.html`."""
    study = Study(Path(output).expanduser())
    tables, paragraph = all_tables(study), methods_paragraph(study)
    files = {"methods.txt": f"{paragraph}\n", "methods.tex": f"{latex_text(paragraph)}\n"}
    for table in tables:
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
        findings=findings(study),
        cautions=cautions(study),
        notes=[*dict.fromkeys(note for cell in study.cells for note in cell["notes"]), *advice],
        cells=_cell_table(study),
        figures=figures,
        tables=tables,
        methods=paragraph,
        has_tokens=bool(by_token),
    )
    _replace(study.output / "report", contents)
    return study.output / "report" / "index.html"


def study_plots(study: Study) -> Iterator[Plot]:
    groups = list(study.means.groupby("question"))[:MAX_QUESTIONS_DRAWN]
    taken: set[str] = set()
    yield from by_step(study)
    yield from transfer_matrices(study)
    for question, means in groups:
        stem = re.sub(r"[^a-z0-9]+", "-", question.lower()).strip("-")[:60]
        stem += f"-{len(taken)}" * (stem in taken)
        taken.add(stem)
        for plot in (plot for draw in PLOTTERS for plot in draw(study, question, means)):
            yield plot._replace(name=f"{stem}-{plot.name}")


def _cell_table(study: Study) -> Table:
    shown_apart = ("task", "backbone.name", "backbone.kind", "backbone.layer")
    told = " ".join({*study.places["question"], *study.places["setting"]})
    keys = [
        key
        for key in varied_keys(study.frame)
        if key not in shown_apart and (f"{key}=" in told or key.endswith(("seed", ".init")))
    ]
    own = study.probes[study.probes["control"] == ""].to_dict("records")
    rows: list[dict[str, Any]] = [
        {"task": row["task"], "model": row["model"], "layer": row["layer"]}
        | {key: value_name(cell[key]) for key in keys}
        | {"metric": row["headline"]}
        | {key: row[key] for key in ("score", "low", "high", "baseline")}
        | {"text only": row["text_only"]}
        | {f"on {name}": row.get(test) for test, name in study.transfers.items()}
        | {"random": cell.get(f"control.random.{row['headline']}")}
        | {metric.title: row.get(metric.name) for metric in study.shown}
        | {
            "dev loss": row["dev_loss"],
            "penalty": cell.get("penalty"),
            "warnings": cell["warnings"],
        }
        for row, cell in zip(own, study.frame.to_dict("records"), strict=True)
    ]
    return next(text_table("cells", study.direction, rows))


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
