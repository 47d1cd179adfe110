"""This module tracks a study's patient: it adopts corrections, and settles conflicts as a person decides."""

from collections.abc import Callable, Sequence
from dataclasses import asdict

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.imaging.identity import ISSUERS, Conflict, Identity
from dicom_node.ledger import audit
from dicom_node.ledger.studies.refusals import RefusedActionError
from dicom_node.ledger.tables import Arrival, Image, Study, StudyIdentity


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
    identities = [study.identity, *(each for each in study.identities if each.id in counted_ids)]
    return next(filter(None, (values.conflict_with(each.values) for each in identities)), None)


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


def adopt_last(session: Session, study: Study, actor: str) -> None:
    """Let the last image in conflict name the patient, and the last of each SOP Instance UID count."""
    if not all(report.retraction for report in study.reports):
        raise RefusedActionError(
            f"Study {study.id} has results from before. Retract them first.", "Run `scopenode retract`."
        )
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
    from dicom_node.imaging.headers import written_date  # Imports pydicom, which most commands do without.
    from dicom_node.results import patient_study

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
    from dicom_node.results import patient_study  # Imports pydicom, which most commands do without.

    earlier = study.identity.patient_study
    return register(
        session,
        study,
        whole,
        lambda: patient_study.completed(stated.patient_study, stated.values, whole, earlier),
    )


def _in_order_of_arrival(session: Session, study: Study) -> Sequence[Image]:
    last_arrival = select(func.max(Arrival.id)).where(Arrival.image_id == Image.id).scalar_subquery()
    return session.scalars(select(Image).filter_by(study_id=study.id).order_by(last_arrival, Image.id)).all()
