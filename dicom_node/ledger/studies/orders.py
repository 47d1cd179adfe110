"""This module keeps orders, which arrive before or after the images and say why a study was requested.

An order is filed under its patient, and matched whenever a study's indication is read.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import reduce

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from dicom_node.clinical.matching import Patient, loose
from dicom_node.imaging import routing
from dicom_node.imaging.headers import HeaderError
from dicom_node.imaging.identity import Identity
from dicom_node.imaging.image_file import open_image
from dicom_node.imaging.routing import Route
from dicom_node.ledger import audit, node_status
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import clinical, lifecycle, merges
from dicom_node.ledger.tables import AppliedMessage, Image, Order, Study
from dicom_node.settings import Settings

BATCH = 200


@dataclass(frozen=True)
class OrderUpdate:
    """An order update is what one message says of one order."""

    patient: Patient
    placer_number: str
    filler_number: str
    accession_numbers: frozenset[str]
    indication: str | None
    """It is None if the message states none, and empty if the message deletes it or cancels the order."""
    issued_at: datetime | None
    is_status_change: bool = False
    """Such a message often repeats only part of the order, so it replaces no indication."""


def indication_of(session: Session, study: Study) -> str:
    """Return what the orders of a study give as its indication, one statement on each line."""
    return indication_for(session, study.identity.values)


def indication_for(session: Session, identity: Identity) -> str:
    """Return the indication that was ordered for this patient and accession number."""
    if not identity.accession_number:
        return ""
    orders = orders_of(session, identity.patient_id, identity.issuer, identity.universal_issuer)
    number = loose(identity.accession_number)
    statements = {
        line for order in orders if number in order.accession_numbers for line in order.indication.split("\n")
    }
    return "\n".join(sorted(statements - {""}))


def enter(session: Session, spool: Spool, settings: Settings, update: OrderUpdate, actor: str) -> bool:
    """Enter, change or cancel an order, and tell whether that changed anything.

    A study whose indication changes is routed again, and gets a new report.
    """
    hers = orders_of(session, *update.patient)
    rows = [row for row in hers if _is_same_order(row, update)]
    if not rows and update.indication is None:
        return False
    studies = clinical.studies_like(session, merges.of(session, [update.patient.id]).patient_ids)
    before = {study: indication_of(session, study) for study in studies}
    changes = [_store(session, row, update) for row in rows or [_new_order(update)]]
    session.flush()
    for study in studies:
        if indication_of(session, study) != before[study]:
            audit.record(session, "order.changed", study.study_uid, actor)
            if not lifecycle.has_ended(study):
                _route_again(session, spool, settings, study, before[study], actor)
                lifecycle.reopen(session, study, actor)
    return any(changes)


def expire(session: Session, seconds: float) -> None:
    """Forget a batch of the orders and messages that are so old. An order lasts while its study has files."""
    moment = node_status.running_seconds(session)
    old_messages = select(AppliedMessage.sha256).where(AppliedMessage.received <= moment - seconds)
    session.execute(delete(AppliedMessage).where(AppliedMessage.sha256.in_(old_messages.limit(50 * BATCH))))
    old = select(Order).where(Order.received <= moment - seconds).order_by(Order.received).limit(BATCH)
    for order in session.scalars(old).all():
        studies = clinical.studies_like(session, merges.of(session, [order.patient_id]).patient_ids)
        if any(
            not each.purged and loose(each.accession_number) in order.accession_numbers for each in studies
        ):
            order.received = moment - seconds  # It goes to the end of those that are looked at.
        else:
            session.delete(order)


def any_for(session: Session, patient_id: str) -> bool:
    """Tell whether any order is filed under an ID."""
    return bool(session.scalar(select(exists().where(Order.patient_key == loose(patient_id)))))


def orders_of(session: Session, patient_id: str, *issuers: str) -> list[Order]:
    """List a patient's orders, with those under IDs that were merged with hers."""
    merged = merges.of(session, [patient_id])
    alike = session.scalars(select(Order).where(Order.patient_key.in_(set(map(loose, merged.patient_ids)))))
    return [row for row in alike if merged.are_one(Patient(row.patient_id, row.issuer), patient_id, *issuers)]


def _is_same_order(row: Order, update: OrderUpdate) -> bool:
    if row.filler_number and update.filler_number:
        return row.filler_number == update.filler_number
    if row.placer_number and update.placer_number:
        return row.placer_number == update.placer_number
    return any(loose(number) in row.accession_numbers for number in update.accession_numbers)


def _new_order(update: OrderUpdate) -> Order:
    return Order(
        patient_id=update.patient.id,
        issuer=update.patient.issuer,
        patient_key=loose(update.patient.id),
        placer_number="",
        filler_number="",
        accession_numbers=[],
        indication="",
    )


def _store(session: Session, row: Order, update: OrderUpdate) -> bool:
    """Revise an order's row, and tell whether it changed. An overtaken message only adds numbers."""
    before = (row.accession_numbers, row.indication)
    is_overtaken = row.issued_at and update.issued_at and update.issued_at < row.issued_at
    is_repetition = update.is_status_change and row.id is not None
    if update.indication is not None and not is_overtaken and not is_repetition:
        row.indication = update.indication
        row.issued_at = None if update.is_status_change else update.issued_at
    row.placer_number = row.placer_number or update.placer_number
    row.filler_number = row.filler_number or update.filler_number
    row.accession_numbers = sorted({*row.accession_numbers, *map(loose, update.accession_numbers)})
    row.received = node_status.running_seconds(session)
    session.add(row)
    return (row.accession_numbers, row.indication) != before


def _route_again(
    session: Session, spool: Spool, settings: Settings, study: Study, former_indication: str, actor: str
) -> None:
    """Give a study the route that its new indication leads to, unless a person has chosen one."""
    is_chosen = study.route_reason == lifecycle.ROUTED_BY_PERSON
    if is_chosen or not routing.reads_orders(settings.rules) or lifecycle.missing_images(session, study):
        return
    headers = []
    for path in session.scalars(select(Image.path).filter_by(study_id=study.id, conflict=None)):
        # A worker will find a file that is lost. The order must not be refused for it.
        with suppress(FileNotFoundError, HeaderError), open_image(spool.root / path) as image:
            headers.append(image.header)
    titles = {json.loads(event.detail).get("called") for event in audit.trail(session, study.study_uid)}
    pipelines = {pipeline for title, pipeline in settings.pipeline_ae_titles.items() if title in titles}
    called = pipelines.pop() if len(pipelines) == 1 else None

    def route_with(indication: str) -> Route:
        routes = (routing.route(header, settings.rules, called, indication) for header in headers)
        return reduce(Route.joined_by, routes, routing.UNKNOWN)

    route = route_with(indication_of(session, study))
    if route != route_with(former_indication):
        lifecycle.set_route(session, study, *route, actor)
