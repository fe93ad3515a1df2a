"""`probe.ablate`, against a model whose weights cannot write the direction."""

import pytest
import torch
from plain_hooks import load
from tiny_models import assert_same

import lightprobe


def probe_of(folder, tmp_path):
    settings = {"backbone.layer": 1, "backbone.name": folder, "output": tmp_path / "out"}
    settings |= {"interventions": [], "steer.answers": {}, "steer.strengths": [1.0]}
    lightprobe.run("steer_number", settings | {"wandb.mode": "disabled", "text_only": False})
    return lightprobe.load_probe(tmp_path / "out")


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
@torch.no_grad()
def test_no_layer_has_a_part_along_the_direction(tiny_models, tmp_path, name):
    with torch.enable_grad():
        probe = probe_of(tiny_models[name], tmp_path)
    model, tokenizer = load(tiny_models[name], "AutoModel")
    ids = tokenizer("The cats sat on the mat", return_tensors="pt")

    def largest_shares():
        states = torch.stack(model(**ids, output_hidden_states=True).hidden_states)
        return (states @ probe.direction / states.norm(dim=-1)).abs().amax((1, 2))

    clean = largest_shares()
    with probe.ablate(model):
        assert largest_shares().max() < 1e-5
    assert clean.min() > 0.01
    assert torch.equal(largest_shares(), clean)


def test_it_is_as_if_no_weight_could_write_the_direction(tiny_models, tmp_path):
    probe = probe_of(tiny_models["llama"], tmp_path)
    (model, tokenizer), (oracle, _) = load(tiny_models["llama"]), load(tiny_models["llama"])
    ids = tokenizer("The cats sat on the mat", return_tensors="pt")
    away = torch.eye(len(probe.direction)) - probe.direction.outer(probe.direction)
    with torch.no_grad():
        oracle.model.embed_tokens.weight.copy_(oracle.model.embed_tokens.weight @ away)
        for block in oracle.model.layers:
            for writer in (block.self_attn.o_proj, block.mlp.down_proj):
                writer.weight.copy_(away @ writer.weight)
        with probe.ablate(model):
            assert_same(model(**ids).logits, model.lm_head(oracle.model(**ids)[0] @ away))
