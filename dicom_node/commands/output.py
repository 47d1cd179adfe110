"""This module prints tables and times at the terminal."""

from collections.abc import Sequence
from datetime import datetime

import click


def print_table(headings: list[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(map(str, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells))


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
