import subprocess
import sys

import pytest
import yaml
from synthetic import REPOSITORY

from backbones import UserError
from lightprobe import load_config
from lightprobe.config.cells import load_experiment
from lightprobe.config.reference import reference_page

SHIPPED = sorted((REPOSITORY / "configs").glob("*.yaml"))


def written(tmp_path, text):
    (tmp_path / "own.yaml").write_bytes(text.encode())
    return tmp_path / "own.yaml"


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_config_is_valid_by_path_and_by_name(path):
    overrides = (
        ["data.train=own.csv", "backbone.name=own"] if path.stem in ("table", "monitor") else []
    )
    experiment = load_experiment(path, overrides)
    assert experiment == load_experiment(path.stem, overrides)
    assert bool(experiment.axes) == path.stem.startswith(("sweep", "table", "erase", "steer_num"))


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY.glob("configs/papers/*.yaml")), ids=lambda path: path.stem
)
def test_every_config_of_a_paper_is_valid_and_says_if_it_is_reduced(path):
    assert load_experiment(path).configs == load_experiment(f"papers/{path.stem}").configs
    assert path.read_text().startswith("# Reduced") == path.stem.endswith("_cpu")


def test_the_protocol_and_the_task_set_defaults_that_a_key_still_beats():
    def switches(config):
        data, trainer = config.data, config.trainer
        return data.standardise, data.group_folds, config.backbone.start_token, trainer.min_steps

    assert switches(load_config("pos_distilgpt2")) == (True, True, True, 50)
    assert switches(load_config("pos_distilgpt2", ["protocol=paper"])) == (False, False, False, 1)
    assert load_config(
        "pos_distilgpt2", ["protocol=paper", "data.standardise=yes"]
    ).data.standardise
    length = load_config("length_bert", ["data.level=word"])
    assert (length.probe.kind, length.scores, length.backbone.pooling) == (
        "mlp",
        ["dibs"],
        "summary",
    )


def test_overrides_as_a_wandb_agent_writes_them():
    config = load_config(
        "pos_distilgpt2",
        [
            "--backbone.layer=-2",
            "--data.limit=None",
            "--data.standardise=False",
            "--trainer.lr=1e-05",
            "--controls=['word_type', 'random']",
            "--probe={'kind': 'mlp', 'hidden': 32, 'bottleneck': None}",
        ],
    )
    assert (config.backbone.layer, config.data.limit, config.data.standardise) == (-2, None, False)
    assert (config.trainer.lr, config.controls) == (1e-5, ["word_type", "random"])
    assert (config.probe.kind, config.probe.hidden, config.probe.bottleneck) == ("mlp", 32, None)


def test_every_point_of_the_shipped_sweep_is_a_valid_call():
    sweep = yaml.safe_load((REPOSITORY / "configs/wandb/sweep.yaml").read_text())
    assert (REPOSITORY / sweep["program"]).is_file()
    plain = load_config(REPOSITORY / sweep["command"][4])
    for key, choice in sweep["parameters"].items():
        values = choice.get("values") or [choice["value"]]
        configs = [
            load_config(REPOSITORY / sweep["command"][4], [f"--{key}={value}"]) for value in values
        ]
        assert len({repr(config) for config in [plain, *configs]}) >= max(len(values), 2)


def test_a_templates_arguments_have_the_types_that_were_written(tmp_path):
    given = "{enable_thinking: false, on: Yes, turns: 3, heat: 0.5, quoted: 'false', id: 007}"
    meant = {"enable_thinking": False, "on": True, "turns": 3, "heat": 0.5}
    meant |= {"quoted": "false", "id": "007"}
    table = "task: label\nbackbone.name: model\ndata.train: rows.csv\n"
    for text, overrides in [
        (f"data:\n  template_kwargs: {given}", []),
        (f"grid:\n  data.template_kwargs: [{given}]", []),
        ("", [f"data.template_kwargs={given}"]),
        ("", [f"data={{template_kwargs: {given}}}"]),
        ("", {"data.template_kwargs": meant}),
    ]:
        assert load_config(written(tmp_path, table + text), overrides).data.template_kwargs == meant


