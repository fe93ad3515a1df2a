"""A probe's file as format 1 laid it out, for models and texts that no stored fixture has."""

import json
from pathlib import Path

from safetensors.torch import save_file

from lightprobe.store.upgrade.defaults import FORMAT_1_DEFAULTS


def save_in_format_1(probe, path, first_release=False):
    today, network, texts = probe.record, probe.record.network, probe.record.texts
    data = {"tokens": texts.tokens, "generation_prompt": texts.generation_prompt}
    sections = {
        "data": data | (texts.columns or {}),
        "probe": network.options | {"kind": network.kind},
        "backbone": today.model.options | {"kind": today.model.kind, "layer": today.model.layer},
    }
    given = {f"{name}.{key}": keys[key] for name, keys in sections.items() for key in keys}
    given |= {"task": today.task, "backbone.spacing": texts.spacing}
    record = {
        "config": {key: given.get(key, default) for key, default in FORMAT_1_DEFAULTS.items()},
        "fingerprint": today.model.fingerprint,
        "heads": today.heads,
        "classes": today.classes,
        "inputs": network.inputs,
        "outputs": network.outputs,
        "marks_spans": texts.marks_spans,
    }
    tensors = probe.state_dict()
    if not first_release:
        record |= {"reads_chats": texts.reads_chats, "threshold": today.threshold, "reading": 2}
        record["blended_layers"] = network.mixed_layers
        tensors |= probe.edits.tensors()
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, path, {"format": "1", "record": json.dumps(record)})
    return Path(path)
