"""The solvers as a config chooses them. tests/probes/solvers has their mathematics."""

import math

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from synthetic import blobs, trainer

import lightprobe
from backbones import HuggingFaceBackbone, UserError
from datamodules import Source, TaggingDataModule, load_treebank
from lightprobe.config.cells import load_config, load_experiment
from probes import ClassifierProbe, FrequencyStart, feed_forward

SPELLED = "backbone.kind=spelling data.name=null data.folds=4 data.run_folds=1 data.limit=600"


def splits(values, sizes):
    return dict(zip(("train", "dev", "test"), np.split(values, np.cumsum(sizes)), strict=True))


@pytest.mark.parametrize("task", ["label", "tag"])
@pytest.mark.parametrize(
    ("keys", "solvers"),
    [
        ("", "exact"),
        ("scores=[online,sdl,neurons] trainer.precision=float32 probe.penalty=1", "exact"),
        ("protocol=paper", "adam"),
        ("protocol=paper probe.solver=auto", "exact"),
        ("grid.protocol=[sound,paper]", "exact adam"),
        ("grid.probe.solver=[exact,adam] trainer.lr=0.1", "exact adam"),
        ("scores=[dibs]", "adam"),
        ("scores=[epochs]", "adam"),
        ("scores=[variational]", "adam"),
        ("headline=dibs", "adam"),
        ("trainer.dibs_every_step=true", "adam"),
        ("trainer.lr=0.001", "adam"),
        ("trainer.precision=bfloat16", "adam"),
        ("probe.dropout=0.1", "adam"),
        ("probe.kind=mlp", "adam"),
        ("backbone.layer=mix", "adam"),
        ("grid.probe.kind=[linear,mlp]", "adam adam"),
        ("grid.probe.bottleneck=[null,4]", "adam adam"),
        ("grid.scores=[[online],[dibs]]", "adam adam"),
    ],
)
def test_a_table_is_solved_exactly_unless_something_needs_adam(task, keys, solvers):
    given = {"task": task, "data.train": "t.csv", "backbone.name": "model"}
    configs = load_experiment(given, keys.split()).configs
    assert [config.probe.solver for config in configs] == solvers.split()


def test_treebanks_keep_adam_and_the_table_config_gives_way_to_it():
    table = ["data.train=t.csv", "backbone.name=model", "backbone.layer=1"]
    assert load_config({"backbone.name": "model"}).probe.solver == "adam"
    assert load_config("table", [*table, "protocol=paper"]).probe.solver == "exact"
    assert load_config("table", [*table, "scores=[dibs]"]).probe.solver == "adam"


def test_tensors_reach_the_optimum_with_no_key_set():
    random = np.random.default_rng(0)
    # The label lies along directions of small variance, which Adam is slow to find.
    factors = random.normal(size=(1000, 20))
    vectors = (factors * np.geomspace(1, 0.01, 20)) @ random.normal(size=(20, 20))
    x, y = splits(vectors, [600, 200]), splits(factors[:, -5:].sum(1), [600, 200])
    y = {split: part + random.normal(size=len(part)) for split, part in y.items()}
    wanted = LinearRegression().fit(x["train"], y["train"]).score(x["test"], y["test"])
    assert wanted > 0.75
    assert lightprobe.probe_tensors(x, y)["metrics"]["r2"] == pytest.approx(wanted, abs=0.02)


def test_a_given_penalty_gives_scikit_learns_scores():
    random = np.random.default_rng(0)
    vectors = random.normal(5, 3, size=(600, 40))
    labels = vectors[:, 0] + 3 * random.normal(size=600) > 6
    x, y = splits(vectors, [100, 100]), splits(labels, [100, 100])
    results = lightprobe.probe_tensors(x, y, ["probe.solver=exact", "probe.penalty=0.1"])
    train, test = (
        (x[split] - x["train"].mean(0)) / x["train"].std(0) for split in ("train", "test")
    )

    def oracle(penalty):
        model = LogisticRegression(C=1 / (penalty * 100), tol=1e-8).fit(train, y["train"])
        said = model.predict_proba(test)[:, 1]
        return [roc_auc_score(y["test"], said), log_loss(y["test"], said) / math.log(2)]

    ours = [results["metrics"][name] for name in ("auroc", "log_loss")]
    assert ours == pytest.approx(oracle(0.1), abs=0.002)
    assert ours != pytest.approx(oracle(0.01), abs=0.002)
    assert (results["headline"], results["training"]["penalty"]) == ("auroc", 0.1)
    assert results["config"]["scores"] == ["online", "curve"]


