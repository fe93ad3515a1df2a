"""Zero-shot log-probabilities of the answers to a prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from backbones.batching import map_batches, pad_ids
from backbones.hf.architectures import Architecture
from backbones.hf.chat_template import ChatTemplate
from backbones.hf.tokenizer import Frame, PlainTokenizer
from backbones.ranges import common_length
from lightprobe.core.errors import UserError
from lightprobe.core.progress import progress_bars

SLOT = "{answer}"


@dataclass(frozen=True)
class Question:
    """The ids that lead up to a slot, and those of each answer in it."""

    context: list[int]
    answers: list[list[int]]


def split_at_slot(prompt: str) -> tuple[str, str]:
    """The text before the last slot and after it. An earlier one belongs to the user's word."""
    before, slot, after = prompt.rpartition(SLOT)
    if not slot:
        raise UserError(f"The prompt {prompt!r} has no {SLOT} to show where the answer goes.")
    return before, after


def plain_question(tokenizer: PlainTokenizer, before: str, answers: Sequence[str]) -> Question:
    """The answers as they continue the text `before`, with no special tokens."""
    return _divide(tokenizer.ids(_continuations(before, answers)))


def chat_question(tokenizer: PlainTokenizer, before: str, answers: Sequence[str]) -> Question:
    """The text `before` as the user's turn, and the answers as the start of the reply."""
    chat = tokenizer.tokenizer
    turns = [{"role": "user", "content": "{user}"}, {"role": "assistant", "content": SLOT}]
    rendered = ChatTemplate(chat).render(turns)
    opening, _, closing = rendered.rpartition(SLOT)[0].rpartition("{user}")
    message = before.strip()

    def with_specials(strings: list[str]) -> list[list[int]]:
        return chat(strings, add_special_tokens=False)["input_ids"]

    if not any(token.content in message for token in chat.added_tokens_decoder.values()):
        return _divide(with_specials(_continuations(opening + message + closing, answers)))
    # Only the template's special tokens are real, so the message is tokenised apart from it.
    start = with_specials([opening.rstrip(" ")])[0] + tokenizer.ids([message])[0]
    return _divide([start + ids for ids in with_specials(_continuations(closing, answers))])


def _continuations(before: str, answers: Sequence[str]) -> list[str]:
    """The context, then the context with each answer. The space between goes with the answer."""
    return [before.rstrip(" "), *(before + answer for answer in answers)]


def _divide(sequences: list[list[int]]) -> Question:
    """The first sequence is the context alone. Answers start where any of the others departs."""
    shared = common_length(min(sequences), max(sequences))
    answers = [ids[shared:] for ids in sequences[1:]]
    if not all(answers):
        raise UserError("An answer to the prompt is empty, or gives no token in this model.")
    return Question(sequences[0][:shared], answers)


PROMPTS_PER_PASS = 16

Branch = tuple[int, ...]
"""A sequence of ids, after which a model predicts the next."""


