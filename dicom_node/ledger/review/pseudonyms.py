"""The names under which patients leave the node in a data set. Only the ledger links the two."""

import secrets
from collections.abc import Mapping
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.clinical.spreadsheet import identifier
from dicom_node.ledger.tables import Pseudonym, Study


def patient_of(study: Study) -> str:
    """As a manifest would read it. Taking two people for one is harmless here; the reverse is not."""
    written = study.patient_id or study.patient_name or study.study_uid
    with suppress(ValueError):
        return identifier(written)
    return written


def assign(session: Session, kinds: Mapping[str, str], share: float) -> dict[str, Pseudonym]:
    """By patient. `share` of the newcomers are set aside, at random but evenly over their kinds."""
    known = {each.patient: each for each in session.scalars(select(Pseudonym))}
    # Random, so that a pseudonym cannot be worked out from an ID.
    new = sorted((kinds[each], f"sn-{secrets.token_hex(6)}", each) for each in kinds.keys() - known.keys())
    for dealt, (_, pseudonym, patient) in enumerate(new, len(known)):
        set_aside = int((dealt + 1) * share) > int(dealt * share)
        known[patient] = Pseudonym(patient=patient, pseudonym=pseudonym, set_aside=set_aside)
        session.add(known[patient])
    return known


def owners(session: Session) -> dict[str, str]:
    """Each pseudonym's patient."""
    return {each.pseudonym: each.patient for each in session.scalars(select(Pseudonym))}
