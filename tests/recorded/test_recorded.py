"""Seeded results of every task, score and control, which only a correction of a method may change.

After such a correction, record the cases that it touches: python tests/recorded/test_recorded.py
"""

import json
import math
import os
import sys
import tempfile
from itertools import product
from pathlib import Path

import pytest

RECORDED = Path(__file__).with_name("results.json")
# Another processor rounds differently. That moves a loss a little, and can flip a close answer.
TOLERANCE = {"rel": 0.002, "abs": 0.005}

ANY_LOSS = "scores=[dibs,online,curve]"
CLASSES = "scores=[dibs,online,curve,variational,sdl,conditional] trainer.variational_epochs=2"
OF_TOKENS = CLASSES.replace(",conditional", "")
TWINS = "controls=[random,random_above_embeddings]"
ALL_CONTROLS = "controls=[word_type,shuffle,random,random_above_embeddings]"
SENTENCES = "data.limit=40 trainer.batch_size=16"
TABLE = "task=label data.transfer=[transfer.csv] data.train="
TOKENS = (
    "backbone.kind=spelling data.name=null data.limit=300 data.folds=3 data.run_folds=2 "
    "probe.hidden=16 trainer.precision=float32 controls=[shuffle,random]"
)
WORDS = "data.name=null data.words=words.txt"
TASKS = {
    "upos": f"{SENTENCES} {CLASSES} {ALL_CONTROLS} data.transfer=[numbered.conllu]",
    "xpos": f"task=xpos {SENTENCES} scores=[dibs] trainer.dibs_every_step=true probe.kind=mlp "
    "probe.hidden=16 probe.dropout=0.1 probe.weight_decay=0.001",
    "deprel": f"task=deprel {SENTENCES} {CLASSES} {ALL_CONTROLS}",
    "feature": f"task=feature data.feature=Number data.train=numbered.conllu {CLASSES}",
    "distance": f"task=distance {SENTENCES} {ANY_LOSS} {TWINS} probe.rank=8",
    "depth": f"task=depth {SENTENCES} {ANY_LOSS} {TWINS} probe.rank=8",
    "classes": f"{TABLE}classes.csv {CLASSES} {ALL_CONTROLS}",
    "spans": f"task=label data.train=spans.csv {ANY_LOSS} controls=[word_type] probe.bottleneck=2",
    "quantities": f"task=label data.train=quantities.csv {ANY_LOSS} {ALL_CONTROLS}",
    "length": f"task=length {TOKENS} {ANY_LOSS}",
    "substring": f"task=substring {TOKENS} {OF_TOKENS} backbone.name=runs "
    "data.max_train_pairs=300 data.max_test_pairs=2000",
    "character": f"task=character {TOKENS} {OF_TOKENS} data.positions=2",
    "presence": f"task=presence {TOKENS} {OF_TOKENS} data.letters=ab",
    "character_of_words": f"task=character {WORDS} data.level=word data.positions=1 data.folds=3 "
    "data.run_folds=1 probe.hidden=16 trainer.precision=float32 scores=[conditional]",
    "length_prompt": f"task=length_prompt {WORDS} data.limit=12",
}
# These read a tiny transformer, whose vectors are all different, so their rankings have no ties.
SUBJECTS = "task=label data.train=sample/subjects.csv headline=auto backbone.pooling=last"
CHATS = (
    "task=label data.train=sample/chats.jsonl data.text_column=messages headline=auto "
    "data.positive_class=urgent"
)
FEW_STEPS = "trainer.max_epochs=2 trainer.min_steps=5"
OF_TRANSFORMER = {
    "exact": f"{SUBJECTS} probe.solver=exact text_only=true scores=[online] controls=[shuffle]",
    "exact_folds": "task=label data.train=classes.csv data.transfer=[transfer.csv] "
    "probe.solver=exact data.cross_validate=true data.folds=3 text_only=true",
    "ridge": "task=label data.train=quantities.csv probe.solver=exact headline=auto",
    "steer": f"{SUBJECTS} data.group_column=noun probe.solver=means interventions=[steer] "
    "steer.answers={singular:is,plural:are} steer.strengths=[1,2]",
    "erase": "data.name=sample data.limit=30 probe.solver=exact interventions=[erase]",
    "tag": "task=tag data.train=entities.conll probe.solver=exact",
    "parse": f"task=parse data.name=sample data.limit=40 probe.rank=8 {FEW_STEPS}",
    "chats": f"{CHATS} data.tokens=user probe.solver=exact text_only=true",
    "attention": f"{CHATS} probe.kind=attention data.false_positive_rate=0.2 {FEW_STEPS}",
    "mix": f"data.name=sample data.limit=40 backbone.layer=mix data.standardise=true {FEW_STEPS}",
}
CASES = [
    f"{task}-{protocol}" for task, protocol in product(TASKS | OF_TRANSFORMER, ("sound", "paper"))
]


