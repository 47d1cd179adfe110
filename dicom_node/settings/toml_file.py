"""This module reads the TOML files that people write, and explains their faults."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dicom_node.errors import UserError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(content)
    except PermissionError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Run this as its owner, or let this user read it."
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        remedy = 'Write values as name = "text"'
        if "\N{NO-BREAK SPACE}" in content:  # It comes with pasted text, and looks like any other space.
            remedy += ", and replace the file's no-break spaces with plain ones"
        raise UserError(f"{path} is not valid TOML: {error}. {remedy}.") from error


@contextmanager
def explaining_faults(subject: str, remedy: str) -> Iterator[None]:
    """Turn a ValidationError into one line per fault. Values are left out, since some are passwords."""
    try:
        yield
    except ValidationError as error:
        lines = [f"{subject}:"]
        for fault in error.errors():
            place = " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in fault["loc"])
            cause = "no such name" if fault["type"] == "extra_forbidden" else fault["msg"]
            lines.append(f"  {place}{': ' if place else ''}{cause.removeprefix('Value error, ')}")
        raise UserError("\n".join([*lines, remedy])) from error
