"""Any Hugging Face text model as a backbone."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import torch
from torch import Tensor

from backbones.base import Backbone, Encoded, Init, Pieces, TokenTable
from backbones.batching import DEFAULT_TOKENS, batch_tokens
from backbones.devices import choose_device, return_memory
from backbones.generator import Generator
from backbones.hf.architectures import LM_HEAD_CLASSES, Architecture, Conventions
from backbones.hf.chat_template import PinnedTemplate
from backbones.hf.checkpoint import Checkpoint, open_checkpoint
from backbones.hf.editor import HuggingFaceEditor
from backbones.hf.forward import ForwardPasses
from backbones.hf.identity import (
    HALVES,
    describe_tensors,
    describe_tokenizer,
    describe_weights,
    run_trial,
)
from backbones.hf.loading import draw_embeddings, load_model, read_embeddings
from backbones.hf.pooling import Pooling, WordPooling, pool_words
from backbones.hf.prompts import question_of
from backbones.hf.sites import RESIDUAL, Site, find_site
from backbones.hf.states import SiteReader, StateReader
from backbones.hf.token_reader import HuggingFaceTokenReader
from backbones.hf.token_table import build_token_table
from backbones.hf.trials import check_summary, describe_unknown
from backbones.scoring import score_questions
from backbones.text import Text
from lightprobe_core.errors import UserError
from lightprobe_core.storage import atomic_write, cache_folder, value_digest

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
MIN_WINDOW = 16


@dataclass
class HuggingFaceBackbone(Backbone):
    """A causal or masked model, or the encoder of an encoder-decoder, by hub id or folder.

    Layers are numbered as in transformers' `hidden_states`: 0 is the embeddings, and only the top
    one has been through the model's final norm. docs/models.md describes the arguments. As in
    transformers, the dtype `auto` is the checkpoint's on any device.
    """

    reads_running_text: ClassVar[bool] = True

    name: str
    revision: str | None = None
    init: Init = "pretrained"
    init_seed: int = 0
    pooling: Pooling = "mean"
    start_token: bool = True
    dtype: Dtype = "float32"
    device_map: str | None = None
    max_tokens: int | Literal["auto"] = "auto"
    trust_remote_code: bool = False
    adapter: str | None = None
    site: str = RESIDUAL
    head: int | None = None
    window: int | None = None
    chat_template: str | PinnedTemplate | None = None
    conventions: Conventions = field(default_factory=Conventions)

    def __post_init__(self) -> None:
        choices = {
            "init": get_args(Init),
            "pooling": get_args(Pooling),
            "dtype": get_args(Dtype),
            "device_map": (None, *DEVICE_MAPS),
        }
        for key, valid in choices.items():
            if (value := getattr(self, key)) not in valid:
                names = ", ".join(filter(None, valid))
                raise UserError(f"backbone.{key}: {value!r} is not one of {names}.")
        if self.max_tokens != "auto" and self.max_tokens < 1:
            raise UserError(f"backbone.max_tokens must be at least 1, not {self.max_tokens}.")
        if self.window is not None and self.window < MIN_WINDOW:
            raise UserError(f"backbone.window must be at least {MIN_WINDOW}, not {self.window}.")
        if self.head is not None and self.site != "head":
            raise UserError(f"backbone.head needs backbone.site=head, not {self.site}.")
        self._models: dict[tuple[torch.device, bool], Any] = {}

    @property
    def widths(self) -> Sequence[int]:
        with self._checkpoint.reading("config"):
            return self._site.widths if self._site else self._architecture.widths

    @property
    def resolved_dtype(self) -> str:
        """The one that the model computes in."""
        if self.dtype != "auto":
            return self.dtype
        stored = self._architecture.config.dtype or self._architecture.text_config.dtype
        return name if (name := str(stored).removeprefix("torch.")) in HALVES else "float32"

    def resolve_layer(self, layer: int) -> int:
        return self._site.resolve_layer(layer) if self._site else super().resolve_layer(layer)

    def split_into_heads(self) -> Sequence[Backbone]:
        if not (self._site and self._site.heads):
            return super().split_into_heads()
        return [self._at_head(head) for head in range(self._site.heads)]

    def stored_with(self, layer: int) -> tuple[Backbone, slice]:
        if self._site is None or self.head is None:
            return super().stored_with(layer)
        return self._all_heads, self._site.columns(layer)

    @property
    def fingerprint(self) -> dict[str, Any]:
        if self.init != "random":
            self._checkpoint.check_local_weights()
        if adapter := self._checkpoint.adapter:
            adapter.check()
        return {
            "kind": "hf",
            "revision": self._checkpoint.revision,
            "init": self.init,
            "init_seed": None if self.init == "pretrained" else self.init_seed,
            "pooling": self.pooling,
            "start_token": self.start_token,
            "dtype": self.resolved_dtype,
            "trust_remote_code": self.trust_remote_code,
            **({"adapter": adapter.revision} if adapter else {}),
            **self._rare_options,
        }

    @cached_property
    def identity(self) -> dict[str, Any]:
        """It is kept in the cache, so that a run whose vectors are all there loads no model."""
        note = self._identity_note
        with suppress(OSError):
            return json.loads(note.read_bytes())
        with suppress(OSError), atomic_write(note) as written:  # The cache may be read-only.
            written.write_text(json.dumps(self.measured_identity))
        return self.measured_identity

    @cached_property
    def measured_identity(self) -> dict[str, Any]:
        """The `identity` of the weights as they are loaded. It reads no file a second time."""
        if any(
            gpu.type == "cuda" and self._is_cut(held) for (gpu, _), held in self._models.items()
        ):
            whole = replace(self, device_map=None)  # The GPU may have no room for the rest.
            whole._model(torch.device("cpu"), lm_head=False)  # noqa: SLF001
            return whole.measured_identity
        weights = describe_weights(self._encoder())
        return {"weights": weights, **self._tokenizer_identity, "trial": self._trial}

    @cached_property
    def token_table_identity(self) -> dict[str, Any]:
        table = self.token_table()
        weights = describe_tensors([table.vectors.to(self._token_table_dtype)])
        return {"weights": weights, "tokenizer": value_digest(table.tokens)}

    def with_options(self, **options: Any) -> Self:
        """The same model, read with some other options."""
        return replace(self, **options)

    @property
    def cautions(self) -> list[str]:
        is_unknown = self._architecture.objective == "unknown"
        return [describe_unknown(self._architecture)] if is_unknown else []

    @property
    def idle_options(self) -> dict[str, str]:
        architecture, idle = self._architecture, {}
        if not architecture.is_causal:
            idle["start_token"] = f"on {self.name}, which always gets its usual special tokens"
        most = architecture.window(None, self._checkpoint.tokenizer)
        if self.window and self.window > most + architecture.quirks.trailing_pads:
            idle["window"] = f"on {self.name}, which reads at most {most:,} tokens at once"
        return idle

    def encode(
        self, texts: Sequence[Text], layers: Sequence[int], device: torch.device
    ) -> Iterator[Encoded]:
        reader = self.token_reader
        model = self._model(device, lm_head=False, needed=self._needed_for(layers, device))
        architecture = self._architecture_of(model)
        read_states = StateReader(model, architecture)
        summary: Literal["first", "last"] | None = None
        pooling: WordPooling
        if self.pooling == "summary":
            # It is an opening token such as `[CLS]`, if there is one that sees what follows it.
            is_first = reader.frame.prefix and not architecture.is_causal
            pooling = summary = "first" if is_first else "last"
            if reader.frame.prefix:
                check_summary(read_states)
        else:
            pooling = self.pooling
        if self._site:
            read_states = SiteReader(model, architecture, self._site)
        window = architecture.window(model, reader.tokenizer)
        max_tokens = self._batch_tokens(model, layers)
        for chunk, alignment in reader.aligned_chunks(texts):
            passes = ForwardPasses(alignment, read_states, layers, window, max_tokens, summary)
            for encoded in passes.map(partial(pool_words, alignment, pooling)):
                yield replace(encoded, indices=[chunk[index] for index in encoded.indices])

    @property
    def vector_dtype(self) -> torch.dtype:
        return getattr(torch, self.resolved_dtype)

    def pieces(self, texts: Sequence[Text]) -> Pieces:
        return self.token_reader.pieces(texts)

    @cached_property
    def token_reader(self) -> HuggingFaceTokenReader:
        tokenizer = self._checkpoint.tokenizer
        frame = self._architecture.frame(tokenizer, self.start_token, self.pooling == "summary")
        return HuggingFaceTokenReader(tokenizer, self._architecture, frame, self._lent_template)

    @property
    def has_token_table(self) -> bool:
        return self._architecture.quirks.character_tables is None

    def token_table(self) -> TokenTable:
        """The input embeddings, read without building the model."""
        if not self.has_token_table:
            return super().token_table()
        tokenizer = self._checkpoint.tokenizer
        if self.init == "random":
            embeddings = draw_embeddings(self._checkpoint, self.init_seed)
        else:
            [embeddings] = read_embeddings(self._checkpoint)
        return build_token_table(tokenizer, embeddings)

    def score_answers(
        self, prompts: Sequence[str], answers: Sequence[str], device: torch.device
    ) -> Tensor:
        """[prompts, answers]: the natural log-probability of each number in the last `{answer}`."""
        if self._architecture.objective not in LM_HEAD_CLASSES:
            raise UserError(
                f"backbone.name: {self.name} has no head that can answer a prompt. Choose a "
                "causal, masked or encoder-decoder language model."
            )
        if not prompts:
            return torch.empty(0, len(answers))
        editor, reader = self._editor(device), self.token_reader
        questions = [question_of(reader, prompt, answers, editor.window) for prompt in prompts]
        return torch.from_numpy(score_questions(editor, questions, edits=[])[0]).float()

    def editor(self, device: torch.device) -> HuggingFaceEditor:
        editor = self._editor(device)
        if not self._architecture.is_causal and editor.mask_id is None:
            reason = {
                "seq2seq": "is an encoder-decoder, whose encoder predicts no token",
                "masked": "has no mask token",
            }.get(self._architecture.objective, "is neither a causal nor a masked language model")
            raise UserError(f"interventions: {self.name} {reason}, so it has no loss to measure.")
        return editor

    def generator(self, device: torch.device) -> Generator:
        from backbones.hf.generation import HuggingFaceGenerator  # Its edits import this module.

        if self._architecture.objective != "causal":
            raise UserError(f"{self.name} cannot write replies. Choose a causal language model.")
        load = partial(self._model, device, lm_head=True)

        def max_tokens() -> int:  # Keys and values take at most a quarter of what states would.
            return self._batch_tokens(load(), [len(self._architecture.widths)])

        return HuggingFaceGenerator(self.name, self.token_reader, load, max_tokens, self._site)

    def release(self) -> None:
        # Collecting is slow, and a plain model on a CPU is freed without it.
        collects = any(self.device_map or device.type == "cuda" for device, _ in self._models)
        self._models.clear()
        if collects:
            return_memory()

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        adapter = None if self.adapter is None else str(self.adapter)
        found = open_checkpoint(str(self.name), self.revision, self.trust_remote_code, adapter)
        is_left = found.holds_its_adapter and not self.conventions.applies_inner_adapter
        return replace(found, adapter=None) if is_left else found

    @cached_property
    def _lent_template(self) -> PinnedTemplate | None:
        given = self.chat_template
        return PinnedTemplate.lent_by(given) if isinstance(given, str) else given

    @cached_property
    def _architecture(self) -> Architecture:
        return Architecture(self._checkpoint.config, self.conventions, self.window)

    @property
    def _site(self) -> Site | None:
        if self.site == RESIDUAL:
            return None
        site = self._whole_site
        if self.head is not None and not 0 <= self.head < site.heads:
            raise UserError(f"backbone.head: {self.name} has heads 0 to {site.heads - 1}.")
        return replace(site, head=self.head)

    @cached_property
    def _whole_site(self) -> Site:
        model = self._checkpoint.without_weights(self._architecture.auto_class(lm_head=False))
        return find_site(model, self._architecture, self.site)

    @property
    def _rare_options(self) -> dict[str, Any]:
        """Those that a fingerprint names only where they are set."""
        options = {
            "site": None if self.site == RESIDUAL else self.site,
            "head": self.head,
            "window": self.window,
            "chat_template": self._lent_template and value_digest(asdict(self._lent_template)),
            "conventions": None if self.conventions == Conventions() else asdict(self.conventions),
        }
        return {name: value for name, value in options.items() if value is not None}

    @cached_property
    def _all_heads(self) -> Self:
        return self if self.head is None else self._at_head(None)

    def _at_head(self, head: int | None) -> Self:
        """A copy that shares the checkpoint and any loaded model."""
        other = copy(self)
        other.head, other._all_heads = head, other if head is None else self._all_heads  # noqa: SLF001
        vars(other).pop("fingerprint", None)
        return other

    @cached_property
    def _tokenizer_identity(self) -> dict[str, Any]:
        return describe_tokenizer(self.token_reader)

    @property
    def _identity_note(self) -> Path:
        return cache_folder() / "digests" / value_digest(["identity", self._all_heads.fingerprint])

    @cached_property
    def _trial(self) -> list[float]:
        return run_trial(self._encoder(), self._architecture)

    @property
    def _token_table_dtype(self) -> torch.dtype:
        """From files, the table is read as it was stored, whatever `dtype` is."""
        return torch.float32

    def _encoder(self) -> Any:
        """The part that reads text, of whichever model is loaded already."""
        device, lm_head = next(iter(self._models), (choose_device(), False))
        model = self._model(device, lm_head)
        return self._architecture.encoder(model) if lm_head else model

    def _editor(self, device: torch.device) -> HuggingFaceEditor:
        load = partial(self._model, device, lm_head=True)
        max_tokens = DEFAULT_TOKENS if self.max_tokens == "auto" else self.max_tokens
        return HuggingFaceEditor(self.name, self.token_reader, load, max_tokens, self._site)

    def _batch_tokens(self, model: Any, layers: Sequence[int]) -> int:
        if self.max_tokens != "auto":
            return self.max_tokens
        # A pass holds every layer up to the highest that is read, but only once.
        held, width = max(len(layers), max(layers) // 4), max(self._architecture.widths)
        return batch_tokens((weight.device for weight in model.parameters()), width, held)

    def _needed_for(self, layers: Sequence[int], device: torch.device) -> Architecture:
        """The blocks below the highest layer, and the one whose input that is."""
        is_plain = self.init == "pretrained" and not self._checkpoint.adapter
        # The identity is measured on all the blocks, and a CPU should not load them twice.
        if is_plain and (device.type == "cuda" or self._identity_note.exists()):
            return self._architecture.cut_to(max(layers) + 1)
        return self._architecture

    def _architecture_of(self, model: Any) -> Architecture:
        """A loaded model's, which may lack the upper blocks."""
        whole = self._architecture
        return whole.cut_to(model.config.num_hidden_layers) if whole.can_be_cut else whole

    def _is_cut(self, model: Any) -> bool:
        return self._architecture_of(model) is not self._architecture

    def _model(
        self, device: torch.device, lm_head: bool, needed: Architecture | None = None
    ) -> Any:
        """The model, or at least its `needed` blocks, loaded on first use. At most one is kept."""
        needed, key = needed or self._architecture, (device, lm_head)
        held = self._architecture_of(self._models[key]).widths if key in self._models else []
        if len(held) < len(needed.widths):
            self.release()
            self._models[key] = self._load(device, lm_head, self.init, needed)
        return self._models[key]

    def _load(self, device: torch.device, lm_head: bool, init: Init, needed: Architecture) -> Any:
        if device.type == "cuda":
            return_memory()  # The vectors of probes that have been trained may still be there.
        return load_model(
            self._checkpoint,
            needed,
            lm_head=lm_head,
            init=init,
            seed=self.init_seed,
            dtype=self.vector_dtype,
            device=device,
            device_map=self.device_map,
        )
