"""This module writes the structured report: a TID 1500 Measurement Report that cites every image."""

from collections.abc import Iterator
from functools import cache

import highdicom as hd
from highdicom import sr
from pydicom import Dataset

from dicom_node.imaging.headers import MANUFACTURER
from dicom_node.results import codes
from dicom_node.results.assessment import StudyAssessment
from dicom_node.results.encoder import (
    FORMATS,
    PLACEHOLDER_UID,
    PLACEHOLDERS,
    ResultEncoder,
    ResultFile,
    anonymous_instance,
    derived_uid,
    long_string,
)
from dicom_node.results.prototypes import derived, encoded, prototype
from dicom_node.results.sr import content
from dicom_node.results.sr.groups import measurement_groups
from dicom_node.results.sr.verification import clinicians_assessment, observer_name
from models.findings import Finding, Inflammation

SERIES_NUMBER = 9000


def structured_report(encoder: ResultEncoder) -> ResultFile:
    """Write the report of a study, which is preliminary and unverified until a clinician signs it."""
    study = encoder.study
    verification = study.verification
    headers = {still.path: still.header for still in study.stills}
    images = [encoder.evidence(header) for header in headers.values()]
    # highdicom demands evidence, of which a withdrawal has none.
    placeholder = anonymous_instance(
        encoder.study_uid, PLACEHOLDER_UID, FORMATS["overlay"].sop_class, PLACEHOLDER_UID
    )
    document = sr.ComprehensiveSR(
        evidence=images or [placeholder],
        content=_root(),
        is_complete=True,
        is_final=bool(verification),
        is_verified=bool(verification),
        verifying_observer_name=observer_name(verification) if verification else None,
        verifying_organization=long_string(study.institution) or "Not stated",
        previous_versions=[encoder.evidence(report) for report in study.predecessors] or None,
        coding_schemes=[hd.coding_schemes.CodingSchemeIdentificationItem(codes.SCHEME, "ScopeNode findings")],
        **PLACEHOLDERS,
    )
    if verification:
        [observer] = document.VerifyingObserverSequence
        signed_at = verification.signed_at.astimezone(encoder.written_at.tzinfo)
        observer.VerificationDateTime = f"{signed_at:%Y%m%d%H%M%S%z}"
    if not images:
        del document.CurrentRequestedProcedureEvidenceSequence
    # The items are added last, since the constructor would copy them and search them three times.
    items = [_language(), *_device_observer(), _procedure(), *_sections(encoder, images)]
    return encoder.file("SR", derived(document, ContentSequence=items), "report", SERIES_NUMBER)


def _root() -> Dataset:
    """Return the root of TID 1500, without its content.

    highdicom's `MeasurementReport` cannot be used, since it demands a measurement group. A withdrawal has
    none, and nor has a study in which nothing was assessed.
    """
    root: Dataset = sr.ContainerContentItem(
        codes.MEASUREMENT_REPORT, is_content_continuous=False, template_id="1500"
    )
    root.ContentSequence = []
    return root


@prototype
def _language() -> Dataset:
    item: Dataset = sr.LanguageOfContentItemAndDescendants(sr.CodedConcept.from_code(codes.ENGLISH))[0]
    return item


@prototype
def _procedure() -> Dataset:
    return sr.CodeContentItem(codes.PROCEDURE_REPORTED, codes.IMAGING_PROCEDURE, "HAS CONCEPT MOD")


@cache
def _device_observer() -> list[Dataset]:
    device = sr.DeviceObserverIdentifyingAttributes(derived_uid(MANUFACTURER), MANUFACTURER)
    return [encoded(item) for item in sr.ObserverContext(sr.CodedConcept.from_code(codes.DEVICE), device)]


def _sections(encoder: ResultEncoder, images: list[Dataset]) -> Iterator[Dataset]:
    if images:
        # highdicom's `ImageLibrary` demands each image's size, which an unreadable image may not state.
        entries = [content.image(image, content.CONTAINS) for image in images]
        yield content.container(codes.IMAGE_LIBRARY, [content.container(codes.IMAGE_LIBRARY_GROUP, entries)])
        measurements = [*_algorithm(encoder.study), *measurement_groups(encoder)]
        yield content.container(codes.IMAGING_MEASUREMENTS, measurements)
    study = encoder.study
    evaluations = list(_evaluations(study))
    if study.verification:
        # The model's own answer stays apart from the person's, under its own observer.
        of_model = content.container(codes.MODEL_RESULT, [*_device_observer(), *evaluations])
        of_clinician = content.container(
            codes.CLINICIANS_RESULT, clinicians_assessment(study, study.verification)
        )
        evaluations = [content.text(codes.SUMMARY, study.statement), of_clinician, of_model]
    yield content.container(codes.QUALITATIVE_EVALUATIONS, evaluations)


def _algorithm(study: StudyAssessment) -> sr.AlgorithmIdentification:
    name, version = study.model
    parameters = [f"Bundle SHA-256 {study.bundle.checksum}"] if study.bundle else None
    return sr.AlgorithmIdentification(name, version, parameters)


def _inflammation(inflammation: Inflammation) -> Iterator[Dataset]:
    """Code the grade of the colon and of each segment, which its finding site tells apart."""
    grades = {codes.EXAMINATIONS["uc"].site: inflammation.grade}
    grades |= {codes.LOCATIONS[place]: grade for place, grade in inflammation.segments.items()}
    for site, grade in grades.items():
        yield content.code(codes.ACTIVITY, codes.ACTIVITIES[grade.activity], site)
        if grade.mayo is not None:
            yield content.code(codes.TRAITS["mayo"], codes.MAYO_GRADES[grade.mayo], site)
    if inflammation.extent:
        name = codes.LEAST_EXTENT if inflammation.may_reach_further else codes.EXTENT
        yield content.code(name, codes.EXTENTS[inflammation.extent])


def _evaluations(study: StudyAssessment) -> Iterator[Dataset]:
    """Yield what the model says of the whole study: its summary, what was not assessed, and the limits."""
    prefix = f"{study.model_title}: " if study.verification else ""
    yield content.text(codes.SUMMARY, prefix + study.model_statement)
    if study.summary.inflammation:
        yield from _inflammation(study.summary.inflammation)
    for detail in study.summary.details:
        yield content.text(codes.SUMMARY, detail)
    if not study.is_withdrawal:
        yield content.text(codes.COMMENT, study.disclaimer)
    if study.version > 1:
        yield content.text(
            codes.COMMENT, f"This is version {study.version}. It replaces all earlier versions."
        )
    for still in study.stills:
        if not isinstance(still.outcome, Finding):
            item = content.text(codes.NOT_ASSESSED, f"{still.name}: not assessed: {still.outcome.reason}")
            inferred_from = sr.RelationshipTypeValues.INFERRED_FROM
            source = content.image(still.header, inferred_from, still.frame_reference)
            yield derived(item, ContentSequence=[source])
    for question, reason in study.summary.not_assessed.items():
        yield content.text(codes.NOT_ASSESSED, f"{question}: not assessed: {reason}")
    if study.bundle:
        for name, meaning in study.bundle.card.outputs.items():
            yield content.text(codes.COMMENT, f"{name}: {meaning}")
    for limit in study.limits:
        yield content.text(codes.LIMITATION, limit)
