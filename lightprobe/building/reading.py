"""From config keys to the way that a table's texts are read, in training and afterwards."""

from typing import TypedDict

from datamodules.tables.pooling import ATTENTION
from lightprobe import registry
from lightprobe.config.schema import Config


class ReadingOptions(TypedDict):
    pooling: str
    tokens: str | None
    generation_prompt: bool


def reading_options(config: Config) -> ReadingOptions:
    """The arguments that `TableDataModule` and `Locator` share."""
    attends = registry.probe_entry(config.probe.kind).pools_tokens
    return {
        "pooling": ATTENTION if attends else config.backbone.pooling,
        "tokens": config.data.tokens,
        "generation_prompt": config.data.generation_prompt,
    }
