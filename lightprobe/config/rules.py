"""How keys depend on one another: their defaults, which are ignored, and which conflict."""

import re
from typing import Any

from lightprobe import registry
from lightprobe.config.schema import DEFAULTS, FIELDS, PAPER_PROTOCOL, STUDY_KEYS, Config
from lightprobe.core.errors import UserError

ALWAYS_READ = STUDY_KEYS | {
    *("task", "protocol", "seed", "scores", "controls", "data.limit", "trainer.accelerator"),
    *("backbone.kind", "backbone.name", "backbone.init", "backbone.init_seed"),
}
READ_IN_TRAINING = {name for name in FIELDS if name.startswith("trainer.")} | {
    *("data.standardise", "data.seed", "probe.kind", "probe.solver", "probe.weight_decay"),
}
# Without a text to read, a backbone is only a table of embeddings.
ENCODING_KEYS = {"data.name", "data.words", "data.encoding", "data.max_unknown"} | {
    f"backbone.{name}"
    for name in ("layer", "pooling", "start_token", "start", "dtype", "device_map", "max_tokens")
}


def layered_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The schema's defaults, then the protocol's, then the task's."""
    task = registry.task_entry(given.get("task", DEFAULTS["task"]))
    defaults = DEFAULTS | (PAPER_PROTOCOL if given.get("protocol") == "paper" else {})
    defaults |= task.defaults
    if given.get("data.level") == "word" and task.reads_lexicon:
        defaults["backbone.pooling"] = "summary"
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
    ignored = {}
    for name in FIELDS:
        if name not in read:
            by_kind = name.startswith("backbone.") and name[9:] not in ("layer", "spacing")
            setting = "backbone.kind" if by_kind else "task"
            ignored[name] = f"with {setting}={flat[setting]}"
        elif name in registry.NETWORK_KEYS and name not in probe_keys:
            ignored[name] = f"with probe.kind={flat['probe.kind']}"
        elif name in score_of and name not in read_by_scores:
            ignored[name] = f"unless scores holds {score_of[name]}"
    if not backbone.reads_running_text:
        ignored["backbone.spacing"] = f"with backbone.kind={flat['backbone.kind']}"
    if task.reads_embeddings(flat["data.level"]):
        # Layer 0 is what this level reads, so saying so is no mistake.
        unread = ENCODING_KEYS - ({"backbone.layer"} if flat["backbone.layer"] == 0 else set())
        ignored |= dict.fromkeys(unread, "unless data.level=word")
    if task.reads_table:
        ignored.pop("data.name", None)  # A table sets a config's treebank aside.
    return ignored


def reads_layer(config: Config) -> bool:
    task = registry.task_entry(config.task)
    return "backbone.layer" in task.keys and not task.reads_embeddings(config.data.level)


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
    ):
        for name in chosen:
            if name not in valid:
                raise UserError(
                    f"{key}: task={config.task} has no {name!r}. "
                    f"It has: {', '.join(valid) or 'none'}."
                )
    registry.solver_of(config.probe.solver).check(config)
    for name in config.scores:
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
