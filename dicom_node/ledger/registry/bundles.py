"""This module records the site's bundles, and which is active, in shadow or validated.

Every worker follows this record.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Integer, cast, delete, func, select, update
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.audit import reasons
from dicom_node.ledger.tables import Activation, InstalledBundle, ShadowRun
from models.card import Bundle
from models.plugins import PIPELINES, PipelineName

DIFFERENCES_LISTED = 20


@dataclass(frozen=True)
class ShadowSummary:
    """A summary counts how often a candidate bundle has agreed with the one that was then active."""

    against: str
    """The candidate was compared with the bundle of this title."""
    against_active: bool
    """That bundle is still the active one."""
    studies: int
    studies_differing: int
    images: int
    assessed_by_both: int
    agreed: int
    only_active: int
    only_candidate: int
    waiting: int
    faults: dict[str, int]
    """For each cause, this many studies could not be compared."""
    differences: Sequence[ShadowRun]
    """The two bundles differ on these studies, which are the newest such."""


def installed(session: Session) -> Sequence[InstalledBundle]:
    order = InstalledBundle.pipeline.desc(), InstalledBundle.installed_at
    return session.scalars(select(InstalledBundle).order_by(*order)).all()


def find(session: Session, name: str) -> InstalledBundle:
    """Find a bundle by name, by name and version, or by the start of its checksum.

    A pipeline's name stands for its active bundle.
    """
    if name in PIPELINES and (bundle := active(session, name)):
        return bundle
    wanted = " ".join(name.replace(":", " ").casefold().split())
    matches = [
        each
        for each in installed(session)
        if wanted in (each.title.casefold(), each.title.casefold().split()[0])
        or (len(wanted) >= 6 and each.checksum.startswith(wanted))
    ]
    if not matches:
        raise UserError(f"No bundle {name} is installed. Look for its name in the list of models.")
    # The reference bundles of earlier releases stay installed, but the name means this release's.
    if wanted.endswith("-reference"):
        matches = [each for each in matches if each.default] or matches
    if len(matches) > 1:
        choices = ", ".join(f"{each.checksum[:12]} ({each.title})" for each in matches)
        raise UserError(f"{name} fits several bundles. Name one of {choices}.")
    return matches[0]


def active(session: Session, pipeline: PipelineName) -> InstalledBundle | None:
    """Return the pipeline's active bundle. There is none only until a node or worker first starts."""
    return next(iter(activation_history(session, pipeline)), None)


def activation_history(session: Session, pipeline: PipelineName) -> list[InstalledBundle]:
    """List the active bundle, and then the one that each roll-back would return to."""
    own = select(InstalledBundle).where(InstalledBundle.pipeline == pipeline)
    activated = session.execute(
        own.add_columns(Activation.id).join(Activation).order_by(Activation.id.desc())
    )
    return [bundle for bundle, _ in activated] + list(session.scalars(own.where(InstalledBundle.default)))


def in_shadow(session: Session, pipeline: PipelineName) -> InstalledBundle | None:
    """Return the pipeline's candidate that runs in shadow, if it has one."""
    return session.scalar(
        select(InstalledBundle).where(InstalledBundle.pipeline == pipeline, InstalledBundle.shadow)
    )


def register(session: Session, bundle: Bundle, actor: str) -> InstalledBundle:
    """Enter a bundle whose files are in the spool, unless it is known, and return its row."""
    if known := session.get(InstalledBundle, bundle.checksum):
        return known
    card = bundle.card
    entry = InstalledBundle(
        checksum=bundle.checksum,
        pipeline=card.pipeline,
        title=card.title,
        card_json=card.without_fingerprints().model_dump_json(),
        installed_by=actor,
    )
    session.add(entry)
    record(session, "installed", entry, actor)
    return entry


def make_default(session: Session, bundle: InstalledBundle, actor: str) -> None:
    """Make a bundle the one that serves its pipeline while no other is activated."""
    if not bundle.default:
        others = InstalledBundle.pipeline == bundle.pipeline
        session.execute(update(InstalledBundle).where(others).values(default=False))
        bundle.default = True
        record(session, "default", bundle, actor)


def lost_outputs(session: Session, bundle: InstalledBundle) -> list[str]:
    """List the outputs that the pipeline's active bundle serves, and this one does not."""
    current = active(session, bundle.pipeline)
    return [each for each in current.card.outputs if each not in bundle.card.outputs] if current else []


