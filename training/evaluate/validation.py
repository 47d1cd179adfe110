"""This module scores a bundle on site cases that are new to it, against thresholds recorded first."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import bundles
from dicom_node.ledger.review import pseudonyms
from dicom_node.ledger.tables import InstalledBundle, Validation
from dicom_node.ledger.validation_minimum import minimum_checks
from dicom_node.settings import Settings
from models.card import Bundle, file_sha256
from training.bundle_files import patients_of
from training.data.manifest import Sample
from training.run_folder import hashes_of
from training.scoring.thresholds import STAIN, Thresholds
lazy from models.pipeline import load
lazy from models.runtime import Runtime
lazy from training.evaluate.evaluation import evaluate, figures_of
lazy from training.scoring.prediction import examine

PATIENTS_NAMED = 5


def validate(
    settings: Settings,
    ledger: Ledger,
    bundle: Bundle,
    given: Sequence[Sample],
    thresholds: Thresholds,
    approver: str,
    actor: str,
    page: Path | None,
) -> Validation:
    """Record the thresholds, score the bundle, and record whether it passed and in which precision."""
    samples = _admissible(bundle, given, thresholds)
    hashes = hashes_of(samples)
    with ledger.read() as session:
        _refuse_learnt(session, bundle, samples, hashes)

    runtime = Runtime.from_settings(settings)
    pipeline = load(bundle, runtime)
    precision = runtime.precision_name
    validation = Validation(
        checksum=bundle.checksum,
        thresholds=thresholds.model_dump(),
        cases_sha256=_digest(samples, hashes),
        patients=sorted({each.patient for each in samples}),
        fingerprints=hashes,
        approver=approver,
    )
    with ledger.write() as session:
        _refuse_scored(session, bundle, samples, hashes, thresholds)
        session.add(validation)
        session.flush()
        _record(session, "started", validation, actor, precision=precision, thresholds=validation.thresholds)
    click.echo(f"The thresholds are on record. Scoring {len(validation.patients)} patients.", err=True)

    if page:
        figures = evaluate(bundle, pipeline, samples, stress=False, out=page)
    else:
        figures = figures_of(bundle, examine(pipeline, samples, range(len(samples))))
    stains = [str(figure) for figure in figures if figure.output == STAIN]
    for line in stains:
        click.echo(line)
    with ledger.write() as session:
        session.add(validation)
        checks = thresholds.checks(figures) + minimum_checks(bundle.card.outputs, figures)
        validation.checks = [check | {"precision": precision} for check in checks]
        validation.state = "passed" if all(check["met"] for check in validation.checks) else "failed"
        _record(
            session,
            validation.state,
            validation,
            actor,
            precision=precision,
            checks=validation.checks,
            stain=stains,
        )
    return validation


def _admissible(bundle: Bundle, given: Sequence[Sample], thresholds: Thresholds) -> list[Sample]:
    """Return the cases that count. Generated ones do only for a bundle that never assesses a real one."""
    samples = [each for each in given if not each.generated]
    if not samples and bundle.card.training_data.real_images:
        raise UserError(f"Generated cases cannot validate {bundle.card.title}, which assesses real ones.")
    samples = samples or list(given)
    labelled = {each.patient for each in samples if each.labelled}
    if len(labelled) < thresholds.patients:
        raise UserError(
            f"The thresholds ask for {thresholds.patients} labelled patients, and the cases have "
            f"{len(labelled)}. Label more, and export them again."
        )
    return samples


def _refuse_learnt(session: Session, bundle: Bundle, samples: Sequence[Sample], hashes: list[str]) -> None:
    """Refuse the cases if the bundle was trained with any of their patients."""
    card = bundle.card
    patients = patients_of(bundle)
    if learnt := _shared(session, samples, hashes, patients, card.training_data.fingerprints):
        raise UserError(
            f"{card.title} was trained with {learnt}. Leave them out: an equal name or image counts as the "
            "same patient. `scopenode dataset export` sets patients aside in validation.csv."
        )
    if len(patients) < card.training_data.patients:
        click.echo(
            f"The patients that {card.title} was trained with are not all listed here. "
            "The approver vouches that none of these patients is among them.",
            err=True,
        )


def _refuse_scored(
    session: Session, bundle: Bundle, samples: Sequence[Sample], hashes: list[str], thresholds: Thresholds
) -> None:
    """Refuse patients on whom these weights were scored against other thresholds.

    Otherwise thresholds could be fitted to known scores. Renaming the weights makes no new bundle.
    """
    for other in bundles.installed(session):
        if other.card.weights_sha256 != bundle.card.weights_sha256:
            continue
        unshared = other.card.outputs.keys() ^ bundle.card.outputs.keys()
        for earlier in other.validations:
            if _limits(earlier.thresholds, unshared) != _limits(thresholds.model_dump(), unshared) and (
                scored := _shared(session, samples, hashes, earlier.patients, earlier.fingerprints)
            ):
                raise UserError(
                    f"On {earlier.started_at:%Y-%m-%d}, {other.title} was scored against other thresholds on "
                    f"{scored}. Keep those thresholds, or use other patients."
                )


def _limits(thresholds: dict[str, Any], ignored: Collection[str]) -> list[object]:
    """Return the limits on measures. The number of patients is none, as it cannot be fitted to a score."""
    return [
        {output: limits for output, limits in thresholds[side].items() if output not in ignored}
        for side in ("at_least", "at_most")
    ]


def _shared(
    session: Session,
    samples: Sequence[Sample],
    hashes: Sequence[str],
    patients: Collection[str],
    fingerprints: Collection[str],
) -> str | None:
    """Describe the samples' patients who are among `patients`, or have one of those images."""
    person = pseudonyms.owners(session)
    images = set(fingerprints)
    people = {person.get(name, name) for name in patients}
    shared = sorted(
        {
            sample.patient
            for sample, fingerprint in zip(samples, hashes, strict=True)
            if fingerprint in images or person.get(sample.patient, sample.patient) in people
        }
    )
    names = ", ".join(shared[:PATIENTS_NAMED]) + (", ..." if len(shared) > PATIENTS_NAMED else "")
    return f"{len(shared)} of these patients ({names})" if shared else None


def _digest(samples: Sequence[Sample], hashes: Sequence[str]) -> str:
    """Return a checksum of the images and their labels, wherever the files lie."""
    labels = [
        (asdict(each) | {"image": image, "region": each.region and file_sha256(each.region)})
        for each, image in zip(samples, hashes, strict=True)
    ]
    return hashlib.sha256(repr(labels).encode()).hexdigest()


def _record(session: Session, event: str, validation: Validation, actor: str, **detail: object) -> None:
    bundles.record(
        session,
        f"validation_{event}",
        session.get_one(InstalledBundle, validation.checksum),
        actor,
        validation=validation.id,
        approver=validation.approver,
        cases_sha256=validation.cases_sha256,
        patients=len(validation.patients),
        **detail,
    )
