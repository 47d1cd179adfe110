"""This module removes a patient from the ledger and the spool.

The audit log stays whole, since it names nobody.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import delete, exists, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, undefer

from dicom_node.clinical.matching import Patient, issuer_fits, loose, qualified_id, same_id
from dicom_node.errors import UserError, cause
from dicom_node.imaging.headers import text
from dicom_node.imaging.identity import Conflict, Identity
from dicom_node.imaging.image_file import open_image
from dicom_node.ledger import audit
from dicom_node.ledger.audit import reasons
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import clinical, deliveries, dispatch, identity, lifecycle, merges, retention
from dicom_node.ledger.studies.orders import orders_of
from dicom_node.ledger.tables import (
    Arrival,
    AuditEvent,
    ClinicalRecord,
    Conclusion,
    Delivery,
    Hold,
    Image,
    Job,
    Pseudonym,
    Report,
    ReportedFrame,
    Result,
    Review,
    ShadowRun,
    SignOff,
    Study,
    StudyIdentity,
    TypedReason,
    Validation,
)
from models.card import PATIENTS_FILE

MIN_MENTIONED_ID_LENGTH = 4
"""A shorter ID in somebody else's typed reason is more likely some other number."""


@dataclass
class Erasure:
    """An erasure sums up what was removed, and what is left for a person to do."""

    studies: int = 0
    clinical_records: int = 0
    destinations: set[str] = field(default_factory=set)
    """These destinations may have results of the patient."""
    unnotified: set[str] = field(default_factory=set)
    """These destinations had yet to hear of a retraction."""
    exports: set[str] = field(default_factory=set)
    has_namesake: bool = False
    """The ID is still known under another issuer."""

    def sentences(self) -> list[str]:
        """Return what to tell the person who asked for the erasure."""
        lines = [
            f"The patient is erased. Studies: {self.studies}. Clinical records: {self.clinical_records}."
        ]
        if self.destinations:
            lines.append(f"Results that were sent stay in {', '.join(sorted(self.destinations))}.")
        if self.unnotified:
            lines.append(
                f"A retraction had not yet reached {', '.join(sorted(self.unnotified))}. Tell them yourself."
            )
        if self.exports:
            lines.append(
                f"Their pictures were exported to {', '.join(sorted(self.exports))}. Remove them there."
            )
        if self.has_namesake:
            lines.append("The same ID under another issuer, or none, is another patient, and was not erased.")
        return [*lines, "A backup keeps them until it is next written."]


def find_patient(session: Session, patient_id: str, issuer: str | None) -> list[StudyIdentity]:
    """List a patient's identities in all studies, with former, conflicting and merged ones."""
    patient_id = " ".join(patient_id.split())
    found = _identities_with_id(session, patient_id, issuer)
    for other in _merged_with(session, patient_id, issuer, found):
        alike = session.scalars(select(StudyIdentity).filter_by(patient_id=other.id)).all()
        found += [each for each in alike if issuer_fits(other.issuer, _issuers(each, alike))]
    return list(dict.fromkeys(found))


def _merged_with(
    session: Session, patient_id: str, issuer: str | None, identities: Sequence[StudyIdentity]
) -> list[Patient]:
    """List the IDs on either side of a patient's merges, apart from the one by which she is named."""
    rows = merges.of(session, [patient_id]).into(_named(patient_id, issuer, identities))
    sides = {Patient(row.former_id, row.former_issuer) for row in rows}
    sides |= {Patient(row.surviving_id, row.surviving_issuer) for row in rows}
    return sorted(each for each in sides if each.id != patient_id or (issuer and each.issuer != issuer))


def _named(patient_id: str, issuer: str | None, identities: Sequence[StudyIdentity]) -> Patient:
    """Return the patient who is to be erased, with the issuer that her studies state if none was given."""
    stated = (each.values.stated_issuer for each in identities if each.patient_id == patient_id)
    return Patient(patient_id, issuer or next(filter(None, stated), ""))


def _identities_with_id(session: Session, patient_id: str, issuer: str | None) -> list[StudyIdentity]:
    found = session.scalars(select(StudyIdentity).filter_by(patient_id=patient_id)).all()
    issuers = {each: _issuers(each, found) for each in found}
    if issuer is not None:
        return [each for each in found if issuer in issuers[each] or (issuer == "" and not issuers[each])]
    names = sorted({own[0] if own else "" for own in issuers.values()})
    if len(names) > 1:
        raise _several_issuers(names)
    return list(found)


