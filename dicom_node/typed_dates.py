"""This module parses dates and times as people type them, and as tables hold them.

In a typed date the year comes first. In a table, its other dates or a setting can settle the order.
"""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Literal

from dicom_node.errors import UserError

DAY = r"(\d{4})(?:[-./](\d\d?)[-./](\d\d?)|(\d\d)(\d\d))"
TIME_OF_DAY = r"(?:[ T,]+\d\d?:\d\d.*)?"
YEAR_LAST = re.compile(rf"(\d\d?)([-./]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){TIME_OF_DAY}")
MONTH_NAME_FORMATS = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d"]
EXCEL_EPOCH = date(1899, 12, 30)

DateOrder = Literal["day first", "month first"]


def typed_moment(typed: str) -> tuple[datetime, bool]:
    """Parse a date or time, and tell whether it names a whole day. It is local unless it names a zone."""
    try:
        if not (found := re.fullmatch(rf"{DAY}(?:[ T]+(.+))?", typed.strip())):
            raise ValueError
        *day_parts, time_of_day = found.groups()
        day = date(*(int(part) for part in day_parts if part))
        moment = datetime.fromisoformat(f"{day}T{time_of_day or '00'}")
        return moment.astimezone(), not time_of_day
    except (ValueError, OverflowError) as error:
        raise UserError(f"{typed} is no date. Write year, month and day, like 2026-03-01.") from error


def typed_days(typed: str) -> tuple[date, date]:
    """Parse one day or a range of days, and return the first and the last."""
    found = re.fullmatch(rf"(?P<first>{DAY})\s*(?:\.\.|-|to|/|:)\s*(?P<last>{DAY})", typed.strip())
    ends = found.group("first", "last") if found else (typed, typed)
    first, last = (typed_moment(end)[0].date() for end in ends)
    if last < first:
        raise UserError(f"{typed} ends before it starts. Write the earlier day first.")
    return first, last


def date_order(cells: Iterable[str]) -> DateOrder | None:
    """Return the order of day and month, if some of a table's dates prove it and none proves the other."""
    orders: set[DateOrder] = set()
    for found in filter(None, map(YEAR_LAST.fullmatch, cells)):
        if int(found[3]) > 12:
            orders.add("month first")
        elif int(found[1]) > 12 or found[2] == ".":
            orders.add("day first")
    return orders.pop() if len(orders) == 1 else None


def cell_date(cell: str, order: DateOrder | None) -> date:
    """Parse a date in a table. One that is malformed, or ambiguous without `order`, raises ValueError."""
    year_last = YEAR_LAST.fullmatch(cell)
    if year_last and not order:
        if int(year_last[1]) == int(year_last[3]):
            order = "day first"
        elif not (order := date_order([cell])):
            raise ValueError(
                f"the date {cell[:40]!r} may have the day or the month first; write it like 2026-03-01, "
                "or set date_order under [laboratory]"
            )
    with suppress(ValueError):
        if year_last:
            first, _, second, year = year_last.groups()
            day_and_month = "%d %m" if order == "day first" else "%m %d"
            year_format = "%Y" if len(year) == 4 else "%y"
            return _parsed_day(f"{first} {second} {year}", f"{day_and_month} {year_format}")
        if found := re.fullmatch(rf"{DAY}(?:\d{{4}}|\d{{6}}|\.0)?{TIME_OF_DAY}", cell):
            day = date(*(int(part) for part in found.groups() if part))
            if 1900 < day.year < 2200:
                return day
        if found := re.fullmatch(r"([3-6]\d{4})([.,]\d+)?", cell):  # Excel counts days, if unformatted.
            return EXCEL_EPOCH + timedelta(int(found[1]))
    words = re.sub(r"(?<=\d)(st|nd|rd|th)\b|[-.,/]", " ", re.sub(f"{TIME_OF_DAY}$", "", cell))
    for pattern in MONTH_NAME_FORMATS:
        with suppress(ValueError):
            return _parsed_day(words.strip(), pattern)
    raise ValueError(f"{cell[:40]!r} is no date; write it like 2026-03-01")


def _parsed_day(text: str, pattern: str) -> date:
    return date(*time.strptime(text, pattern)[:3])
