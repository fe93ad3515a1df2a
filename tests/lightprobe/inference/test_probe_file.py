"""A probe's file that cannot be used is refused in words."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lightprobe
from backbones import UserError

PROMISES = Path(__file__).parents[2] / "promises"
STORED = min(PROMISES.glob("format-1/study/cells/*/probe.safetensors"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(later=1), "does not know: later.*upgrade"),
        (lambda record: record["config"].update({"probe.later": 1}), "does not know: probe.later"),
        (lambda record: record["config"].update({"later.key": 1}), "does not know: later.key"),
        (lambda record: record.pop("heads"), "not a saved probe"),
        (lambda record: record["config"].update({"probe.kind": "mlp"}), "do not fit.*kind=mlp"),
    ],
)
def test_a_record_that_does_not_fit_is_a_users_error(tmp_path, change, message):
    with safe_open(STORED, "pt") as file:
        metadata = file.metadata()
    change(record := json.loads(metadata["record"]))
    path = tmp_path / "probe.safetensors"
    save_file(load_file(STORED), path, metadata | {"record": json.dumps(record)})
    with pytest.raises(UserError, match=message):
        lightprobe.load_probe(path)
