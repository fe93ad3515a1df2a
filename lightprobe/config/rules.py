"""How keys depend on one another: their defaults, which are ignored, and which conflict."""

import re
from typing import Any

from lightprobe.config import registry
from lightprobe.config.schema import DEFAULTS, FIELDS, PAPER_PROTOCOL, STUDY_KEYS, Config
from lightprobe.config.task_entries import NETWORK_KEYS
from lightprobe_core.errors import UserError

ALWAYS_READ = STUDY_KEYS | {
    *("task", "protocol", "seed", "scores", "controls", "data.limit", "trainer.accelerator"),
    *("backbone.kind", "backbone.name", "backbone.init", "backbone.init_seed", "backbone.step"),
    *("interventions", "steer.answers", "steer.strengths"),
}
READ_IN_TRAINING = {name for name in FIELDS if name.startswith("trainer.")} | {
    *("data.standardise", "data.seed", "probe.kind", "probe.solver", "probe.penalty"),
    *("probe.weight_decay", "headline"),
}
# Without a text to read, a backbone is only a table of embeddings.
ENCODING_KEYS = {"data.name", "data.words", "data.encoding", "data.max_unknown"} | {
    f"backbone.{name}"
    for name in (
        "layer",
        "pooling",
        "start_token",
        "start",
        "dtype",
        "device_map",
        "max_tokens",
        "window",
    )
}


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
    if flat["probe.kind"] != "linear" or flat["backbone.layer"] in registry.BLENDS:
        return True
    keys = set(registry.solver_of("adam").keys)
    for name, score in registry.scores_of(registry.SCORES).items():
        if score.needs_steps:
            leads = given.get("headline") in [metric.name for metric in score.metrics]
            if leads or name in given.get("scores", ()):
                return True
            keys.update(score.keys)
    of_exact = registry.solver_of("exact").defaults
    return any(key not in of_exact or given[key] != of_exact[key] for key in keys & given.keys())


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
        defaults |= {k: x for k, x in solver.defaults.items() if k in task.keys | READ_IN_TRAINING}
        scores = registry.scores_of(defaults["scores"])
        suited = [name for name in scores if solver.takes_steps or not scores[name].needs_steps]
        defaults["scores"] = [name for name in defaults["scores"] if name in suited]
    return defaults


def ignored_keys(flat: dict[str, Any]) -> dict[str, str]:
    """The keys that this cell does not read, each with the reason."""
    task = registry.task_entry(flat["task"])
    backbone = registry.backbone_entry(flat["backbone.kind"])
    probe = registry.probe_entry(flat["probe.kind"])
    backbone_keys = {f"backbone.{name}" for name in backbone.options}
    probe_keys = {f"probe.{name}" for name in probe.options}
    read = ALWAYS_READ | backbone_keys | task.keys | (READ_IN_TRAINING if task.trains else set())
    scores = registry.scores_of(registry.SCORES)
    score_of = {key: name for name, score in scores.items() for key in score.keys}
    read_by_scores = {key for name in scores if name in flat["scores"] for key in scores[name].keys}
    of_solvers = {key for name in registry.SOLVERS for key in registry.solver_of(name).keys}
    of_other_solvers = of_solvers - set(registry.solver_of(flat["probe.solver"]).keys)
    ignored = {}
    for name in FIELDS:
        if name not in read:
            by_kind = name.startswith("backbone.") and name[9:] not in ("layer", "spacing")
            setting = "backbone.kind" if by_kind else "task"
            ignored[name] = f"with {setting}={flat[setting]}"
        elif name in of_other_solvers:
            ignored[name] = f"with probe.solver={flat['probe.solver']}"
        elif name in NETWORK_KEYS and name not in probe_keys:
            ignored[name] = f"with probe.kind={flat['probe.kind']}"
        elif name in score_of and name not in read_by_scores:
            ignored[name] = f"unless scores holds {score_of[name]}"
    for name, intervention in registry.interventions_of(registry.INTERVENTIONS).items():
        if name not in flat["interventions"]:
            ignored |= dict.fromkeys(intervention.keys, f"unless interventions holds {name}")
    if probe.pools_tokens:
        ignored["backbone.pooling"] = f"with probe.kind={flat['probe.kind']}"
    if not backbone.reads_running_text:
        ignored["backbone.spacing"] = f"with backbone.kind={flat['backbone.kind']}"
    if task.reads_embeddings(flat["data.level"]):
        # Layer 0 is what this level reads, so saying so is no mistake.
        unread = ENCODING_KEYS - ({"backbone.layer"} if flat["backbone.layer"] == 0 else set())
        ignored |= dict.fromkeys(unread, "unless data.level=word")
    if not task.reads_layer(flat["data.level"]):
        ignored |= dict.fromkeys(["backbone.site", "backbone.head"], "where no layer is read")
    elif flat["backbone.site"] != "head":
        ignored["backbone.head"] = "unless backbone.site=head"
    if task.reads_table:
        ignored.pop("data.name", None)  # A table sets a config's treebank aside.
        if task.labels_rows and not flat["data.cross_validate"]:
            ignored["data.folds"] = "unless data.cross_validate=true"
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
    if data.tokens and config.backbone.pooling == "summary":
        raise UserError("backbone.pooling=summary reads one token, so data.tokens has no effect.")
    for intervention in registry.interventions_of(config.interventions).values():
        intervention.check(config)
    solver = registry.solver_of(config.probe.solver)
    solver.check(config)
    metrics = [*registry.METRICS, *(m.name for name in config.scores for m in scores[name].metrics)]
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
