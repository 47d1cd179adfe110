"""This module puts together all that a room's screen shows at one moment."""

import hashlib
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

from pydantic import BaseModel, ConfigDict
from pydicom import Dataset
from sqlalchemy.orm import Session

from dicom_node.imaging.headers import text, written_date
from dicom_node.ledger import heartbeats
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import provisional, rooms
from dicom_node.ledger.studies.provisional import ShownFrame
from dicom_node.ledger.studies.rooms import CurrentStudy, Room
from dicom_node.ledger.tables import Hold, State, now
from dicom_node.results import patient_study
from dicom_node.results.heading import person_name
from dicom_node.settings import Settings
from models.findings import Finding, NotAssessed
from models.plugins import PIPELINES, SPECS

STILLS_SHOWN = 6
BEHIND_AFTER = timedelta(seconds=5)
OLD_AFTER = timedelta(minutes=1)
CLEAR_AFTER = timedelta(minutes=5)
"""The patient leaves the screen after this time without a still, which is less than a changeover takes."""

WAITING = "Waiting for the next still."
IN_DOUBT = "The latest study is held, as its patient is in doubt. Check the patient on the device."
WORKER_DOWN = "No worker is running, so stills are not being analysed."
WORKER_BEHIND = "The analysis is behind."
INTERLEAVED = "Stills of another study have also come, and are not shown. Check the patient's name."
FOREIGN_IMAGES = "This study also has stills from another device, which are not shown."


class Part(BaseModel):
    """A part of a screen documents its fields for the API's reference."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class RoomStill(Part):
    position: int
    """The room's stills are numbered in capture order, from 1."""
    image_id: int
    frame: int
    status: Literal["analysing", "not assessed", "provisional", "reported"]
    statement: str
    positive: bool | None = None
    overlay: str | None = None
    """This is the path of a transparent PNG, which is served while the still is on a screen."""


class RoomStudy(Part):
    id: int
    patient_name: str
    patient_id: str
    born: str
    examined: str
    """The study's date and time are given as the device wrote them."""
    examination: str
    validated: bool
    """False means that the findings are for research use."""
    summary: str | None
    """The report's summary is given once it covers all the stills."""
    sites_may_move: bool
    """A later still may have better biopsy sites than those that are shown."""
    idle_seconds: int
    """The last still was made this long ago."""
    is_old: bool
    stills: list[RoomStill]
    """These are the latest stills, the newest first."""


class RoomScreen(Part):
    study: RoomStudy | None = None
    message: str = ""
    """The message says why no study is shown."""
    warnings: list[str] = []


@dataclass(frozen=True)
class Snapshot:
    """A snapshot is a room's screen, with what the node needs to audit and to draw it."""

    screen: RoomScreen
    study_uid: str | None = None
    overlays: dict[str, Finding] = field(default_factory=dict)
    """Each finding that the screen draws is listed under the path of its overlay."""


def take_snapshot(session: Session, settings: Settings, spool: Spool, room: Room) -> Snapshot:
    """Read from the ledger what a room's screen is to show now."""
    serving = [pipeline for pipeline in PIPELINES if heartbeats.alive(session, pipeline)]

    def without_study(message: str) -> Snapshot:
        return Snapshot(RoomScreen(message=message, warnings=[] if serving else [WORKER_DOWN]))

    try:
        current = rooms.current_study(session, spool, room)
    except rooms.NotLiveError as error:
        return without_study(str(error))
    if current is None:
        return without_study(WAITING)
    study = current.study
    if study.state == State.DISCARDED:
        return without_study("The latest study was discarded.")
    if study.hold == Hold.CONFLICT or study.announced:
        return without_study(IN_DOUBT)
    if not current.images or now() - current.last_capture > CLEAR_AFTER:
        return without_study(f"{WAITING} {INTERLEAVED}" if current.is_interleaved else WAITING)
    return _with_study(session, current, _warnings_of_mixing(settings, room, current), serving)


