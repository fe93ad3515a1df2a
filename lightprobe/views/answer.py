"""The answer, in a few plain sentences. The terminal, the notebook and the report open with it.

It says whether the label is there, what else would explain it, where it is, and whether it is used.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from statistics import fmean

from datamodules.formats.class_files import name_of_files
from datamodules.splitting import TRANSFER
from lightprobe.metrics import rounded, written
from lightprobe.store.choice import Choice, sign_of, tied_places, transfers_of
from lightprobe.store.comparison import describe_models
from lightprobe.store.definitions import Definitions
from lightprobe.store.result import (
    ASKED,
    COLUMN,
    LIKELIHOOD,
    TEXT_ONLY,
    Result,
    Scores,
    describe_place,
    file_name,
)
from lightprobe.store.study import ChosenRow, Study, label_name
from lightprobe.views.text import (
    hardest_source,
    interventions_in,
    joined,
    listed,
    rounded_interval,
    with_interval,
)
from lightprobe.views.warnings.judging import warnings_by_kind

MAX_MODELS = 3
MAX_TRANSFERS = 4
PLACE_KEYS = ("backbone.site=", "backbone.head=")
RIVALS = {
    TEXT_ONLY: "words and characters alone",
    ASKED: "asking the model",
    LIKELIHOOD: "the model's likelihood of the text",
    "random": "the model's random twin",
    "random_above_embeddings": "random weights above the embeddings",
    "shuffle": "shuffled labels",
    "word_type": "arbitrary labels for word types",
}
VERDICTS = {
    "used": "{} shows that the model uses it there.",
    "not used": "{} finds no use of it there.",
    "reversed": "{} moves the model's answer the wrong way.",
}


def answer_of_run(result: Result) -> str:
    sentences = [
        _is_it_there([result], _model_name(result), _at(result)),
        *_what_else([result]),
        *_as_monitor([result]),
        *_elsewhere([result]),
        *_is_it_used([result]),
    ]
    return " ".join(sentences)


def answers(study: Study) -> dict[str, list[str]]:
    """By a title for each question: a paragraph for each of its best models, then how they rank."""
    found = {}
    for best in study.best_of_questions:
        rows = study.leading[study.leading["question"] == best.question]
        sign = sign_of(study.cells[best.cell])
        models = sorted(rows.itertuples(), key=lambda row: -sign * row.score)
        paragraphs = [" ".join(_of_model(study, row)) for row in models[:MAX_MODELS]]
        choices = {row.label: study.choices[row.question, row.model] for row in rows.itertuples()}
        if ranking := " ".join(describe_models(choices)):
            paragraphs.append(ranking)
        if not any(interventions_in(study.cells[row.cell]) for row in models):
            who = "the models use" if len(models) > 1 else "the model uses"
            paragraphs[-1] += f" Whether {who} it was not measured."
        data = _data_name(study.cells[best.cell])
        title = joined(best.question, "" if data in best.question else data)
        found[title if title not in found else best.question] = paragraphs
    return found


def reported_warnings(study: Study, choices: Iterable[Choice]) -> list[str]:
    """Each kind that a chosen cell has, once. Other layers' are in the table of cells."""
    cells = [cell.results for choice in choices for cell in choice.reported]
    names = study.places["model"].set_axis(study.frame["cell"]).to_dict()
    if study.places["question"].nunique() > 1:
        questions = zip(study.frame["cell"], study.places["question"], strict=True)
        names = {cell: joined(question, names[cell]) for cell, question in questions}
    lines = []
    for messages in warnings_by_kind(cells).values():
        message = next(iter(messages.values()))
        first, *others = (names[cells[index].id] for index in messages)
        if len({first, *others}) == len(messages) == 2:
            first += f", and likewise for {others[0]}"
        elif others:
            first += f", and {len(others):,} more of the {len(cells):,} reported probes"
        lines.append(f"For {first}: {message}" if len(cells) > 1 else message)
    return lines


