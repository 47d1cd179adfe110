"""This module reads why an examination was requested, from ORM and OMI messages."""

from collections.abc import Iterator

from dicom_node.ledger.studies.orders import OrderUpdate
from dicom_node.network.hl7.adt import by_patient, patient_of
from dicom_node.network.hl7.message import NULL, Condition, Message, MessageError, Segment, groups

CANCELLATIONS = ("CA", "OC", "CR", "DC", "OD", "DR")
"""These order control codes come from HL7 table 0119."""
MAX_INDICATION_LENGTH = 20_000
MAX_NUMBER_LENGTH = 200
ACCESSION_FIELDS = {"IPC": [1], "OBR": [18, 3, 2], "ORC": [3, 2]}
CODED_REASONS = {"OBR": 31, "DG1": 3}
WRITTEN_REASONS = {"OBR": 13, "DG1": 4, "NTE": 3}


def read_orders(message: Message, own_issuer: str) -> Iterator[OrderUpdate]:
    """Yield what a message says of each of its orders."""
    for segments in by_patient(message):
        patient = patient_of(segments[0], 3, own_issuer)
        orders = list(groups(segments, "ORC")) or list(groups(segments, "OBR"))
        if not orders:
            raise MessageError(Condition.SEGMENT_SEQUENCE_ERROR, "it has no ORC or OBR segment")
        # A diagnosis that precedes the orders is the visit's, and applies to them all.
        diagnoses = [each for each in segments[: _position(segments, orders[0][0])] if each.name == "DG1"]
        for order in orders:
            first = order[0]
            control = first.text(1) if first.name == "ORC" else ""
            is_cancelled = control in CANCELLATIONS or (control == "SC" and first.text(5) in ("CA", "DC"))
            if not (accession_numbers := numbers(order, ACCESSION_FIELDS)):
                raise MessageError(Condition.REQUIRED_FIELD_MISSING, "an order has no accession number")
            yield OrderUpdate(
                patient,
                placer_number=next(iter(numbers(order, {"ORC": [2], "OBR": [2]})), ""),
                filler_number=next(iter(numbers(order, {"ORC": [3], "OBR": [3]})), ""),
                accession_numbers=frozenset(accession_numbers),
                indication="" if is_cancelled else _indication([*diagnoses, *order]),
                issued_at=(first.moment(9) if control else None) or message.header.moment(7),
                is_status_change=control == "SC" and not is_cancelled,
            )


def numbers(segments: list[Segment], fields: dict[str, list[int]]) -> list[str]:
    """List the order numbers that stand in these fields of the segments, in the order of `fields`."""
    found = []
    for name, positions in fields.items():
        for segment in segments:
            found += [segment.text(position) for position in positions if segment.name == name]
    if any(len(number) > MAX_NUMBER_LENGTH for number in found):
        raise MessageError(
            Condition.DATA_TYPE_ERROR, f"an order number has over {MAX_NUMBER_LENGTH} characters"
        )
    return list(filter(None, found))


def _position(segments: list[Segment], segment: Segment) -> int:
    return next(index for index, each in enumerate(segments) if each is segment)


def _indication(segments: list[Segment]) -> str | None:
    """Return an order's reasons, one on each line. It is None if the message does not touch them."""
    statements = []
    is_deleted = False
    for segment in segments:
        if field := CODED_REASONS.get(segment.name):
            for each in segment.repetitions(field):
                statements += [segment.text(field, part, repetition=each) for part in (1, 2, 4, 5, 9)]
            is_deleted |= segment.raw(field) == NULL
        if field := WRITTEN_REASONS.get(segment.name):
            statements += segment.lines(field)
            is_deleted |= segment.raw(field) == NULL
    indication = "\n".join(dict.fromkeys(filter(None, statements)))
    if len(indication) > MAX_INDICATION_LENGTH:
        raise MessageError(
            Condition.DATA_TYPE_ERROR, f"an order's reasons have over {MAX_INDICATION_LENGTH} characters"
        )
    return indication if indication or is_deleted else None
