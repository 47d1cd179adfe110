"""This module withdraws results, and tells the destinations that may have them."""

import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.audit import reasons
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import deliveries, dispatch, findings, lifecycle, reports
from dicom_node.ledger.tables import (
    Conclusion,
    Delivery,
    Hold,
    Report,
    Result,
    State,
    Study,
    StudyIdentity,
    TypedReason,
)
from dicom_node.results.assessment import StudyAssessment
from dicom_node.results.encoder import ResultEncoder, ResultFile
from dicom_node.results.sr import rejection
from dicom_node.results.writer import write_results
from models.findings import Summary
from models.plugins import PIPELINES

WITHDRAWAL_SUMMARY = "The earlier reports are withdrawn."


def retract(
    session: Session,
    study: Study,
    spool: Spool,
    reason: str,
    actor: str,
    superseded: bool = False,
    send_nothing: bool = False,
) -> str:
    """Withdraw every report, or those that the newest has `superseded`, and return what to tell the user."""
    candidates = study.reports[:-1] if superseded else study.reports
    wrong = [each for each in candidates if not each.retraction]
    unfinished_notices = deliveries.of_notices(study), Delivery.state.in_(deliveries.UNFINISHED)
    if not wrong and not (send_nothing and deliveries.any_exists(session, *unfinished_notices)):
        kind = "superseded report" if superseded else "report"
        raise UserError(f"Study {study.id} has no {kind} left to withdraw.")
    typed = reasons.keep(session, reason)
    for report in wrong:
        report.retraction = typed
    deliveries.cancel(
        session, deliveries.of_findings(study) & deliveries.of_study(study, Report.retraction_id == typed.id)
    )
    if wrong and not superseded:
        _add_withdrawal(session, study, typed)
    if send_nothing:
        deliveries.cancel(session, *unfinished_notices)
    notices = [] if send_nothing else _notify(session, spool, study, typed)
    audit.record(
        session,
        "report.retracted",
        study.study_uid,
        actor,
        versions=[report.version for report in wrong],
        reason_sha256=typed.sha256,
        send_nothing=send_nothing,
        output_sha256={notice.result.sop_instance_uid: notice.result.sha256 for notice in notices},
    )
    if (wrong and not superseded) or (notices and study.state in lifecycle.REPORT_IS_COMPLETE):
        lifecycle.enter(session, study, State.DELIVERING)
    dispatch.update_state(session, study)
    titles = ", ".join(sorted({notice.destination for notice in notices}))
    how = "where it takes one" if superseded else "or a report that says so"
    told = f"To be told: {titles}, by a rejection note {how}." if titles else "No destination has them."
    withdrawn = f"Reports withdrawn from study {study.id}: {len(wrong)}."
    return f"{withdrawn} {'Nothing is sent.' if send_nothing else told}"


def replace_notice(session: Session, spool: Spool, damaged: Result) -> None:
    """Write a notice again whose file is lost, for each destination that has yet to get it."""
    study = damaged.report.study
    own = Delivery.result_id == damaged.id
    waiting = deliveries.listed(session, own, Delivery.state.in_(deliveries.UNFINISHED))
    titles = {delivery.destination for delivery in waiting}
    deliveries.cancel(session, own)
    if damaged.retraction:
        _notify(session, spool, study, damaged.retraction, titles, damaged.kind)
    dispatch.update_state(session, study)


def _add_withdrawal(session: Session, study: Study, typed: TypedReason) -> None:
    """End the study with a report that says only this, filed under the patient whom the PACS has it for."""
    sent = deliveries.listed(session, deliveries.of_findings(study), Delivery.sent.is_(True))
    filed = max(
        (each.result.report for each in sent), key=lambda report: report.version, default=study.reports[-1]
    )
    study.last_version += 1
    withdrawal = Report(
        kind="withdrawal",
        version=study.last_version,
        identity=_filed_under(study, filed),
        summary=WITHDRAWAL_SUMMARY,
        retraction=typed,
    )
    study.reports.append(withdrawal)
    study.hold = Hold.RETRACTED
    findings.forget(session, study)
    session.flush()


