"""Baselines that need the model but no probe: its answer when asked, and a text's likelihood."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from backbones.base import Backbone
from backbones.conversation import Conversation
from backbones.devices import choose_device
from backbones.editor import Editor
from backbones.generator import Generates
from backbones.scoring import Floats, Question, score_questions, token_losses
from backbones.text import ALL, Text, Tokens
from datamodules.splitting import MONITOR_SPLITS
from datamodules.tables.datamodule import TableDataModule
from datamodules.tables.loading import WHOLE, Table
from datamodules.tables.locating import Locator
from datamodules.tables.rows import Row
from datamodules.vectors.cache_entries import kept_answers
from lightprobe.config.schema import Config
from lightprobe.store.result import ASKED, LIKELIHOOD
from lightprobe.tasks.base import BaselineFit, RivalBaseline
from lightprobe.tasks.table_baselines import OneScore
from lightprobe_core.errors import UserError
from lightprobe_core.storage import value_digest

ByPart = Mapping[str, Floats]
"""[rows, ...] for each of `Table.parts`."""


@dataclass
class Respondent:
    """A model that is asked about the rows of a table."""

    config: Config
    table: Table
    backbone: Backbone

    def baselines(self) -> list[RivalBaseline[TableDataModule]]:
        is_causal = self.editor.mask_id is None
        return [Asked(self), Likelihood(self)] if is_causal else [Asked(self)]

    @cached_property
    def editor(self) -> Editor:
        """On the CPU, for tokenising. A study may be planned on a host that has no GPU."""
        try:
            return self.backbone.editor(torch.device("cpu"))
        except UserError:
            raise UserError(
                f"ask.prompt: {self.backbone.name} predicts no text, so it cannot answer. Use a "
                "causal or masked Hugging Face model, or an LSTM."
            ) from None

    def check(self, classes: Sequence[str]) -> None:
        """Refuse what cannot be asked. It loads no weights."""
        if not classes:
            raise UserError("ask.prompt needs classes, and the labels are quantities.")
        if set(self.config.ask.answers) != set(classes):
            raise UserError(
                f"ask.answers is for the classes {list(self.config.ask.answers)}, and the table's "
                f"are {list(classes)}."
            )
        [question] = self.questions([self.table.splits["train"][0].ask], classes)
        if len({*map(tuple, question.answers)}) < len(classes):
            raise UserError(f"ask.answers: {self.backbone.name} reads two answers as the same.")

    def questions(self, prompts: Sequence[str], classes: Sequence[str]) -> list[Question]:
        """In a chat the answer opens the reply. Otherwise it follows the prompt, after a space."""
        answers = [self.config.ask.answers[name].strip() for name in classes]
        texts = [self._chat(prompt) if self._chats else _plain(prompt) for prompt in prompts]
        questions = []
        for prompt, text, context in zip(prompts, texts, self.editor.tokenize(texts), strict=True):
            gap = "" if self._chats else prompt[len(prompt.rstrip()) :] or " "
            try:
                ids = [self.editor.answer_ids(gap + answer, text) for answer in answers]
            except UserError:
                raise UserError(
                    f"ask.answers: {self.backbone.name} has no tokens for one of {answers}."
                ) from None
            questions.append(Question(context, ids))
        return questions

    def scores(self, score: Callable[[Sequence[Row]], Floats]) -> ByPart:
        """Of the rows that have a question, and NaN for the others, such as a background's."""
        found = {}
        for part, rows in self.table.parts.items():
            places = [place for place, row in enumerate(rows) if row.ask]
            if places and part not in MONITOR_SPLITS:
                scores = score([rows[place] for place in places])
                found[part] = np.full((len(rows), *scores.shape[1:]), np.nan)
                found[part][places] = scores
        return found

    def kept(self, baseline: str, inputs: object, run: Callable[[Editor], Floats]) -> Floats:
        """What `run` gives for these inputs. The cache keeps it for a study's other banks."""
        backbone, fingerprint = self.backbone, self.backbone.fingerprint
        # A model in memory is known by the part that reads text, and its head may have changed.
        if fingerprint.get("kind") == "hf in memory":
            return self._run(run)
        model = [type(backbone).__name__, backbone.built_from.code, fingerprint]
        key = value_digest([model, baseline, inputs])[:32]
        return kept_answers(key, backbone.name, baseline, lambda: self._run(run))

    def _run(self, run: Callable[[Editor], Floats]) -> Floats:
        return run(self.backbone.editor(choose_device(self.config.trainer.accelerator)))

    @cached_property
    def _chats(self) -> bool:
        if not isinstance(self.backbone, Generates) or self.editor.mask_id is not None:
            return False
        return self.backbone.generator(torch.device("cpu")).has_chat_template

    def _chat(self, prompt: str) -> Text:
        reader = self.backbone.token_reader
        assert reader is not None
        data = self.config.data
        turns = Conversation.of_turns(prompt).with_template_kwargs(data.template_kwargs)
        chat = reader.of_chat(turns.with_system(data.system) if data.system else turns, ALL, True)
        tokens = Tokens(tuple(chat.ids), ((0, len(chat.ids)),))
        return Text((chat.string,), chat.string, ((0, len(chat.string)),), tokens)