def test_exact_tags_with_controls_and_codes_and_its_probe_is_saved(solved):
    results = solved("scores=[online,conditional] controls=[word_type] data.limit=100 output=out")
    assert results["intervals"]["accuracy"][0] > results["baselines"]["majority"] + 0.3
    assert results["metrics"]["compression"] > results["metrics"]["compression_over_prior"] > 1.2
    assert results["metrics"]["selectivity"] > 0
    best = min(results["curves"]["penalty"], key=lambda point: point["dev_loss"])
    assert (best["penalty"], best["dev_loss"]) == tuple(
        results["training"][key] for key in ("penalty", "dev_loss")
    )
    assert lightprobe.load_probe("out").label(["the"]) == [["DET"]]


@pytest.mark.parametrize(
    ("overrides", "least"),
    [
        ("task=length", {"r2": 0.99}),
        ("task=character data.positions=1", {"accuracy": 0.99}),
        ("task=presence data.letters=a", {"auroc": 0.9}),
        ("task=presence data.letters=a probe.solver=means", {"auroc": 0.9}),
        ("task=substring backbone.name=runs data.max_train_pairs=999", {"auroc": 0.7}),
    ],
)
@pytest.mark.slow
def test_spelling_is_solved_where_it_was_planted_and_not_in_noise(solved, overrides, least):
    results, [(name, bound)] = solved(SPELLED, overrides, "controls=[random]"), least.items()
    assert results["metrics"][name] > bound > 0.68 > results["controls"]["random"]["metrics"][name]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("scores=[dibs]", "dibs needs the training steps of Adam.*probe.solver=adam"),
        ("scores=[variational]", "variational needs the training steps"),
        ("task=distance", "With task=distance, set probe.solver=adam"),
        ("probe.kind=mlp", "With probe.kind=mlp"),
        ("trainer.lr=0.1", "trainer.lr has no effect with probe.solver=exact"),
        ("probe.solver=adam probe.penalty=1", "probe.penalty has no effect"),
        ("probe.penalty=[1,0]", "probe.penalty must be at least"),
        ("probe.penalty=strong", "probe.penalty must be auto or a number"),
        ("probe.solver=means", "needs two classes, and the labels are 17 classes"),
        ("probe.solver=lbfgs", "must be one of adam, adam_fixed, exact, means"),
        ("headline=precision", "headline must be auto or one of"),
    ],
)
def test_what_a_solver_cannot_do_is_refused_before_extraction(solved, cache, overrides, cause):
    with pytest.raises(UserError, match=cause):
        solved(overrides)
    assert not (cache / "vectors").exists()


@pytest.mark.parametrize("solver", ["adam", "exact", "means"])
@pytest.mark.slow
def test_skewed_noise_compresses_against_the_uniform_code_but_not_over_the_prior(solver):
    random = np.random.default_rng(0)
    vectors, overrides = (
        random.normal(size=(1500, 8)),
        {"probe.solver": solver, "scores": ["online"]},
    )
    overrides |= {"trainer.max_epochs": 2, "trainer.min_steps": 5} if solver == "adam" else {}
    noise = lightprobe.probe_tensors(vectors, random.random(1500) < 0.05, overrides)["metrics"]
    assert noise["compression"] > 2
    assert noise["compression_over_prior"] < 1.02
    if solver != "adam":
        signal = lightprobe.probe_tensors(vectors, vectors[:, 0] > 1.64, overrides)["metrics"]
        assert signal["compression_over_prior"] > 2


