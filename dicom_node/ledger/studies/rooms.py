"""This module finds the study that is being made in a room, and that study's images.

A wrong answer puts another patient on the room's screen, so in doubt it finds nothing.
"""

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session, aliased

from dicom_node.imaging import headers
from dicom_node.imaging.image_file import open_image
from dicom_node.imaging.indication import other_colitis
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies.selection import origin_names
from dicom_node.ledger.tables import Arrival, AuditEvent, Image, Study, now

STUDIES_SEARCHED = 5000
"""Rooms are sought among so many of the newest studies, so that a large ledger is no slower."""
STUDIES_COMPARED = 20
LONGEST_EXAMINATION = timedelta(hours=4)
CLOCK_TOLERANCE = timedelta(hours=15)
"""A device states its local time, and the node may run in another time zone."""
MAX_IMAGES = 500
"""Only so many of a study's latest images are read."""


class Room(NamedTuple):
    """A room is one device as seen through one origin, since a PACS forwards for many devices."""

    origin: str
    device: str

    @property
    def key(self) -> str:
        """Return the name of the room in addresses, which holds for as long as its device is the same."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]


class Capture(NamedTuple):
    """A capture says where, when and why an image was made, according to its header."""

    device: str
    station: str
    study_date: date | None
    at: datetime | None
    """The time is the device's own, or else that of the study."""
    numbers: tuple[int, int]
    """These are the Series Number and the Instance Number."""
    other_colitis: str | None


class ReceivedImage(NamedTuple):
    """A received image is an image with the time of its first arrival."""

    image: Image
    capture: Capture
    received_at: datetime


@dataclass(frozen=True)
class CurrentStudy:
    """The current study is the latest one that was made in a room."""

    study: Study
    images: list[ReceivedImage]
    """The images that came from this room are listed in capture order, without those in conflict."""
    has_foreign_images: bool
    """Some of its images were made by another device, and are not listed."""
    is_interleaved: bool
    """New images of another study have come from the room since this one began."""

    @property
    def last_capture(self) -> datetime:
        """Return when the newest image was made, by the node's clock. One that came late counts as old."""
        received = [each.received_at for each in self.images]
        first = self.images[0].capture.at
        last = self.images[-1].capture.at
        if first and last and first < last:
            return min(max(received), min(received) + (last - first))
        return max(received)


class NotLiveError(Exception):
    """The room's latest study is not being made now, or is gone. The message is meant for its screen."""


def list_rooms(session: Session, origins: Collection[str]) -> dict[Room, datetime]:
    """Return when each room's latest study arrived. With `origins`, it covers only the rooms of those."""
    live = select(Study.id, Study.device, Study.received_at).where(~Study.bulk)
    studies = live.order_by(Study.id.desc()).limit(STUDIES_SEARCHED).subquery()
    first_image = select(func.min(Image.id)).where(Image.study_id == studies.c.id).scalar_subquery()
    rooms = (
        select(Arrival.origin, studies.c.device, func.max(studies.c.received_at))
        .select_from(studies)
        .join(Arrival, Arrival.image_id == first_image)
        .group_by(Arrival.origin, studies.c.device)
    )
    if origins:
        rooms = rooms.where(Arrival.origin.in_(origin_names(origins)))
    return {Room(origin, device): latest for origin, device, latest in sorted(session.execute(rooms))}


def changed_devices(session: Session, after: int, until: int) -> set[str | None]:
    """Return the devices of the studies that a range of audit rows names. None stands for an erased one."""
    studies = select(AuditEvent.study_uid).where(AuditEvent.id > after, AuditEvent.id <= until).subquery()
    devices = select(Study.device).select_from(studies).where(studies.c.study_uid.is_not(None))
    return set(session.scalars(devices.outerjoin(Study, Study.study_uid == studies.c.study_uid).distinct()))


def current_study(session: Session, spool: Spool, room: Room) -> CurrentStudy | None:
    """Return the study that was begun last in a room, whatever its state, or None if there was none lately.

    Further images of an earlier study, and anything that is done to it, never make it current again.
    """
    newest_id = select(func.max(Study.id)).correlate(None).scalar_subquery()
    is_from_origin = select(Image.id).where(Image.study_id == Study.id, _is_from(room)).exists()
    recent = select(Study).where(
        Study.id > newest_id - STUDIES_SEARCHED,
        Study.received_at > now() - LONGEST_EXAMINATION,
        Study.device == room.device,
        ~Study.bulk,
        is_from_origin,
    )
    candidates = session.scalars(recent.order_by(Study.id.desc()).limit(STUDIES_COMPARED)).all()
    if not candidates:
        return None
    study = _begun_last(session, spool, candidates)
    arrivals = _first_arrivals(session, study)
    first_row = min((event.id for event in arrivals.values()), default=0)
    if _is_successor_erased(session, room, study, first_row):
        raise NotLiveError("The latest study is no longer on the node.")

    own = select(Image).where(Image.study_id == study.id, Image.conflict.is_(None), _is_from(room))
    received = []
    for image in session.scalars(own.order_by(Image.id.desc()).limit(MAX_IMAGES)):
        if (capture := _capture(spool, image)) and (event := arrivals.get(image.sop_instance_uid)):
            received_at = datetime.fromisoformat(event.at).replace(tzinfo=None)
            received.append(ReceivedImage(image, capture, received_at))
    images = _in_capture_order([each for each in received if each.capture.device == room.device])
    others = [each.study_uid for each in candidates if each is not study]
    stored_since = select(AuditEvent.id).where(
        AuditEvent.study_uid.in_(others), AuditEvent.id > first_row, AuditEvent.action == "image.stored"
    )
    is_interleaved = bool(session.scalar(select(stored_since.exists())))
    return CurrentStudy(study, images, len(images) < len(received), is_interleaved)


