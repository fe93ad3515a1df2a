"""Probes that earlier releases saved, in today's format."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from lightprobe.config import registry
from lightprobe.store.upgrade.defaults import FORMAT_1_DEFAULTS
from lightprobe_core.errors import FormatError

FORMAT_1_FIELDS = {
    *("config", "fingerprint", "heads", "classes", "inputs", "outputs", "marks_spans"),
    *("reads_chats", "threshold", "blended_layers", "reading"),
}
FORMAT_1_TASKS = {
    **dict.fromkeys(["upos", "xpos", "deprel", "feature", "tag"], ("sentence", "class", 256)),
    "distance": ("sentence", "edges", 256),
    "depth": ("sentence", "depth", 256),
    "parse": ("sentence", "parse", 256),
    "label": ("row", "class", 256),
    "length": ("word", "quantity", 2096),
    "substring": ("word", "yes_or_no", 2096),
    "character": ("word", "class", 2096),
    "presence": ("word", "yes_or_no", 256),
}
"""What each reads, what it answers, and an MLP's width if the config named none."""
# Format 1 read at most this many tokens at once, and 512 where a model declared no limit.
FORMAT_1_WINDOW = 4096
FORMAT_1_CONVENTIONS = {
    "fallback_context": 512,
    "layers_as_listed": False,
    "objective_as_listed": False,
    "opens_with_bos": False,
    "applies_inner_adapter": True,
}
FIRST_RELEASE_CONVENTIONS = FORMAT_1_CONVENTIONS | {
    "layers_as_listed": True,
    "objective_as_listed": True,
    "opens_with_bos": True,
    "applies_inner_adapter": False,
}


def upgrade_probe(
    path: Path, record: Mapping[str, Any], tensors: Mapping[str, Any]
) -> dict[str, Any]:
    """A record of format 1, which held a whole config, as one that reads a text as it did.

    `tensors` are in the order of the file.
    """
    refuse_unknown(path, {*record} - FORMAT_1_FIELDS | {*record["config"]} - {*FORMAT_1_DEFAULTS})
    if _has_zeroed_end(tensors):
        raise FormatError(
            f"{path} is damaged: it ends in zeros where its weights should be. Copy it again from "
            "where it came, or train the probe again."
        )
    config, classes = {**FORMAT_1_DEFAULTS, **record["config"]}, record["classes"]
    data, probe = _section(config, "data"), _section(config, "probe")
    unit, answer, hidden = FORMAT_1_TASKS.get(config["task"]) or _plugin_task(config["task"])
    # Two releases wrote format 1, and the first wrote no `reading`.
    is_first_release = record.get("reading", 1) == 1
    columns = ("text_column", "label_column", "span_column", "minimal_pair")
    has_columns = unit == "row" or config["task"] == "tag"
    is_tagged_spans = any(name.startswith(("B-", "I-")) for name in classes)
    return {
        "task": config["task"],
        "answer": "quantity" if answer == "class" and not classes else answer,
        "heads": record["heads"],
        "classes": classes,
        "network": {
            "kind": probe["kind"],
            "options": probe | {"hidden": probe["hidden"] or hidden},
            "inputs": record["inputs"],
            "outputs": record["outputs"],
            "seed": config["seed"],
            "is_projection": answer in ("edges", "depth") and probe["kind"] == "linear",
            "mixed_layers": record.get("blended_layers", []),
        },
        "texts": {
            "unit": "token" if unit == "word" and data["level"] == "subword" else unit,
            "spacing": config["backbone.spacing"],
            "pooling": "attention" if probe["kind"] == "attention" else config["backbone.pooling"],
            "tokens": data["tokens"],
            "generation_prompt": data["generation_prompt"],
            "columns": {key: data[key] for key in columns} if has_columns else None,
            "marks_spans": record.get("marks_spans", False),
            "reads_chats": record.get("reads_chats", False),
            "pools_first_token": True,
            "content_only": True,
            "glues_pairs": True,
            "by_words": is_first_release,
            "spans_inside_words": is_first_release,
        },
        "model": _model(config, record["fingerprint"], is_first_release),
        "can_flag": len(classes) == 2 and not is_tagged_spans,
        "has_positive": len(classes) == 2,  # The second was positive, whether named or not.
        "false_positive_rate": data["false_positive_rate"],
        "threshold": record.get("threshold"),
        "threshold_in_sample": config["protocol"] == "paper",
    }


