"""Filling the HTML templates beside this file, in which users' text stays text."""

from pathlib import Path

import jinja2


def render(name: str, **values: object) -> bytes:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_name(name).read_text("utf-8"))
    return template.render(values).encode(errors="backslashreplace")