def erase(
    ledger: Ledger, spool: Spool, patient_id: str, issuer: str | None, reason: str, actor: str
) -> Erasure:
    """Erase a patient. Running it again finishes an erasure that was interrupted."""
    patient_id = " ".join(patient_id.split())
    if not patient_id:
        raise UserError("Give the Patient ID.")
    reason = reasons.normalise(reason)
    erasure = Erasure()
    with ledger.write() as session:
        identities = find_patient(session, patient_id, issuer)
        values = [Identity(patient_id), *(each.values for each in identities)]
        studies = [session.get_one(Study, each) for each in sorted({each.study_id for each in identities})]
        study_ids = [study.id for study in studies]
        study_uids = [study.study_uid for study in studies]
        merged_with = _merged_with(session, patient_id, issuer, identities)
        has_orders_or_merges = _erase_orders_and_merges(session, _named(patient_id, issuer, identities))
        discarded: set[str] = set()
        for study in studies:
            discarded |= _erase_from_study(session, spool, study, identities, actor, erasure)
        erasure.studies = len(studies)
        erasure.has_namesake = bool(
            session.scalar(select(StudyIdentity.id).filter_by(patient_id=patient_id).limit(1))
        )
        _erase_clinical_records(session, values, issuer, study_uids, erasure)
        _erase_pseudonym(session, spool, values)
        for other in merged_with:
            hers = [Identity(other.id), *values[1:]]
            _erase_clinical_records(session, hers, other.issuer or issuer, study_uids, erasure)
            _erase_pseudonym(session, spool, hers)
        values += [Identity(other.id) for other in merged_with]
        if is_known := bool(erasure.studies or erasure.clinical_records or has_orders_or_merges):
            _erase_mentions(session, values)
            typed = reasons.keep(session, _without_patient(reason, values))
            audit.record(
                session, "patient.erased", None, actor, studies=erasure.studies, reason_sha256=typed.sha256
            )
        _erase_unfinished_files(session, spool, patient_id, issuer, study_ids, discarded)
    try:
        ledger.compact()
    except DBAPIError as error:
        raise UserError(
            f"The patient's rows are gone, but the database's free pages were not cleared: {cause(error)}. "
            "Run this again."
        ) from error
    if not is_known:
        raise UserError(
            "The node knows no such patient. Check the ID, with its leading zeros, and the issuer."
        )
    return erasure


def last_erased_version(session: Session, study_uid: str) -> int:
    """Return the last report version of a study that was erased, so that no version is written twice."""
    erased = select(AuditEvent.detail).filter_by(study_uid=study_uid, action="study.erased")
    return max((int(json.loads(detail)["last_version"]) for detail in session.scalars(erased)), default=0)


def _issuers(own: StudyIdentity, namesakes: Sequence[StudyIdentity]) -> list[str]:
    """List the names of an identity's issuer. An identity that states none has that of its study."""
    stating = [own]
    if not own.values.stated_issuer:
        stating = [each for each in namesakes if each.study_id == own.study_id and each.status == "current"]
    return [name for each in stating for name in (each.issuer, each.universal_issuer) if name]


def _erase_from_study(
    session: Session,
    spool: Spool,
    study: Study,
    identities: Collection[StudyIdentity],
    actor: str,
    erasure: Erasure,
) -> set[str]:
    """Remove what is the patient's, and return its files' paths. Another patient's images stay."""
    images = session.scalars(select(Image).filter_by(study_id=study.id).order_by(Image.id)).all()
    erased_identities = {each for each in study.identities if each in identities}
    was_theirs = study.identity in erased_identities
    if was_theirs:
        # What a correction replaced are this patient's pictures too, under a wrong name.
        disputed = {image.identity for image in images if image.conflict not in (None, Conflict.CORRECTED)}
        other_patients = disputed - erased_identities
        erased_identities = set(study.identities) - other_patients
    erased_reports = [
        report for report in study.reports if was_theirs or report.identity in erased_identities
    ]
    erased_images = [image for image in images if image.identity in erased_identities]
    left = [image for image in images if image.identity not in erased_identities]
    _note_copies(session, study, erased_reports, was_theirs, erasure)
    paths = {result.path for report in erased_reports for result in report.results}
    paths |= {image.path for image in erased_images}
    for path in paths:
        spool.discard_on_commit(session, path)
    _delete_reports(session, study, erased_reports)
    _delete_images(session, erased_images)
    if was_theirs or erased_reports:
        # A sign-off holds the findings of all the images that it covered, and a typed comment.
        session.execute(delete(SignOff).filter_by(study_id=study.id))
    if was_theirs:
        for table in Conclusion, ReportedFrame, ShadowRun, Job:
            session.execute(delete(table).filter_by(study_id=study.id))
    session.execute(
        delete(StudyIdentity).where(StudyIdentity.id.in_([each.id for each in erased_identities]))
    )
    session.expire(study, ["identities", "reports"])
    audit.record(
        session,
        "study.erased",
        study.study_uid,
        actor,
        images=len(erased_images),
        last_version=study.last_version,
    )
    if not left:
        session.execute(delete(StudyIdentity).filter_by(study_id=study.id))
        session.execute(delete(Study).filter_by(id=study.id))
    elif was_theirs:
        identity.make_current(study, left[-1].identity)
        identity.make_patient(study, left[-1].identity, left)
        study.for_training = False
        lifecycle.hold(session, study, Hold.CONFLICT, actor)
    else:
        dispatch.update_state(session, study)
    return paths


