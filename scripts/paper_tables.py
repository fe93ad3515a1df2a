"""Fill the tables of docs/papers.md from the results stored in docs/papers/.

python scripts/paper_tables.py [RUNS]

With RUNS, a folder of finished studies, their scores are stored first.
"""

import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from lightprobe import load_study
from lightprobe.store.files import load_results
from lightprobe.views.report.dibs_paper import FAMILIES, agreement
from lightprobe.views.report.spelling_paper import SURFACE_COLUMNS
from lightprobe.views.text import with_deviation

PAGE = Path(__file__).parents[1] / "docs" / "papers.md"
STORE = PAGE.with_suffix("")
KEPT = (
    r"^(task|protocol|data\.(level|negatives)|backbone\.(kind|name|layer)|trainer\.lr|baseline\..*)$"
    r"|^(control\.random\.)?(accuracy(_forward|_backward)?|uuas.*|mse|f1_(weighted|positive|tuned)"
    r"|average_precision|dibs(_bits)?|online_bits|curve_sum)$"
)
CELL_KEYS = (
    *("task", "protocol", "backbone.name", "backbone.layer", "trainer.lr", "scores"),
    "data.negatives",
)
TIMED = "dibs_costs_cpu"
HEADLINES = {"upos": "accuracy", "distance": "uuas_per_sentence"}
BASELINES = {
    "accuracy": "most_frequent_tag",
    "uuas_per_sentence": "chain_per_sentence",
    "Length MSE": "mean",
    "Length F1": "constant",
    "Substring F1": "always_no",
    "Positive F1": "always_yes",
    "Forward": "majority_forward",
    "Backward": "majority_backward",
}
IN_THE_PAPER = {
    "word2vec.bin": "Word2Vec",
    "fasttext.bin": "FastText",
    "glove.txt.gz": "GloVe",
    "bert-base-uncased": "BERT-base-uncased",
    "bert-base-cased": "BERT-base-cased",
    "t5-small": "T5-base",
    "SmolLM2-135M-Instruct": "LLaMA2-7B-chat",
    "canine-c": "CANINE",
    "bert-base-multilingual-cased": "rinna-medium",
}

Rows = Iterator[dict[str, Any]]


def store(runs: Path) -> None:
    for folder in sorted(runs.glob("*_cpu")):
        study = load_study(folder)
        frame = study.filter(regex=KEPT).dropna(axis=1, how="all")
        if folder.name == TIMED:
            seconds = [
                load_results(Path(folder))["provenance"]["seconds"] for folder in study["folder"]
            ]
            frame = frame.assign(scores=study["scores"].replace("", "none"), seconds=seconds)
        frame["backbone.name"] = [Path(name).name for name in frame["backbone.name"]]
        path = STORE / f"{folder.name}.csv"
        if path.exists():  # A study may be run a model or a task at a time.
            earlier = pd.read_csv(path)
            keys = [key for key in CELL_KEYS if key in earlier and key in frame]
            frame = pd.concat([earlier, frame]).drop_duplicates(keys, keep="last")
        frame.to_csv(path, index=False, float_format="%.6g")
        if "epochs" in study["scores"].iloc[0]:
            by_epoch = pd.concat(map(course, study["folder"]))
            by_epoch.to_csv(path.with_stem(f"{path.stem}_epochs"), index=False, float_format="%.6g")


def course(folder: str) -> pd.DataFrame:
    results = load_results(folder)
    training, tests = (pd.DataFrame(results["curves"][name]) for name in ("training", "epochs"))
    return training.merge(tests).assign(negatives=results["config"]["data"]["negatives"])


def stored(name: str) -> pd.DataFrame:
    """A row for each probe: random twins get rows of their own."""
    frame = pd.read_csv(STORE / f"{name}.csv").assign(random=False)
    twins = frame.filter(like="control.random.").rename(
        columns=lambda column: column.rpartition(".")[2]
    )
    return pd.concat([frame, frame.assign(**twins, random=True)]) if len(twins.columns) else frame


def published(name: str, keys: list[str]) -> pd.DataFrame:
    return pd.read_csv(STORE / f"published_{name}.csv", dtype=str).set_index(keys)


def spread(scores: pd.Series, digits: int) -> str:
    return with_deviation(scores.mean(), scores.std(), digits)


def dibs_families() -> Rows:
    paper, probes = published("dibs", ["task", "family"]), stored("dibs_cpu")
    probes["family"] = probes["backbone.kind"].map(FAMILIES)
    probes["family"] += probes["random"].map({True: ", random", False: ""})
    for (task, family), theirs in paper.iterrows():
        of_family, score = (
            probes[probes["task"].eq(task) & probes["family"].eq(family)],
            HEADLINES[task],
        )
        yield {
            "Task": task,
            "Family": family,
            "Score": f"{spread(of_family[score], 3)} ({theirs['score']})",
            "Trivial": f"{of_family[f'baseline.{BASELINES[score]}'].mean():.3f}",
        } | {
            title: f"{spread(of_family[key], 1)} ({theirs[key]})"
            for title, key in (("MDL curve sum", "curve_sum"), ("DIBS", "dibs"))
        }


