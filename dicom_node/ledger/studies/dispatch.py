"""This module decides what each destination is owed of a study, and when the study's delivery is over."""

from collections.abc import Sequence

from sqlalchemy import bindparam, func, insert, select, update
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.studies import deliveries, lifecycle, origins
from dicom_node.ledger.tables import Delivery, Report, Result, State, Study
from dicom_node.settings.peers import Destination

BATCH = 100
NOT_CONFIGURED = "it is not among the destinations. Add it again, or name it as one's former_ae_title"
NOT_RECONCILED = "the node was restored, and sends nothing until `scopenode backup reconcile` has checked it"

_REPORTED = select(Study).where(Study.state == State.REPORTED).limit(BATCH)
_GROUPED_BY = Delivery.state, Result.kind, Delivery.destination, Delivery.reason
_PROGRESS = (
    select(*_GROUPED_BY, func.max(Report.version).label("version"))
    .select_from(Report)
    .join(Result)
    .join(Delivery)
    .where(Report.study_id == bindparam("study"))
    .group_by(*_GROUPED_BY)
)


def takes(destination: Destination, result: Result) -> bool:
    """Tell whether a destination's settings ask for this kind of result."""
    report = result.report
    if destination.hl7 and result.kind != "SR":  # Its one message is made from the SR, and encloses any PDF.
        return False
    if result.kind == "rejection":
        return destination.iocm
    if result.is_notice:
        return not destination.iocm and (result.kind == "SR" or result.kind in destination.results)
    if destination.signed_only and not report.sign_off_id:
        return False
    is_wanted = bool(destination.results) if destination.hl7 else result.kind in destination.results
    return is_wanted and (report.validated or destination.allow_research)


def reported(session: Session) -> list[Study]:
    """List a batch of the studies whose report has yet to be dispatched."""
    return list(session.scalars(_REPORTED))


def dispatch(session: Session, study: Study, destinations: Sequence[Destination]) -> None:
    """Queue the study's current report for each of its recipients that has not had it."""
    report = study.current_report
    results = [result for result in report.results if not result.is_notice] if report else []
    current = Delivery.result_id.in_([result.id for result in results])
    recipients = origins.recipients(session, study, destinations) if results else set()
    configured = {destination.ae_title: destination for destination in destinations}
    # Most studies come here once, with nothing in the outbox to put right.
    was_queued = deliveries.any_exists(session, deliveries.of_study(study))
    if was_queued:
        deliveries.cancel(session, deliveries.of_findings(study), ~current)
        deliveries.start_again(session, deliveries.of_notices(study), Delivery.state == "refused")
        deliveries.cancel(session, current, Delivery.destination.in_(configured.keys() - recipients))
    for title in sorted(recipients):
        _queue(session, study, results, title, configured.get(title))
    if was_queued or not recipients <= configured.keys():
        _suspend(session, deliveries.of_study(study), list(configured))

    lifecycle.enter(session, study, State.DELIVERING)
    update_state(
        session,
        study,
        why_kept=_why_kept(session, study, [configured[title] for title in recipients & configured.keys()]),
    )


def follow_settings(session: Session, destinations: Sequence[Destination]) -> None:
    """Suspend what is owed to a destination that has left the settings, and resume it once that is back."""
    titles = [destination.ae_title for destination in destinations]
    orphaned = deliveries.IS_OPEN & Delivery.destination.in_(_all_titles(session) - set(titles))
    returned = (Delivery.state == "suspended") & Delivery.destination.in_(titles)
    owing = select(Study).join(Report).join(Result).join(Delivery).limit(10 * BATCH)
    for study in {*session.scalars(owing.where(orphaned)), *session.scalars(owing.where(returned))}:
        _suspend(session, deliveries.of_study(study), titles)
        deliveries.start_again(session, deliveries.of_study(study), returned)
        update_state(session, study)


