"""An etag names the version of a study, a pipeline or an account that somebody saw before they acted.

It is a hash of all that their decision rests on. So the progress of a delivery does not change it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger.registry import bundles
from dicom_node.ledger.tables import Account, Image, Report, State, Study, StudyIdentity
from models.plugins import PipelineName

ABSENT = "none"
"""This is the etag of an account that does not exist."""
STOPPED_STATES = {State.HELD, State.FAILED, State.EXPIRED, State.DISCARDED}


class StaleError(UserError):
    """An action names a version that is no longer the current one."""


def check(seen: str | None, current: str, subject: str) -> None:
    """Refuse an action whose subject has changed since it was seen. Without an etag, any version will do."""
    if seen is not None and seen != current:
        raise StaleError(f"{subject} has changed since you looked, so nothing was done. Check it again.")


def of_studies(session: Session, studies: Sequence[Study]) -> dict[int, str]:
    """Return each study's etag, which covers its patient, images, reports, route and any hold."""
    ids = [study.id for study in studies]
    image_kind = Image.study_id, Image.identity_id, Image.conflict, Image.left_out
    queries = [
        select(*image_kind, func.count()).where(Image.study_id.in_(ids)).group_by(*image_kind),
        select(Report.study_id, Report.version, Report.retraction_id).where(Report.study_id.in_(ids)),
        select(StudyIdentity.study_id, StudyIdentity.id, StudyIdentity.status).where(
            StudyIdentity.study_id.in_(ids)
        ),
    ]
    rows = defaultdict(list)
    for query in queries:
        for row in session.connection().execute(query):
            rows[row.study_id].append(repr(tuple(row)))
    etags = {}
    for study in studies:
        stopped = study.state if study.state in STOPPED_STATES else None
        etags[study.id] = _digest(
            stopped, study.hold, study.route, study.for_training, sorted(rows[study.id])
        )
    return etags


def check_study(session: Session, study: Study, seen: str | None) -> None:
    """Refuse an action on a study that has changed since it was seen."""
    if seen is not None:
        check(seen, of_studies(session, [study])[study.id], f"Study {study.id}")


def of_pipeline(session: Session, pipeline: PipelineName) -> str:
    """Return a pipeline's etag, which covers its activations, its shadow and its bundles' validations."""
    history = [bundle.checksum for bundle in bundles.activation_history(session, pipeline)]
    marked = [
        (bundle.checksum, bundle.shadow, bundle.validation and bundle.validation.id)
        for bundle in bundles.installed(session)
        if bundle.pipeline == pipeline and (bundle.shadow or bundle.validation)
    ]
    return _digest(history, marked)


def of_account(account: Account | None) -> str:
    """Return an account's etag, which covers its role, full name, origins and ways to log in."""
    if account is None:
        return ABSENT
    issued = sorted(each.issued_at for each in account.credentials if each.kind != "session")
    return _digest(account.role, account.full_name, account.origins, bool(account.password_hash), issued)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
