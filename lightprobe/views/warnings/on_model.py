"""Doubt that the model was read rightly."""

from collections.abc import Iterator

from lightprobe.views.warnings.evidence import Evidence


def unknown_architecture(test: Evidence) -> Iterator[str]:
    if test.split == "test":
        yield from test.results["provenance"].get("model_cautions", [])