def _with_study(session: Session, current: CurrentStudy, warnings: list[str], serving: list[str]) -> Snapshot:
    """Describe a study that may be shown. `serving` lists the pipelines that have a worker."""
    study = current.study
    frames = provisional.shown_frames(session, study, current.images)
    waiting = [each for each, frame in zip(current.images, frames, strict=True) if frame.outcome is None]
    if study.route in PIPELINES and study.route not in serving:
        warnings.append(WORKER_DOWN)
    elif any(now() - each.received_at > BEHIND_AFTER for each in waiting):
        warnings.append(WORKER_BEHIND)
    latest = list(enumerate(frames, 1))[::-1][:STILLS_SHOWN]
    stills = [_still(position, frame) for position, frame in latest]
    overlays = {
        still.overlay: frame.outcome
        for still, (_, frame) in zip(stills, latest, strict=True)
        if still.overlay and isinstance(frame.outcome, Finding)
    }
    is_open = study.state in provisional.OPEN_STATES
    report = None if is_open else provisional.report_of(session, study)
    idle = max(now() - current.last_capture, timedelta(0))
    identity = study.identity.values
    patient = patient_study.as_dataset(study.identity.patient_study)
    shown = RoomStudy(
        id=study.id,
        patient_name=person_name(identity.name),
        patient_id=identity.patient_id or "None",
        born=str(written_date(patient, "PatientBirthDate") or "Not stated"),
        examined=_examined(patient),
        examination=SPECS[study.route].title if study.route in SPECS else "Unknown examination",
        validated=all(frame.is_validated for frame in frames),
        summary=report.summary if report else None,
        sites_may_move=is_open
        and any(isinstance(each.outcome, Finding) and each.outcome.sites for each in frames),
        idle_seconds=int(idle.total_seconds()),
        is_old=idle > OLD_AFTER,
        stills=stills,
    )
    return Snapshot(RoomScreen(study=shown, warnings=warnings), study.study_uid, overlays)


def _warnings_of_mixing(settings: Settings, room: Room, current: CurrentStudy) -> list[str]:
    """List the signs that the stills of several rooms arrive as those of one."""
    warnings = []
    is_archive = any(each.ae_title == room.origin for each in settings.destinations)
    if is_archive and not current.images[-1].capture.station:
        warnings.append(
            f"These stills name no station, and may be from any room that sends to {room.origin}."
        )
    if current.is_interleaved:
        warnings.append(INTERLEAVED)
    if current.has_foreign_images:
        warnings.append(FOREIGN_IMAGES)
    return warnings


def _examined(header: Dataset) -> str:
    time = text(header, "StudyTime")
    parts = [str(written_date(header, "StudyDate") or ""), f"{time[:2]}:{time[2:4]}" if time[2:4] else ""]
    return " ".join(filter(None, parts)) or "Not stated"


def _still(position: int, shown: ShownFrame) -> RoomStill:
    outcome = shown.outcome
    still = RoomStill(
        position=position,
        image_id=shown.image_id,
        frame=shown.frame,
        status="analysing",
        statement="Being analysed",
    )
    if isinstance(outcome, NotAssessed):
        still.status = "not assessed"
        still.statement = f"Not assessed: {outcome.reason}"
    elif outcome:
        still.status = "reported" if shown.is_reported else "provisional"
        still.statement = outcome.statement
        still.positive = outcome.positive
        if outcome.region or outcome.sites:
            marks = outcome.model_dump_json(include={"region", "sites"})
            digest = hashlib.sha256(marks.encode()).hexdigest()[:16]
            still.overlay = overlay_path(shown.image_id, shown.frame, digest)
    return still


def overlay_path(image_id: int, frame: int, digest: str) -> str:
    """Return an overlay's path. It changes with the marks, so that a screen never keeps outdated ones."""
    return f"/api/images/{image_id}/frames/{frame}/room/{digest}"