def activate(session: Session, bundle: InstalledBundle, actor: str) -> None:
    """Make a bundle active. Workers use it from their next batch, and existing reports stay as they are."""
    before = active(session, bundle.pipeline)
    if before is bundle:
        raise UserError(f"{bundle.title} is already active.")
    if bundle.shadow:
        stop_shadow(session, bundle.pipeline, actor)
    session.add(Activation(checksum=bundle.checksum))
    record(session, "activated", bundle, actor, replaces=before and before.checksum)


def roll_back(session: Session, pipeline: PipelineName, actor: str) -> InstalledBundle:
    """Undo the pipeline's last activation, and return the bundle that is then active."""
    if len(history := activation_history(session, pipeline)) < 2:
        raise UserError(f"The {pipeline} pipeline has no earlier bundle to return to.")
    undone, restored = history[:2]
    newest = session.scalar(select(func.max(Activation.id)).where(Activation.checksum == undone.checksum))
    session.execute(delete(Activation).where(Activation.id == newest))
    if restored.shadow:
        stop_shadow(session, pipeline, actor)
    record(session, "rolled_back", restored, actor, replaces=undone.checksum)
    return restored


def withdraw_validation(session: Session, bundle: InstalledBundle, reason: str, actor: str) -> None:
    """End a bundle's validation, so that its results are for research use again."""
    if not (validation := bundle.validation):
        raise UserError(f"{bundle.title} is not validated.")
    validation.state = "withdrawn"
    typed = reasons.keep(session, reason)
    record(
        session, "validation_withdrawn", bundle, actor, validation=validation.id, reason_sha256=typed.sha256
    )


def start_shadow(session: Session, bundle: InstalledBundle, actor: str) -> None:
    """Run a bundle in shadow, in place of the pipeline's earlier candidate."""
    if active(session, bundle.pipeline) is bundle:
        raise UserError(f"{bundle.title} is active. Only another bundle can run in its shadow.")
    if not bundle.shadow:
        if in_shadow(session, bundle.pipeline):
            stop_shadow(session, bundle.pipeline, actor)
        bundle.shadow = True
        record(session, "shadow_started", bundle, actor)


def stop_shadow(session: Session, pipeline: PipelineName, actor: str) -> InstalledBundle:
    """Stop the pipeline's shadow runs, and return their candidate. Finished comparisons are kept."""
    if not (bundle := in_shadow(session, pipeline)):
        raise UserError(f"No {pipeline} bundle runs in shadow.")
    bundle.shadow = False
    session.execute(
        delete(ShadowRun).where(ShadowRun.checksum == bundle.checksum, ShadowRun.due_at.is_not(None))
    )
    record(session, "shadow_stopped", bundle, actor)
    return bundle


def shadow_summary(session: Session, bundle: InstalledBundle) -> ShadowSummary | None:
    """Compare a candidate with the bundle that it last shadowed, or return None if it met no study."""
    own = ShadowRun.checksum == bundle.checksum
    against = session.scalar(
        select(ShadowRun.against).where(own).order_by(ShadowRun.study_id.desc()).limit(1)
    )
    if against is None:
        return None
    own &= ShadowRun.against == against
    compared = own & ShadowRun.due_at.is_(None) & ShadowRun.fault.is_(None)
    counts = {"studies_differing": cast(ShadowRun.differs, Integer)} | {
        name: getattr(ShadowRun, name)
        for name in ("images", "assessed_by_both", "agreed", "only_active", "only_candidate")
    }
    sums = (func.coalesce(func.sum(column), 0).label(name) for name, column in counts.items())
    faults = select(ShadowRun.fault, func.count()).where(own, ShadowRun.fault.is_not(None))
    differences = select(ShadowRun).where(compared, ShadowRun.differs).order_by(ShadowRun.study_id.desc())
    opponent = session.get_one(InstalledBundle, against)
    return ShadowSummary(
        against=opponent.title,
        against_active=active(session, bundle.pipeline) is opponent,
        **session.execute(select(func.count().label("studies"), *sums).where(compared)).one()._asdict(),
        waiting=session.scalar(select(func.count()).where(own, ShadowRun.due_at.is_not(None))) or 0,
        faults={str(fault): count for fault, count in session.execute(faults.group_by(ShadowRun.fault))},
        differences=session.scalars(differences.limit(DIFFERENCES_LISTED)).all(),
    )


def record(session: Session, event: str, bundle: InstalledBundle, actor: str, **detail: Any) -> None:
    """Append an audit row about a bundle."""
    audit.record(
        session, f"bundle.{event}", actor=actor, bundle=bundle.title, bundle_sha256=bundle.checksum, **detail
    )
