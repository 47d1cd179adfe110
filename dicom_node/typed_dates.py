"""This module parses dates and times as people type them.

The year comes first, since any other order is ambiguous.
"""

import re
from datetime import date, datetime

from dicom_node.errors import UserError

DAY = r"(\d{4})(?:[-./](\d\d?)[-./](\d\d?)|(\d\d)(\d\d))"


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
