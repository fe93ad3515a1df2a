"""Labelled texts in a table: classes or numbers, of whole texts or of marked parts of them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from torch import Tensor

from backbones.ranges import sizes_of
from backbones.text import ALL
from datamodules.formats.class_files import name_of_files
from datamodules.formats.table_files import check_encoding, digest_of, origin_of
from datamodules.splitting import SPLITS, TRANSFER, UNSEEN
from datamodules.tables.background import with_background
from datamodules.tables.datamodule import ItemDataModule, TableDataModule, TableOptions, table_folds
from datamodules.tables.loading import load_table
from datamodules.tables.locating import Locator
from datamodules.tables.neighbours import near_duplicates
from datamodules.tables.rows import Row, is_quantity, plain_text
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.schema import DEFAULTS, MIX, Config
from lightprobe.inference.from_config import (
    has_positive,
    negative_class,
    put_positive_second,
    row_options,
)
from lightprobe.outcome import Leak, Outcome, Record, rounded, token_record
from lightprobe.store.result import PROMPTS
from lightprobe.tasks.base import Predictions, Preview, RivalBaseline, Tables, TrainedTask
from lightprobe.tasks.model_baselines import Respondent
from lightprobe.tasks.monitoring import monitor_outcomes
from lightprobe.tasks.table_baselines import Column, TextOnly
from lightprobe.tasks.targets import Classes, Quantities, Tags, Target
from lightprobe_core.errors import UserError
from probes import ClassifierProbe, ProbeBank
from probes.modules.bank import TOKEN_KEYS
from probes.networks.layers import token_scores

Items = TypeVar("Items", bound=ItemDataModule)


class LabelTask(TrainedTask[Items]):
    """Labels with one vector each, whether the vectors come from a table or as tensors."""

    probe_target: Target[Items] = Classes()
    scores_words = False

    def use_numbers(self, several: bool = False) -> None:
        # Squared errors in different units have no meaningful mean.
        self.probe_target = Quantities("r2" if several else "mse", scaled=True)
        for name, score in registry.scores_of(self.config.scores).items():
            if score.needs_classes:
                raise UserError(f"scores: {name} needs classes, and the labels are numbers.")


class TableTask(LabelTask[TableDataModule]):
    def __init__(self, config: Config, tables: Tables | None = None) -> None:
        super().__init__(config)
        data, tables = config.data, tables or {}
        transfer = [tables.get(TRANSFER + name_of_files(files), files) for files in data.transfer]
        self.table = load_table(
            tables.get("train", data.train),
            tables.get("dev", data.dev),
            tables.get("test", data.test),
            transfer=transfer,
            text_column=data.text_column,
            label_column=data.label_column,
            span_column=data.span_column,
            minimal_pair=data.minimal_pair,
            prompt=data.prompt,
            group_column=data.group_column,
            split_column=data.split_column,
            source_column=data.source_column,
            baseline_column=data.baseline_column,
            ask=config.ask.prompt,
            folds=data.folds if data.cross_validate else None,
            folds_if_small=data.cross_validate == "auto",
            sound=config.protocol == "sound",
            label_type=data.label_type,
            limit=data.limit,
            seed=data.seed,
            encoding=data.encoding,
        )
        needs_one_label = {"data.background": data.background, "ask.prompt": config.ask.prompt}
        for name, value in needs_one_label.items():
            if value and len(self.table.subtasks) > 1:
                raise UserError(f"{name} needs one label, and data.label_column names several.")
        if data.background:
            labels = {row.label for row in self.table.rows or self.table.splits["train"]}
            self.table = with_background(
                self.table,
                data.background,
                negative_class(config, sorted(name for name in labels if isinstance(name, str))),
                text_column=data.text_column,
                label_column=data.label_column,
                prompt=data.prompt,
                role=None if data.tokens == ALL else data.tokens,
                chat=row_options(config)["chat"],
                buries_training=registry.probe_entry(config.probe.kind).pools_tokens,
                seed=data.seed,
                encoding=data.encoding,
            )
        self.files, self.notes = self.table.files, self.table.notes
        if prompts := config.steer.prompts:  # Another file makes another cell.
            self.files = {**self.files, PROMPTS + prompts: digest_of(origin_of(prompts))}
        given = [tables.get(split, getattr(data, split)) for split in SPLITS]
        given += [*transfer, data.background, config.steer.prompts]
        check_encoding([part for part in given if part is not None], data.encoding)
        self.has_folds = self.pools_folds = bool(self.table.folds)
        self.refits = self.has_folds and config.protocol == "sound"
        if data.folds != DEFAULTS["data.folds"] and data.cross_validate and not self.has_folds:
            raise UserError(
                "data.folds has no effect, since a table that is large or has a test of its own is "
                "not cross-validated unasked. Remove it, or set data.cross_validate=true."
            )
        self.self_transfers = self.table.self_transfers
        if data.source_column:
            self.held_out_sources = [
                *dict.fromkeys(row.source for row in self.table.rows if row.source)
            ]
            pools_tokens = registry.probe_entry(config.probe.kind).pools_tokens
            if pools_tokens or config.backbone.layer == MIX:
                self.notes.append("With this probe, a fold chooses its layer inside its sources.")
        self._baselines: list[RivalBaseline[TableDataModule]] = []
        if config.text_only:
            self._baselines.append(TextOnly())
        self._baselines += map(Column, dict.fromkeys(data.baseline_column))
        self._of_models: dict[int, list[RivalBaseline[TableDataModule]]] = {}
        first = next((row for row in self.table.splits["train"] if row.marked != row.text), None)
        if first is not None:
            self.marks_spans = True
            self.probe_target = Tags()
            self.notes.append(
                f"Each label is about a marked part of its text, such as {first.marked[:60]!r} at "
                f"{first.where}."
            )
        else:
            self.notes.append("Each label is about a whole text. data.span_column marks a part.")
            # A token that covers two words is pooled with the rest of its text either way.
            self.expected_counts = ("shared_subword_words",)
        if is_quantity(self.table.splits["train"][0].label):
            self.use_numbers(several=len(self.table.subtasks) > 1)

    def folds(
        self, sources: Sequence[Source], controls: Sequence[str]
    ) -> Iterator[TableDataModule]:
        if self.config.data.tokens == ALL and not sources[0].backbone.token_reader:
            raise UserError("data.tokens has no effect on a model that reads words. Remove it.")
        for data in table_folds(self.table, sources, **self._options(controls)):
            self.notes += [note for note in data.locator.notes() if note not in self.notes]
            self._note_template(data.locator)
            self.reads_chats |= data.locator.chats == sum(map(len, self.table.parts.values()))
            put_positive_second(self.config, data)
            if self.config.ask.prompt is not None and not data.table.fold_number:
                Respondent(self.config, self.table, sources[0].backbone).check(data.classes)
            yield data

    def _note_template(self, locator: Locator) -> None:
        """Only the first fold's locator has read any text."""
        if locator.chats and locator.backbone and (reader := locator.backbone.token_reader):
            self.chat_template = reader.pinned_template(locator.template_kwargs)
        if self.config.backbone.chat_template and not (
            self.chat_template or self.config.ask.prompt
        ):
            raise UserError(
                "backbone.chat_template has no effect on plain texts. data.chat=true makes each "
                "the user's turn."
            )

    def final_fold(self, first: TableDataModule, holds_out_dev: bool) -> TableDataModule:
        table, options = self.table.final_fold(holds_out_dev), self._options(first.controls)
        data = TableDataModule(table, first.sources, pooler=first.pooler, **options)
        put_positive_second(self.config, data)
        return data

    def _options(self, controls: Sequence[str]) -> TableOptions:
        return TableOptions(
            max_unknown=self.config.data.max_unknown,
            whole_groups=self.config.protocol == "sound",
            keeps_words=any(
                score.needs_words for score in registry.scores_of(self.config.scores).values()
            ),
            **row_options(self.config),
            **self.data_options(controls),
        )

    def preview(self, sources: Sequence[Source]) -> Preview:
        data = next(self.folds(sources, ()))
        part = next(iter(data.located))  # The training rows, or all under cross-validation.
        located, names = data.located[part], [*map(self._shown_label, self.table.parts[part])]
        ends = np.cumsum([len(text.words) for text in located.texts])
        labels = np.full(ends[-1], "", object)
        for (start, stop), name in zip(located.words, names, strict=True):
            labels[start:stop] = name if self.marks_spans else "…"
            labels[start] = name
        if located.second_words is not None:
            for start, stop in located.second_words:
                labels[start:stop] = "(second)"
        by_text = (part.tolist() for part in np.split(labels, ends[:-1]))
        return Preview(data.texts(), by_text, Counter(names if data.classes else ()), data.counts)

    def _shown_label(self, row: Row) -> str:
        """Of several columns of yes and no, those that say yes."""
        if not isinstance(row.label, tuple) or is_quantity(row.label):
            return str(row.label)
        by_column = zip(self.table.subtasks, row.label, strict=True)
        return "+".join(name for name, label in by_column if label == "1") or "(none)"

    def leaks(self, data: TableDataModule) -> dict[str, Leak]:
        train = data.table.splits["train"]
        known = set(map(plain_text, train))
        leaks = {}
        for split in data.tests:
            if split.startswith(UNSEEN):
                continue
            test = data.table.splits[split]
            copies = sum(plain_text(row) in known for row in test) / len(test)
            share, pair = near_duplicates(train, test)
            example = " and ".join(repr(row.text[:80]) for row in pair or ())
            leaks[split] = Leak(copies, share, example)
        return leaks

    def sources_of(self, data: TableDataModule, split: str) -> list[str]:
        return [row.source for row in data.table.splits[split]]

    def further_outcomes(
        self, bank: ProbeBank, data: TableDataModule, fold: int
    ) -> Sequence[Outcome]:
        is_monitor = self.config.data.background or self.config.data.require_positive_class
        if (
            is_monitor
            and isinstance(bank, ClassifierProbe)
            and has_positive(self.config, data.classes)
        ):
            return monitor_outcomes(bank, data, fold)
        return ()

    def rival_baselines(self, source: Source | None) -> list[RivalBaseline[TableDataModule]]:
        if source is None or self.config.ask.prompt is None:
            return self._baselines
        model = source.backbone.stored_with(source.layer)[0]  # One for all its heads.
        if id(model) not in self._of_models:
            self._of_models[id(model)] = Respondent(self.config, self.table, model).baselines()
        return [*self._baselines, *self._of_models[id(model)]]

    def records_of(
        self, data: TableDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        of_classes = _class_records if len(data.subtasks) == 1 else _yes_or_no_records
        answers = (of_classes if data.classes else _number_records)(data, split, predictions)
        by_token = _token_records(data, split, next(iter(predictions.values())))
        for row, answer in zip(data.table.splits[split], answers, strict=True):
            second: Record = {"second_span": row.second_span} if row.second_span else {}
            about: Record = {**dict(row.place), "text": row.text, "span": row.span, **second}
            yield about | answer | next(by_token, {})


def _class_records(data: TableDataModule, split: str, predictions: Predictions) -> Iterator[Record]:
    predicted = predictions[""]
    answers = data.names[split], predicted["label"].tolist(), rounded(predicted["probability"])
    for row, (gold, label, probability) in enumerate(zip(*answers, strict=True)):
        record: Record = {
            "gold": gold,
            "predicted": data.classes[label],
            "probability": probability,
        }
        if "probabilities" in predicted:
            by_class = rounded(predicted["probabilities"][row])
            record["probabilities"] = dict(zip(data.classes, by_class, strict=True))
        yield record


def _yes_or_no_records(
    data: TableDataModule, split: str, predictions: Predictions
) -> Iterator[Record]:
    """Each value is by column, and `probability_of_yes` is that of the class 1."""
    yes = data.classes.index("1")
    said = [column["label"].tolist() for column in predictions.values()]
    chances = [rounded(column["probabilities"][:, yes]) for column in predictions.values()]
    for row, gold in enumerate(data.names[split]):
        assert isinstance(gold, tuple)
        parts = {
            "gold": gold,
            "predicted": [data.classes[column[row]] for column in said],
            "probability_of_yes": [column[row] for column in chances],
        }
        yield {key: dict(zip(data.subtasks, part, strict=True)) for key, part in parts.items()}


def _number_records(
    data: TableDataModule, split: str, predictions: Predictions
) -> Iterator[Record]:
    values = zip(*(column["value"].tolist() for column in predictions.values()), strict=True)
    for gold, predicted in zip(data.names[split], values, strict=True):
        if isinstance(gold, tuple):
            yield {
                "gold": dict(zip(data.subtasks, gold, strict=True)),
                "predicted": dict(zip(data.subtasks, predicted, strict=True)),
            }
        else:
            yield {"gold": gold, "predicted": predicted[0]}


def _token_records(
    data: TableDataModule, split: str, predicted: Mapping[str, Tensor]
) -> Iterator[Record]:
    """For each row, what an attention probe made of its tokens."""
    if "token_weights" not in predicted:
        return
    part, words = data.words_of(split)
    texts, sizes = data.located[part].texts, sizes_of(words).tolist()
    firsts = np.cumsum([0, *(len(text.words) for text in texts)])
    weights, outputs = (predicted[key].split(sizes) for key in TOKEN_KEYS)
    for row, index in enumerate(np.searchsorted(firsts, words[:, 0], "right") - 1):
        chosen = int(predicted["label"][row]) if data.classes else 0
        spans = texts[index].spans[slice(*words[row] - firsts[index])]
        yield token_record(
            texts[index].string, spans, token_scores(outputs[row], chosen), weights[row]
        )
