"""Whether a probe can watch a model, where in it the probe reads, and which of its tokens."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn

from backbones.hf.architectures import Architecture
from backbones.hf.backbone import HuggingFaceBackbone
from backbones.hf.growing_text import Chooser, EveryToken, Words, role_chooser
from backbones.hf.live_reading import ReadingPoints, find_reading_points
from backbones.hf.sites import site_of
from backbones.hf.token_reader import HuggingFaceTokenReader
from backbones.hf.tokenizer import ids_named_by, special_added_tokens
from backbones.text import ALL
from datamodules.tables.locating import ATTENTION
from lightprobe.inference.model_check import ModelFinder
from lightprobe.inference.probe_file import Model, ProbeRecord, TextSettings
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.inference.texts import takes_pairs
from lightprobe_core.errors import UserError


class ModelSource(NamedTuple):
    """What the user has said of a probe's model."""

    name: str | None
    tokenizer: Any
    allow_other_weights: bool


@dataclass(frozen=True)
class WatchedModel:
    """It does not hold the model, and so does not keep that in memory."""

    settings: TextSettings
    pooling: str
    """Of a word's tokens, and of a text's words or tokens unless the probe attends to them."""
    reader: HuggingFaceTokenReader
    points: ReadingPoints
    window: int
    in_role: Callable[[], Chooser] | None
    """It makes the chooser of a probe that reads one role."""
    special: set[int]
    markers: set[int]
    ends: set[int]
    pads: set[int]
    why_no_chats: str | None

    def chooser(self, opening: Sequence[int]) -> Chooser:
        """For a text that begins with these tokens. It chooses as `Locator` does."""
        settings, reader, prefix = self.settings, self.reader, self.reader.frame.prefix
        role = settings.tokens or ALL
        has_start = list(opening[: len(prefix)]) == prefix
        expects_chat = (settings.reads_chats or role != ALL) and not settings.by_words
        # A start token can be a marker too, and then does not make a plain text a chat.
        skipped = len(prefix) if has_start and not expects_chat else 0
        is_chat = not self.markers.isdisjoint(opening[skipped:])
        if expects_chat and self.markers and not is_chat:
            raise UserError(
                "This probe learned from chats, and the model was given a plain text. Make its "
                "input with tokenizer.apply_chat_template."
            )
        is_chat = is_chat or expects_chat
        if is_chat and self.why_no_chats:
            raise UserError(self.why_no_chats)
        start = "".join(reader.spell(prefix))
        if not has_start and (not is_chat or reader.template.sample.startswith(start)):
            raise UserError(
                f"This probe learned from texts that follow the start token {start!r}, and one "
                "here does not, so its states would differ. Put that before each text, or train "
                "with backbone.start_token=false."
            )
        unwanted = prefix or [reader.tokenizer.bos_token_id]
        has_more = list(opening[len(prefix) : len(prefix) + len(unwanted)]) == unwanted
        if has_start and has_more and (prefix or not is_chat):
            raise UserError(
                "A text here has one more start token than this probe learned with, so its states "
                "would differ. Tokenise it with add_special_tokens=False."
            )
        if self.in_role:
            return self.in_role()
        if is_chat:
            return EveryToken(0 if settings.pools_first_token else 1)
        if settings.tokens or settings.pooling not in ("mean", "max"):
            return EveryToken(len(prefix))
        return Words(reader, len(prefix), self.special)

    def is_filler(self, last_id: int, next_id: int) -> bool:
        """Whether `next_id` only fills the row of a reply that is over."""
        if next_id in self.ends:
            return last_id in self.ends or last_id in self.pads
        return next_id in self.pads

    def check_length(self, tokens: int) -> None:
        if tokens > self.window:
            raise UserError(
                f"This probe reads at most {self.window:,} tokens at once, and a text has passed "
                "that. probe.predict reads longer ones in windows."
            )


_CHECKED: WeakKeyDictionary[Any, WeakKeyDictionary[Any, tuple[object, WatchedModel]]] = (
    WeakKeyDictionary()
)
"""By probe and model. The trials cost several passes, which one `with` for each reply is spared."""


