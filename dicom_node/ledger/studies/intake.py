"""This module enters received images in the ledger."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import String, bindparam, delete, exists, insert, select, update
from sqlalchemy.orm import Session

from dicom_node.imaging.headers import Header
from dicom_node.imaging.identity import Conflict, Identity
from dicom_node.imaging.routing import Route
from dicom_node.ledger import audit, node_status
from dicom_node.ledger.spool import Spool, StoredFile
from dicom_node.ledger.studies import erasure, identity, lifecycle, origins, quiet_period
from dicom_node.ledger.tables import Arrival, Hold, Image, State, Study, StudyIdentity, TrainingPull, now
from dicom_node.results import patient_study
from dicom_node.settings import Settings
from models.plugins import PIPELINES

# These statements are built once, since they run for every image.
_STUDY = select(Study).where(Study.study_uid == bindparam("uid"))
_SAME_UID = select(Image).where(Image.sop_instance_uid == bindparam("uid")).order_by(Image.id)
_ADD_IMAGE = insert(Image)
_ADD_ARRIVAL = insert(Arrival)
_TARGET = bindparam("target", type_=String)
_IS_PULLED_FOR_TRAINING = exists().where(TrainingPull.study_uid == bindparam("uid"))
_OPEN_STUDY = (
    select(
        Study.id,
        Study.route,
        Study.bulk,
        Study.state,
        StudyIdentity.id.label("identity_id"),
        quiet_period.UNRETRACTED_REPORTS.label("reports"),
        _IS_PULLED_FOR_TRAINING.label("for_training"),
    )
    .join(StudyIdentity)
    .where(
        Study.study_uid == bindparam("uid"),
        StudyIdentity.status == "current",
        *(getattr(StudyIdentity, each.name) == bindparam(each.name) for each in fields(Identity)),
        Study.bulk <= bindparam("in_bulk"),
        (Study.route == _TARGET) | (_TARGET == "unknown"),
        (Study.state == State.RECEIVING) | ((Study.state == State.HELD) & (Study.route == "unknown")),
        ~exists().where(Image.sop_instance_uid == bindparam("image_uid")),
    )
)
_KEEP_OPEN = update(Study).where(Study.id == bindparam("study")).values(closes_at=bindparam("until"))


@dataclass(frozen=True)
class Origin:
    """An origin is the peer or the account that an image comes from."""

    name: str
    """The name is a peer's AE title, or "account NAME"."""
    actor: str
    """The audit log records it under this name, which includes its address."""
    called_ae_title: str = ""
    bulk: bool = False
    detail: dict[str, Any] = field(default_factory=dict)
    """These values are added to each image's audit row."""


class Comparison(NamedTuple):
    """A comparison says how an incoming image relates to a known one with its SOP Instance UID."""

    is_same_picture: bool
    is_known_file_intact: bool


@dataclass(frozen=True)
class IncomingImage:
    """An incoming image is stored in the spool, and waits to be entered in the ledger."""

    header: Header
    route: Route
    file: StoredFile
    origin: Origin
    comparisons: Mapping[str, Comparison] = field(default_factory=dict)
    """Each comparison is listed under the known image's path."""


class Admission(NamedTuple):
    """An admission tells the receiver whether to keep an image's file, or to compare it first."""

    needs_file: bool = True
    compare_with: Sequence[Image] = ()
    """If there are any, nothing was entered. Compare with them outside the transaction, and ask again."""


def admit(session: Session, spool: Spool, settings: Settings, incoming: IncomingImage) -> Admission:
    """File an image under its study, and reopen or hold that study as the image demands."""
    if _join_open_study(session, settings, incoming):
        return Admission()
    same_uid = session.scalars(_SAME_UID, {"uid": incoming.header.sop_instance_uid}).all()
    if uncompared := [earlier for earlier in same_uid if earlier.path not in incoming.comparisons]:
        for earlier in uncompared:  # The caller reads them after this session has ended.
            session.expunge(earlier)
        return Admission(compare_with=uncompared)
    return Admission(_Intake(session, spool, settings, incoming, same_uid).run())


def _join_open_study(session: Session, settings: Settings, incoming: IncomingImage) -> bool:
    """Add an image that changes nothing but its study's closing time, and tell whether it was one.

    Most images are of this kind, and the ORM would take far longer.
    """
    header = incoming.header
    parameters = vars(header.identity) | {
        "uid": header.study_uid,
        "image_uid": header.sop_instance_uid,
        "target": incoming.route.target,
        "in_bulk": incoming.origin.bulk,
    }
    connection = session.connection()
    study = connection.execute(_OPEN_STUDY, parameters).first()
    if study is None:
        return False
    image_id = _add_image(session, incoming, study.id, study.identity_id)
    _add_arrival(session, settings, incoming.origin, image_id, study.for_training)
    _record(session, "image.stored", incoming)
    closes_at = quiet_period.closing_time(settings.quiet_period, study.reports)
    connection.execute(_KEEP_OPEN, {"study": study.id, "until": closes_at})
    if study.route in PIPELINES:
        lifecycle.need_worker(session, study.id, study.route, study.bulk)
    return True


