"""This module tracks a study's patient: it adopts corrections, and settles conflicts as a person decides."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from io import BytesIO

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.imaging.identity import ISSUERS, Conflict, Identity
from dicom_node.ledger import audit
from dicom_node.ledger.studies.refusals import RefusedActionError
from dicom_node.ledger.tables import Arrival, Image, Study, StudyIdentity
lazy from dicom_node.imaging.headers import written_date
lazy from dicom_node.results import character_sets, patient_study


def register(session: Session, study: Study, values: Identity, encode: Callable[[], bytes]) -> StudyIdentity:
    """Return the study's row for an identity. A new one is current only if it is the study's first."""
    for known in study.identities:
        if known.values == values:
            return known
    added = StudyIdentity(**asdict(values), patient_study=encode(), status="other")
    study.identities.append(added)
    if len(study.identities) == 1:
        make_current(study, added)
    session.flush()
    return added


def image_counts(session: Session, study: Study) -> dict[int, int]:
    """Count the images that bear each of a study's identities, by its ID."""
    images = select(Image.identity_id, func.count()).filter_by(study_id=study.id).group_by(Image.identity_id)
    return dict(session.execute(images).all())


def conflict_with_study(session: Session, study: Study, values: Identity) -> Conflict | None:
    """Compare an identity with the study's, and with that of each image which its report would cover."""
    counted_ids = set(session.scalars(select(Image.identity_id).filter_by(study_id=study.id, conflict=None)))
    current = study.identity.values
    counted = [each.values for each in study.identities if each.id in counted_ids]
    # Images that a confirmed announcement has overtaken contradict the study, and so no longer count here.
    identities = [current, *(each for each in counted if not each.conflict_with(current))]
    return next(filter(None, map(values.conflict_with, identities)), None)


def follow_hospital(session: Session, study: Study, values: Identity, actor: str) -> None:
    """Adopt the identity that the hospital states, or only announce it if it may be another person's."""
    drop_announced(study)
    current = study.identity
    changed = values.differences(current.values)
    if not changed:
        return
    stated = register(session, study, values, lambda: _restated(current, values))
    if conflict_with_study(session, study, values):
        stated.announced = True
        audit.record(
            session, "study.announced", study.study_uid, actor, changed=changed, identity_sha256=stated.sha256
        )
    else:
        _correct(session, study, stated, actor)


def confirm_by_image(session: Session, study: Study, stated: Identity) -> bool:
    """Adopt the announced identity if an image bears it out, and tell whether it did."""
    announced = study.announced
    if not announced or stated.conflict_with(announced.values):
        return False
    # An image that fits the study as it is, or that lacks the changed values, confirms nothing.
    if is_confirmed := bool(conflict_with_study(session, study, stated)):
        adopt_announced(session, study, "node")
    return is_confirmed


def adopt_announced(session: Session, study: Study, actor: str) -> None:
    """Make the announced identity the study's own. Its images stay, since they are the same person's."""
    before = study.identity
    if announced := study.announced:
        drop_announced(study)
        _correct(session, study, announced, actor)
        before.status = "former"


def drop_announced(study: Study) -> None:
    """Let a study keep the identity that it has."""
    for each in study.identities:
        each.announced = False


def follow(session: Session, study: Study, stated: StudyIdentity, before: StudyIdentity | None) -> bool:
    """Adopt what an image of the study's own patient corrects, and tell whether the identity changed.

    `before` is what the same image stated when it last came. An image that comes again with other values is
    a correction in full. A new one only adds and changes values, since its device may not know them all;
    and if it still bears a former identity, its device has merely not heard of the correction.
    """
    current = study.identity
    is_former = stated.status == "former"
    if stated.status == "other":
        stated.status = "former"
    is_news = bool(before.values.differences(stated.values)) if before else not is_former
    if not is_news:
        return False
    # What this image never stated, it cannot take back. An issuer that is once known always stays.
    unknown = [name for name, value in asdict(before.values).items() if not value] if before else []
    whole = stated.values.completed_by(current.values, (*ISSUERS, *unknown) if before else None)
    if not whole.differences(current.values):
        return False
    _correct(session, study, _completed(session, study, stated, whole), "node")
    return True


def leave_conflicts_out(session: Session, study: Study) -> None:
    """Let the study go on with the images that it had first."""
    images = _in_order_of_arrival(session, study)
    if all(image.conflict for image in images):
        raise UserError(f"Every image of study {study.id} is in conflict. Send it again, or discard it.")
    for image in images:
        image.left_out = image.conflict is not None


