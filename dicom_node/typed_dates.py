"""Days and times as people type them. The year comes first, since any other order is ambiguous."""

import re
from datetime import date, datetime

from dicom_node.errors import UserError

DAY = r"(\d{4})(?:[-./](\d\d?)[-./](\d\d?)|(\d\d)(\d\d))"


def typed_moment(typed: str) -> tuple[datetime, bool]:
    """In local time, unless it names a zone; and whether it is a whole day."""
    try:
        if not (found := re.fullmatch(rf"{DAY}(?:[ T]+(.+))?", typed.strip())):
            raise ValueError
        day = date(*(int(part) for part in found.groups()[:5] if part))
        return datetime.fromisoformat(f"{day}T{found[6] or '00'}").astimezone(), not found[6]
    except (ValueError, OverflowError) as error:
        raise UserError(f"{typed} is no date. Write year, month and day, like 2026-03-01.") from error


def typed_days(typed: str) -> tuple[date, date]:
    """One day, or the first and the last."""
    found = re.fullmatch(rf"(?P<first>{DAY})\s*(?:\.\.|-|to|/|:)\s*(?P<last>{DAY})", typed.strip())
    first, last = (
        typed_moment(each)[0].date() for each in (found.group("first", "last") if found else [typed] * 2)
    )
    if last < first:
        raise UserError(f"{typed} ends before it starts. Write the earlier day first.")
    return first, last
