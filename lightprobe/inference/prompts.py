"""Rows as prompts: the ids that a model's reply continues."""

from collections.abc import Sequence
from dataclasses import replace

from backbones.base import Backbone
from backbones.devices import choose_device
from backbones.generator import Generates, Generator
from datamodules.tables.locating import Locator
from datamodules.tables.rows import Row
from lightprobe.config.schema import Config
from lightprobe_core.errors import UserError, each_line


def generator_of(backbone: Backbone, accelerator: str) -> Generator:
    if not isinstance(backbone, Generates):
        raise UserError(
            f"{backbone.name} cannot write replies. Choose a causal Hugging Face model."
        )
    return backbone.generator(choose_device(accelerator))


def prompt_ids(
    config: Config, backbone: Backbone, rows: Sequence[Row], max_new_tokens: int, as_chats: bool
) -> list[list[int]]:
    """A chat ends where the model's turn begins. `as_chats` makes a plain text the user's turn."""
    generator, data = generator_of(backbone, "cpu"), config.data
    plain = Locator(backbone, "last")
    chats = replace(plain, chat=True, generation_prompt=True)
    chats = replace(chats, system=data.system, template_kwargs=data.template_kwargs)
    texts = each_line(lambda row: (chats if as_chats or row.chat else plain).read(row)[0], rows)
    prompts = generator.tokenize(texts)

    def check_length(index: int) -> None:
        if len(prompts[index]) + max_new_tokens > generator.window:
            raise UserError(
                f"{rows[index].where}: this prompt has {len(prompts[index]):,} tokens and its "
                f"reply up to {max_new_tokens:,}, but {backbone.name} reads at most "
                f"{generator.window:,}."
            )

    each_line(check_length, range(len(rows)))
    return prompts
