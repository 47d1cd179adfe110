"""This module reads the patient of any message, and the corrections and merges of ADT messages."""

import re
from collections.abc import Iterator

from dicom_node.clinical.matching import Patient, issuer_fits
from dicom_node.ledger.studies.patients import PatientUpdate
from dicom_node.network.hl7.message import NULL, Condition, Message, MessageError, Segment, groups

UPDATES = ("A08", "A31")
MERGES = ("A40", "A34", "A47")
MAX_LENGTH = 64
"""DICOM allows a Patient ID, an issuer and a name so many characters."""
SEXES = {"F": "F", "M": "M", "O": "O", "A": "O", "N": "O"}


def patient_of(segment: Segment, field: int, own_issuer: str) -> Patient:
    """Choose among a field's identifiers the one that the PACS uses: by issuer, or else by type."""
    types = {}
    for each in segment.repetitions(field):
        issuers = [segment.text(field, 4, part, repetition=each) for part in (1, 2)]
        is_own = own_issuer and issuer_fits(own_issuer, issuers)
        issuer = own_issuer if is_own and any(issuers) else issuers[0] or issuers[1]
        if patient_id := segment.text(field, repetition=each):
            types[Patient(patient_id, issuer)] = segment.text(field, 5, repetition=each)
    place = f"{segment.name}-{field}"
    if not types:
        raise MessageError(Condition.REQUIRED_FIELD_MISSING, f"{place} has no Patient ID")
    candidates = [each for each in types if own_issuer and each.issuer == own_issuer] or list(types)
    for wanted in "MR", "PI":
        candidates = [each for each in candidates if types[each] == wanted] or candidates
    if len(candidates) > 1:
        raise MessageError(
            Condition.UNKNOWN_KEY_IDENTIFIER,
            f"{place} has several Patient IDs. Name the PACS's issuer under [laboratory] in the settings",
        )
    patient = candidates[0]
    if any(len(part) > MAX_LENGTH or "\\" in part for part in patient):
        raise MessageError(Condition.DATA_TYPE_ERROR, f"{place} is too long for DICOM, or has a backslash")
    return Patient(patient.id, patient.issuer or own_issuer)


def by_patient(message: Message) -> list[list[Segment]]:
    """Split a message into the segments of each patient. Each group starts with its PID."""
    if not (patients := list(groups(message.segments, "PID"))):
        raise MessageError(Condition.SEGMENT_SEQUENCE_ERROR, "it has no PID segment")
    return patients


def read_updates(message: Message, own_issuer: str) -> Iterator[PatientUpdate]:
    """Yield what an update says of each of its patients."""
    for pid, *_ in by_patient(message):
        yield _update(message, pid, own_issuer)


def read_merges(message: Message, own_issuer: str) -> Iterator[tuple[Patient, PatientUpdate]]:
    """Yield each former patient of a merge, with what it says of the surviving one."""
    for pid, *others in by_patient(message):
        if not (merged := [each for each in others if each.name == "MRG"]):
            raise MessageError(Condition.SEGMENT_SEQUENCE_ERROR, "it has no MRG segment after its PID")
        update = _update(message, pid, own_issuer)
        for segment in merged:
            # A former ID that names no issuer is of the surviving one's.
            yield patient_of(segment, 1, own_issuer or update.patient.issuer), update


def _update(message: Message, pid: Segment, own_issuer: str) -> PatientUpdate:
    stated = {"name": _name(pid), "sex": SEXES.get(pid.text(8).upper())}
    # A year or a month alone is no birth date that DICOM could hold.
    if not re.fullmatch(r"\d{4}|\d{6}", pid.text(7)) and (born := pid.day(7)):
        stated["birth_date"] = f"{born:%Y%m%d}"
    demographics = {name: value for name, value in stated.items() if value}
    demographics |= {name: "" for name, field in (("birth_date", 7), ("sex", 8)) if pid.raw(field) == NULL}
    recorded = (event.moment(2) for event in message.named("EVN"))
    issued_at = next(recorded, None) or message.header.moment(7)
    return PatientUpdate(patient_of(pid, 3, own_issuer), demographics, issued_at)


def _name(pid: Segment) -> str:
    """Return the legal name, or else the first, as a DICOM Person Name. That has prefix before suffix."""
    legal = next((each for each in pid.repetitions(5) if pid.text(5, 7, repetition=each) == "L"), 1)
    parts = (pid.text(5, component, repetition=legal) for component in (1, 2, 3, 5, 4))
    plain = (" ".join(re.sub(r"[\\=^]", " ", part).split()) for part in parts)
    return "^".join(plain)[:MAX_LENGTH].rstrip("^ ")