def write_inputs():
    from synthetic import SAMPLE

    stems = ["".join(letters) for letters in product("bcdfg", "aeiou", "lmn")]
    endings = list(product(stems, ("ted", "ing", "s")))
    # One label in seven is wrong, so that no score is perfect.
    rows = [f"{s}{end},{'s' if n % 7 == 0 else end}\n" for n, (s, end) in enumerate(endings)]
    spans = [f"{s}ted {s}ing {s}s,{s}{end},{end}\n" for s, end in endings]
    sizes = [f"{s}{end},{1000 + 3.5 * len(end) + n % 4}\n" for n, (s, end) in enumerate(endings)]
    lines = [line.split("\t") for line in (SAMPLE / "dev.conllu").read_text().splitlines()]
    for fields in lines:
        if len(fields) == 10 and fields[3] in ("NOUN", "VERB"):
            fields[5] = "Number=Plur" if fields[1].endswith("s") else "Number=Sing"
    entities = [
        f"{fields[1]} {'B-THING' if fields[3] == 'NOUN' else 'O'}\n" if len(fields) == 10 else "\n"
        for fields in lines
        if not fields[0].startswith("#")
    ]
    files = {
        "entities.conll": entities,
        "classes.csv": ["text,label\n", *rows],
        "transfer.csv": ["text,label\n", *(f"a {row}" for row in rows[:40])],
        "spans.csv": ["text,span,label\n", *spans],
        "quantities.csv": ["text,label\n", *sizes],
        "words.txt": [f"{s}{end}\n" for s, end in endings],
        "numbered.conllu": ["\t".join(fields) + "\n" for fields in lines],
    }
    for name, content in files.items():
        Path(name).write_text("".join(content))


def run(case, models):
    """In the working folder. `models` has the folders of the tiny transformers."""
    from synthetic import QUICK, SpellingOracle

    import lightprobe

    task, protocol = case.split("-")
    lightprobe.register_backbone("spelling", SpellingOracle)
    write_inputs()
    config = QUICK | {"trainer": {"max_epochs": 3, "lr": 0.02, "batch_size": 64}}
    if task == "length_prompt":
        config = {"backbone.name": models["gpt2"], "wandb.mode": "disabled"}
    elif task in OF_TRANSFORMER:
        config = {"backbone.name": models["chat"], "backbone.layer": 2, "scores": []}
        config["wandb.mode"] = "disabled"
    elif protocol == "sound":
        config["trainer"]["min_steps"] = 5  # Portions still repeat, in a tenth of the time.
    overrides = [*(TASKS | OF_TRANSFORMER)[task].split(), f"protocol={protocol}", f"output={case}"]
    lightprobe.run(config, [text.replace(":", ": ") for text in overrides])
    return json.loads(Path(case, "results.json").read_text())


def leaves(value, path):
    """The numbers in nested dicts and lists, by path."""
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, f"{path}/{name}")
    elif isinstance(value, int | float):
        yield path, value


def numbers_of(results):
    """By path, such as `controls/random/dibs`. A curve is stood for by its sum."""
    found = {f"counts/{name}": count for name, count in results["counts"].items()}
    parts = {"": results}
    for group in ("controls", "other_tests", "heads"):
        parts |= {f"{group}/{name}/": part for name, part in results[group].items()}
    for path, part in parts.items():
        found |= {f"{path}{name}": value for name, value in part["metrics"].items()}
    for group in ("baselines", "training", "text_only", "interventions"):
        numbers = leaves(results.get(group), group)
        found |= {name: value for name, value in numbers if "/units/" not in name}
    found |= {f"width/{name}": high - low for name, (low, high) in results["intervals"].items()}
    for name, points in results["curves"].items():
        found[f"curves/{name}"] = math.fsum(value for point in points for value in point.values())
    if results["config"]["backbone"]["kind"] == "hf":
        return found
    # Many of these rows have equal vectors, and rounding decides how their ties rank.
    return {name: value for name, value in found.items() if "auroc" not in name}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_recorded_numbers_are_unchanged(case, tmp_path, monkeypatch, tiny_models, chat_model):
    monkeypatch.chdir(tmp_path)
    recorded = json.loads(RECORDED.read_text())[case]
    found = numbers_of(run(case, {"gpt2": tiny_models["gpt2"], "chat": chat_model}))
    assert {name: found.get(name) for name in recorded} == pytest.approx(recorded, **TOLERANCE)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    import torch
    from chats import make_chat_model
    from tiny_models import TinyModels

    torch.set_num_threads(1)
    stored = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["LIGHTPROBE_CACHE"] = folder
        gpt2 = TinyModels(Path(folder))["gpt2"]
        models = {"gpt2": gpt2, "chat": make_chat_model(gpt2, Path(folder, "chat"))}
        for case in sys.argv[1:] or CASES:
            numbers = numbers_of(run(case, models))
            stored[case] = {name: float(f"{value:.6g}") for name, value in numbers.items()}
    lines = (f"{json.dumps(case)}: {json.dumps(numbers)}" for case, numbers in stored.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
