"""This module reads HPV, cytology and histology from ORU messages, and enters them in the ledger."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain, pairwise
from typing import get_args

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.clinical.headings import field_of
from dicom_node.clinical.matching import LaboratoryResult, Patient, Status, loose
from dicom_node.clinical.records import DASHES, FIELDS, Record, parse_record, translated
from dicom_node.clinical.vocabulary import MAX_STATEMENT_LENGTH
from dicom_node.ledger.studies import clinical, merges
from dicom_node.ledger.tables import ClinicalRecord
from dicom_node.network.hl7 import codes
from dicom_node.network.hl7.adt import by_patient, patient_of
from dicom_node.network.hl7.message import Condition, Message, MessageError, Segment, groups
from dicom_node.network.hl7.orders import CANCELLATIONS, numbers
from dicom_node.settings.laboratory import Histology, Laboratory

# These statuses come from HL7 tables 0085 and 0123.
WITHDRAWN = ("X", "D", "W")
WITHOUT_VALUE = ("I", "O", "N", "U")
PRELIMINARY = ("P", "R", "S")
CORRECTED = ("C", "M")
CODED_TYPES = ("CE", "CWE", "CNE", "CF")
ATTACHMENT_TYPES = ("ED", "RP")
SPECIMEN_FIELDS = {"OBR": [4, 15], "SPM": [4, 8]}
SAMPLE_DATES = [("SPM", 17), ("OBR", 7), ("OBX", 14), ("OBR", 14), ("OBR", 22)]
MAX_OBSERVATIONS = 200
"""A message may have so many observations of the cervix. Others are not counted."""


@dataclass(frozen=True)
class StatedResult:
    """A stated result is what a message says of one test of one order."""

    result: LaboratoryResult
    order_numbers: Sequence[str]
    """Any of these may be the colposcopy's accession number."""
    is_news: bool
    """It is worth keeping even if the node has no earlier version."""
    has_own_time: bool
    """Its time is that of the result, and not merely that of the message."""


def read_results(message: Message, laboratory: Laboratory) -> Iterator[StatedResult]:
    """Yield the results of the cervix that a message holds. One that is not understood refuses them all."""
    if not message.named("OBR"):
        raise MessageError(Condition.SEGMENT_SEQUENCE_ERROR, "it has no OBR segment")
    count = 0
    for segments in by_patient(message):
        for order in _orders(segments):
            observations = _observations(order, laboratory)
            count += sum(map(len, observations.values()))
            if count > MAX_OBSERVATIONS:
                raise MessageError(
                    Condition.DATA_TYPE_ERROR, f"it has over {MAX_OBSERVATIONS} observations of the cervix"
                )
            if observations or _is_cancelled(order):
                patient = patient_of(segments[0], 3, laboratory.issuer)
                yield from _results(message, patient, order, observations, laboratory)


def enter(session: Session, stated: StatedResult, laboratory: Laboratory, actor: str) -> bool:
    """Enter a result, unless it is empty or overtaken, and tell whether that changed anything."""
    result = stated.result
    status = session.scalar(select(ClinicalRecord.status).filter_by(result_id=result.result_id))
    if status is None and not stated.is_news:
        return False
    # An interface engine may give an old result a new time when it sends it again.
    if result.status == "preliminary" and status in ("final", "corrected"):
        return False
    if result.status == "final" and status == "corrected" and not stated.has_own_time:
        return False
    merged = merges.of(session, [result.patient.id])
    if len(stated.order_numbers) > 1:
        known = {loose(each.accession_number) for each in clinical.studies_like(session, merged.patient_ids)}
        number = next(
            (each for each in stated.order_numbers if loose(each) in known), result.accession_number
        )
        result = replace(result, accession_number=number)
    result = replace(result, patient=merged.survivor(*result.patient))
    return clinical.enter_result(session, result, laboratory, actor)


def _orders(segments: list[Segment]) -> list[list[Segment]]:
    """Group a patient's segments by order and test. Each group starts with its OBR, and has its ORC."""
    controls = {id(later): each for each, later in pairwise(segments) if each.name == "ORC"}
    orders: dict[tuple[str, ...], list[Segment]] = defaultdict(list)
    for request, *others in groups(segments, "OBR"):
        control = [controls[id(request)]] if id(request) in controls else []
        group = [request, *control, *(each for each in others if each.name != "ORC")]
        orders[_order_number(group), request.text(4), request.raw(7)] += group
    return list(orders.values())


def _order_number(order: list[Segment]) -> str:
    found = numbers(order, {"OBR": [3], "ORC": [3]}) or numbers(order, {"OBR": [2], "ORC": [2]})
    return found[0] if found else ""


def _is_cancelled(order: list[Segment]) -> bool:
    return order[0].text(25) == "X" or any(
        each.name == "ORC" and each.text(1) in CANCELLATIONS for each in order
    )


def _observations(order: list[Segment], laboratory: Laboratory) -> dict[str, list[Segment]]:
    """Return an order's observations of the cervix, under their columns."""
    columns = defaultdict(list)
    for segment in order:
        if segment.name != "OBX" or segment.text(2) in ATTACHMENT_TYPES or segment.text(11) in WITHOUT_VALUE:
            continue
        column = codes.column_of(segment, 3, laboratory)
        if not column and segment.text(3) == codes.FINAL_DIAGNOSIS:
            column = _diagnosed_column(order, laboratory)
        if column and field_of(column):
            columns[column].append(segment)
    if interpreted := [each for each in columns.get("cytology", []) if each.text(3) not in codes.SUMMARIES]:
        columns["cytology"] = interpreted
    return columns