def watched_model(probe: SavedProbe, model: Any, source: ModelSource) -> WatchedModel:
    """Refuses a probe or a model that cannot be served."""
    trained, architecture = _watchable(probe.record), Architecture(model.config)
    if not architecture.is_causal:
        raise UserError(
            f"Only a causal model can be watched, and a {type(model).__name__} is none: its tokens "
            "see those that follow. Use probe.predict."
        )
    # It may have trained further, or got an adapter, since the last time.
    now = source, _diagonals(architecture.encoder(model))
    known = _CHECKED.setdefault(probe, WeakKeyDictionary())
    if model not in known or known[model][0] != now:
        known[model] = now, _examine(probe.record, trained, model, source)
    return known[model][1]


def _diagonals(encoder: nn.Module) -> bytes:
    """A glance at the weights, far quicker than their identity, which shows if they have moved."""
    weights = (weight.data for weight in encoder.parameters())
    plain = (weight for weight in weights if type(weight) is Tensor and not weight.is_meta)
    parts = [weight.diagonal() if weight.ndim > 1 else weight for weight in plain]
    device = parts[0].device if parts else "cpu"  # They are joined there, and copied off once.
    floats = (part.flatten().to(device, torch.float32) for part in parts)
    return torch.cat([torch.zeros(1, device=device), *floats]).cpu().numpy().tobytes()


def _watchable(record: ProbeRecord) -> Model:
    texts, trained = record.texts, record.model
    if trained is None or trained.kind != "hf":
        raise UserError("Only a probe of a transformers model can watch one as it runs.")
    if texts.unit != "row" or texts.marks_spans or (takes_pairs(texts) and not texts.reads_chats):
        raise UserError(
            "Only a probe of whole texts or chats can watch a model, and this one reads words, "
            "spans or pairs. Use probe.predict."
        )
    if trained.options["init"] != "pretrained":
        raise UserError("This probe is a control on random weights, which no model of yours has.")
    return trained


def _examine(record: ProbeRecord, trained: Model, model: Any, source: ModelSource) -> WatchedModel:
    tokenizer = source.tokenizer or _tokenizer([model.name_or_path, source.name, trained.name])
    finder = ModelFinder(trained, False, model, tokenizer, source.allow_other_weights)
    backbone = cast(HuggingFaceBackbone, finder.backbone(None))
    reader, settings, pooling = backbone.token_reader, record.texts, trained.options["pooling"]
    if pooling == "summary" and (reader.frame.suffix or settings.pooling == ATTENTION):
        raise UserError("This probe reads a state that only the end of a text has.")
    why_no_chats = None
    try:
        finder.check_chat_template(backbone)
    except UserError as error:
        why_no_chats = str(error)
    if settings.by_words:
        why_no_chats = "This probe spells a chat out as text. To watch one, train it again."
    layers = record.network.mixed_layers if trained.layer is None else [trained.layer]
    site = site_of(model, backbone.site, backbone.head)
    special = special_added_tokens(reader.tokenizer)
    role = settings.tokens or ALL
    reads_role = role != ALL and pooling != "summary"
    configs = getattr(model, "generation_config", None), reader.tokenizer
    return WatchedModel(
        settings,
        pooling,
        reader,
        find_reading_points(model, [*map(backbone.resolve_layer, layers)], site),
        reader.architecture.window(model, reader.tokenizer),
        role_chooser(reader, role, {*special}) if reads_role else None,
        {*special},
        {id_ for id_, token in special.items() if reader.template.markers_in(token)},
        ids_named_by(configs, "eos_token_id"),
        ids_named_by(configs, "pad_token_id"),
        why_no_chats,
    )


def _tokenizer(names: Sequence[str | None]) -> Any:
    """A folder that a model was saved to may hold no tokenizer, which then loads with no tokens."""
    for name in filter(None, names):
        with suppress(OSError, ValueError):
            found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if len(found) > len(found.added_tokens_decoder):
                return found
    raise UserError("The model's tokenizer was not found. Pass it: probe.watch(model, tokenizer).")
