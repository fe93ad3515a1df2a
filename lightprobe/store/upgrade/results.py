"""Results and studies that earlier releases stored, in today's format."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from lightprobe.config import registry
from lightprobe.config.cells import DEMONSTRATION, Experiment
from lightprobe.config.rules import layered_defaults
from lightprobe.config.schema import DEFAULTS, NEUTRAL_KEYS, sections_of
from lightprobe.store.definitions import Definitions
from lightprobe.store.identity import Identity
from lightprobe.store.result import Result, dotted_config
from lightprobe.store.upgrade.defaults import FORMAT_1_DEFAULTS
from lightprobe_core.storage import value_digest

METHOD = 3
"""Stored with each result. A release that adds to `CORRECTIONS` raises it, once.

Two releases wrote format 1: the first by method 1, which it did not store, and the next by 2.
"""
FORMAT_1_RUN_FILES = ("results.older.json",)
"""Those that a run's folder may hold and today's runs do not write."""


def former_settings(settings: Mapping[str, Any], asked: Experiment, method: int) -> dict[str, Any]:
    """What the release of that method made of a command which has these `settings` today."""
    if method > 2:
        return dict(settings)
    former = {
        key: default
        for key, default in FORMAT_1_DEFAULTS.items()
        if settings[key] == DEFAULTS[key] != default
    }
    if "probe.solver" not in asked.given and registry.task_entry(settings["task"]).reads_table:
        of_adam = layered_defaults({**settings, "probe.solver": "adam"})
        former |= {key: of_adam[key] for key in ("scores", "headline", "text_only")}
        former["probe.solver"] = "adam"
    former = {key: value for key, value in former.items() if key not in asked.given}
    if asked.name == DEMONSTRATION:
        former["trainer.dibs_every_step"] = False
    if method == 1 and asked.name == DEMONSTRATION and settings["controls"] == ["random"]:
        former["controls"] = []
    return {**settings, **former}


def has_same_inputs(stored: Identity, method: int, wanted: Identity) -> bool:
    """Whether a result by this method read the data, model and plugins that are wanted."""
    if method > 1:
        return stored.inputs == wanted.inputs
    # It knew a plugin by another digest, and nothing of an adapter in the model's own folder.
    model = {key: value for key, value in wanted.model.items() if key != "adapter"}
    return stored.data == wanted.data and stored.model == model


def upgrade_results(stored: Mapping[str, Any], newest: int) -> Result:
    """A `results.json` in the `newest` format. Its `older`, if any, says what has changed since."""
    implied = {**DEFAULTS, **FORMAT_1_DEFAULTS} if stored["format"] == 1 else DEFAULTS
    settings = deepcopy(implied) | dotted_config(stored["config"])
    upgraded = {**stored, "format": newest, "config": sections_of(settings)}
    if stored["format"] == 1:
        upgraded["provenance"].setdefault("method", 1)
        upgraded["provenance"]["backbone"].pop("reading", None)
        if upgraded["provenance"]["method"] == 1:
            _complete_first_release(upgraded)
        for effect in upgraded.get("interventions", {}).values():
            effect["reason"] = "An earlier release judged this, by looser rules."
            if "control_damage_bits" in effect:
                effect["chance_bits"] = abs(effect["control_damage_bits"])
    result = Result.from_json(upgraded)
    since = [fix for fix in CORRECTIONS if fix.method > result.provenance.method]
    if older := [fix.description for fix in since if fix.touches(result)]:
        result.older = older
    return result


def _complete_first_release(results: dict[str, Any]) -> None:
    config, counts = results["config"], results["counts"]
    # It counted no independent groups, so the size of the test set stands in for them.
    size = counts.get("test_sentences") or counts.get("test_examples") or counts["test_words"]
    tests = [results, *results["other_tests"].values()]
    controls = [control for test in tests for control in test["controls"].values()]
    parts = [*results["heads"].values(), *results["folds"]]
    for scores in (*tests, *controls, *parts):
        scores.setdefault("units", dict.fromkeys(scores["intervals"], size))
    for part in parts:
        part.setdefault("training", {})
    results.setdefault("classes", [])
    results.setdefault("file_sizes", {})
    if "definitions" not in results:
        errors = {"mse": "squared", "uuas": "absolute", "root_accuracy": "absolute"}
        unit = f"{errors[results['headline']]} error" if results["headline"] in errors else "bits"
        defined = Definitions.registered(config["task"], config["scores"])
        results["definitions"] = defined.to_store(results["metrics"], results["curves"], unit)


def upgrade_plan(stored: Mapping[str, Any], cells: Iterable[Result]) -> dict[str, Any]:
    """A `study.json`. Format 1 knew its outdated `cells` by a digest of their settings."""
    if stored["format"] > 1:
        return dict(stored)
    planned = set(stored.get("settings", ()))
    outdated = [result.id for result in cells if _format_1_digest(result) in planned]
    return {"cells": stored["cells"], "outdated": outdated, "earlier": stored.get("earlier", [])}


def _format_1_digest(result: Result) -> str:
    settings = dotted_config(result.config)
    changed = {
        key: settings[key]
        for key, default in FORMAT_1_DEFAULTS.items()
        if key not in NEUTRAL_KEYS and settings[key] != default
    }
    return value_digest(changed)[:12]


class Correction(NamedTuple):
    method: int
    """The first that has it."""
    touches: Callable[[Result], bool]
    description: str
    """It follows "Today, "."""


def _is_of_transformers(result: Result) -> bool:
    return result.provenance.backbone.get("kind") in ("hf", "hf in memory")


def _is_sound_table(result: Result) -> bool:
    return result.is_sound and result.is_table


def _is_sound_classifier(result: Result) -> bool:
    metrics, notes = result.metrics, result.notes
    is_softmax = result.training and "accuracy" in metrics and "f1_positive" not in metrics
    # Characters that are scored against the model's own vectors have no bias of their own.
    has_bias = result.config.task != "character" or any("are learned" in n for n in notes)
    return bool(result.is_sound and is_softmax and has_bias)


def _has_sound_threshold(result: Result) -> bool:
    return result.is_sound and "recall_at_fpr" in result.metrics


def _has_verdicts(result: Result) -> bool:
    return bool(result.config.interventions)


def _had_windows(result: Result) -> bool:
    return any(name.endswith("windowed_texts") and n for name, n in result.counts.items())


def _had_chats(result: Result) -> bool:
    return any(
        re.match(r"[\d,]+ (chats go through|texts hold the model's)", n) for n in result.notes
    )


def _had_pairs(result: Result) -> bool:
    return _is_of_transformers(result) and isinstance(result.config.data.text_column, list)


def _may_have_had_yes_or_no(result: Result) -> bool:
    """Whole numbers with no more variance than 0 and 1 can have."""
    baselines, is_auto = result.baselines, result.config.data.label_type == "auto"
    is_several = result.is_table and bool(result.heads)
    return is_several and is_auto and "constant" in baselines and baselines.get("mean", 1) < 0.5


def _took_bfloat16_on_a_cpu(result: Result) -> bool:
    origin, asked = result.provenance, result.config.trainer.precision
    return (asked, origin.device, origin.precision) == ("auto", "cpu", "bfloat16")


def _may_have_had_chats(result: Result) -> bool:
    """The first release did not say what its texts held."""
    return _is_of_transformers(result) and result.is_table


def _has_plugins(result: Result) -> bool:
    return bool(result.provenance.plugins)


def _is_demonstration_without_twin(result: Result) -> bool:
    backbone = result.config.backbone
    return (backbone.name, backbone.init) == ("demo", "pretrained") and not result.config.controls


def _is_demonstration_without_steps(result: Result) -> bool:
    config = result.config
    is_demonstration = (config.backbone.name, config.data.name) == ("demo", "sample")
    return is_demonstration and "dibs" in config.scores and not config.trainer.dibs_every_step


def _may_be_misread(result: Result) -> bool:
    backbone = result.config.backbone
    return _is_of_transformers(result) and (
        backbone.trust_remote_code
        or not _was_read_rightly(backbone.name, result.provenance.model_revision)
    )


ALWAYS_READ_RIGHTLY = (
    *("albert", "bert", "deberta", "deberta-v2", "distilbert", "electra", "roberta", "xlm-roberta"),
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "llama", "mistral", "qwen2"),
)


@cache
def _was_read_rightly(name: str | None, revision: str | None) -> bool:
    """By the first release. A result does not name its architecture, so the model must tell."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, KeyError):
        path = Path(name or "", "config.json").expanduser()
        if not path.is_file():
            path = Path(str(try_to_load_from_cache(name or "", path.name, revision=revision)))
        config = json.loads(path.read_bytes())
        is_plain = not {"is_causal", "use_bidirectional_attention"} & config.keys()
        has_adapter = path.with_name("adapter_config.json").exists()
        return config["model_type"] in ALWAYS_READ_RIGHTLY and is_plain and not has_adapter
    return False