def _diagnosed_column(order: list[Segment], laboratory: Laboratory) -> str | None:
    """Say what a final diagnosis is about, by the test that was ordered or else by its specimen."""
    if ordered := codes.column_of(order[0], 4, laboratory):
        return ordered
    specimen = " ".join(each.raw(field) for each in order for field in SPECIMEN_FIELDS.get(each.name, []))
    is_smear = re.search("cyto|smear", specimen, re.IGNORECASE)
    return ("cytology" if is_smear else "histology") if codes.CERVIX.search(specimen) else None


def _results(
    message: Message,
    patient: Patient,
    order: list[Segment],
    observations: dict[str, list[Segment]],
    laboratory: Laboratory,
) -> Iterator[StatedResult]:
    request = order[0]
    is_cancelled = _is_cancelled(order)
    tested = {field_of(column) for column in observations}
    ordered = field_of(codes.column_of(request, 4, laboratory) or "")
    order_numbers = list(dict.fromkeys(numbers(order, {"OBR": [18, 3, 2], "ORC": [3, 2]})))
    sampled_on = _sample_date(order)
    if not (sampled_on or order_numbers):
        raise MessageError(Condition.REQUIRED_FIELD_MISSING, "a result has no sample date or order number")
    sender = [message.header.text(field, part) for field in (3, 4) for part in (1, 2)]
    sample = _order_number(order) or [*patient, str(sampled_on)]
    for name in FIELDS:
        if name not in tested and not is_cancelled:
            continue
        own = {column: found for column, found in observations.items() if field_of(column) == name}
        status = "cancelled" if is_cancelled else _status(request, [*chain.from_iterable(own.values())])
        record = Record() if status == "cancelled" else _record(name, own, laboratory)
        key = json.dumps([sender, sample, request.text(4), name])
        result = LaboratoryResult(
            patient,
            record,
            sampled_on,
            accession_number=next(iter(order_numbers), ""),
            status=status,
            result_id=hashlib.sha256(key.encode()).hexdigest(),
            issued_at=request.moment(22) or message.header.moment(7),
        )
        # A correction or cancellation is kept, since the version that it replaces may yet arrive.
        revises = status in ("corrected", "cancelled") and (name in tested or name == ordered)
        yield StatedResult(result, order_numbers, bool(record.stated) or revises, bool(request.text(22)))


def _sample_date(order: list[Segment]) -> date | None:
    days = (each.day(field) for name, field in SAMPLE_DATES for each in order if each.name == name)
    return next(filter(None, days), None)


def _status(request: Segment, observations: list[Segment]) -> Status:
    stated = {each.text(11) for each in observations}
    if stated <= set(WITHDRAWN):
        return "cancelled"
    if stated & {*CORRECTED, "D", "W"} or request.text(25) in CORRECTED:
        return "corrected"
    if "" in stated:
        stated.add(request.text(25))
    return "preliminary" if stated.intersection(PRELIMINARY) else "final"


def _record(name: str, observations: dict[str, list[Segment]], laboratory: Laboratory) -> Record:
    """Parse the observations of one test. Of several biopsies, the worst counts."""
    own = getattr(laboratory, name)
    statements = {column: _statements(found, own) for column, found in observations.items()}
    try:
        if any(len(each) > MAX_STATEMENT_LENGTH for each in chain.from_iterable(statements.values())):
            raise ValueError(f"a statement has over {MAX_STATEMENT_LENGTH} characters")
        if name == "hpv":
            written = {column: ", ".join(found) for column, found in statements.items()}
            has_plus = "+" in written.values()  # Only beside "+" is a dash a result.
            return parse_record(
                {key: each for key, each in written.items() if has_plus or each not in DASHES}
            )
        values = {getattr(parse_record({name: each}), name) for each in statements[name]} - {None}
        if name == "histology":
            return Record(histology=max(values, key=get_args(Histology).index, default=None))
        return parse_record({name: ", ".join(sorted(values))})
    except ValueError as error:
        reason = f"the {name} in OBX-5 is not understood"
        raise MessageError(Condition.TABLE_VALUE_NOT_FOUND, reason, str(error)) from error


def _statements(observations: list[Segment], own: Mapping[str, str]) -> list[str]:
    """List the statements of one column, with the site's own wordings and codes translated."""
    statements = []
    texts: dict[tuple[str, str], list[str]] = defaultdict(list)
    for segment in observations:
        if segment.text(11) in WITHDRAWN:
            continue
        is_coded = segment.text(2) in CODED_TYPES or (not segment.text(2) and segment.text(5, 2))
        if is_coded:
            statements += [_coded(segment, each, own) for each in segment.repetitions(5)]
        else:  # A text runs on over lines and observations, until the sub-ID changes.
            texts[segment.text(3), segment.text(4)] += segment.lines(5)
    statements += [translated(" ".join(lines), own) for lines in texts.values()]
    return list(dict.fromkeys(filter(None, statements)))


def _coded(segment: Segment, repetition: int, own: Mapping[str, str]) -> str:
    """Return a coded value's wording. A code counts only if it is known, or stands alone as a word."""
    code, text, _, other_code, other_text = (
        segment.text(5, part, repetition=repetition) for part in range(1, 6)
    )
    wording = text or other_text or segment.text(5, 9, repetition=repetition)
    for each in filter(None, (code, other_code, wording)):
        if (known := translated(each, own)) != each:
            return known
    if known_value := codes.SNOMED_VALUES.get(code) or codes.SNOMED_VALUES.get(other_code):
        return known_value
    # What the number 1 or 16 stands for, only the laboratory knows.
    return wording or (f"code {code}" if code.isdecimal() else code)
