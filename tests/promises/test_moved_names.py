"""A public name is still found in the module that defined it in release 1."""

import importlib

import pytest

DEFINED_IN = {
    "backbones.errors": "UserError",
    "datamodules.conllu": "Sentence",
    "datamodules.sentences": "TaggingDataModule",
    "datamodules.sources": "Source",
    "datamodules.spelling": "LengthDataModule",
    "datamodules.tables": "load_table",
    "lightprobe.own_vectors": "probe_tensors",
    "lightprobe.tasks.tagging": "TaggingTask",
    "probes.bank": "ProbeBank",
    "probes.effort": "dibs",
    "probes.networks": "feed_forward",
}


@pytest.mark.parametrize(("module", "name"), DEFINED_IN.items())
def test_it_is_the_same_object(module, name):
    package = importlib.import_module(module.partition(".")[0])
    assert getattr(importlib.import_module(module), name) is getattr(package, name)
