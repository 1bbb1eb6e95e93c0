"""Turns a template and a document into HTML. Everything from a document is escaped."""

import re
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup, escape

from graphkiln import __version__
from graphkiln.dashboard import layout
from graphkiln.tasks.units import show_bytes, show_figure, show_seconds


def render(template: str, /, **values: Any) -> bytes:
    text = _environment().get_template(f"templates/{template}.html").render(values)
    return text.encode(errors="backslashreplace")  # Names may come from undecodable file names.


def _prose(text: str) -> Markup:
    """Show as code what a message has in backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["version"] = __version__
    environment.filters.update(
        bytes=show_bytes,
        count="{:,}".format,
        failed_indexes=layout.failed_indexes,
        figure=show_figure,
        outcome=layout.outcome,
        prose=_prose,
        seconds=show_seconds,
        segments=layout.progress_segments,
        timeline=layout.arrange_timeline,
    )
    return environment
