"""Where a site can be changed: at the very module from which a probe read it."""

import copy
from dataclasses import replace
from typing import Any

from backbones.hf.architectures import Architecture
from backbones.hf.edit_points import Layout, Point
from backbones.hf.sites import RESIDUAL, Site, find_site


def site_point(model: Any, site: Site, layer: int, head: int | None) -> Point:
    """`model` may have its language-model head."""
    tap, columns = site.taps[layer], site.columns(layer, head)
    module = Architecture(model.config).encoder(model).get_submodule(tap.module)
    path = next(name for name, own in model.named_modules() if own is module)
    return Point(path, tap.is_input, columns=(columns.start, columns.stop))


def at_site(layout: Layout, model: Any, site: Site, head: int | None) -> Layout:
    """The layout of a model's residual stream, with the points of a site in place of its own."""
    layers = range(site.top + 1)
    points = [site_point(model, site, n, head) if n in site.taps else None for n in layers]
    return replace(layout, points=points, is_within_blocks=True)


def site_of(model: Any, name: str) -> Site | None:
    """In a model that the user holds. None for the residual stream."""
    if name == RESIDUAL:
        return None
    config = copy.deepcopy(model.config)
    return find_site(lambda _: type(model)(config), Architecture(config), name)