def _is_from(room: Room) -> ColumnElement[bool]:
    """Select the images that came from a room's origin."""
    return select(Arrival.id).where(Arrival.image_id == Image.id, Arrival.origin == room.origin).exists()


def _begun_last(session: Session, spool: Spool, newest_first: Sequence[Study]) -> Study:
    """Choose the study that arrived last, unless its device says that it was begun before another."""
    first_ids = select(func.min(Image.id)).where(Image.study_id.in_([each.id for each in newest_first]))
    first_images = session.scalars(select(Image).where(Image.id.in_(first_ids.group_by(Image.study_id))))
    captures = {image.study_id: _capture(spool, image) for image in first_images}
    chosen = None
    latest = None
    for study in reversed(newest_first):
        capture = captures[study.id]
        earliest = study.received_at.replace(tzinfo=UTC).astimezone().replace(tzinfo=None) - CLOCK_TOLERANCE
        if capture and capture.at:
            if capture.at >= max(latest or earliest, earliest):
                chosen = study
                latest = capture.at
        elif not (capture and capture.study_date and capture.study_date < earliest.date()):
            chosen = study
    if chosen is None:
        raise NotLiveError(
            "The latest study bears an earlier date. If it is being made now, set the device's clock."
        )
    return chosen


def _first_arrivals(session: Session, study: Study) -> dict[str, AuditEvent]:
    """Return the audit row of each image's first arrival, by SOP Instance UID."""
    stored = select(AuditEvent).filter_by(study_uid=study.study_uid, action="image.stored")
    events = session.scalars(stored.order_by(AuditEvent.id))
    return {json.loads(event.detail)["sop_instance_uid"]: event for event in events}


def _is_successor_erased(session: Session, room: Room, study: Study, first_row: int) -> bool:
    """Tell whether a study that came from the room's origin since an audit row has been erased whole.

    It may have been this room's, and the patient before it must not return to the screen in its place.
    """
    stored = aliased(AuditEvent)
    erased = (
        select(AuditEvent.id)
        .join(stored, stored.study_uid == AuditEvent.study_uid)
        .where(AuditEvent.id > first_row, AuditEvent.action == "study.erased")
        .where(stored.id > first_row, stored.action == "image.stored", stored.study_uid != study.study_uid)
        .where((stored.actor == room.origin) | stored.actor.startswith(f"{room.origin}@", autoescape=True))
        .where(~select(Study.id).where(Study.study_uid == AuditEvent.study_uid).exists())
    )
    return bool(session.scalar(select(erased.exists())))


def _in_capture_order(images: Sequence[ReceivedImage]) -> list[ReceivedImage]:
    """Sort images by time where every one has a time, and then by their numbers, as a report does."""
    ordered = sorted(images, key=lambda each: (each.capture.numbers, each.image.id))
    if all(each.capture.at for each in images):
        ordered.sort(key=lambda each: str(each.capture.at))
    return ordered


def _capture(spool: Spool, image: Image) -> Capture | None:
    """Return an image's capture, or None if its file is gone or damaged."""
    with suppress(FileNotFoundError, headers.HeaderError):
        return None if image.purged or image.damaged else _read_capture(spool.root / image.path)
    return None


@lru_cache(4096)
def _read_capture(path: Path) -> Capture:
    """Read a header. A file in the spool never changes, so each is read once."""
    with open_image(path) as file:
        header = file.header
        study_time = headers.dicom_date(header, "StudyDate") + headers.text(header, "StudyTime")
        return Capture(
            device=headers.device_of(header),
            station=headers.text(header, "StationName"),
            study_date=headers.written_date(header, "StudyDate"),
            at=_time(headers.captured_at(header)) or _time(study_time.replace(":", "")),
            numbers=(headers.number(header, "SeriesNumber"), headers.number(header, "InstanceNumber")),
            other_colitis=other_colitis([header]),
        )


def _time(digits: str) -> datetime | None:
    """Read a date and a time that is stated at least to the minute."""
    with suppress(ValueError):
        if found := re.match(r"(\d{8})(\d{4}(\d\d(\.\d+)?)?)", digits):
            return datetime.fromisoformat(f"{found[1]}T{found[2]}")
    return None