def update_state(session: Session, study: Study, why_kept: str = "no destination takes its results") -> None:
    """Move a delivering or incomplete study to the state that follows from its deliveries."""
    if study.state not in (State.DELIVERING, State.INCOMPLETE):
        return
    newest = study.reports[-1]
    rows = session.execute(_PROGRESS, {"study": study.id}).all()
    faults = {
        f"{'results' if state == 'suspended' else kind} for {destination}: {reason}"
        for state, kind, destination, reason, _ in rows
        if reason and state in deliveries.UNFINISHED
    }
    reason = "; ".join(sorted(faults)) or None
    is_open = any(row.state in deliveries.OPEN for row in rows)
    if study.state == State.INCOMPLETE and not is_open and reason == study.reason:
        return
    lifecycle.enter(session, study, State.DELIVERING, reason if study.reconciled else NOT_RECONCILED)
    if is_open:
        return
    if reason:
        lifecycle.enter(session, study, State.INCOMPLETE, reason, version=newest.version)
    elif newest.retraction:
        lifecycle.enter(session, study, State.RETRACTED, version=newest.version)
    elif any(row.state == "delivered" and row.version == newest.version for row in rows):
        lifecycle.enter(session, study, State.DELIVERED, version=newest.version)
    else:
        lifecycle.enter(session, study, State.KEPT, why_kept, version=newest.version)


def record(
    session: Session, action: str, study: Study, destination: Destination | str, **detail: object
) -> None:
    """Append an audit row about a study and one of its destinations."""
    audit.record(session, action, study.study_uid, "node", destination=str(destination), **detail)


def _queue(
    session: Session, study: Study, results: Sequence[Result], title: str, destination: Destination | None
) -> None:
    """Queue results for one recipient.

    Nothing says which kinds a destination takes while it is not in the settings, so it is then owed all.
    """
    wanted = [
        result.id
        for result in results
        if not result.purged and (destination is None or takes(destination, result))
    ]
    if not wanted:
        is_validated = results[0].report.validated
        if destination and destination.results and not (destination.allow_research or is_validated):
            reason = "it has not opted in to research results"
            record(session, "delivery.withheld", study, destination, reason=reason)
        elif destination and destination.signed_only and not results[0].report.sign_off_id:
            record(session, "delivery.withheld", study, destination, reason="it takes signed results only")
        return
    own = Delivery.result_id.in_(wanted), Delivery.destination == title
    states = dict(session.execute(select(Delivery.result_id, Delivery.state).where(*own)).all())
    if states:
        deliveries.start_again(session, *own, Delivery.state.not_in(["stored", "delivered"]))
    if new := [{"result_id": each, "destination": title} for each in wanted if each not in states]:
        session.connection().execute(insert(Delivery), new)
    owed = sum(states.get(each) != "delivered" for each in wanted)
    record(session, "delivery.queued", study, destination or title, results=owed)


def _all_titles(session: Session) -> set[str]:
    """Return every destination of the outbox by stepping through its index. DISTINCT would read it all."""
    titles = [""]
    while title := session.scalar(
        select(func.min(Delivery.destination)).where(Delivery.destination > titles[-1])
    ):
        titles.append(title)
    return set(titles[1:])


def _suspend(session: Session, condition: deliveries.Condition, configured: Sequence[str]) -> None:
    orphaned = condition, Delivery.state.in_(deliveries.OPEN), Delivery.destination.not_in(configured)
    session.execute(update(Delivery).where(*orphaned).values(state="suspended", reason=NOT_CONFIGURED))


def _why_kept(session: Session, study: Study, recipients: Sequence[Destination]) -> str:
    """Say why a study's results stay on the node, should none be delivered."""
    if recipients:
        report = study.reports[-1]
        validated = report.validated
        if not report.sign_off_id and any(
            each.signed_only and (validated or each.allow_research) for each in recipients
        ):
            return "it waits for a clinician's signature"
        return "no destination " + ("takes it" if validated else "has opted in to research results")
    if names := sorted(name.removeprefix("account ") for name in origins.of_study(session, study)):
        return f"no destination gets the results of {' or '.join(names)}. Name it among one's origins"
    return "it was pulled for training, so its results are not sent"