@dataclass
class AnswerScorer:
    """Scores answers with a model's language-model head, in the way that it was trained."""

    model: Any
    architecture: Architecture
    tokenizer: PlainTokenizer
    frame: Frame
    answers: Sequence[str]

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str]) -> Tensor:
        """[prompts, answers]: natural log-probabilities, in float32 on the CPU."""
        score = {
            "causal": self._score_causal,
            "masked": self._score_masked,
            "seq2seq": self._score_seq2seq,
        }[self.architecture.objective]
        halves = [split_at_slot(prompt) for prompt in prompts]
        rows: list[list[float]] = []

        def run(batch: list[int]) -> list[list[float]]:
            return list(score([halves[index] for index in batch]))

        with progress_bars() as bars:
            bar = bars.add_task("Scoring prompts", total=len(halves))
            # Each prompt counts as one, so the batches come back in order.
            for part in map_batches(run, [1] * len(halves), PROMPTS_PER_PASS, item="prompt"):
                rows += part
                bars.advance(bar, len(part))
        return torch.tensor(rows).view(len(prompts), len(self.answers))

    def _score_masked(self, halves: list[tuple[str, str]]) -> Iterator[list[float]]:
        """An answer of k tokens is the sum over k masks, all predicted at once."""
        mask_id = self._gap_id()
        questions, inputs = [], {}
        for index, (before, after) in enumerate(halves):
            questions.append(question := self._question(before))
            self._check(question.answers)
            rest = self.tokenizer.ids_after(after) + self.frame.suffix
            for size in sorted({len(answer) for answer in question.answers}):
                inputs[index, size] = question.context + [mask_id] * size + rest
        logits = dict(zip(inputs, self.model(**self._pad([*inputs.values()])).logits, strict=True))
        for index, question in enumerate(questions):
            start = len(question.context)
            slots = {
                size: logits[index, size][start : start + size].float().log_softmax(-1).cpu()
                for size in {len(answer) for answer in question.answers}
            }
            yield [slots[len(ids)][range(len(ids)), ids].sum().item() for ids in question.answers]

    def _score_seq2seq(self, halves: list[tuple[str, str]]) -> Iterator[list[float]]:
        """The encoder reads the prompt with a gap, and the decoder writes the answer."""
        gap = self._gap_id()
        for before, after in halves:
            question = self._question(before)
            rest = self.tokenizer.ids_after(after) + self.frame.suffix
            encoded = self.model.get_encoder()(**self._pad([[*question.context, gap, *rest]]))
            # T5 writes only what fills the gap, after its sentinel. BART writes the whole text.
            lead = [gap] if self.architecture.quirks.sentinel else question.context
            question = replace(question, context=[self.model.config.decoder_start_token_id, *lead])
            leaves = _leaves(question)
            logits = self.model(
                encoder_outputs=(encoded.last_hidden_state.expand(len(leaves), -1, -1),),
                decoder_input_ids=self._pad(leaves)["input_ids"],
            ).logits
            yield from self._read_off([question], _logits_by_branch(question, leaves, logits))

    def _score_causal(self, halves: list[tuple[str, str]]) -> Iterator[list[float]]:
        """The answer continues the text before the slot."""
        if self.tokenizer.tokenizer.chat_template:
            questions = [chat_question(self.tokenizer, text, self.answers) for text, _ in halves]
        else:
            questions = [self._question(before) for before, _ in halves]
        if not all(question.context for question in questions):
            raise UserError("A causal model needs some text before the prompt's {answer}.")
        if self.architecture.quirks.attends_in_trees:
            yield from self._read_off(questions, self._tree_logits(questions))
            return
        for question in questions:
            leaves = _leaves(question)
            logits = self.model(**self._pad(leaves)).logits
            yield from self._read_off([question], _logits_by_branch(question, leaves, logits))

    def _tree_logits(self, questions: list[Question]) -> dict[Branch, Tensor]:
        """Run all the sequences as one tree, in which a shared beginning is computed once."""
        wanted = list(
            dict.fromkeys(branch for question in questions for branch in _branches(question))
        )
        self._check(wanted)
        nodes: dict[Branch, int] = {}
        for branch in wanted:
            for depth in range(1, len(branch) + 1):
                nodes.setdefault(branch[:depth], len(nodes))
        # Each token sees itself and whatever its parent sees.
        sees = torch.eye(len(nodes), dtype=torch.bool)
        for branch, node in nodes.items():
            if len(branch) > 1:
                sees[node] |= sees[nodes[branch[:-1]]]
        dtype, device = self.model.dtype, self.model.device
        mask = torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)
        logits = self.model(
            input_ids=torch.tensor([[branch[-1] for branch in nodes]], device=device),
            position_ids=torch.tensor([[len(branch) - 1 for branch in nodes]], device=device),
            attention_mask=mask[None, None].to(device),
            logits_to_keep=torch.tensor([nodes[branch] for branch in wanted], device=device),
        ).logits
        return dict(zip(wanted, logits[0], strict=True))

    def _read_off(
        self, questions: list[Question], logits: dict[Branch, Tensor]
    ) -> Iterator[list[float]]:
        """Each answer's tokens in turn, and then any token that does not prolong the number."""
        for question in questions:
            row = {branch: index for index, branch in enumerate(_branches(question))}
            log_p = torch.stack([logits[branch] for branch in row]).float().log_softmax(-1).cpu()
            ends = log_p.index_fill(1, self._digit_ids, -torch.inf).logsumexp(-1)
            scores = []
            for ids in question.answers:
                steps = [row[(*question.context, *ids[:done])] for done in range(len(ids) + 1)]
                scores.append((log_p[steps[:-1], ids].sum() + ends[steps[-1]]).item())
            yield scores

    @cached_property
    def _digit_ids(self) -> Tensor:
        """The tokens that would turn `1` into `12`."""
        vocabulary = self.tokenizer.tokenizer.get_vocab()
        digits = tuple("0123456789")
        ids = [id_ for token, id_ in vocabulary.items() if token.startswith(digits)]
        return torch.tensor(ids, dtype=torch.long)

    def _question(self, before: str) -> Question:
        question = plain_question(self.tokenizer, before, self.answers)
        return replace(question, context=self.frame.prefix + question.context)

    def _gap_id(self) -> int:
        tokenizer = self.tokenizer.tokenizer
        gap = self.architecture.quirks.sentinel or tokenizer.mask_token
        if gap is None or (id_ := tokenizer.convert_tokens_to_ids(gap)) == tokenizer.unk_token_id:
            raise UserError(f"backbone.name: {tokenizer.name_or_path} has no token to mark a gap.")
        return id_

    def _pad(self, sequences: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """Ids and a mask [sequences, tokens], padded on the right."""
        self._check(sequences)
        ids, mask = pad_ids(sequences, self.model.device)
        return {"input_ids": ids, "attention_mask": mask}

    def _check(self, sequences: Sequence[Sequence[int]]) -> None:
        self.architecture.check_ids(max(map(max, sequences)))
        length = max(map(len, sequences))
        if length > (window := self.architecture.window(self.model, self.tokenizer.tokenizer)):
            raise UserError(f"A prompt has {length} tokens, and the model reads at most {window}.")


def _branches(question: Question) -> list[Branch]:
    """The context followed by each beginning of each answer, from none of it to all of it."""
    starts = (ids[:done] for ids in question.answers for done in range(len(ids) + 1))
    return list(dict.fromkeys((*question.context, *start) for start in starts))


def _leaves(question: Question) -> list[Branch]:
    """The branches that no other continues. Running these predicts what follows every branch."""
    branches = _branches(question)
    parents = {branch[:-1] for branch in branches}
    return [branch for branch in branches if branch not in parents]


def _logits_by_branch(
    question: Question, leaves: list[Branch], logits: Tensor
) -> dict[Branch, Tensor]:
    """From the leaves' logits [leaves, tokens, vocabulary] to [vocabulary] for each branch."""
    return {
        leaf[:depth]: rows[depth - 1]
        for leaf, rows in zip(leaves, logits, strict=True)
        for depth in range(len(question.context), len(leaf) + 1)
    }