class Asked(RivalBaseline[TableDataModule]):
    """Each class's logit is the log-probability of its answer. Nothing is fitted."""

    name = ASKED

    def __init__(self, model: Respondent) -> None:
        self.model, self.classes = model, sorted(model.config.ask.answers)

    def fits(self, data: TableDataModule, penalties: Sequence[float] = ()) -> Iterator[BaselineFit]:
        order = [self.classes.index(name) for name in data.classes]
        log_p = _by_split(self._log_probabilities, data)
        logits = {
            split: torch.from_numpy(part[:, order]).nan_to_num() for split, part in log_p.items()
        }
        yield BaselineFit({split: part.log_softmax(-1).float() for split, part in logits.items()})

    @cached_property
    def _log_probabilities(self) -> ByPart:
        return self.model.scores(self._ask)

    def _ask(self, rows: Sequence[Row]) -> Floats:
        """[rows, classes]."""
        questions = self.model.questions([row.ask for row in rows], self.classes)
        ids = [[one.context.ids.tolist(), one.answers] for one in questions]
        return self.model.kept(ASKED, ids, lambda run: score_questions(run, questions, [])[0])


class Likelihood(OneScore):
    """The mean log-probability of the tokens of the text that the probe reads."""

    name = LIKELIHOOD

    def __init__(self, model: Respondent) -> None:
        self.model, self._by_part = model, dict[str, Floats]()

    def scores(self, data: TableDataModule) -> Mapping[str, np.ndarray]:
        if not self._by_part:
            locator = replace(data.locator)  # It counts what it reads.
            self._by_part |= self.model.scores(
                lambda rows: self._likelihoods([locator.read(row)[0] for row in rows])
            )
        return _by_split(self._by_part, data)

    def _likelihoods(self, texts: Sequence[Text]) -> Floats:
        def run(editor: Editor) -> Floats:
            losses = token_losses(editor, texts, [], seed=0)
            counts = np.bincount(losses.texts, minlength=len(texts))
            sums = np.bincount(losses.texts, losses.bits[0], minlength=len(texts))
            # Without a start token, a text of one token has no prediction.
            return -np.where(counts > 0, sums / counts.clip(1), losses.bits.mean())

        ids = [[*text.prefix, *text.ids.tolist()] for text in self.model.editor.tokenize(texts)]
        return self.model.kept(LIKELIHOOD, ids, run)


def _plain(prompt: str) -> Text:
    text = prompt.rstrip()
    return Locator().read(Row(text, (0, len(text)), "", "ask.prompt"))[0]


def _by_split(by_part: ByPart, data: TableDataModule) -> dict[str, Floats]:
    fold = data.table.fold
    return {
        split: by_part[WHOLE][fold[split]] if split in fold else by_part[split]
        for split in data.splits
        if split in fold or split in by_part
    }
