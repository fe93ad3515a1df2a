"""A probe's file as format 1 laid it out, for models and texts that no stored fixture has."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_file

from lightprobe.store.upgrade.results import FORMAT_1_DEFAULTS

FIRST_FIELDS = ["config", "fingerprint", "heads", "classes", "inputs", "outputs", "marks_spans"]


def save_in_format_1(probe, path, first_release=False):
    whole = asdict(probe.record)
    record = {name: whole[name] for name in FIRST_FIELDS}
    record["config"] = {key: whole["config"][key] for key in FORMAT_1_DEFAULTS}
    tensors = probe.state_dict()
    if not first_release:
        record |= {name: whole[name] for name in ("reads_chats", "threshold", "blended_layers")}
        record["reading"] = 2
        tensors |= probe.edits.tensors()
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, path, {"format": "1", "record": json.dumps(record)})
    return Path(path)
