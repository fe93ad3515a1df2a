"""Data, models and plugins that are edited between runs, or while a study is under way."""

import importlib
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from synthetic import QUICK, SAMPLE
from threaded_cluster import threaded_cluster

import lightprobe
from backbones import HuggingFaceBackbone, UserError
from lightprobe.config import plugins, registry
from lightprobe.config.cells import load_experiment
from lightprobe.running.plan import make_plan
from lightprobe.running.study import run_plan
from lightprobe_core.storage import file_digest

PLUGIN = """
import torch
from synthetic import noise

from backbones import Backbone, Encoded
from lightprobe import register_backbone
{top}

class Endings(Backbone):
    widths, fingerprint = (16,), {{}}

    def __init__(self, name):
        self.name = name

    def encode(self, texts, layers, device):
        {inside}
        for index, text in enumerate(texts):
            yield Encoded([index], {{0: torch.stack([noise(x[-SIZE:], 16) for x in text.words])}})

register_backbone("endings", Endings)
"""
IMPORT = "from own_tools.sizes import SIZE"
ENDINGS = ["plugins=mine.py", "backbone.kind=endings"]


@pytest.fixture(autouse=True)
def _own_modules(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "BACKBONES", registry.BACKBONES.copy())
    monkeypatch.setattr(plugins, "_LOADED", {})
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own_tools").mkdir()
    Path("own_tools/__init__.py").touch()
    Path("own_tools/sizes.py").write_text("from .deep import SIZE")
    yield
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def plugin(where):
    """Writes the plugin, and returns the file that holds `SIZE = 1`."""
    top = {"itself": "SIZE = 1", "import": IMPORT, "late import": ""}[where]
    Path("mine.py").write_text(PLUGIN.format(top=top, inside="" if top else IMPORT))
    Path("own_tools/deep.py").write_text("SIZE = 1")
    return Path("mine.py" if where == "itself" else "own_tools/deep.py")


def edit(path, old="SIZE = 1", new="SIZE = 3"):
    path.write_text(path.read_text().replace(old, new))


def scale_weights(folder):
    weights = load_file(path := Path(folder, "model.safetensors"))
    save_file({name: 2 * weight for name, weight in weights.items()}, path, {"format": "pt"})


def plan_of(*overrides):
    return make_plan(load_experiment(QUICK, ["data.limit=10", "output=out", *overrides]))


def scores(*overrides):
    return [results["metrics"] for results in run_plan(plan_of(*overrides)).results]


@pytest.mark.parametrize("where", ["itself", "import", "late import"])
def test_an_edit_between_runs_gives_a_new_cell_and_new_vectors(where, monkeypatch):
    file = plugin(where)
    first = scores(*ENDINGS, "grid.seed=[0]")
    edit(file)  # Within a second and at the same size, which Python's bytecode would miss.
    second = scores(*ENDINGS, "grid.seed=[0]")
    monkeypatch.setenv("LIGHTPROBE_CACHE", "empty")
    Path("anew.py").write_text(PLUGIN.format(top="SIZE = 3", inside=""))
    assert first != second == scores(*ENDINGS, "plugins=anew.py", "output=anew")
    edit(file, "SIZE = 3", "SIZE = 1")
    assert plan_of(*ENDINGS, "grid.seed=[0]").finished == 1


def test_a_plugin_named_as_a_module_follows_its_imports_too(monkeypatch):
    file = plugin("import").resolve()
    Path("mine.py").rename("own_tools/plugin.py")
    monkeypatch.chdir("own_tools")
    overrides = [*ENDINGS, "plugins=own_tools.plugin", "grid.seed=[0]"]
    first = scores(*overrides)
    edit(file)
    assert scores(*overrides) != first


def test_the_file_that_registers_counts_though_another_defines():
    Path("own_tools/model.py").write_text(PLUGIN.format(top="", inside="").rsplit("regis", 1)[0])
    lines = "from own_tools import model\nmodel.SIZE = 1\n"
    Path("mine.py").write_text(f"{lines}model.register_backbone('endings', model.Endings)")
    first = scores(*ENDINGS, "grid.seed=[0]")
    edit(Path("mine.py"))
    assert scores(*ENDINGS, "grid.seed=[0]") != first


