"""A methods paragraph, from the stored configs."""

from collections.abc import Iterable, Iterator
from typing import Any

from lightprobe.report.study import Study, value_name

MAX_LISTED = 8
CONTROLS = {
    "word_type": "arbitrary labels for word types (Hewitt and Liang 2019)",
    "shuffle": "shuffled labels",
    "random": "the same architecture with random weights",
    "random_above_embeddings": "random weights above the trained embeddings",
}


def methods_paragraph(study: Study) -> str:
    return " ".join(_sentences(study))


def _sentences(study: Study) -> Iterator[str]:
    cells, frame = study.cells, study.frame
    trained = frame[frame["dev_loss"].notna()]

    def values(key: str, rows: Any = trained) -> str:
        return _listed(map(value_name, rows[key].dropna().sort_values()), "or")

    def described(key: str, names: dict[str, str]) -> str:
        return _listed(names.get(name, name) for cell in cells for name in cell["config"][key])

    tasks = "; ".join(study.defined.tasks[task] for task in dict.fromkeys(frame["task"]))
    yield f"We probed {_listed(map(_model, cells))}, with frozen weights, for {tasks}."
    yield f"The data were {_listed(map(_data, cells))}."
    if limit := values("data.limit", frame):
        yield f"Each split or word list was cut to at most {limit} items."
    if len(trained):
        yield (
            f"Probes ({values('probe.kind')}) read layer {values('backbone.layer')} under the "
            f"{values('protocol')} protocol. They were trained with Adam (Kingma and Ba 2015) in "
            f"batches of {values('trainer.batch_size')} from a rate of {values('trainer.lr')}, "
            "halved after each epoch without a new best dev loss. Training stopped after "
            f"{values('trainer.patience')} such epochs in a row or at epoch "
            f"{values('trainer.max_epochs')}, and the weights with the best dev loss were scored."
        )
        if hidden := values("probe.hidden"):
            yield f"Hidden layers had {hidden} units."
        if rank := values(
            "probe.rank", trained[trained["headline"].isin(["uuas", "root_accuracy"])]
        ):
            yield f"Structural probes had rank {rank}."
        if any(cell["provenance"]["precision"] == "bfloat16" for cell in cells):
            yield "Probes were trained in mixed precision (bfloat16)."
        if trained["data.standardise"].all():
            yield "Features were standardised by the training data's mean and deviation."
    folds = [
        f"{cell['config']['data']['run_folds'] or total} of {total}"
        for cell in cells
        if cell["folds"] or cell["config"]["data"]["run_folds"]
        for total in [cell["config"]["data"]["folds"]]
    ]
    if folds:
        yield f"Spelling probes were scored on {_listed(folds, 'or')} folds."
    if scores := described("scores", study.defined.scores):
        yield f"Effort was measured by {scores}."
    if controls := described("controls", CONTROLS):
        yield f"The controls were {controls}."
    seeds = _listed(map(str, sorted(study.means["seeds"])), "or")
    yield "Scores are from one seed." if seeds == "1" else f"Scores are means over {seeds} seeds."
    yield "Intervals are 95% percentile intervals from 1,000 bootstrap resamples of the test set."
    if len(study.means.drop_duplicates(["question", "model", "init"])) < len(study.means):
        yield "Where one layer or setting is reported, it was chosen by dev loss."
    versions = [f"{k} {x}" for cell in cells for k, x in cell["provenance"]["versions"].items()]
    devices = _listed(cell["provenance"]["device"] for cell in cells)
    yield f"The software was {_listed(versions, most=None)}, run on: {devices}."


def _model(cell: dict[str, Any]) -> str:
    revision = cell["provenance"]["model_revision"]
    backbone = cell["config"]["backbone"]
    name = backbone["name"] + (f" (revision {revision[:7]})" if revision else "")
    return name if backbone["init"] == "pretrained" else f"a {backbone['init']} twin of {name}"


def _data(cell: dict[str, Any]) -> str:
    files = [
        name.rpartition("/")[2].removesuffix(".gz") for name in cell["provenance"]["data_hashes"]
    ]
    data = cell["config"]["data"]
    if data["name"] == "sample" and not data["train"]:
        return "lightprobe's model-labelled sample"
    if data["name"] and not (data["train"] or data["words"]):
        return data["name"]
    return _listed(files) or "each model's own vocabulary"


def _listed(items: Iterable[str], word: str = "and", most: int | None = MAX_LISTED) -> str:
    distinct = list(dict.fromkeys(items))
    if most and len(distinct) > most:
        distinct[most - 1 :] = [f"{len(distinct) - most + 1} others"]
    return f" {word} ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))