def _note_copies(
    session: Session, study: Study, reports: Sequence[Report], was_theirs: bool, erasure: Erasure
) -> None:
    """Note the destinations and the exports that still hold the patient's data."""
    of_reports = deliveries.of_study(study, Report.id.in_([each.id for each in reports]))
    for delivery in deliveries.listed(session, of_reports):
        if delivery.sent:
            erasure.destinations.add(delivery.destination)
        if delivery.result.is_notice and delivery.state in deliveries.UNFINISHED:
            erasure.unnotified.add(delivery.destination)
    if was_theirs:
        exported = select(AuditEvent.detail).filter_by(study_uid=study.study_uid, action="study.exported")
        erasure.exports |= {json.loads(each)["folder"] for each in session.scalars(exported)}


def _delete_reports(session: Session, study: Study, reports: Sequence[Report]) -> None:
    ids = [report.id for report in reports]
    for report in reports:
        if report.retraction:
            reasons.erase(report.retraction)
    session.execute(delete(Delivery).where(deliveries.of_study(study, Report.id.in_(ids))))
    session.execute(delete(Result).where(Result.report_id.in_(ids)))
    session.execute(delete(Report).where(Report.id.in_(ids)))


def _delete_images(session: Session, images: Sequence[Image]) -> None:
    ids = [image.id for image in images]
    for table in Review, ReportedFrame, Arrival:
        session.execute(delete(table).where(table.image_id.in_(ids)))
    session.execute(delete(Image).where(Image.id.in_(ids)))


def _erase_clinical_records(
    session: Session,
    values: Sequence[Identity],
    issuer: str | None,
    study_uids: Sequence[str],
    erasure: Erasure,
) -> None:
    """Remove the patient's clinical records, with those whose leading zeros a spreadsheet may have dropped.

    Her studies are gone by now, so any that is left under such an ID is another patient's.
    """
    patient_id = values[0].patient_id
    alike = session.scalars(select(ClinicalRecord).filter_by(patient_key=loose(patient_id))).all()
    issuers = {name for each in values for name in (each.issuer, each.universal_issuer, issuer) if name}
    if not issuers and issuer is None:
        issuers = {row.issuer for row in alike if row.issuer and same_id(row.patient_id, patient_id)}
        if len(issuers) > 1:
            raise _several_issuers(issuers)
    others = [study.identity.values for study in clinical.studies_like(session, [patient_id])]
    their_numbers = {loose(each.accession_number) for each in others} - {""}
    her_numbers = {loose(each.accession_number) for each in values} - {""}

    def is_hers(row: ClinicalRecord) -> bool:
        if row.study_uid:
            return row.study_uid in study_uids
        if row.issuer and not (issuers and issuer_fits(row.issuer, issuers)):
            return False
        if (number := loose(row.accession_number)) in her_numbers | their_numbers:
            return number not in their_numbers or bool(row.issuer and same_id(row.patient_id, patient_id))
        is_anothers = any(
            same_id(row.patient_id, each.patient_id)
            and issuer_fits(row.issuer, [each.issuer, each.universal_issuer])
            for each in others
        )
        return not is_anothers and len(row.patient_id) <= len(patient_id)

    ids = [row.id for row in alike if is_hers(row)]
    erasure.has_namesake |= any(row.id not in ids and same_id(row.patient_id, patient_id) for row in alike)
    is_orphan = ~exists().where(Study.study_uid == ClinicalRecord.study_uid)
    entries = ClinicalRecord.study_uid.in_(study_uids) & (is_orphan | (ClinicalRecord.patient_id == ""))
    deletion = delete(ClinicalRecord).where(ClinicalRecord.id.in_(ids) | entries)
    erasure.clinical_records += session.connection().execute(deletion).rowcount


def _erase_orders_and_merges(session: Session, patient: Patient) -> bool:
    """Remove a patient's orders and merges, and tell whether she had any."""
    orders = orders_of(session, *patient)
    issuers = {order.issuer for order in orders if order.issuer and same_id(order.patient_id, patient.id)}
    if not patient.issuer and len(issuers) > 1:
        raise _several_issuers(issuers)
    rows = [*orders, *merges.of(session, [patient.id]).into(patient)]
    for row in rows:
        session.delete(row)
    return bool(rows)


