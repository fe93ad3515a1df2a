"""Everything that differs between architectures: tables of quirks, and what a config implies."""

import copy
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import transformers
from torch import nn

from backbones.hf.tokenizer import Frame
from lightprobe_core.errors import UserError

Objective = Literal["causal", "masked", "seq2seq", "other", "unknown"]
"""`other` reads in both directions, and has no head that can answer a prompt."""

DEFAULT_CONTEXT = 512
"""Of an encoder that declares none. T5 and XLNet were trained on this many tokens."""
UNBOUNDED = sys.maxsize


@dataclass(frozen=True)
class Conventions:
    """Choices in reading a model that change its vectors. A saved probe keeps its own."""

    fallback_context: int | None = None
    """If set, the context is no more than the config and the tokenizer both declare, whatever the
    architecture, and this many tokens if the config declares none."""
    layers_as_listed: bool = False
    """Number the layers as `hidden_states` does, even where that begins after the first block."""
    objective_as_listed: bool = False
    """Take the objective from the tables of text models in transformers, with no trial."""
    opens_with_bos: bool = False
    """Start a causal model with its beginning-of-text token, whatever its tokenizer puts first."""
    applies_inner_adapter: bool = True
    """If false, an adapter beside the weights is left to transformers, which needs peft for it."""


@dataclass(frozen=True)
class Quirks:
    """How an architecture departs from what its config and the Auto classes suggest."""

    objective: Objective | None = None
    encoder_class: str = "AutoModel"
    states: tuple[int, ...] | None = None
    """Which `hidden_states` count as layers, if not all."""
    may_omit_embeddings: bool = False
    """Whether, in some versions of transformers, `hidden_states` begins after the first block."""
    is_recurrent: bool = False
    """Whether it reads a text of any length, whatever length it was trained on."""
    trailing_pads: int = 0
    """For a model that sees its padding despite the mask, the exact number of pads to add."""
    character_tables: str | None = None
    """For a model with no token table, a part of the names of the weights that embed its input."""
    sentinel: str | None = None
    """The token that marks a gap for the decoder to fill."""
    attends_in_trees: bool = False
    """Whether an attention mask and position ids alone decide what a token sees."""
    edits_weights: bool = False
    """Whether its first pass rescales weights in place, which misses any that are offloaded."""
    ignores_dtype: bool = False
    """Whether some weights are built in float32 whatever is asked for, and so need a cast."""
    tokens_first: bool = False
    """Whether its modules lay their states out as [tokens, batch, dim]."""


T5 = Quirks("seq2seq", "AutoModelForTextEncoding", sentinel="<extra_id_0>")
QUIRKS = {
    # The states in between have one position for four characters, and so none for a word.
    "canine": Quirks(
        "other", states=(0, 1, -2, -1), trailing_pads=8, character_tables="HashBucket"
    ),
    # Listed among the causal models, but it reads in both directions.
    "xlnet": Quirks(objective="other", ignores_dtype=True, tokens_first=True),
    **dict.fromkeys(
        ["mamba", "mamba2", "falcon_mamba"], Quirks(may_omit_embeddings=True, is_recurrent=True)
    ),
    "rwkv": Quirks(may_omit_embeddings=True, is_recurrent=True, edits_weights=True),
    **dict.fromkeys(["recurrent_gemma", "xlstm"], Quirks(is_recurrent=True)),
    **dict.fromkeys(["t5", "mt5", "umt5"], T5),
    **dict.fromkeys(
        ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"], Quirks(attends_in_trees=True)
    ),
}
CUTTABLE = (
    *("gpt2", "gpt_neox", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma2", "gemma3_text", "olmo2", "phi3"),
)
"""Their lower blocks compute the same without the upper ones. Some others scale by their depth."""
LM_HEAD_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}
# The last matrix of a block's attention, and that of its MLP, by their paths in the block.
ATTENTION_OUTPUTS = (
    "self_attn.o_proj",  # Llama and most later decoders
    "self_attn.out_proj",  # OPT, XGLM
    "self_attn.dense",  # Phi
    "self_attention.dense",  # BLOOM, Falcon
    "attn.c_proj",  # GPT-2
    "attn.out_proj",  # GPT-J
    "attn.attention.out_proj",  # GPT-Neo
    "attn.Wo",  # ModernBERT
    "attention.dense",  # GPT-NeoX
    "attention.output.dense",  # BERT, RoBERTa, DeBERTa
    "attention.out_lin",  # DistilBERT
    "attention.attn.o",  # MPNet
    "layer.0.SelfAttention.o",  # T5
)
MLP_OUTPUTS = (
    *("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2", "mlp.fc_out", "mlp.Wo"),
    *("fc2", "output.dense", "ffn.lin2", "ff.layer_2", "feed_forward.value"),
    "layer.1.DenseReluDense.wo",
)
# Gemma 2 and later, OLMo 2 and GLM-4 normalise attention's output before they add it. The second
# name tells them from Llama, where a norm of the first name belongs to the MLP.
NORMS_AFTER_ATTENTION = {
    "post_attention_layernorm": "post_feedforward_layernorm",
    "post_self_attn_layernorm": "post_mlp_layernorm",
}
TANH_GELUS = {"NewGELUActivation", "FastGELUActivation"}
"""These spell out in eight tensor operations what torch does in one."""
TOKEN_TABLES = (
    *("embed_tokens", "embed_in", "wte", "word_embeddings", "tok_embeddings"),
    *("embeddings", "shared"),
)
"""What the module of input embeddings may be called."""


