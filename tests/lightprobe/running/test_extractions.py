"""What a run extracts, and how a plan shares the work out."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from synthetic import SOLVED
from threaded_cluster import threaded_cluster
from transformers import LlamaConfig

import lightprobe
from backbones import HuggingFaceBackbone, UserError
from datamodules.vectors import cache as store
from datamodules.vectors.cache_entries import list_entries
from lightprobe.cli import main
from lightprobe.config.cells import load_experiment
from lightprobe.running import cluster
from lightprobe.running import plan as planning


def write_table(rows):
    lines = (
        f"the cat {n} sat on mat {n * 7919},{'ab'[n % 2]},{'xy'[n % 3 > 0]}" for n in range(rows)
    )
    Path("rows.csv").write_text("\n".join(["text,label,other", *lines]))


@pytest.fixture
def table(quick, tiny_models):
    write_table(100)
    model = f"backbone.name={tiny_models['gpt2']}"
    return ["data.train=rows.csv", model, "text_only=false", "wandb.mode=disabled"]


def test_a_table_stores_a_vector_a_row_and_later_runs_extract_only_new_rows(table, monkeypatch):
    def run(*overrides):
        keys = [*table, "backbone.layer=2", "data.cross_validate=false", *overrides]
        lightprobe.run("table", keys)
        files = [file for entry in list_entries() for file in entry.folder.glob("layer-*")]
        return sum(file.stat().st_size for file in files) / (4 * 32)

    assert run() == 100
    with monkeypatch.context() as patch:
        patch.setattr(HuggingFaceBackbone, "_load", lambda *_, **__: pytest.fail("It was loaded."))
        assert run("data.seed=1", "data.label_column=other") == 100
        assert run("data.cross_validate=true", "data.folds=2") == 100
    write_table(101)
    assert run() == 101


def test_a_large_model_keeps_every_worker_busy_in_both_stages(table, tiny_models, monkeypatch):
    """Its shape is Llama-8B's. The table is 200 times too small, and so are the limits."""
    for limit in ("MIN_TOKENS_IN_PART", "MAX_POOLED_BYTES_IN_JOB", "MIN_BYTES_IN_SHARE"):
        monkeypatch.setattr(planning, limit, getattr(planning, limit) // 2000 * 10)
    Path("rows.csv").write_text(
        "\n".join(["text,label", *(f"{f'w{n} ' * 300},{'ab'[n % 2]}" for n in range(100))])
    )
    shutil.copytree(tiny_models["llama"], "large")
    LlamaConfig(hidden_size=4096, num_hidden_layers=32).save_pretrained("large")

    def plan(workers):
        keys = [*table, "backbone.name=large", "controls=[]", f"workers={workers}"]
        return planning.make_plan(load_experiment("table", keys))

    shared = plan(8)
    assert shared.disk_bytes == 100 * 33 * 4096 * 4
    assert [extraction.part_count(8) for extraction in shared.extractions] == [8]
    assert sorted(len(job.cells) for job in shared.jobs) == [4] * 7 + [5]
    assert [len(job.cells) for job in plan(1).jobs] == [12, 12, 9]


def test_cells_that_split_the_same_rows_otherwise_share_one_extraction(table):
    keys = [*table, "data.cross_validate=false", "backbone.layer=1", "grid.data.seed=[0,1,2]"]
    plan = planning.make_plan(load_experiment("table", [*keys, "controls=[]"]))
    assert (len(plan.extractions), plan.disk_bytes) == (1, 100 * 32 * 4)


def test_train_refuses_a_disk_with_no_room_before_it_extracts(table, monkeypatch, capsys):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100 * 32 * 4))
    for flags in ([], ["--extract-only"]):
        assert main(["train", "--config", "table", *table, *flags]) == 2
        assert "GB free" in capsys.readouterr().err
    with pytest.raises(UserError, match="GB free"):
        lightprobe.run("table", table)
    assert not list_entries()


def test_vectors_left_on_disk_give_the_results_of_those_in_memory(quick, tiny_models, monkeypatch):
    keys = ["data.limit=10", "backbone.kind=hf", f"backbone.name={tiny_models['gpt2']}"]
    keys += ["backbone.layer=1", "interventions=[erase]", "scores=[neurons]"]
    [loaded] = lightprobe.run(SOLVED, [*keys, "output=loaded"]).results
    monkeypatch.setattr(store, "MAX_LOADED_BYTES", 0)
    [mapped] = lightprobe.run(SOLVED, [*keys, "output=mapped"]).results
    assert mapped["metrics"] == loaded["metrics"]
    assert mapped["interventions"] == loaded["interventions"]


def test_extract_only_shares_the_parts_among_the_workers(table, monkeypatch):
    @contextmanager
    def two_gpus(options):
        assert len(options) == 2
        with threaded_cluster(2, resources={cluster.EXTRACTOR: 1}) as opened:
            yield opened

    monkeypatch.setattr(cluster, "_local_cluster", two_gpus)
    monkeypatch.setattr(planning, "MIN_TOKENS_IN_PART", 100)
    keys = [*table, "data.cross_validate=true", "controls=[]", "workers=2"]
    assert main(["train", "--config", "table", *keys, "--extract-only"]) == 0
    assert len(list_entries()) == 2
    assert not planning.make_plan(load_experiment("table", keys)).extractions