def place_and_setting(result: Result, setting: str) -> str:
    """Such as "layer 3, head 2, probe.kind=mlp"."""
    others = [part for part in setting.split(", ") if not part.startswith(PLACE_KEYS)]
    return joined(describe_place(result), *others)


def _of_model(study: Study, row: ChosenRow) -> Iterator[str]:
    choice = study.choices[row.question, row.model]
    seeds = [cell.results for cell in choice.reported]
    of_model = study.means.query("question == @row.question and model == @row.model")
    has_choice = (of_model["init"] == row.init).sum() > 1
    yield _is_it_there(seeds, row.label, "" if has_choice else _at(seeds[0]))
    yield from _what_else(seeds)
    twins = study.chosen.query("question == @row.question and model == @row.model")
    for twin in twins[(twins["init"] != row.init) & (twins["control"] == "")].itertuples():
        yield f"Its {twin.init} twin gets {with_interval(twin.score, twin.low, twin.high)}."
    if has_choice:
        yield _where(choice, place_and_setting(seeds[0], row.setting))
    yield from _as_monitor(seeds)
    yield from _elsewhere(seeds, choice)
    if interventions_in(*seeds):
        yield from _is_it_used(seeds)


def _is_it_there(seeds: Sequence[Result], model: str, place: str) -> str:
    """Like what follows, it takes one cell's results for each seed."""
    first, name = seeds[0], seeds[0].headline
    value, low, high = _mean_score(seeds, name)
    score = f"{written(name)} {rounded(value, low, high)}"
    if low < high:
        score += f" (95% interval {rounded_interval(low, high)})"
    if len(seeds) > 1:
        score += f" over {len(seeds)} seeds"
    metric = Definitions.stored_in(first).metric(name)
    guesses = [guess for seed in seeds if (guess := seed.best_baseline(metric))]
    label = label_name(first)
    label = "The label" if label == "label" else f'"{label}"'
    if len(guesses) < len(seeds):
        return f"{model}{place} gets {score}."
    clear = sum(
        all(metric.sign * (end - guess) > 0 for end in seed.interval(name))
        for seed, (_, guess) in zip(seeds, guesses, strict=True)
    )
    if name == "auroc" and high < 0.5:
        finding = f"{label} is ranked the wrong way round by the probe of {model}{place}"
    elif clear == len(seeds):
        finding = f"{label} can be read from {model}{place}"
    elif clear:
        finding = f"{label} is clearly read from {model}{place} with only {clear} of the seeds"
    else:
        finding = f"{label} was not clearly found in {model}{place}"
    trivial = rounded(fmean(guess for _, guess in guesses), low, high)
    return f"{finding}: {score}, where the {guesses[0][0]} baseline gets {trivial}."


def _what_else(seeds: Sequence[Result]) -> Iterator[str]:
    name, sign = seeds[0].headline, sign_of(seeds[0])
    _, low, high = _mean_score(seeds, name)
    beaten, unbeaten, unpaired = [], [], []
    for key in seeds[0].rivals:
        rivals = [seed.rivals[key] for seed in seeds if key in seed.rivals]
        if not all(name in rival.metrics for rival in rivals):
            continue
        words = RIVALS.get(key) or key.replace(COLUMN, "the column ", 1)
        text = f"{words} ({rounded(fmean(rival.metrics[name] for rival in rivals), low, high)})"
        leads = [end for rival in rivals if rival.difference for end in rival.difference.interval]
        if not leads:
            unpaired.append(text)
        elif all(sign * end > 0 for end in leads):
            beaten.append(text)
        else:
            unbeaten.append(text)
    if beaten:
        yield f"That clearly beats {listed(beaten)}."
    if unbeaten:
        yield f"It does not clearly beat {listed(unbeaten, 'or')}."
    if unpaired:
        yield f"Beside it stand {listed(unpaired)}."
    if not seeds[0].rivals:
        yield "This probe has no control to rule out other explanations."