class _Intake:
    """This class admits one image that starts a study, is known already, or changes something."""

    def __init__(
        self,
        session: Session,
        spool: Spool,
        settings: Settings,
        incoming: IncomingImage,
        same_uid: Sequence[Image],
    ) -> None:
        """Find or create the image's study. `same_uid` lists the known images with its SOP Instance UID."""
        self.session = session
        self.spool = spool
        self.settings = settings
        self.incoming = incoming
        self.same_uid = same_uid
        self.study = session.scalar(_STUDY, {"uid": incoming.header.study_uid}) or self._new_study()
        self.same_uid_in_study = [earlier for earlier in same_uid if earlier.study_id == self.study.id]
        encoded = partial(patient_study.read, spool.root / incoming.file.path)
        self.identity = identity.register(session, self.study, incoming.header.identity, encoded)
        self.needs_file = False

    def run(self) -> bool:
        """Enter the image, and tell whether its file is needed."""
        counted = next((earlier for earlier in self.same_uid_in_study if not earlier.conflict), None)
        rivals = [counted] if counted else [earlier for earlier in self.same_uid if not earlier.conflict]
        is_confirmed = identity.confirm_by_image(self.session, self.study, self.identity.values)
        conflict = identity.conflict_with_study(self.session, self.study, self.identity.values)
        if not conflict and not all(map(self._is_same_picture, rivals)):
            conflict = Conflict.PIXELS
        if conflict:
            self._admit_conflicting(conflict, disputes_patient=bool(counted) and conflict != Conflict.PIXELS)
        else:
            self._admit_own(counted, is_confirmed)
        self._flag_other_patients()
        return self.needs_file

    def _admit_conflicting(self, conflict: Conflict, disputes_patient: bool) -> None:
        """Store an image that contradicts its study, and hold the study unless a person has settled this."""
        repeats = (
            earlier
            for earlier in self.same_uid_in_study
            if earlier.conflict and earlier.identity is self.identity
        )
        known = next(filter(self._is_same_picture, repeats), None)
        is_settled = (
            known and known.left_out and known.conflict != Conflict.CORRECTED and not disputes_patient
        )
        image = self._store(known)
        if not is_settled:
            image.conflict = conflict
            image.left_out = False
            lifecycle.hold(self.session, self.study, Hold.CONFLICT)

    def _admit_own(self, counted: Image | None, is_confirmed: bool) -> None:
        """Store an image of the study's own patient, and reopen the study if that changes its results.

        `counted` is the known image with the same SOP Instance UID that the study's report covers, if any.
        `is_confirmed` says that the image has just confirmed an identity which the hospital announced.
        """
        session = self.session
        study = self.study
        recipients = origins.recipients(session, study, self.settings.destinations)
        moved_away = (earlier for earlier in self.same_uid_in_study if earlier.conflict == Conflict.MOVED)
        known = counted or next(filter(self._is_same_picture, moved_away), None)
        is_corrected = identity.follow(session, study, self.identity, known.identity if known else None)
        image = self._store(known)
        image.conflict = None
        image.left_out = False
        if not counted:
            self._join_route()
            study.bulk &= self.incoming.origin.bulk

        was_stopped = study.state in (State.HELD, State.FAILED, State.EXPIRED, State.DISCARDED)
        is_owed_elsewhere = (
            study.state in lifecycle.REPORT_IS_COMPLETE
            and not study.hold
            and (origins.recipients(session, study, self.settings.destinations) - recipients)
        )
        is_news = not counted or is_corrected or is_confirmed
        if is_news or is_owed_elsewhere or (self.needs_file and was_stopped):
            quiet_period.restart(study, self.settings.quiet_period)
            lifecycle.reopen(session, study)
        elif study.state == State.RECEIVING:  # A sender that starts over has not finished yet.
            quiet_period.restart(study, self.settings.quiet_period)

    def _store(self, known: Image | None) -> Image:
        """Add the image, or give a known one this file if its own is gone, damaged or outdated."""
        session = self.session
        if known is None:
            image_id = _add_image(session, self.incoming, self.study.id, self.identity.id)
            image = session.get_one(Image, image_id)
            action = "image.stored"
        elif known.identity.values.differences(self.identity.values):
            image = self._replace_file(known)
            action = "image.corrected"
        elif known.purged or known.damaged or not self.incoming.comparisons[known.path].is_known_file_intact:
            image = self._replace_file(known)
            action = "image.restored"
        else:
            image = known
            action = "image.duplicate"
        self.needs_file = action != "image.duplicate"
        if self.needs_file:
            lifecycle.keep_files(session, self.study)
        _record(session, action, self.incoming)
        self._note_arrival(image)
        return image

    def _replace_file(self, image: Image) -> Image:
        file = self.incoming.file
        if not image.purged:
            self.spool.discard_on_commit(self.session, image.path)
        if image.sha256 != file.sha256:
            image.bundle_checksum = None
            image.attempts = 0
        image.path = file.path
        image.sha256 = file.sha256
        image.pixel_sha256 = self.incoming.header.pixel_sha256
        image.identity = self.identity
        image.purged = False
        image.damaged = False
        return image

    def _note_arrival(self, image: Image) -> None:
        """Record this arrival, in place of an earlier one of the image from the same origin."""
        origin = self.incoming.origin
        for_training = bool(
            self.session.scalar(select(_IS_PULLED_FOR_TRAINING), {"uid": self.study.study_uid})
        )
        destination = origins.destination_for(origin.name, self.settings.destinations)
        self.session.execute(
            delete(Arrival).filter_by(
                image_id=image.id, origin=origin.name, destination=destination, for_training=for_training
            )
        )
        _add_arrival(self.session, self.settings, origin, image.id, for_training)

    def _join_route(self) -> None:
        """Let the new image's headers change the study's route."""
        study = self.study
        before = Route(study.route, study.route_reason)
        after = before.joined_by(self.incoming.route)
        if after != before:
            lifecycle.set_route(self.session, study, *after)

    def _flag_other_patients(self) -> None:
        """Hold each study of another patient that has this very image, since one of the two is wrong."""
        for earlier in self.same_uid:
            if earlier.study_id == self.study.id or earlier.conflict or not self._is_same_picture(earlier):
                continue
            other = self.session.get_one(Study, earlier.study_id)
            if not other.identity.values.conflict_with(self.identity.values):
                continue
            has_ended = other.state in (State.EXPIRED, State.DISCARDED) or other.hold == Hold.RETRACTED
            earlier.conflict = Conflict.MOVED
            earlier.left_out = has_ended and not other.current_report
            moved = {"sop_instance_uid": earlier.sop_instance_uid, "to_study_uid": self.study.study_uid}
            audit.record(self.session, "image.moved", other.study_uid, self.incoming.origin.actor, **moved)
            if not earlier.left_out:
                lifecycle.hold(self.session, other, Hold.CONFLICT)

    def _is_same_picture(self, earlier: Image) -> bool:
        return self.incoming.comparisons[earlier.path].is_same_picture

    def _new_study(self) -> Study:
        header = self.incoming.header
        study = Study(
            study_uid=header.study_uid,
            patient_id=header.identity.patient_id,
            patient_name=header.identity.name,
            accession_number=header.identity.accession_number,
            device=header.device,
            bulk=self.incoming.origin.bulk,
            route="unknown",
            route_reason="",
            closes_at=now(),
            last_version=erasure.last_erased_version(self.session, header.study_uid),
            reconciled=node_status.read(self.session).restore is None,
        )
        self.session.add(study)
        self.session.flush()
        lifecycle.set_route(self.session, study, *self.incoming.route)
        return study


def _add_image(session: Session, incoming: IncomingImage, study_id: int, identity_id: int) -> int:
    image = incoming.file._asdict() | {
        "study_id": study_id,
        "identity_id": identity_id,
        "sop_instance_uid": incoming.header.sop_instance_uid,
        "pixel_sha256": incoming.header.pixel_sha256,
    }
    inserted: Any = session.connection().execute(_ADD_IMAGE, image).inserted_primary_key
    return int(inserted[0])


def _add_arrival(
    session: Session, settings: Settings, origin: Origin, image_id: int, for_training: bool
) -> None:
    arrival = {
        "image_id": image_id,
        "origin": origin.name,
        "destination": origins.destination_for(origin.name, settings.destinations),
        "for_training": for_training,
    }
    session.connection().execute(_ADD_ARRIVAL, arrival)


def _record(session: Session, action: str, incoming: IncomingImage) -> None:
    header = incoming.header
    origin = incoming.origin
    image = {"sop_instance_uid": header.sop_instance_uid, "sha256": incoming.file.sha256}
    audit.record(session, action, header.study_uid, origin.actor, **origin.detail, **image)