def test_a_module_that_was_edited_after_its_import_matches_nothing():
    plugin("itself").rename(path := Path("own_module.py"))
    module = importlib.import_module("own_module")
    assert plugins.code_digest(module.Endings) == plugins.code_digest(module.Endings)
    edit(path, new="SIZE = 30")
    assert plugins.code_digest(module.Endings) != plugins.code_digest(module.Endings)
    importlib.reload(module)
    assert plugins.code_digest(module.Endings) == plugins.code_digest(module.Endings)


def test_a_plugin_that_imports_only_libraries_keeps_the_ids_of_its_stored_cells():
    plugins.load_plugins(QUICK["plugins"])
    assert registry.BACKBONES["suffix"].code == file_digest(Path(QUICK["plugins"][0]))


@pytest.fixture
def edited(request, tiny_models):
    """The overrides of a study, a function that edits an input of it, and that input's name."""
    if request.param == "data":
        shutil.copy(SAMPLE / "test.conllu", path := Path("test.conllu"))
        return ["data.test=test.conllu"], lambda: edit(path, "\tNOUN\t", "\tVERB\t"), path
    if request.param == "model":
        shutil.copytree(tiny_models["gpt2"], path := Path("model"))
        return ["backbone.kind=hf", "backbone.name=model"], lambda: scale_weights(path), path
    path = plugin(request.param)
    return ENDINGS, lambda: edit(path), path


@pytest.mark.parametrize(
    ("edited", "extracted", "on_worker"),
    [
        *((what, False, False) for what in ("data", "model", "itself", "import", "late import")),
        *((what, True, True) for what in ("data", "model", "import")),
        ("model", True, False),
        ("itself", False, True),
    ],
    indirect=["edited"],
)
@pytest.mark.slow
def test_nothing_is_stored_under_inputs_that_did_not_make_it(
    edited, extracted, on_worker, monkeypatch
):
    overrides, change, path = edited
    overrides = [*overrides, "grid.seed=[0,1]", "trainer.max_epochs=1"]
    with monkeypatch.context() as patch:
        patch.setenv("LIGHTPROBE_CACHE", "another")
        unbroken = scores(*overrides, "output=unbroken")
    before = {file: file.read_bytes() for file in [path, *path.glob("*")] if file.is_file()}
    with threaded_cluster() if on_worker else nullcontext() as cluster:
        plan = plan_of(
            *overrides, *([f"cluster.address={cluster.scheduler_address}"] if cluster else [])
        )
        for extraction in plan.extractions if extracted else ():
            extraction.run()
        change()
        done = run_plan(plan)
    assert done.failures
    assert all("has changed since this study began" in text for text in done.failures.values())
    # A bank may still hold what the plan had read.
    assert [results["metrics"] for results in done.results] == unbroken[: len(done.results)]
    for file, content in before.items():
        file.write_bytes(content)
    assert scores(*overrides) == unbroken


def test_weights_that_change_just_before_they_load_never_reach_the_cache(
    tiny_models, cache, monkeypatch
):
    shutil.copytree(tiny_models["gpt2"], "model")
    encode = HuggingFaceBackbone.encode
    monkeypatch.setattr(
        HuggingFaceBackbone, "encode", lambda *given: scale_weights("model") or encode(*given)
    )
    with pytest.raises(UserError, match="The model has changed since this study began: model"):
        scores("backbone.kind=hf", "backbone.name=model")
    assert not list(cache.rglob("*layer-*"))


def test_a_file_that_is_no_part_of_the_model_may_change(tiny_models):
    shutil.copytree(tiny_models["gpt2"], "model")
    plan = plan_of("backbone.kind=hf", "backbone.name=model")
    Path("model/README.md").write_text("Trained on Tuesday.")
    assert len(run_plan(plan).results) == 1


def test_a_file_that_changes_between_its_digest_and_its_reading_is_refused(monkeypatch):
    from datamodules.treebanks import loading

    shutil.copy(SAMPLE / "test.conllu", path := Path("racing.conllu"))
    read = loading.read_conllu
    monkeypatch.setattr(
        loading, "read_conllu", lambda *given: edit(path, "\tNOUN\t", "\tX\t") or read(*given)
    )
    with pytest.raises(UserError, match=r"racing\.conllu changed while it was being read"):
        lightprobe.run(QUICK, ["data.test=racing.conllu"])