def check_retracted(study: Study) -> None:
    """Refuse to give a study to what may be another person while any of its reports stands."""
    if not all(report.retraction for report in study.reports):
        raise RefusedActionError(
            f"Study {study.id} has results from before. Retract them first.", "Run `scopenode retract`."
        )


def adopt_last(session: Session, study: Study, actor: str) -> None:
    """Let the last image in conflict name the patient, and the last of each SOP Instance UID count."""
    check_retracted(study)
    images = _in_order_of_arrival(session, study)
    if not any(image.conflict not in (None, Conflict.MOVED) for image in images):
        raise UserError(f"No corrected image of study {study.id} has arrived. Send it from the PACS first.")
    # An image that a correction replaced, or that the PACS has since sent otherwise, names no patient.
    latest = {image.sop_instance_uid: image for image in images}
    claims = [
        image
        for image in images
        if image.conflict not in (None, Conflict.MOVED, Conflict.CORRECTED)
        and latest[image.sop_instance_uid] is image
    ]
    deciding = [image for image in claims if not image.left_out] or claims
    patient = deciding[-1].identity if deciding else study.identity
    if not patient.values.conflict_with(study.identity.values):
        patient = _completed(session, study, patient, patient.values.completed_by(study.identity.values))
    counted = make_patient(study, patient, images)
    _correct(session, study, patient, actor, images=counted)


def make_patient(study: Study, patient: StudyIdentity, images: Sequence[Image]) -> int:
    """Let the last of each of a patient's images count, leave all others out, and return how many count."""
    accepted = [patient.values]
    kept: set[str] = set()
    for image in reversed(images):
        values = image.identity.values
        is_theirs = image.conflict != Conflict.MOVED and not any(map(values.conflict_with, accepted))
        if is_theirs and image.sop_instance_uid not in kept:
            image.conflict = None
            kept.add(image.sop_instance_uid)
            if values not in accepted:
                accepted.append(values)
        elif image.conflict != Conflict.MOVED:
            image.conflict = Conflict.CORRECTED
        image.left_out = image.conflict is not None
    for each in study.identities:
        if each.status != "current":
            each.status = "former" if each.values in accepted else "other"
    return len(kept)


def make_current(study: Study, patient: StudyIdentity) -> None:
    """Make an identity the one under which the study is listed and reported."""
    for each in study.identities:
        if each.status == "current":
            each.status = "other" if each.values.conflict_with(patient.values) else "former"
    patient.status = "current"
    study.patient_id = patient.patient_id
    study.patient_name = patient.name
    study.accession_number = patient.accession_number
    study.examined_on = written_date(patient_study.as_dataset(patient.patient_study), "StudyDate")


def _correct(session: Session, study: Study, patient: StudyIdentity, actor: str, **detail: int) -> None:
    before = study.identity
    make_current(study, patient)
    audit.record(
        session,
        "study.corrected",
        study.study_uid,
        actor,
        changed=before.values.differences(patient.values),
        former_sha256=before.sha256,
        identity_sha256=patient.sha256,
        **detail,
    )


def _completed(session: Session, study: Study, stated: StudyIdentity, whole: Identity) -> StudyIdentity:
    """Return the row of `whole`, which is `stated` with some values taken from the current identity."""
    earlier = study.identity.patient_study
    return register(
        session,
        study,
        whole,
        lambda: patient_study.completed(stated.patient_study, stated.values, whole, earlier),
    )


def _restated(known: StudyIdentity, values: Identity) -> bytes:
    """Return a known identity's DICOM attributes with other values in them."""
    attributes = patient_study.as_keywords(known.patient_study)
    changed = values.differences(known.values)
    if not all(getattr(values, field).isascii() for field in changed):
        if not (converted := character_sets.to_utf8(attributes)):
            raise UserError("a study's character set is unknown, so it cannot take text beyond ASCII")
        attributes = converted
    for field in changed:
        keyword = "PatientID" if field == "patient_id" else patient_study.IDENTITY_KEYWORDS[field][0]
        # A merge can only take a universal issuer away.
        attributes[keyword] = [] if field == "universal_issuer" else getattr(values, field).encode()
    encoded = BytesIO()
    patient_study.verbatim(attributes).save_as(encoded, implicit_vr=False, little_endian=True)
    return encoded.getvalue()


def _in_order_of_arrival(session: Session, study: Study) -> Sequence[Image]:
    last_arrival = select(func.max(Arrival.id)).where(Arrival.image_id == Image.id).scalar_subquery()
    return session.scalars(select(Image).filter_by(study_id=study.id).order_by(last_arrival, Image.id)).all()
