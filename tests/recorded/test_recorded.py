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
CASES = [f"{task}-{protocol}" for task, protocol in product(TASKS, ("sound", "paper"))]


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
    files = {
        "classes.csv": ["text,label\n", *rows],
        "transfer.csv": ["text,label\n", *(f"a {row}" for row in rows[:40])],
        "spans.csv": ["text,span,label\n", *spans],
        "quantities.csv": ["text,label\n", *sizes],
        "words.txt": [f"{s}{end}\n" for s, end in endings],
        "numbered.conllu": ["\t".join(fields) + "\n" for fields in lines],
    }
    for name, content in files.items():
        Path(name).write_text("".join(content))


def run(case, model):
    """In the working folder. `model` answers the prompts."""
    from synthetic import QUICK, SpellingOracle

    import lightprobe

    task, protocol = case.split("-")
    lightprobe.register_backbone("spelling", SpellingOracle)
    write_inputs()
    config = QUICK | {"trainer": {"max_epochs": 3, "lr": 0.02, "batch_size": 64}}
    if task == "length_prompt":
        config = {"backbone.name": str(model), "wandb.mode": "disabled"}
    elif protocol == "sound":
        config["trainer"]["min_steps"] = 5  # Portions still repeat, in a tenth of the time.
    own = [*TASKS[task].split(), f"protocol={protocol}", f"output={case}"]
    [results] = lightprobe.run(config, own).results
    return results


def numbers_of(results):
    """By path, such as `controls/random/dibs`. A curve is stood for by its sum."""
    found = {f"counts/{name}": count for name, count in results["counts"].items()}
    parts = {"": results}
    for group in ("controls", "other_tests", "heads"):
        parts |= {f"{group}/{name}/": own for name, own in results[group].items()}
    for path, own in parts.items():
        found |= {f"{path}{name}": x for name, x in own["metrics"].items()}
    found |= {f"baselines/{name}": x for name, x in results["baselines"].items()}
    found |= {f"training/{name}": x for name, x in results["training"].items()}
    found |= {f"width/{name}": high - low for name, (low, high) in results["intervals"].items()}
    for name, points in results["curves"].items():
        found[f"curves/{name}"] = math.fsum(x for point in points for x in point.values())
    # Many of these rows have equal vectors, and rounding decides how their ties rank.
    return {name: x for name, x in found.items() if "auroc" not in name}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_recorded_numbers_are_unchanged(case, tmp_path, monkeypatch, tiny_models):
    monkeypatch.chdir(tmp_path)
    recorded, found = json.loads(RECORDED.read_text())[case], run(case, tiny_models["gpt2"])
    found = {name: x for name, x in numbers_of(found).items() if name in recorded}
    assert found == pytest.approx(recorded, **TOLERANCE)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    import torch
    from tiny_models import TinyModels

    torch.set_num_threads(1)
    stored = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["LIGHTPROBE_CACHE"] = folder
        gpt2 = TinyModels(Path(folder))["gpt2"]
        for name in sys.argv[1:] or CASES:
            stored[name] = {k: float(f"{x:.6g}") for k, x in numbers_of(run(name, gpt2)).items()}
    lines = (f"{json.dumps(name)}: {json.dumps(own)}" for name, own in stored.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
