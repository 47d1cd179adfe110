"""This module renders the templates. Jinja escapes every value, so text from a header stays text."""

import re
from datetime import UTC, datetime
from functools import cache
from typing import Any

from fastapi.responses import HTMLResponse
from markupsafe import Markup, escape
lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from dicom_node import __version__
from dicom_node.console.api.health import delivery_warnings
from dicom_node.console.auth.access import Visitor
from dicom_node.results import terms
from dicom_node.results.heading import person_name
from models.findings import percent
from models.plugins import SPECS

EXAMINATIONS = {name: spec.title for name, spec in SPECS.items()}


def render(page: str, visitor: Visitor | None, status: int = 200, /, **values: Any) -> HTMLResponse:
    """Render the template of a page. `visitor` is None before a login."""
    template = _environment().get_template(f"{page}.html")
    warnings = _warnings(visitor) if visitor and visitor.account.may("view") else []
    return HTMLResponse(template.render(visitor=visitor, page=page, warnings=warnings, **values), status)


def _warnings(visitor: Visitor) -> list[str]:
    """List what the banner at the top of every page says."""
    with visitor.ledger.read() as session:
        return [*visitor.request.app.state.problems(), *delivery_warnings(session, visitor)]


def sentence(text: str) -> str:
    """Start a text with a capital, and leave the rest as it is."""
    return text[:1].upper() + text[1:]


def _time(moment: datetime, seconds: bool = False) -> Markup:
    """Write a time in UTC, as an element that the page's script rewrites in the reader's zone."""
    utc = moment.replace(tzinfo=UTC)
    tag = Markup('<time datetime="{}" data-length="{}">{:%Y-%m-%d %H:%M} UTC</time>')
    return tag.format(utc.isoformat(timespec="seconds"), 19 if seconds else 16, utc)


def _with_code(text: str) -> Markup:
    """Escape a text, and set what it has between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "clock": lambda seconds: f"{int(seconds) // 60}:{int(seconds) % 60:02}",
        "count_of": lambda count, noun, plural=None: (
            f"{count:,} {noun if count == 1 else plural or noun + 's'}"
        ),
        "day": lambda digits: f"{digits[:4]}-{digits[4:6]}-{digits[6:]}" if digits else "Not stated",
        "grouped": "{:,}".format,
        "percent": percent,
        "person": person_name,
        "sentence": sentence,
        "time": _time,
        "with_code": _with_code,
    }
    environment.globals |= {
        "terms": terms,
        "specs": SPECS,
        "examinations": EXAMINATIONS,
        "version": __version__,
    }
    return environment
