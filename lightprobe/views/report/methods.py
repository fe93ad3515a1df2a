"""A methods paragraph, from the stored configs."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from datamodules.splitting import TRANSFER
from lightprobe.config import registry
from lightprobe.store.choice import is_chosen_over_folds
from lightprobe.store.files import describe_older, natural_order
from lightprobe.store.result import describe_layer, is_blend
from lightprobe.store.study import Study, value_name
from lightprobe.views.text import interventions_in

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
        return _listed(
            map(value_name, sorted(rows[key].dropna(), key=lambda x: natural_order(f"={x}"))), "or"
        )

    def described(key: str, names: dict[str, str]) -> str:
        return _listed(names.get(name, name) for cell in cells for name in cell["config"][key])

    tasks = "; ".join(study.defined.tasks[task] for task in dict.fromkeys(frame["task"]))
    last = [cells[index] for index in study.places.index[~study.places["is_earlier"]]]
    yield f"We probed {_listed(map(_model, last))}, with frozen weights, for {tasks}."
    for run, own in study.courses.groupby("run"):
        steps = _listed(map("{:.0f}".format, own["step"]), most=None)
        yield f"The checkpoints of {run} were from steps {steps}; the last stands for the model."
    yield f"The data were {_listed(name for cell in cells for name in _data(cell))}."
    if others := _listed(
        Path(name).name for cell in cells for name in cell["config"]["data"]["transfer"]
    ):
        yield f"The probes were also tested on {others}."
    if pooling := values("backbone.pooling", frame[frame["backbone.pooling"] != "mean"]):
        yield f"Vectors were pooled by the rule '{pooling}' in place of the mean."
    if tokens := values("data.tokens", frame):
        yield f"The tokens that were read were chosen by the rule '{tokens}'."
    if limit := values("data.limit", frame):
        yield f"Each split or word list was cut to at most {limit} items."
    if len(trained):
        kinds, layers = values("probe.kind"), _layers(trained["backbone.layer"])
        yield f"Probes ({kinds}) read {layers} under the {values('protocol')} protocol."
        if sites := values("backbone.site", trained[trained["backbone.site"] != "residual"]):
            yield f"Within a layer's block they read the site {sites}."
        for name, own in trained.groupby("probe.solver"):
            parts = re.split(r"[{}]", registry.solver_of(name).description)
            parts[1::2] = [values(key, own) for key in parts[1::2]]
            yield f"They were {''.join(parts)}."
        if hidden := values("probe.hidden"):
            yield f"Hidden layers had {hidden} units."
        structural = [name for name, task in registry.TASKS.items() if task.is_structural]
        if rank := values("probe.rank", trained[trained["task"].isin(structural)]):
            yield f"Structural probes had rank {rank}."
        if any(cell["provenance"]["precision"] == "bfloat16" for cell in cells):
            yield "Probes were trained in mixed precision (bfloat16)."
        if trained["data.standardise"].all():
            yield "Features were standardised by the training data's mean and deviation."
    folds = [
        f"{data['run_folds']} of {data['folds']}" if data["run_folds"] else f"{run} of {run}"
        for cell in cells
        for data, run in [(cell["config"]["data"], len(cell["folds"]))]
        if run or data["run_folds"]
    ]
    if folds:
        yield f"Cross-validated probes were scored on {_listed(folds, 'or')} folds."
    if any(is_chosen_over_folds(cell) and cell["other_tests"] for cell in cells):
        yield "Tests on other files used a final fit to all rows, less any dev share for Adam."
    if groups := values("data.group_column"):
        yield f"Rows that share a value of {groups} were split and resampled together."
    if any(
        (config["task"], config["protocol"]) == ("label", "sound")
        and config["data"]["group_column"] is None
        and not describe_older(cell)
        for cell in cells
        for config in [cell["config"]]
    ):
        yield (
            "Rows that were copies, shared a key, or were mutual nearest neighbours by word TF-IDF "
            "were split and resampled together."
        )
    if any("text_only" in cell for cell in cells):
        yield (
            "The text-only baseline was an exact linear model of TF-IDF over word and character "
            "n-grams, on the same splits."
        )
    if scores := described("scores", study.defined.scores):
        yield f"We also measured {scores}."
    if controls := described("controls", CONTROLS):
        yield f"The controls were {controls}."
    yield from (kind.description for kind in interventions_in(*cells).values())
    seeds = _listed(map(str, sorted(study.means["seeds"])), "or")
    yield "Scores are from one seed." if seeds == "1" else f"Scores are means over {seeds} seeds."
    yield "Intervals are 95% percentile intervals from 1,000 bootstrap resamples of the test set."
    if any("test_examples" in c["counts"] and c["config"]["protocol"] == "sound" for c in cells):
        yield "For tables they were widened to allow for the number of groups that were resampled."
    if len(study.means.drop_duplicates(["question", "model", "init"])) < len(study.means):
        yield from _on_the_choice(study)
    versions = [f"{k} {x}" for cell in cells for k, x in cell["provenance"]["versions"].items()]
    devices = _listed(cell["provenance"]["device"] for cell in cells)
    yield f"The software was {_listed(versions, most=None)}, run on: {devices}."


def _on_the_choice(study: Study) -> Iterator[str]:
    choices = study.choices.values()
    over_folds = {is_chosen_over_folds(choice.saved[0].results) for choice in choices}
    if False in over_folds:
        scope = "Apart from cross-validated tables, where" if True in over_folds else "Where"
        yield f"{scope} one layer or setting is reported, it was chosen by dev loss."
    if True in over_folds:
        yield (
            "For a cross-validated table, the layer and setting that are named had the best mean "
            "score over the folds."
        )
    if any(choice.is_led_by_nested for choice in choices):
        yield (
            "A cross-validated model's score is nested: each fold chose a layer and setting by its "
            "own dev loss, and was tested there."
        )
    if any(len(choice.tied) > 1 for choice in choices):
        yield "Layers within one paired standard error of the chosen one were counted as tied."


def _layers(layers: Iterable[Any]) -> str:
    if blends := sorted(filter(is_blend, layers := set(layers))):
        numbers = layers.difference(blends)
        return " or ".join([*([_layers(numbers)] if numbers else []), *map(describe_layer, blends)])
    first, *others = sorted(layers)
    is_run = len(others) > 1 and others[-1] - first == len(others)
    which = f"{first} to {others[-1]}" if is_run else _listed(map(str, [first, *others]))
    return f"layer{'s' * bool(others)} {which}"


def _model(cell: dict[str, Any]) -> str:
    revision = cell["provenance"]["model_revision"]
    backbone = cell["config"]["backbone"]
    name = backbone["name"] + (f" (revision {revision[:7]})" if revision else "")
    return name if backbone["init"] == "pretrained" else f"a {backbone['init']} twin of {name}"


def _data(cell: dict[str, Any]) -> list[str]:
    data, hashes = cell["config"]["data"], cell["provenance"]["data_hashes"]
    if data["name"] == "sample" and not data["train"]:
        return ["lightprobe's model-labelled sample"]
    if data["name"] and not (data["train"] or data["words"]):
        return [data["name"]]
    files = [
        Path(name).name.removesuffix(".gz") for name in hashes if not name.startswith(TRANSFER)
    ]
    return files or ["each model's own vocabulary"]


def _listed(items: Iterable[str], word: str = "and", most: int | None = MAX_LISTED) -> str:
    distinct = list(dict.fromkeys(items))
    if most and len(distinct) > most:
        distinct[most - 1 :] = [f"{len(distinct) - most + 1} others"]
    return f" {word} ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))
