"""The vectors of a probe are off the GPU before an intervention loads the model."""

import gc

import pytest
import torch

import lightprobe
from backbones.hf.checkpoint import Checkpoint
from datamodules.vectors.gathering import Vectors


@pytest.mark.cuda
def test_erasing_loads_the_model_onto_a_gpu_with_no_vectors(tiny_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    devices, load = [], Checkpoint.load_weights

    def recording(*args, **options):
        held = [found for found in gc.get_objects() if type(found) is Vectors]
        devices.append({matrix.device.type for vectors in held for matrix in vectors.matrices})
        return load(*args, **options)

    monkeypatch.setattr(Checkpoint, "load_weights", recording)
    settings = ["data.name=sample", "data.limit=20", "probe.solver=exact", "interventions=[erase]"]
    [result] = lightprobe.run({}, [*settings, f"backbone.name={tiny_models['gpt2']}"]).results
    assert result["provenance"]["device"] == torch.cuda.get_device_name()
    assert devices[-1] == {"cpu"}