def dibs_models() -> Rows:
    for model, of_model in stored("dibs_cpu").groupby("backbone.name"):
        tags, trees = (
            of_model[of_model["task"] == task].sort_values("random") for task in HEADLINES
        )
        columns = {
            "Accuracy": tags["accuracy"].map("{:.3f}".format),
            "Online kbits": (tags["online_bits"] / 1000).map("{:.0f}".format),
            "DIBS": tags["dibs"].map("{:.1f}".format),
            "`uuas`": trees["uuas"].map("{:.3f}".format),
            "Tree kbits": (trees["online_bits"] / 1000).map("{:.0f}".format),
            "Tree DIBS": trees["dibs"].map("{:.1f}".format),
        }
        yield {"Model": model} | {title: " / ".join(pair) for title, pair in columns.items()}


def correlation(probes: pd.DataFrame, score: str = "dibs") -> str:
    found = agreement(probes, score)
    return f"{found.rho:.2f} ({found.low:.2f} to {found.high:.2f})" if found else ""


def dibs_agreement() -> Rows:
    for _, group in stored("dibs_agreement_cpu").groupby(["task", "protocol"]):
        task, trained, twins = (
            group["task"].iloc[0],
            group[~group["random"]],
            group[group["random"]],
        )
        for score in ["dibs", "dibs_bits"] if task == "distance" else ["dibs"]:
            yield {
                "Task": task,
                "Protocol": group["protocol"].iloc[0],
                "Score": f"`{score}`",
                f"All {len(group)} probes": correlation(group, score),
                f"The {len(trained)} pretrained": correlation(trained, score),
                "Ahead of their twins": "{} ({})".format(
                    *((trained[key] < twins[key]).sum() for key in (score, "online_bits"))
                ),
            }


def dibs_rates() -> Rows:
    probes = stored("dibs_rates_cpu")
    for rate, of_rate in [*probes.groupby("trainer.lr"), ("pooled", probes)]:
        yield {
            "Rate": rate,
            "Accuracy": f"{of_rate['accuracy'].mean():.3f}",
            "DIBS": f"{of_rate['dibs'].mean():.1f}",
            "Online kbits": f"{of_rate['online_bits'].mean() / 1000:.1f}",
            "Rank correlation": correlation(of_rate),
        }


def dibs_costs() -> Rows:
    seconds = stored(TIMED).set_index("scores")["seconds"].sort_values()
    for scores, took in seconds.items():
        ratio = took / seconds["none"]
        yield {"Score": scores, "Seconds": f"{took:.0f}", "Against a plain fit": f"{ratio:.1f}x"}


def spelling(*studies: str) -> Rows:
    """A row for each model, with the paper's in brackets, and the range of the trivial guesses."""
    paper = published("spelling", ["level", "model"])
    frame = pd.concat(map(stored, studies)).drop_duplicates(["task", "backbone.name"], keep="last")
    guesses: dict[str, list[float]] = {title: [] for title in SURFACE_COLUMNS}
    for model in (name for name in IN_THE_PAPER if name in set(frame["backbone.name"])):
        of_model, their_name = frame[frame["backbone.name"] == model], IN_THE_PAPER[model]
        theirs = paper.loc[of_model["data.level"].iloc[0], their_name]
        is_the_same = model.lower().startswith(their_name.lower())
        row = {"Model": model if is_the_same else f"{model} ({their_name})"}
        for title, (task, metric) in SURFACE_COLUMNS.items():
            ours, scale = of_model.set_index("task").loc[task], 1 if metric == "mse" else 100
            row[title] = f"{ours[metric] * scale:.2f}"
            if title in theirs:
                row[title] += f" ({theirs[title]})"
            guesses[title].append(ours[f"baseline.{BASELINES[title]}"] * scale)
        yield row
    yield {"Model": "Trivial guess"} | {
        title: " to ".join(dict.fromkeys(f"{end(scores):.2f}" for end in (min, max)))
        for title, scores in guesses.items()
    }


def prompts() -> Rows:
    paper = published("spelling", ["level", "model"]).loc["word", "Prompt F1"]
    for row in stored("spelling_prompts_cpu").to_dict("records"):
        theirs = IN_THE_PAPER[row["backbone.name"]]
        yield {
            "Model": row["backbone.name"],
            "Weighted F1": f"{row['f1_weighted'] * 100:.2f}",
            "Constant guess": f"{row['baseline.constant'] * 100:.2f}",
            "Paper": f"{paper[theirs]} ({theirs})",
        }


TABLES: dict[str, Callable[..., Rows]] = {
    make.__name__: make
    for make in (
        dibs_families,
        dibs_models,
        dibs_agreement,
        dibs_rates,
        dibs_costs,
        spelling,
        prompts,
    )
}


def filled(page: str) -> str:
    """Each `<!-- NAME ARGUMENT... -->` gets its table right below it."""

    def table(match: re.Match[str]) -> str:
        name, *arguments = match[1].split()
        rows = list(TABLES[name](*arguments))
        lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
        body = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
        return f"<!-- {match[1]} -->\n{body}"

    return re.sub(r"<!-- (.*) -->\n(\|.*\n)*", table, page)


if __name__ == "__main__":
    if sys.argv[1:]:
        store(Path(sys.argv[1]))
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