def _where(choice: Choice, place: str) -> str:
    text = f"The choice fell on {place}"
    saved = choice.saved[0].results
    tied = tied_places(choice)
    if len(choice.tied) > 1 and tied[:1].isdecimal() and not tied.isdecimal():
        text += f", and layers {tied} are tied"
    elif len(choice.tied) > 1:
        text += f", one of {len(choice.tied):,} that are tied"
    ends = saved.interval(saved.headline)
    if choice.is_led_by_nested:
        alone = rounded(fmean(cell.score() for cell in choice.saved), *ends)
        text += f". The chosen one scores {alone}. Being chosen can flatter it, so the first score "
        text += "has each fold choose without its test rows"
    elif choice.nested:
        nested = rounded(fmean(cell.score() for cell in choice.nested), *ends)
        text += f". Test rows had a say in that; if each fold chooses without them, it is {nested}"
    return f"{text}."


def _as_monitor(seeds: Sequence[Result]) -> Iterator[str]:
    first, names = seeds[0], ("recall_at_fpr", "false_positive_rate")
    if first.config.data.require_positive_class and all(
        name in seed.metrics for seed in seeds for name in names
    ):
        recall, alarms = (with_interval(*_mean_score(seeds, name)) for name in names)
        yield (
            f'At its threshold, the recall of "{first.classes[1]}" is {recall}, and the rate of '
            f"false alarms is {alarms}."
        )


def _elsewhere(seeds: Sequence[Result], choice: Choice | None = None) -> Iterator[str]:
    """On held-out sources, and on other files."""
    first, name = seeds[0], seeds[0].headline
    if hardest := hardest_source(first):
        seed = " with the first seed" if len(seeds) > 1 else ""
        yield f"The hardest held-out source{seed} is {hardest}."
    tests = [
        test
        for test in first.other_tests
        if test.startswith(TRANSFER) and not first.is_training_file(test)
        if all(
            test in seed.other_tests and name in seed.other_tests[test].metrics for seed in seeds
        )
    ]
    scores = {test: _mean_score([seed.other_tests[test] for seed in seeds], name) for test in tests}
    if len(tests) > MAX_TRANSFERS:
        yield f"These are the hardest of {len(tests)} other files."
        tests = sorted(tests, key=lambda test: sign_of(first) * scores[test][0])[:MAX_TRANSFERS]
    names = [*map(file_name, scores)]
    for test in tests:
        value, low, high = scores[test]
        file = file_name(test) if names.count(file_name(test)) == 1 else test.removeprefix(TRANSFER)
        text = f"On {file} it gets {with_interval(value, low, high)}"
        if name == "auroc" and high < 0.5:
            text += ", which is reversed"
        if choice and len(choice.tied) > 1 and test in transfers_of(choice):
            least, most = (rounded(end, low, high) for end in choice.range_on(test))
            text += f", and those that are tied get {least} to {most}"
        yield f"{text}."


def _is_it_used(seeds: Sequence[Result]) -> Iterator[str]:
    if not (interventions := interventions_in(*seeds)):
        yield "Whether the model uses it was not measured."
    for name, intervention in interventions.items():
        verdicts = {
            seed.interventions[name].verdict for seed in seeds if name in seed.interventions
        }
        agreed = verdicts.pop() if len(verdicts) == 1 else ""
        sentence = VERDICTS.get(agreed, "{} leaves it unclear whether the model uses it there.")
        yield sentence.format(intervention.doing.capitalize())


def _mean_score(seeds: Sequence[Scores], name: str) -> tuple[float, float, float]:
    """With the ends of its interval."""
    scores = [(seed.metrics[name], *seed.interval(name)) for seed in seeds]
    value, low, high = map(fmean, zip(*scores, strict=True))
    return value, low, high


def _at(result: Result) -> str:
    return "" if result.provenance.layer is None else f" at {describe_place(result)}"


def _model_name(result: Result) -> str:
    backbone = result.config.backbone
    name = PurePath(str(backbone.name)).name
    return name if backbone.init == "pretrained" else f"{name} ({backbone.init})"


def _data_name(result: Result) -> str:
    data = result.config.data
    return PurePath(name_of_files(data.train)).name if data.train else data.name or ""