def test_the_bias_starts_at_the_frequencies_of_the_portion_alone():
    data, probe = blobs(0, count=200), ClassifierProbe(feed_forward([8, 4]))
    data.setup()
    data.portion = 12
    trainer(FrequencyStart(), epochs=0).fit(probe, datamodule=data)
    seen = np.concatenate([batch["labels"][0] for batch in data.block(0, 12)])
    wanted = (np.bincount(seen, minlength=4) + 0.5) / 14
    assert probe.networks[0][0].bias.softmax(0).tolist() == pytest.approx(wanted, abs=1e-6)


@pytest.mark.hub
@pytest.mark.slow
def test_with_100_words_adam_is_under_the_majority_only_without_that_start(real_data):
    treebank = load_treebank("en_ewt", limit=60)
    model = [Source(HuggingFaceBackbone("distilbert/distilgpt2"), 1)]
    data = TaggingDataModule(treebank, model, standardise=False)
    data.setup()
    x = {split: examples.vectors.matrices[0] for split, examples in data.splits.items()}
    y = {split: np.array(names) == "NOUN" for split, names in data.names.items()}
    chosen = np.random.default_rng(0).permutation(len(y["train"]))[:100]
    x["train"], y["train"] = x["train"][chosen], y["train"][chosen]
    overrides = ["scores=[]", "data.standardise=true", "trainer.min_steps=50"]
    sound, paper = (
        lightprobe.probe_tensors(x, y, [*overrides, f"protocol={name}"])
        for name in ("sound", "paper")
    )
    assert (
        sound["metrics"]["accuracy"]
        >= sound["baselines"]["majority"]
        > paper["metrics"]["accuracy"]
    )


def test_a_probe_that_learns_within_one_epoch_is_not_warned_of():
    labels = np.arange(600) % 2
    vectors = np.random.default_rng(0).normal(size=(600, 576)) + 0.1 * labels[:, None]
    usual, slow = (
        lightprobe.probe_tensors(vectors, labels, ["scores=[]", "probe.kind=mlp", *rate])
        for rate in (
            ["data.cross_validate=false"],
            ["data.cross_validate=false", "trainer.lr=1e-4"],
        )
    )
    assert usual["training"]["best_epoch"] == 1 < slow["training"]["best_epoch"]
    assert slow["metrics"]["auroc"] - 0.02 < usual["metrics"]["auroc"] < 1
    assert "best_after_one_epoch" not in [warning["code"] for warning in usual["warnings"]]


def test_a_probe_that_overshoots_in_its_first_epoch_is_pointed_to_exact():
    random = np.random.default_rng(0)
    overrides = ["scores=[]", "trainer.lr=0.05"]
    noise = lightprobe.probe_tensors(random.normal(size=(300, 200)), np.arange(300) % 2, overrides)
    [message] = [w["message"] for w in noise["warnings"] if w["code"] == "best_after_one_epoch"]
    assert noise["training"]["best_epoch"] == 1
    assert "probe.solver=exact" in message
    mlp = lightprobe.probe_tensors(
        random.normal(size=(300, 200)), np.arange(300) % 2, [*overrides, "probe.kind=mlp"]
    )
    assert any(w["message"].endswith("too low. Lower trainer.lr.") for w in mlp["warnings"])


@pytest.mark.cuda
@pytest.mark.parametrize("overrides", ["scores=[online]", "task=label data.train=endings.csv"])
def test_a_gpu_solves_as_the_cpu_does(solved, tmp_path, overrides):
    rows = [f"{n}{end},{end}\n" for n in range(200) for end in ("ted", "ing")]
    (tmp_path / "endings.csv").write_text("text,label\n" + "".join(rows))
    cpu, gpu = (
        solved(overrides, f"trainer.accelerator={device} output={device}")
        for device in ("cpu", "cuda")
    )
    assert gpu["metrics"] == pytest.approx(cpu["metrics"], rel=0.02, abs=0.02)


def test_an_auroc_from_a_few_positives_is_not_taken_for_a_finding():
    missed = 0
    for seed in range(8):
        vectors = np.random.default_rng(seed).normal(size=(600, 4))
        results = lightprobe.probe_tensors(
            vectors, np.arange(600) < 12, ["probe.solver=exact", "scores=[]"]
        )
        low, high = results["intervals"]["auroc"]
        missed += not low < 0.5 < high
        assert "small_test_set" in {warning["code"] for warning in results["warnings"]}
    assert missed <= 1