# A change of default needs an entry too, unless another already covers all that it touches.
CORRECTIONS = (
    Correction(2, _has_plugins, "an edit to a module that a plugin imports is noticed"),
    Correction(2, _may_have_had_chats, "any chats in a table are read as the model's own tokens"),
    Correction(2, _is_sound_classifier, "a classifier's bias starts at the class frequencies"),
    Correction(2, _may_be_misread, "more models' layers, tokens and adapters are read rightly"),
    Correction(2, _is_demonstration_without_twin, "the demonstration has a random twin"),
    Correction(3, attrgetter("is_sound"), "intervals hold on small tests and near a perfect score"),
    Correction(
        3,
        _is_sound_table,
        "related rows stay together, small tables are cross-validated, a limit is a sample, and "
        "labels are read by one rule",
    ),
    Correction(3, _has_sound_threshold, "a threshold needs a positive class and enough negatives"),
    Correction(3, _has_verdicts, "erasing and steering are judged by stricter rules"),
    Correction(3, _is_demonstration_without_steps, "the demonstration records every step's loss"),
    Correction(3, _had_windows, "a long text is read in the model's own context"),
    Correction(3, _had_chats, "a chat's first token is left out"),
    Correction(3, _had_pairs, "a model with no separator reads a pair as one running text"),
    Correction(3, _may_have_had_yes_or_no, "several columns of 0 and 1 are classes"),
    Correction(3, _took_bfloat16_on_a_cpu, "a CPU trains in float32"),
)
