"""This module finds studies in a PACS, and works out which of their parts are images to fetch."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta

from pydicom import Dataset

from dicom_node.imaging.headers import IMAGE_CLASSES, text
from dicom_node.network.clients.base import (
    RETURN_KEYS,
    WHOLE_STUDY,
    CappedSearchError,
    Client,
    Level,
    NotTakenError,
    Part,
    UnavailableError,
)
from dicom_node.periodic import report_progress
from dicom_node.results.encoder import version_in

LOWEST_QUERY_LIMIT = 50
"""A PACS may have cut short an answer that lists this many studies, without a word."""
LAST_SECOND = 86_399
MODALITIES_WITHOUT_IMAGES = {"DOC", "KO", "PR", "SEG", "SR"}

Studies = dict[str, Dataset]
"""Each study that a search has found is listed under its Study Instance UID."""


@dataclass(frozen=True)
class Series:
    """A series holds the UIDs of the images that a PACS lists in it."""

    uid: str
    image_uids: list[str]
    has_other_objects: bool
    is_listed_whole: bool = True


def studies_by_date(client: Client, first: date, last: date, modalities: Sequence[str]) -> Studies:
    """Find the studies of a range of days. A search that is capped is narrowed, by day and then by time."""
    found: Studies = {}
    for modality in modalities:
        found |= _by_days(client, first, last, modality)
    return found


def list_series(client: Client, study_uid: str) -> list[Series]:
    """List a study's series, or none if the PACS does not answer such queries."""
    matches, is_whole = _listing(client, study_uid, "SERIES")
    if not is_whole:
        return []
    return [_series(client, study_uid, each) for each in matches]


def parts_to_fetch(listed: Sequence[Series], except_uids: Collection[str] = ()) -> Sequence[Part]:
    """Return the fewest parts that hold a study's images, but for these, and nothing else.

    Orthanc ends a C-GET at the first object that has no presentation context.
    """
    parts = []
    for series in listed:
        wanted = [uid for uid in series.image_uids if uid not in except_uids]
        is_all_wanted = wanted == series.image_uids and not series.has_other_objects
        if is_all_wanted or not series.is_listed_whole:
            parts.append(Part(series.uid))
        else:
            parts += [Part(series.uid, uid) for uid in wanted]
    return WHOLE_STUDY if parts == [Part(series.uid) for series in listed] else parts


def _series(client: Client, study_uid: str, match: Dataset) -> Series:
    uid = text(match, "SeriesInstanceUID")
    is_own = uid.startswith("2.25.") and version_in(text(match, "SeriesDescription"))
    if is_own or text(match, "Modality") in MODALITIES_WITHOUT_IMAGES:
        return Series(uid, [], has_other_objects=True)
    instances, is_listed_whole = _listing(client, study_uid, "IMAGE", uid)
    # A PACS need not say which class an instance has.
    images = [each for each in instances if text(each, "SOPClassUID") in ("", *IMAGE_CLASSES)]
    image_uids = [text(each, "SOPInstanceUID") for each in images]
    return Series(uid, image_uids, len(images) < len(instances), is_listed_whole)


def _listing(
    client: Client, study_uid: str, level: Level, series_uid: str = ""
) -> tuple[list[Dataset], bool]:
    """Return what a PACS lists at a level, and whether that is all. Some answer only for whole studies."""
    try:
        matches = list(client.search(study_uid, level, series_uid))
    except CappedSearchError as error:
        return list(error.matches), False
    except NotTakenError:
        raise
    except UnavailableError:
        client.echo()
        return [], False
    named = [each for each in matches if text(each, RETURN_KEYS[level][0])]
    return named, bool(named)


def _by_days(client: Client, first: date, last: date, modality: str) -> Studies:
    keys = {"StudyDate": f"{first:%Y%m%d}-{last:%Y%m%d}", "ModalitiesInStudy": modality}
    found, cap = _search(client, keys)
    if not cap and len(found) < LOWEST_QUERY_LIMIT:
        return found
    if first < last:
        middle = first + (last - first) // 2
        found |= _by_days(client, first, middle, modality)
        return found | _by_days(client, middle + timedelta(days=1), last, modality)
    if cap:
        return found | _by_times(client, keys, 0, LAST_SECOND, cap)
    with suppress(UnavailableError):  # The answer may well be whole, and not every PACS matches on times.
        found |= _by_times(client, keys, 0, LAST_SECOND, None)
    return found


def _by_times(
    client: Client, keys: dict[str, str], start: int, end: int, cap: CappedSearchError | None
) -> Studies:
    """Search both halves of a span of seconds in a day. `cap` is how the search of the whole span ended."""
    middle = (start + end) // 2
    spans = [(start, middle), (middle, end)]  # They overlap, since a time may have a fraction.
    halves = [_search(client, keys | {"StudyTime": "-".join(_times(span))}) for span in spans]
    (early, _), (late, _) = halves
    found = early | late
    ignores_times = bool(early) and early.keys() == late.keys()
    if middle == start or (ignores_times and len(early) > 1):
        if cap:
            raise cap
        return found
    for span, (matches, half_cap) in zip(spans, halves, strict=True):
        if half_cap or len(matches) >= LOWEST_QUERY_LIMIT:
            found |= _by_times(client, keys, *span, half_cap)
    return found


def _search(client: Client, keys: dict[str, str]) -> tuple[Studies, CappedSearchError | None]:
    report_progress()
    cap = None
    try:
        matches = list(client.find(**keys))
    except CappedSearchError as error:
        matches = list(error.matches)
        cap = error
    return {uid: each for each in matches if (uid := text(each, "StudyInstanceUID"))}, cap


def _times(seconds: tuple[int, int]) -> Iterator[str]:
    return (f"{each // 3600:02}{each // 60 % 60:02}{each % 60:02}" for each in seconds)
