"""This module finds a patient's earlier examination, and says what has changed since."""

from datetime import date
from typing import NamedTuple

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from dicom_node.ledger.studies import findings, sign_offs
from dicom_node.ledger.tables import Conclusion, Study, StudyIdentity
from models.findings import Summary
from models.plugins import SPECS
from models.report_form import Entries


class Examination(NamedTuple):
    """An examination is a study with the grades of its current report."""

    study: Study
    examined: date
    entries: Entries
    """They are the clinician's if the report is signed, and otherwise the model's."""
    is_signed: bool


class Change(NamedTuple):
    """A change compares one grade of two examinations. A grade that one of them lacks is None."""

    title: str
    before: str | None
    now: str | None
    trend: str | None
    """The trend is "better", "worse" or "unchanged"."""


def examination(session: Session, study: Study) -> Examination | None:
    """Return a study's grades, or None if it has no current report or its patient is in doubt."""
    report = study.current_report
    conclusion = session.get(Conclusion, study.id)
    if not report or not conclusion or report.identity is not study.identity or study.hold:
        return None
    if conclusion.pipeline != study.route or study.route not in SPECS:
        return None
    said = findings.StoredReportDetails.model_validate_json(conclusion.particulars)
    examined = said.examined or study.received_at.date()
    if sign_off := sign_offs.of_current_report(session, study):
        return Examination(study, examined, sign_offs.verification_of(sign_off).entries, is_signed=True)
    summary = Summary(report.summary, [], said.measurements, inflammation=said.inflammation)
    return Examination(
        study, examined, SPECS[study.route].report_form.model_entries(summary), is_signed=False
    )


def earlier(session: Session, later: Examination, *conditions: ColumnElement[bool]) -> Examination | None:
    """Return the same patient's last examination of this kind before `later`, among the given studies."""
    patient = later.study.identity.values
    if not patient.patient_id:
        return None
    namesakes = (
        select(Study)
        .join(StudyIdentity)
        .where(StudyIdentity.patient_id == patient.patient_id, StudyIdentity.status == "current")
    )
    candidates = []
    for study in session.scalars(namesakes.where(Study.route == later.study.route, *conditions)):
        other = study.identity.values
        # Within one study a missing issuer is filled in. Between studies it may be another hospital's ID.
        is_same_patient = other.stated_issuer == patient.stated_issuer and not patient.conflict_with(other)
        found = examination(session, study) if is_same_patient else None
        if found and _order(found) < _order(later):
            candidates.append(found)
    return max(candidates, key=_order, default=None)


def changes(before: Examination, now: Examination) -> list[Change]:
    """Compare the grades and scores that at least one of two examinations has."""
    form = SPECS[now.study.route].report_form
    words = [form.in_words(each.entries) for each in (before, now)]
    ranks = [_ranks(each) for each in (before, now)]
    compared = []
    for name in dict.fromkeys([*ranks[1], *ranks[0]]):
        trend = None
        if name in ranks[0] and name in ranks[1]:
            step = ranks[1][name] - ranks[0][name]
            trend = "worse" if step > 0 else "better" if step < 0 else "unchanged"
        title = (words[1].get(name) or words[0][name])[0]
        earlier_text, later_text = (each[name][1] if name in each else None for each in words)
        compared.append(Change(title, earlier_text, later_text, trend))
    return compared


def _ranks(examination: Examination) -> dict[str, int]:
    """Return how severe each compared entry and each score is."""
    form = SPECS[examination.study.route].report_form
    ranks = {}
    for name, item in form.items.items():
        if item.is_compared and (option := item.option(examination.entries.get(name, ""))):
            ranks[name] = item.options.index(option)
    return ranks | form.totals(examination.entries)


def _order(examination: Examination) -> tuple[date, int]:
    return examination.examined, examination.study.id