def _filed_under(study: Study, report: Report) -> StudyIdentity:
    """Return the identity under which the PACS has a report. A confirmed merge has moved it."""
    own = report.identity
    is_merged = own.status == "former" and own.values.conflict_with(study.identity.values)
    return study.identity if is_merged else own


def _notify(
    session: Session,
    spool: Spool,
    study: Study,
    typed: TypedReason,
    only_titles: Collection[str] | None = None,
    only_kind: str | None = None,
) -> list[Delivery]:
    """Queue each kind of notice for each destination that may have the results.

    The kind that a destination does not take is dropped on delivery.
    """
    own = [report for report in study.reports if report.retraction is typed]
    withdrawal = next((report for report in own if report.kind == "withdrawal"), None)
    sent = {
        title: theirs
        for title, theirs in _sent(session, study, own, withdrawal).items()
        if only_titles is None or title in only_titles
    }
    if not sent:
        return []
    owning_report = withdrawal or study.reports[-1]
    queued = []
    for file, titles in _notices(session, study, typed, own[-1], sent):
        if only_kind in (None, file.kind):
            notice = reports.store(spool, study.id, file)
            spool.keep_on_commit(session, notice.path)
            notice.retraction = typed
            owning_report.results.append(notice)
            queued += [Delivery(result=notice, destination=title) for title in titles]
            lifecycle.keep_files(session, study)
    session.add_all(queued)
    session.flush()
    return queued


def _sent(
    session: Session, study: Study, retracted: Sequence[Report], withdrawal: Report | None
) -> dict[str, list[Delivery]]:
    """Return the deliveries that may have reached each destination. A withdrawal covers superseded ones."""
    covered = Report.id.in_([report.id for report in retracted])
    if withdrawal:
        earlier = (
            each.version
            for each in study.reports
            if each.kind == "withdrawal" and each.version < withdrawal.version
        )
        covered = Report.version.between(max(earlier, default=0), withdrawal.version)
    which = deliveries.of_study(study, covered, Result.retraction_id.is_(None))
    sent: dict[str, list[Delivery]] = {}
    for delivery in deliveries.listed(session, which, Delivery.sent.is_(True)):
        sent.setdefault(delivery.destination, []).append(delivery)
    return sent


def _notices(
    session: Session, study: Study, typed: TypedReason, last: Report, sent: dict[str, list[Delivery]]
) -> Iterator[tuple[ResultFile, list[str]]]:
    """Write the notices, each with its destinations. `last` is the retraction's last report."""
    conclusion = session.get(Conclusion, study.id)
    candidates = conclusion and conclusion.pipeline, study.route, PIPELINES[0]
    pipeline = next(each for each in candidates if each in PIPELINES)
    assessment = StudyAssessment(
        pipeline,
        bundle=None,
        stills=[],
        summary=Summary(f"WITHDRAWN: {typed.text}. Do not use any earlier AI result of this study.", []),
        input_sha256=secrets.token_hex(32),
        version=last.version,
        predecessors=reports.predecessors(study, last.version),
        patient_study=_filed_under(study, last).patient_study,
        is_withdrawal=True,
    )
    title = rejection.WRONG if last.kind == "withdrawal" else rejection.SUPERSEDED
    for destination, theirs in sent.items():
        # A PACS refuses a note that cites what it has rejected before.
        for rejected in _by_note([each for each in theirs if each.result.report.retraction is typed]):
            note = replace(assessment, summary=Summary(typed.text, []), input_sha256=secrets.token_hex(32))
            yield rejection.rejection_note(ResultEncoder(note), title, reports.cited(rejected)), [destination]
    if last.kind == "withdrawal":
        for file in write_results(assessment):
            yield file, list(sent)


def _by_note(sent: Sequence[Delivery]) -> list[list[Result]]:
    """Group results by the rejection note that is to cite them.

    A PACS refuses a whole note if it lacks one result in it, so each that is in doubt gets its own.
    """
    certain = [each.result for each in sent if each.confirmed or each.state == "delivered"]
    in_doubt = [[each.result] for each in sent if each.result not in certain]
    return [certain, *in_doubt] if certain else in_doubt