@dataclass
class Architecture:
    """What a model's config says about how to run it."""

    config: Any
    conventions: Conventions = field(default_factory=Conventions)
    asked_window: int | None = None
    """`backbone.window`."""

    @property
    def quirks(self) -> Quirks:
        return QUIRKS.get(self.config.model_type, Quirks())

    @property
    def text_config(self) -> Any:
        """The config of the part that reads text, which a multimodal model nests."""
        return getattr(self.config, "text_config", None) or self.config

    @cached_property
    def objective(self) -> Objective:
        if self.conventions.objective_as_listed:
            return self._listed_objective
        if self._wrapper_class:
            return "other" if self._is_made_bidirectional else "causal"
        if self._listed_objective == "causal" and self._is_made_bidirectional:
            return "other"
        return self._listed_objective

    @property
    def is_causal(self) -> bool:
        return self.objective == "causal"

    @property
    def longest_in_tree(self) -> int:
        """The most tokens of a text in a pack that needs no trial. Its mask replaces any window."""
        if not (self.is_causal and self.quirks.attends_in_trees):
            return 0
        return self.attention_span

    @property
    def attention_span(self) -> int:
        """The most tokens that every block sees at once, as far as the config says."""
        names = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")
        sizes = (getattr(self.text_config, name, None) for name in names)
        return min((size for size in sizes if isinstance(size, int) and size), default=UNBOUNDED)

    @property
    def image_text_class(self) -> Any:
        """The class with a head that keeps a multimodal model whole, if this is one."""
        from transformers.models.auto import modeling_auto

        listed = self.config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        return transformers.AutoModelForImageTextToText if listed else None

    @property
    def widths(self) -> list[int]:
        config = self.text_config
        if self.quirks.states:
            return [config.hidden_size] * len(self.quirks.states)
        # OPT-350m projects its last state back to the width of its embeddings.
        top = getattr(config, "word_embed_proj_dim", config.hidden_size)
        return [config.hidden_size] * config.num_hidden_layers + [top]

    @property
    def embedding_std(self) -> float:
        """The standard deviation that the input embeddings start from."""
        names = ("initializer_range", "init_std", "initializer_factor")
        return next(filter(None, (getattr(self.text_config, name, None) for name in names)), 0.02)

    @property
    def is_quantised(self) -> bool:
        configs = self.config, self.text_config
        return any(getattr(config, "quantization_config", None) for config in configs)

    @property
    def was_saved_with_head(self) -> bool:
        names = self.config.architectures or [""]
        return any("LMHead" in name or not name.endswith("Model") for name in names)

    @property
    def can_be_cut(self) -> bool:
        is_standard = not (self._custom_classes or self.is_quantised)
        return is_standard and self.config.model_type in CUTTABLE

    def cut_to(self, blocks: int) -> "Architecture":
        """That of the lowest blocks alone, or itself if the rest cannot be left out."""
        if not self.can_be_cut or blocks >= self.config.num_hidden_layers:
            return self
        config = copy.deepcopy(self.config)
        config.num_hidden_layers = blocks
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:blocks]
        return replace(self, config=config)

    def frame(self, tokenizer: Any, start_token: bool, is_summarised: bool) -> Frame:
        """The special tokens around each plain text."""
        usual = Frame.usual(tokenizer)
        if not self.is_causal:
            return usual
        # A closing token cannot change the states before it, so only the summary has use for it.
        suffix = usual.suffix if is_summarised else []
        return Frame(self._start_tokens(tokenizer, usual.prefix) if start_token else [], suffix)

    def _start_tokens(self, tokenizer: Any, usual: list[int]) -> list[int]:
        """What a causal model reads first, given what its tokenizer puts before a text."""
        # XGLM and BioGPT have a `<s>`, but open with `</s>`.
        if usual and not self.conventions.opens_with_bos:
            return usual
        configured = getattr(self.text_config, "bos_token_id", None)
        for id_ in (tokenizer.bos_token_id, configured, tokenizer.eos_token_id):
            if id_ is not None:
                return [id_]
        raise UserError(
            f"{self.config.name_or_path} has no start token. Set backbone.start_token=false."
        )

    def check_ids(self, highest: int) -> None:
        """Refuse a token id that has no embedding, on which a GPU would fail obscurely."""
        rows = getattr(self.text_config, "vocab_size", None)
        if rows and highest >= rows:
            raise UserError(
                f"backbone.name: the tokenizer of {self.config.name_or_path} does not belong to "
                f"its model. It gives the id {highest}, and the model has {rows} embeddings."
            )

    def auto_class(self, lm_head: bool) -> Any:
        """The class that loads the model, with its language-model head if it has one."""
        name = self.quirks.encoder_class
        # A model that brings its own code may offer no class without a head.
        if lm_head or (self._custom_classes and name not in self._custom_classes):
            name = self._wrapper_class or LM_HEAD_CLASSES.get(self._listed_objective, name)
        return getattr(transformers, name)

    def encoder(self, model: Any) -> Any:
        """The part of a model that turns token ids into hidden states."""
        return model.get_encoder() if self.objective == "seq2seq" else model.base_model

    def stacks(self, model: nn.Module) -> list[list[str]]:
        """Each list of modules that is long enough to be the blocks, as their paths in `model`."""
        count = len(self.widths) - 1
        return [
            [f"{name}.{index}" for index in range(count)]
            for name, module in model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == count
        ]

    def prepare(self, model: Any) -> None:
        """Set a loaded model's config for reading padded batches."""
        # Only generation needs key-value caches, or XLNet's memories.
        for config in (model.config, model.config.get_text_config()):
            for option in ("use_cache", "use_mems_eval"):
                if hasattr(config, option):
                    setattr(config, option, False)
        if self.objective == "other" and self.text_config.model_type in ("gemma", "gemma2"):
            # Otherwise these still get a causal mask, at least where there is padding.
            model.config.get_text_config().is_causal = False

    def input_embeddings(self, model: Any) -> list[nn.Parameter]:
        """The weights that stand for tokens: one matrix, or the hash tables of CANINE."""
        if part := self.quirks.character_tables:
            return [weight for name, weight in model.named_parameters() if part in name]
        return [self.encoder(model).get_input_embeddings().weight]

    def window(self, model: Any, tokenizer: Any) -> int:
        """The most tokens that one sequence may have, special ones included."""
        context = min(self._context(model, tokenizer), self.asked_window or UNBOUNDED)
        return int(context) - self.quirks.trailing_pads

    def _context(self, model: Any, tokenizer: Any) -> int:
        positions = max(getattr(self.text_config, "max_position_embeddings", None) or 0, 0)
        # RoBERTa and its kin number their positions from the padding index up.
        embeddings = None if model is None else getattr(model.base_model, "embeddings", None)
        padding = getattr(embeddings, "padding_idx", None)
        reserved = 0 if padding is None else padding + 1
        if fallback := self.conventions.fallback_context:
            return min((positions or fallback) - reserved, tokenizer.model_max_length)
        if self.quirks.is_recurrent:
            return UNBOUNDED
        if positions := positions or getattr(self.text_config, "max_seq_len", 0):  # As in MPT.
            # A decoder's tokenizer often declares only the length at which it was last tuned.
            declared = UNBOUNDED if self.is_causal else tokenizer.model_max_length
            return min(positions - reserved, declared)
        # With no table of positions, as in BLOOM and T5, nothing bounds a text.
        if self.is_causal or self.asked_window:
            return UNBOUNDED
        return min(DEFAULT_CONTEXT, tokenizer.model_max_length)

    @cached_property
    def _listed_objective(self) -> Objective:
        """By the config's own word, or else by the tables of text models in transformers."""
        from transformers.models.auto import modeling_auto  # Slow, and `widths` can do without.

        config = self.config
        if self.quirks.objective:
            return self.quirks.objective
        if config.is_encoder_decoder:
            return "seq2seq"
        tables: dict[Objective, Any] = {
            "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
            "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        }
        if getattr(config, "is_decoder", False) or getattr(config, "causal", False):
            return "causal"
        for objective, model_types in tables.items():
            if (
                config.model_type in model_types
                or LM_HEAD_CLASSES[objective] in self._custom_classes
            ):
                return objective
        return "unknown"

    @cached_property
    def _wrapper_class(self) -> str | None:
        """The class with a head, for a decoder that is listed only with its pictures or sound."""
        from transformers.models.auto import modeling_auto

        if self._listed_objective != "unknown":
            return None
        tables = {
            "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
            "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
            "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        }
        for name, model_types in tables.items():
            if self.config.model_type in model_types or name in self._custom_classes:
                return None if self.text_config.is_encoder_decoder else name
        return None

    @property
    def _is_made_bidirectional(self) -> bool:
        """Whether the config lifts a decoder's causal mask, as embedding models' configs do."""
        config = self.text_config
        # Gemma 4 may also say `vision`, which leaves text causal.
        gemmas = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        encodes = config.model_type == "bert-generation" and not config.is_decoder
        return gemmas or encodes or getattr(config, "is_causal", None) is False

    @property
    def _custom_classes(self) -> dict[str, str]:
        return getattr(self.config, "auto_map", None) or {}


def is_transposed(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return type(module).__name__ == "Conv1D"