def refuse_unknown(path: Path, names: Collection[str]) -> None:
    if names:
        raise FormatError(
            f"{path} has settings that this lightprobe does not know: "
            f"{', '.join(sorted(names))}. If a newer release wrote it, upgrade lightprobe."
        )


def _section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    start = f"{name}."
    return {key.removeprefix(start): config[key] for key in config if key.startswith(start)}


def _plugin_task(name: str) -> tuple[str, str, int]:
    entry, task = registry.task_entry(name), registry.task_of(name)
    unit = "row" if entry.labels_rows else "word" if entry.reads_lexicon else "sentence"
    return unit, task.probe_target.answer, task.default_hidden


def _model(
    config: Mapping[str, Any], fingerprint: Mapping[str, Any], is_first_release: bool
) -> dict[str, Any] | None:
    settings = _section(config, "backbone")
    if settings["name"] is None:
        return None
    seed = config["seed"] if settings["init_seed"] is None else settings["init_seed"]
    settings["init_seed"] = 0 if settings["init"] == "pretrained" else seed
    if fingerprint.get("kind") in ("hf", "hf in memory"):
        settings["window"] = FORMAT_1_WINDOW
        conventions = FIRST_RELEASE_CONVENTIONS if is_first_release else FORMAT_1_CONVENTIONS
        fingerprint = {key: kept for key, kept in fingerprint.items() if key != "reading"}
        fingerprint |= {"window": FORMAT_1_WINDOW, "conventions": dict(conventions)}
    taken = registry.backbone_entry(settings["kind"]).options
    return {
        "kind": settings["kind"],
        "options": {key: value for key, value in settings.items() if key in taken},
        "layer": None if settings["layer"] == "mix" else settings["layer"],
        "fingerprint": fingerprint,
    }


def _has_zeroed_end(tensors: Mapping[str, Any]) -> bool:
    """Format 1 has no checksum, but a copy that broke off leaves zeros that no fit would give.

    A fit can give a whole tensor of zeros, or a column of them for a feature that never varied.
    """
    if not tensors["deviation"].all():
        return True
    name, last = next((n, tensor) for n, tensor in reversed([*tensors.items()]) if tensor.any())
    zeros = last.numel() - 1 - int(last.flatten().nonzero().max())
    if zeros < 16 or not name.startswith("networks.") or last.ndim != 2:
        return False
    rows, width = last.shape
    if rows == 1:
        deviation = tensors["deviation"]
        return len(deviation) == width and bool((deviation[-zeros:] != 1).any())
    if zeros % width == 0 and rows > 2:  # The last classes may have had no example.
        return False
    return bool(last[:, -zeros:].any())


def format_1_messages(given: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A chat as such a probe gave it to the template: parts glued together, and calls untouched."""
    messages = []
    for turn in given:
        rest = {key: value for key, value in turn.items() if value is not None}
        if "role" not in rest:
            role = {"human": "user", "gpt": "assistant"}.get(rest["from"], rest["from"])
            del rest["from"]
            rest |= {"role": role, "content": rest.pop("value", "")}
        role, content = str(rest.pop("role")).strip(), rest.pop("content", "")
        usual = normalize("NFKC", role).casefold().strip(" .:")
        role = usual if usual in ("system", "developer", "user", "assistant", "tool") else role
        parts = content if isinstance(content, list) else [content]
        texts = (part.get("text", "") if isinstance(part, dict) else part for part in parts)
        messages.append({"role": role, "content": "".join(map(str, texts)), **rest})
    return messages