def test_text_stays_text_in_a_file_saved_on_windows(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", "here")
    text = (
        "\ufefftask: presence\r\ndata:\r\n  letters: no\r\nbackbone: {name: 007, revision: 1e5}\r\n"
    )
    config = load_config(written(tmp_path, text + "output: ${oc.env:FOLDER}/${task}\r\n"))
    assert (config.data.letters, config.backbone.name, config.backbone.revision) == (
        "no",
        "007",
        "1e5",
    )
    assert config.output == "here/presence"
    assert load_config("pos_lstm", ["data.train=a: [b] #c.conllu"]).data.train == "a: [b] #c.conllu"


@pytest.mark.parametrize(
    ("config", "overrides", "cause"),
    [
        ("pos_lstm", "trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("pos_lstm", "lr=3", "Did you mean trainer.lr?"),
        ("pos_lstm", "grid.backbone.layr=[1]", "Did you mean backbone.layer?"),
        ("pos_lstm", "task=pos", "task must be one of upos, xpos"),
        ("pos_lstm", "backbone.init=trained", "one of pretrained, random,"),
        ("pos_lstm", "backbone.layer=1.5", "backbone.layer must be a whole number"),
        ("pos_lstm", "backbone.layer=[1,2]", "backbone.layer must be a whole number"),
        ("pos_lstm", "trainer.lr=nan", "trainer.lr must be at least"),
        ("pos_lstm", "workers=0", "workers must be at least 1"),
        ("pos_lstm", "seed", "Write key=value"),
        ("pos_lstm", "data=3", "data takes keys of its own"),
        ("pos_lstm", "data.folds=3", "data.folds has no effect with task=upos"),
        ("pos_lstm", "probe.rank=8", "probe.rank has no effect with task=upos"),
        ("pos_lstm", "probe.hidden=8", "no effect with probe.kind=linear"),
        ("pos_lstm", "backbone.pooling=last", "no effect with backbone.kind=lstm"),
        ("pos_lstm", "backbone.spacing=treebank", "no effect with backbone.kind=lstm"),
        ("pos_lstm", "task=feature", "needs data.feature"),
        ("pos_lstm", "shard=2/2", "shard must be i/n"),
        ("pos_lstm", "plugins=absent", "cannot import absent"),
        ("pos_lstm", "grid.seed=[]", "one or more values"),
        ("pos_lstm", "grid.workers=[1,2]", "cannot vary"),
        ("pos_lstm", "grid.trainer.lr=[0.1,-1]", "trainer.lr must be at least"),
        ("tree_lstm", "controls=[word_type]", "task=distance has no 'word_type'"),
        ("tree_lstm", "scores=[variational]", "task=distance has no 'variational'"),
        ("length_bert", "backbone.layer=3", "no effect unless data.level=word"),
        ("length_bert", "data.run_folds=11", "data.folds is 10"),
        ("absent.yaml", "", "absent.yaml is not a file.*pos_lstm"),
    ],
)
def test_a_mistake_is_refused_by_name(config, overrides, cause):
    with pytest.raises(UserError, match=cause):
        load_experiment(config, overrides.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("task: upos\ndata:\n\tname: x\n", "own.yaml, line 3: not valid YAML"),
        ("seed: 1\nseed: 2\n", "line 2: seed repeats"),
        ("- a\n", "key: value"),
        ("a: " + "[" * 5000 + "]" * 5000, "over the limit"),
        ("a: &a [*a]", "over the limit"),
        ("task: upos\n", "backbone.name is missing"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        load_config(written(tmp_path, text))


def test_a_grid_takes_any_key_and_whole_backbones_and_an_override_pins_an_axis(tmp_path):
    path = written(
        tmp_path,
        """
        data: {name: sample}
        probe: {rank: 8}
        grid:
          task: [upos, distance]
          trainer: {lr: [0.1, 0.01]}
          backbone: [{kind: lstm, name: demo}, {name: gpt2, pooling: last, layer: 3}]
        """,
    )
    configs = load_experiment(path).configs
    assert len({(c.task, c.trainer.lr, c.backbone.name) for c in configs}) == len(configs) == 8
    assert {(c.task, c.probe.rank) for c in configs} == {("upos", 64), ("distance", 8)}
    pinned = load_experiment(path, ["task=depth", "backbone.layer=1"]).configs
    assert [(c.task, c.backbone.layer) for c in pinned] == [("depth", 1)] * 4
    assert load_config("sweep_layers", ["grid=null"]).seed == 0


def test_help_and_a_misspelt_key_need_no_torch():
    script = (
        "import sys; from lightprobe.cli import main;"
        "print(main(['train', '--config', 'pos_lstm', 'tsk=upos']), 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout == "2 False\n"


def test_the_reference_page_is_the_schemas():
    assert (REPOSITORY / "docs/config.md").read_text() == reference_page()