def _erase_pseudonym(session: Session, spool: Spool, values: Sequence[Identity]) -> None:
    """Remove the patient's pseudonym. The one under her bare ID stays while another patient may have it."""
    key = loose(values[0].patient_id)
    others = {
        qualified_id(study.patient_id, study.identity.values.stated_issuer)
        for study in clinical.studies_like(session, [values[0].patient_id])
    }
    own = {qualified_id(values[0].patient_id, each.stated_issuer) for each in values}
    if not all(session.get(Pseudonym, each) for each in others):
        others.add(key)
    session.execute(delete(Pseudonym).where(Pseudonym.patient.in_(own - others)))
    if not others:
        _erase_from_lists(session, spool, key)


def _several_issuers(names: Iterable[str]) -> UserError:
    choices = ", ".join(f'"{name}"' if name else '"" (none stated)' for name in sorted(names))
    return UserError(f"This Patient ID is known under several issuers: {choices}. Name one with --issuer.")


def _erase_from_lists(session: Session, spool: Spool, key: str) -> None:
    """Replace the patient's ID in the patient lists of validations and bundles.

    A manifest of the site's own may have named patients by their IDs. The lists keep their lengths.
    """
    placeholder = f"erased-{secrets.token_hex(6)}"
    for validation in session.scalars(select(Validation).options(undefer(Validation.patients))):
        if key in validation.patients:
            validation.patients = [placeholder if each == key else each for each in validation.patients]
    for file in spool.root.glob(f"bundles/*/{PATIENTS_FILE}"):
        names = file.read_text(encoding="utf-8").splitlines()
        if key in names:
            file.write_text(
                "".join(f"{placeholder if each == key else each}\n" for each in names), encoding="utf-8"
            )


def _erase_mentions(session: Session, values: Sequence[Identity]) -> None:
    """Blank the typed reasons of other studies and of bundles that name the patient."""
    # A mention is the Patient ID, or the first two parts of the name in any order.
    mentions = [[each.patient_id] for each in values if len(each.patient_id) >= MIN_MENTIONED_ID_LENGTH]
    mentions += [parts[:2] for parts in map(_name_parts, values) if len(parts) > 1]
    for reason in session.scalars(select(TypedReason).where(TypedReason.salt != "")):
        if any(_has_all_words(reason.text, mention) for mention in mentions):
            reasons.erase(reason)


def _has_all_words(typed: str, words: Iterable[str]) -> bool:
    return all(_whole_words([word]).search(typed) for word in words)


def _erase_unfinished_files(
    session: Session,
    spool: Spool,
    patient_id: str,
    issuer: str | None,
    study_ids: Sequence[int],
    discarded: Collection[str],
) -> None:
    """Remove the patient's files that the ledger never got: a worker's drafts, and what a crash left.

    The files that are `discarded` already have markers too, and need not be read.
    """
    marked = [path for path in spool.marked() if path not in discarded]
    drafts = tuple(f"results/{study_id}-" for study_id in study_ids)
    for path in set(marked) - retention.named_among(session, marked):
        if path.startswith(drafts) or _is_of_patient(spool, path, patient_id, issuer):
            spool.discard_on_commit(session, path)


def _is_of_patient(spool: Spool, path: str, patient_id: str, issuer: str | None) -> bool:
    with suppress(Exception), open_image(spool.root / path) as image:  # It may be cut short anywhere.
        is_of_issuer = issuer is None or text(image.header, "IssuerOfPatientID") in (issuer, "")
        return is_of_issuer and text(image.header, "PatientID") == patient_id
    return False


def _without_patient(reason: str, values: Sequence[Identity]) -> str:
    """Blank the patient's ID, name, birth date and accession numbers in a typed reason."""
    words = {
        word
        for each in values
        for word in (each.patient_id, each.accession_number, each.birth_date, *_name_parts(each))
        if word
    }
    return _whole_words(words).sub("[…]", reason)[: reasons.MAX_CHARACTERS]


def _name_parts(patient: Identity) -> list[str]:
    return [word for word in re.split(r"[\^=, ]+", patient.name) if len(word) > 1 or not word.isascii()]


def _whole_words(words: Iterable[str]) -> re.Pattern[str]:
    """Match any of the words. Only ASCII neighbours count, since some scripts have no spaces."""
    longest_first = sorted(words, key=len, reverse=True)
    return re.compile(rf"(?<![a-z0-9])({'|'.join(map(re.escape, longest_first))})(?![a-z0-9])", re.IGNORECASE)
