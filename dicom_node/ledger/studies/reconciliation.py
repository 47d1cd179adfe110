"""This module compares a restored ledger with what the PACS has, which may be newer than the backup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger import audit, node_status
from dicom_node.ledger.studies import deliveries, dispatch, findings, lifecycle, origins
from dicom_node.ledger.tables import AuditEvent, Delivery, Hold, Report, Result, State, Study, now
from dicom_node.settings.peers import Destination

RECOVERED_SUMMARY = (
    "This report was written after the backup that the node was restored from. Read it in the PACS."
)


@dataclass(frozen=True)
class StoredResult:
    """A stored result is one of ScopeNode's results, as a destination lists it."""

    kind: Literal["SR", "SEG", "overlay", "PDF", "rejection"]
    version: int
    series_uid: str
    sop_class_uid: str
    sop_instance_uid: str


@dataclass(frozen=True)
class StoredStudy:
    """A stored study is what a destination has under a Study Instance UID."""

    patient_ids: set[str]
    """The set is empty if the destination does not have the study."""
    results: Sequence[StoredResult]


def stop_all_deliveries(session: Session) -> None:
    """Let nothing leave a ledger that has just been restored."""
    status = node_status.read(session)
    status.restore = "waiting"
    status.restored_at = now()
    session.execute(update(Study).values(reconciled=False))
    session.execute(update(Study).filter_by(state=State.DELIVERING).values(reason=dispatch.NOT_RECONCILED))


def keep_reconciling(session: Session, actor: str) -> None:
    """Have the node reconcile each further study by itself, as soon as that has something to send."""
    check_restored(session)
    node_status.read(session).restore = "reconciling"
    audit.record(session, "backup.reconciled", actor=actor)


def resume(session: Session, actor: str) -> None:
    """Send results without asking the PACS first, on a person's word."""
    check_restored(session)
    node_status.read(session).restore = None
    session.execute(update(Study).filter_by(reconciled=False).values(reconciled=True))
    session.execute(update(Study).filter_by(state=State.DELIVERING).values(reason=None))
    audit.record(session, "backup.resumed", actor=actor)


def check_restored(session: Session) -> None:
    if node_status.read(session).restore is None:
        raise UserError("This node has not been restored, or has resumed since. It sends results as usual.")


def waiting(session: Session, with_files: bool = False) -> list[Study]:
    """List the unreconciled studies that have something to send or, `with_files`, any file in the spool."""
    owing = select(Report.study_id).join(Result).join(Delivery).where(deliveries.IS_OPEN)
    wanted = ~Study.purged if with_files else Study.id.in_(owing)
    return list(session.scalars(select(Study).where(~Study.reconciled, wanted).order_by(Study.id)))


def destinations_to_ask(
    session: Session, study: Study, destinations: Sequence[Destination]
) -> list[Destination]:
    """List the destinations that are owed, or were sent, results of the study, and that can be asked."""
    titles = origins.recipients(session, study, destinations)
    titles.update(session.scalars(select(Delivery.destination).where(deliveries.of_study(study))))
    return [each for each in destinations if each.ae_title in titles and each.results and not each.hl7]


def reconcile(session: Session, study: Study, stored: Mapping[Destination, StoredStudy]) -> Hold | None:
    """Enter what the destinations have of a study. If they know more, hold the study and return the hold."""
    known = {result.sop_instance_uid: result for report in study.reports for result in report.results}
    restored_at = node_status.read(session).restored_at or now()
    is_changed = any(
        _has_changed(session, study, destination, remote, restored_at)
        for destination, remote in stored.items()
    )
    newer = {
        each.sop_instance_uid: each
        for remote in stored.values()
        for each in remote.results
        if each.sop_instance_uid not in known
    }
    if newer:
        known |= _add_recovered_report(session, study, list(newer.values()))
    for destination, remote in stored.items():
        for each in remote.results:
            _note_delivered(session, known[each.sop_instance_uid], destination)
    study.reconciled = True
    audit.record(session, "study.reconciled", study.study_uid, newer_results=len(newer))
    hold = None
    if newer:
        hold = Hold.NEWER_IN_PACS
    elif is_changed:
        hold = Hold.CHANGED_IN_PACS
    if hold:
        lifecycle.hold(session, study, hold)
    dispatch.update_state(session, study)
    return hold


def may_be_outdated(session: Session, study: Study) -> bool:
    """Tell whether a study that reconciling has held is still as the backup had it."""
    restored_at = node_status.read(session).restored_at
    if study.hold not in (Hold.NEWER_IN_PACS, Hold.CHANGED_IN_PACS) or not restored_at:
        return False
    arrivals = AuditEvent.action.in_(["image.stored", "image.duplicate", "image.corrected", "image.restored"])
    since = (
        select(AuditEvent.id)
        .filter_by(study_uid=study.study_uid)
        .where(arrivals, AuditEvent.at >= restored_at.isoformat())
    )
    return session.scalar(since.limit(1)) is None


def _has_changed(
    session: Session, study: Study, destination: Destination, remote: StoredStudy, restored_at: datetime
) -> bool:
    """Tell whether the destination has deleted or corrected the study, or may be hiding rejected results."""
    report = study.current_report
    if study.hold or not report:
        return False
    came_from_it = destination.ae_title in origins.of_study(session, study)
    if remote.patient_ids and study.patient_id not in remote.patient_ids:
        return True
    is_owed = deliveries.any_exists(session, deliveries.of_findings(study), deliveries.IS_OPEN)
    is_older = report.created_at < restored_at
    if came_from_it and not remote.patient_ids and is_owed and is_older:
        return True
    visible = {each.sop_instance_uid for each in remote.results}
    owed = deliveries.listed(
        session,
        deliveries.of_study(study, Report.id == report.id),
        Delivery.destination == destination.ae_title,
    )
    return (
        destination.iocm
        and is_older
        and bool(owed)
        and visible.isdisjoint(each.result.sop_instance_uid for each in owed)
    )


def _add_recovered_report(session: Session, study: Study, newer: Sequence[StoredResult]) -> dict[str, Result]:
    """Enter the unknown results as one report, which the next replaces or a retraction cites."""
    study.last_version = max(study.last_version + 1, *(each.version for each in newer))
    results = {
        each.sop_instance_uid: Result(
            kind=each.kind,
            series_uid=each.series_uid,
            sop_class_uid=each.sop_class_uid,
            sop_instance_uid=each.sop_instance_uid,
            sha256="",
            path=f"results/{study.id}-never-here",
            purged=True,
        )
        for each in newer
    }
    recovered = Report(
        kind="recovered",
        version=study.last_version,
        identity=study.identity,
        summary=RECOVERED_SUMMARY,
        results=list(results.values()),
    )
    study.reports.append(recovered)
    findings.forget(session, study)
    session.flush()
    return results


def _note_delivered(session: Session, result: Result, destination: Destination) -> None:
    own = select(Delivery).filter_by(result_id=result.id, destination=destination.ae_title)
    delivery = session.scalar(own) or Delivery(result_id=result.id, destination=destination.ae_title)
    delivery.state = "delivered"
    delivery.sent = True
    delivery.reason = None
    session.add(delivery)
