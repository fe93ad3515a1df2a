"""How keys depend on one another: their defaults, which are ignored, and which conflict."""

import math
import re
from typing import Any

from lightprobe.config import registry
from lightprobe.config.schema import DEFAULTS, FIELDS, MIX, PAPER_PROTOCOL, Config
from lightprobe_core.errors import UserError


def with_solvers(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The settings of each cell, with `probe.solver=auto` resolved.

    If one such cell needs Adam they all get it, or a grid would compare solvers unasked.
    """
    automatic = [given for given in cells if _leaves_solver_open(given)]
    solver = "adam" if any(map(_needs_adam, automatic)) else "exact"
    return [
        given | {"probe.solver": solver} if _leaves_solver_open(given) else given for given in cells
    ]


def _leaves_solver_open(given: dict[str, Any]) -> bool:
    if "probe.solver" in given:
        return given["probe.solver"] == "auto"
    task = registry.task_entry(given.get("task", DEFAULTS["task"]))
    return task.reads_table and given.get("protocol") != "paper"


def _needs_adam(given: dict[str, Any]) -> bool:
    task = registry.task_entry(given.get("task", DEFAULTS["task"]))
    flat = DEFAULTS | dict(task.defaults) | given
    if task.is_structural or not task.trains:
        return True
    if flat["probe.kind"] != "linear" or flat["backbone.layer"] == MIX:
        return True
    for name, score in registry.scores_of(registry.SCORES).items():
        leads = given.get("headline") in [metric.name for metric in score.metrics]
        if score.needs_steps and (leads or name in given.get("scores", ())):
            return True
    of_exact = registry.solver_of("exact").defaults
    return any(
        name not in of_exact or value != of_exact[name]
        for name, value in given.items()
        if FIELDS[name].needs == "steps"
    )


def layered_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The schema's defaults, then the protocol's, the task's and the solver's."""
    task = registry.task_entry(given.get("task", DEFAULTS["task"]))
    defaults: dict[str, Any] = DEFAULTS | (
        PAPER_PROTOCOL if given.get("protocol") == "paper" else {}
    )
    defaults |= task.defaults
    if given.get("data.level") == "word" and task.reads_lexicon:
        defaults["backbone.pooling"] = "summary"
    if task.trains:
        solver = registry.solver_of(given.get("probe.solver", DEFAULTS["probe.solver"]))
        defaults |= {
            name: value
            for name, value in solver.defaults.items()
            if FIELDS[name].read_by != "task" or name in task.keys
        }
        scores = registry.scores_of(defaults["scores"])
        suited = [name for name in scores if solver.takes_steps or not scores[name].needs_steps]
        defaults["scores"] = [name for name in defaults["scores"] if name in suited]
    return defaults


def ignored_keys(flat: dict[str, Any]) -> dict[str, str]:
    """The keys that this cell does not read, each with the reason: "has no effect ..."."""
    task = registry.task_entry(flat["task"])
    backbone = registry.backbone_entry(flat["backbone.kind"])
    probe = registry.probe_entry(flat["probe.kind"])
    solver = registry.solver_of(flat["probe.solver"])

    def because_of(choice: str) -> str:
        return f"with {choice}={flat[choice]}"

    ignored = _of_other_pieces(flat)
    # Any backbone's words are pooled into a row's vector, unless the probe pools for itself.
    if task.labels_rows:
        ignored.pop("backbone.pooling", None)
    if probe.pools_tokens:
        ignored["backbone.pooling"] = because_of("probe.kind")
    if not backbone.reads_running_text:
        ignored["backbone.spacing"] = because_of("backbone.kind")
    if task.trains and not task.labels_rows:
        ignored["backbone.chat_template"] = because_of("task")
    if flat["backbone.site"] != "head":
        ignored["backbone.head"] = "unless backbone.site=head"
    if task.labels_rows and not flat["data.cross_validate"]:
        ignored["data.folds"] = "unless data.cross_validate=true"

    if flat["data.source_column"]:
        ignored["data.folds"] = "with data.source_column, which gives the folds"

    lacking = {}
    if not solver.takes_steps:
        lacking["steps"] = because_of("probe.solver")
    if task.reads_embeddings(flat["data.level"]):
        lacking |= dict.fromkeys(["text", "layer"], "unless data.level=word")
    if not task.trains:
        lacking |= dict.fromkeys(["training", "steps", "layer"], because_of("task"))
    for name, declared in FIELDS.items():
        if declared.needs in lacking:
            ignored[name] = lacking[declared.needs]

    if task.is_structural:  # Its rank is its bottleneck.
        ignored["probe.bottleneck"] = because_of("task")
    if task.reads_embeddings(flat["data.level"]) and flat["backbone.layer"] == 0:
        del ignored["backbone.layer"]  # Layer 0 is what it reads, so saying so is no mistake.
    return ignored


def _of_other_pieces(flat: dict[str, Any]) -> dict[str, str]:
    """The keys of the pieces that the cell has not chosen, each with the reason."""
    ignored = {}
    for name, declared in FIELDS.items():
        if not (choice := declared.read_by):
            continue
        pieces, chosen = registry.pieces_chosen_by(choice), flat[choice]
        if isinstance(chosen, list):
            readers = [reader for reader, piece in pieces.items() if name in piece.keys]
            if not any(reader in chosen for reader in readers):
                ignored[name] = f"unless {choice} holds {' or '.join(readers)}"
        elif name not in pieces[chosen].keys:
            ignored[name] = f"with {choice}={chosen}"
    return ignored


def reads_layer(config: Config) -> bool:
    return registry.task_entry(config.task).reads_layer(config.data.level)


def check_inputs(config: Config) -> None:
    if config.backbone.name is None:
        raise UserError("backbone.name is missing: give a hub id, a folder or a file.")
    for key in registry.task_entry(config.task).required:
        if getattr(config.data, key) is None:
            raise UserError(f"task={config.task} needs data.{key}.")


def check(config: Config) -> None:
    """Refuse what no single key shows to be wrong."""
    task, data = registry.task_entry(config.task), config.data
    scores = registry.scores_of(registry.SCORES if task.trains else ())
    suited = [name for name, score in scores.items() if task.has_classes or not score.needs_classes]
    for key, chosen, valid in (
        ("scores", config.scores, suited),
        ("controls", config.controls, task.controls),
        ("interventions", config.interventions, list(registry.INTERVENTIONS)),
    ):
        for name in chosen:
            if name not in valid:
                raise UserError(
                    f"{key}: task={config.task} has no {name!r}. "
                    f"It has: {', '.join(valid) or 'none'}."
                )
    if registry.probe_entry(config.probe.kind).pools_tokens and not task.labels_rows:
        raise UserError(
            f"probe.kind={config.probe.kind} gives a whole text one label, and task={config.task} "
            "does not. Use task=label."
        )
    for name in ("train", "dev", "test", "transfer"):
        given = getattr(data, name)
        listed = given if isinstance(given, list) else [given]
        if not task.labels_rows and any(isinstance(files, dict) for files in listed):
            raise UserError(f"data.{name}: only task=label takes a file for each class.")
    has_splits = data.train and data.dev and data.test
    if data.seed and has_splits and not (data.limit or data.background or config.interventions):
        raise UserError(
            "data.seed has no effect where all three splits are given, and no limit. To vary the "
            "probe, set seed."
        )
    if data.tokens and config.backbone.pooling == "summary":
        raise UserError("backbone.pooling=summary reads one token, so data.tokens has no effect.")
    if config.interventions:
        _check_interventions(config)
    if "steer" in config.interventions:
        _check_steering(config)
    if (config.ask.prompt is None) != (not config.ask.answers):
        raise UserError(
            "ask.prompt and ask.answers go together, as in 'ask.prompt=Is this true? {text}' and "
            "'ask.answers={1: Yes, 0: No}'."
        )
    solver = registry.solver_of(config.probe.solver)
    solver.check(config)
    metrics = [*registry.METRICS]
    metrics += [metric.name for name in config.scores for metric in scores[name].metrics]
    if config.headline not in (None, "auto", *metrics):
        raise UserError(
            f"headline must be auto or one of {', '.join(metrics)}, not {config.headline!r}."
        )
    for name in config.scores:
        if scores[name].needs_steps and not solver.takes_steps:
            raise UserError(
                f"scores: {name} needs the training steps of Adam, and probe.solver="
                f"{config.probe.solver} takes none. Set probe.solver=adam, or use scores=[online]."
            )
        scores[name].check(config)
        if scores[name].needs_embeddings and task.reads_embeddings(data.level):
            raise UserError(f"scores: {name} needs a layer above 0, and so data.level=word.")
    inits = (config.backbone.init, *config.controls)
    if task.reads_embeddings(data.level) and "random_above_embeddings" in inits:
        raise UserError(
            "random_above_embeddings changes nothing at data.level=subword, which reads only "
            "the embeddings. Use random."
        )
    if data.run_folds and data.run_folds > data.folds:
        raise UserError(f"data.run_folds is {data.run_folds}, but data.folds is {data.folds}.")
    if config.cluster.address and config.cluster.slurm:
        raise UserError("Set cluster.address or cluster.slurm, not both.")
    shard_of(config)


def shard_of(config: Config) -> tuple[int, int]:
    """Which part of the study to run, and how many parts there are."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", config.shard or "0/1")
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"shard must be i/n with i from 0 to n - 1, not {config.shard!r}.")
    return int(match[1]), int(match[2])


def _check_interventions(config: Config) -> None:
    task, backbone = registry.task_entry(config.task), config.backbone
    if task.reads_lexicon or not (task.trains and task.has_classes):
        raise UserError(
            f"interventions need labels of words or of texts, and task={config.task} has none."
        )
    if backbone.init != "pretrained":
        raise UserError(
            f"interventions: with backbone.init={backbone.init} the model has no trained "
            "predictions to change. To probe a twin too, list it under controls."
        )
    if backbone.pooling == "summary":
        raise UserError(
            "interventions edit the tokens of a text, and backbone.pooling=summary reads none."
        )
    if registry.probe_entry(config.probe.kind).pools_tokens:
        raise UserError(
            f"interventions need one vector for each label, which probe.kind="
            f"{config.probe.kind} does not read."
        )


def _check_steering(config: Config) -> None:
    answers, strengths = config.steer.answers, config.steer.strengths
    if not registry.task_entry(config.task).labels_rows:
        raise UserError(
            "interventions: steer needs texts that an answer can follow, as task=label reads "
            f"them. With task={config.task}, use erase."
        )
    if config.probe.kind != "linear":
        raise UserError(
            f"interventions: steer needs a direction, and probe.kind={config.probe.kind} has "
            "none. Set probe.kind=linear."
        )
    has_two_answers = len(answers) == len({*filter(None, answers.values())}) == 2
    if not has_two_answers and (answers or not config.steer.prompts):
        raise UserError(
            "steer.answers must give each of two classes a continuation of its own, such as "
            '{singular: " is", plural: " are"}. Or leave it out, and set steer.prompts.'
        )
    if config.steer.prompts and not config.trainer.save_probe:
        raise UserError("steer.prompts steers with the saved probe. Set trainer.save_probe=true.")
    if not strengths or not all(map(math.isfinite, strengths)):
        raise UserError(f"steer.strengths must be one or more finite numbers, not {strengths}.")
