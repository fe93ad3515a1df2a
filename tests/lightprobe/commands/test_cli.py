import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from synthetic import CPU, QUICK, REPOSITORY, SAMPLE

import lightprobe
from backbones import HuggingFaceBackbone, UserError
from datamodules import load_treebank
from lightprobe.cli import main


@pytest.fixture
def call(quick, capsys):
    """Runs a command, in which QUICK is a small config, and returns its status and output."""
    Path("QUICK").write_text(yaml.safe_dump(QUICK))

    def run(command):
        status = main(command.split())
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.mark.slow
def test_the_demonstration_prints_accuracy_baseline_mdl_and_dibs(call):
    status, printed = call(
        f"train --config {REPOSITORY}/configs/pos_lstm.yaml "
        "trainer.min_steps=1 wandb.mode=disabled output=out"
    )
    results = lightprobe.load_results("out")
    assert status == 0
    assert results["metrics"]["accuracy"] > 0.7
    assert re.search(rf"accuracy +{results['metrics']['accuracy']:.3f} .* majority", printed)
    assert re.search(
        r"(?s)DIBS +\d.*MDL online bits +\d.*demonstration.*--config pos_distilgpt2", printed
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data.train=absent.conllu", "Cannot read absent.conllu: No such file"),
        ("data.train=bad.conllu", "bad.conllu, line 3: expected 10"),
        ("backbone.layr=1", "Did you mean backbone.layer"),
        ("backbone.layer=15", "15 is out of range. suffixes has layers 0 (the embeddings) to 2"),
        ("backbone.kind=lstm backbone.name=gulordava", "lightprobe convert gulordava"),
        ("trainer.lr=1e38", "diverged"),
        ("output=bad.conllu/out", "bad.conllu"),
    ],
)
def test_a_mistake_exits_with_2_and_names_its_cause(call, arguments, cause):
    Path("bad.conllu").write_text("# a\n# b\n1 word\n")
    status, printed = call(f"train --config QUICK {arguments}")
    assert (status, cause in printed, "Traceback" in printed) == (2, True, False)


def test_a_finished_run_is_kept_and_no_other_experiment_replaces_it(call):
    Path("own.conllu").write_text((SAMPLE / "dev.conllu").read_text())
    arguments = "train --config QUICK data.train=own.conllu output=out"
    assert call(arguments)[0] == 0
    stored = Path("out/results.json").read_bytes()
    assert "finished before" in call(f"{arguments} backbone.layer=2 wandb.tags=[a]")[1]
    refusals = [call(f"{arguments} {other}") for other in ("seed=1", "grid.seed=[0,1]")]
    Path("own.conllu").write_text(Path("own.conllu").read_text().replace("\tthe\t", "\tteh\t", 1))
    for status, printed in [*refusals, call(arguments)]:
        assert (status, "holds another experiment" in printed) == (2, True)
    assert Path("out/results.json").read_bytes() == stored


def test_without_an_output_each_experiment_gets_a_folder_of_its_own(call):
    for arguments in ("", "seed=1", "seed=1", "seed=2"):
        assert call(f"train --config QUICK {arguments}")[0] == 0
    assert sorted(lightprobe.load_study("runs")["seed"]) == [0, 1, 2]
    assert Path("runs/QUICK/results.json").is_file()


def test_extract_writes_the_backbones_own_vectors_and_replaces_no_others(call, tiny_models):
    arguments = "extract --config pos_distilgpt2 data.name=sample data.limit=3 --out v "
    arguments += f"backbone.name={tiny_models['bert']}"
    assert call(arguments)[0] == call(arguments)[0] == 0
    assert call(f"{arguments} backbone.layer=1")[0] == 2
    stored = load_file("v/dev.safetensors")
    text = load_treebank("sample").splits["dev"][1].text()
    [encoded] = HuggingFaceBackbone(tiny_models["bert"]).encode([text], [3], CPU)
    start, stop = stored["offsets"][1:3]
    torch.testing.assert_close(stored["vectors"][start:stop], encoded.vectors[3], atol=1e-4, rtol=0)


def test_predict_labels_each_line(call):
    call("train --config QUICK output=out trainer.max_epochs=10")
    Path("new.txt").write_bytes("\ufeffthe cat.\r\n\r\nand\r\n".encode())
    first, second = map(json.loads, call("predict out new.txt")[1].splitlines())
    assert (first["words"], first["predicted"][::2]) == (["the", "cat", "."], ["DET", "PUNCT"])
    assert second["predicted"] == ["CCONJ"]


def test_the_cache_is_listed_and_pruned(call):
    call("train --config QUICK grid.backbone.layer=[0,2]")
    assert re.search(r"(?s)suffixes +train +0 2 .*3 entries", call("cache list")[1])
    assert call("cache prune")[0] == 2
    for spared in ("--older-than 1", "--backbone other", "--keep-gb 1"):
        assert "Deleted 0 of 3" in call(f"cache prune {spared}")[1]
    # The training split is the largest, and was used first.
    assert "Deleted 1 of 3" in call("cache prune --backbone suffixes --keep-gb 0.0009")[1]
    assert "Deleted 2 of 2" in call("cache prune --all")[1]


def test_files_of_a_newer_format_are_refused(call):
    from safetensors.torch import save_file

    Path("results.json").write_text('{"format": 99}')
    save_file({}, "probe.safetensors", {"format": "99"})
    for load in (lightprobe.load_results, lightprobe.load_probe):
        with pytest.raises(UserError, match="upgrade lightprobe"):
            load(".")
