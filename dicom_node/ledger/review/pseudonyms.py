"""This module gives the names under which patients leave the node. Only the ledger links the two.

A pseudonym is filed under the bare Patient ID. A second patient with that ID, from another issuer, gets
one under the ID and the issuer.
"""

import secrets
from collections.abc import Collection, Mapping

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from dicom_node.clinical.matching import ISSUER_SEPARATOR, qualified_id
from dicom_node.ledger.tables import AuditEvent, Pseudonym, Study, StudyIdentity


def patient_of(study: Study) -> str:
    """Return a study's Patient ID as a manifest would read it, with its issuer if it states one."""
    written = study.patient_id or study.patient_name or study.study_uid
    return qualified_id(written, study.identity.values.stated_issuer)


def assign(session: Session, kinds: Mapping[str, str], share: float) -> dict[str, Pseudonym]:
    """Return each patient's pseudonym. `share` of the newcomers are set aside, evenly over their kinds."""
    known = {each.patient: each for each in session.scalars(select(Pseudonym))}
    first = _first_with_each_id(session, kinds.keys() - known.keys(), known)
    filed_under = {each: _bare(each) if each in first else each for each in kinds}
    newcomers = {filed_under[each]: kind for each, kind in kinds.items() if filed_under[each] not in known}
    # Those who once shared a pseudonym keep its side, since their images may have trained a model.
    sides = {each: known[_bare(each)].set_aside for each in newcomers if _bare(each) in known}
    # Random, so that a pseudonym cannot be worked out from an ID.
    new = sorted((kind, f"sn-{secrets.token_hex(6)}", each) for each, kind in newcomers.items())
    for dealt, (_, pseudonym, patient) in enumerate(new, len(known)):
        set_aside = sides.get(patient, int((dealt + 1) * share) > int(dealt * share))
        known[patient] = Pseudonym(patient=patient, pseudonym=pseudonym, set_aside=set_aside)
        session.add(known[patient])
    return known | {each: known[key] for each, key in filed_under.items()}


def owners(session: Session) -> dict[str, str]:
    """Return each pseudonym's bare Patient ID. A check for overlap may safely take two for one."""
    return {each.pseudonym: _bare(each.patient) for each in session.scalars(select(Pseudonym))}


def _bare(patient: str) -> str:
    return patient.partition(ISSUER_SEPARATOR)[0]


def _first_with_each_id(session: Session, patients: Collection[str], known: Collection[str]) -> set[str]:
    """Return those who have the pseudonym of their bare ID: who was exported under it, or else came first."""
    if all(each == _bare(each) for each in patients):
        return set()
    exported = exists().where(AuditEvent.study_uid == Study.study_uid, AuditEvent.action == "study.exported")
    identities = (
        select(Study.patient_id, Study.patient_name, StudyIdentity.issuer, StudyIdentity.universal_issuer)
        .join(Study.identities)
        .where(StudyIdentity.status == "current")
        .order_by(exported.desc(), Study.id)
    )
    first: dict[str, str] = {}
    for patient_id, name, issuer, universal_issuer in session.execute(identities):
        patient = qualified_id(patient_id or name, issuer or universal_issuer)
        if patient != _bare(patient) and patient not in known:
            first.setdefault(_bare(patient), patient)
    return set(first.values())
