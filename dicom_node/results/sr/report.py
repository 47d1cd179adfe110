"""The structured report: a TID 1500 Measurement Report that cites every image."""

from collections.abc import Iterator

from pydicom import Dataset

from dicom_node.imaging.headers import MANUFACTURER
from dicom_node.results import codes
from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.encoding import encode
from dicom_node.results.filing import Filing, ResultFile, derived_uid
from dicom_node.results.sr import content
from dicom_node.results.sr.content import CONTAINS, CONTEXT, MODIFIER
from models.findings import BiopsySite, Finding, Inflammation, Measure

SERIES_NUMBER = 9000


def structured_report(filing: Filing) -> ResultFile:
    study, study_uid = filing.study, filing.shared["StudyInstanceUID"]
    images = list({still.path: still.header for still in study.stills}.values())
    attributes = content.root(codes.MEASUREMENT_REPORT, _sections(filing, images), template="1500")
    if study.predecessors:
        attributes["PredecessorDocumentsSequence"] = content.evidence(study_uid, study.predecessors)
    if images:
        attributes["CurrentRequestedProcedureEvidenceSequence"] = content.evidence(study_uid, images)
    return filing.file(
        "SR",
        "report",
        None,
        SeriesNumber=SERIES_NUMBER,
        CompletionFlag="COMPLETE",
        PreliminaryFlag="PRELIMINARY",
        VerificationFlag="UNVERIFIED",
        PerformedProcedureCodeSequence=[],
        ReferencedPerformedProcedureStepSequence=[],
        CodingSchemeIdentificationSequence=[
            encode(CodingSchemeDesignator=codes.SCHEME, CodingSchemeName="ScopeNode findings")
        ],
        **attributes,
    )


def _sections(filing: Filing, images: list[Dataset]) -> Iterator[bytes]:
    study = filing.study
    yield content.code(codes.LANGUAGE, codes.ENGLISH, MODIFIER)
    yield content.code(codes.OBSERVER_TYPE, codes.DEVICE, CONTEXT)
    yield content.uid(codes.DEVICE_OBSERVER_UID, derived_uid(MANUFACTURER))
    yield content.text(codes.DEVICE_OBSERVER_NAME, MANUFACTURER, CONTEXT)
    yield content.code(codes.PROCEDURE_REPORTED, codes.IMAGING_PROCEDURE, MODIFIER)
    if images:
        library = content.container(
            codes.IMAGE_LIBRARY_GROUP, (content.image(each, CONTAINS) for each in images)
        )
        yield content.container(codes.IMAGE_LIBRARY, [library])
        yield content.container(codes.IMAGING_MEASUREMENTS, [*_algorithm(study), *_groups(filing)])
    yield content.container(codes.QUALITATIVE_EVALUATIONS, _evaluations(filing))


def _algorithm(study: StudyAssessment) -> Iterator[bytes]:
    name, version = study.model
    yield content.text(codes.ALGORITHM_NAME, name, MODIFIER)
    yield content.text(codes.ALGORITHM_VERSION, version, MODIFIER)
    if study.bundle:
        yield content.text(codes.ALGORITHM_PARAMETERS, f"Bundle SHA-256 {study.bundle.checksum}", MODIFIER)


def _groups(filing: Filing) -> Iterator[bytes]:
    """One for each assessed image, biopsy circle and box. OHIF fails on a group without a region."""

    def group(still: Still, name: str, *items: bytes) -> bytes:
        tracking = [
            content.text(codes.TRACKING_IDENTIFIER, name, CONTEXT),
            content.uid(codes.TRACKING_UID, filing.uid("group", still.position, name)),
        ]
        return content.container(codes.MEASUREMENT_GROUP, [*tracking, *items], template="1410")

    organ = content.code(codes.FINDING_SITE, codes.EXAMINATIONS[filing.study.pipeline].site, MODIFIER)
    # They join the first image's, for want of a region of their own.
    of_study = filing.study.summary.measurements
    # Stills first: OHIF opens on the first group's image, and cannot draw on a video.
    for still, found in sorted(filing.study.findings, key=lambda pair: bool(pair[0].frame_reference)):
        # OHIF writes a group's numbers to the right of its region: for the whole field, off the screen.
        yield group(
            still, still.name, content.corner(found.field_of_view, still), organ, *_answers(found, of_study)
        )
        of_study = {}
        for site in found.sites:
            name = f"{codes.SITES[site.kind].meaning} {site.rank}"
            kind = content.code(codes.FINDING, codes.SITES[site.kind], CONTAINS)
            yield group(
                still, f"{name}, biopsy circle", kind, content.circle(site, still), *_site_numbers(site)
            )
            if site.kind == "hsil":
                yield group(still, f"{name}, box", kind, content.rectangle(site.box, still))


def _answers(finding: Finding, of_study: dict[Measure, float]) -> Iterator[bytes]:
    for measure, value in (finding.measurements | of_study).items():
        yield content.percentage(codes.MEASURES[measure], value)
    # As a number too, since OHIF shows nothing else. It shows 0 as a blank.
    if (mayo := finding.traits.get("mayo", "0")) != "0":
        yield content.number(codes.TRAITS["mayo"], mayo, codes.RANGE_0_TO_3)
    yield content.text(codes.FINDING, finding.statement)
    for trait, words in finding.traits.items():
        yield content.text(codes.TRAITS[trait], words)


def _site_numbers(site: BiopsySite) -> Iterator[bytes]:
    yield content.number(codes.SITES[site.kind], str(site.rank), codes.RANK)
    yield content.percentage(codes.CERTAINTY, site.confidence)
    if site.clock:
        yield content.number(codes.CLOCK_POSITION, str(site.clock), codes.O_CLOCK)
    if site.ppv is not None:
        yield content.percentage(codes.MEASURED_PPV, site.ppv)


def _inflammation(inflammation: Inflammation) -> Iterator[bytes]:
    """Code the grade of the colon and of each segment, which its finding site tells apart."""
    grades = {codes.EXAMINATIONS["uc"].site: inflammation.grade}
    grades |= {codes.LOCATIONS[place]: grade for place, grade in inflammation.segments.items()}
    for site, grade in grades.items():
        where = content.code(codes.FINDING_SITE, site, MODIFIER)
        yield content.code(codes.ACTIVITY, codes.ACTIVITIES[grade.activity], CONTAINS, where)
        if grade.mayo is not None:
            yield content.code(codes.TRAITS["mayo"], codes.MAYO_GRADES[grade.mayo], CONTAINS, where)
    if inflammation.extent:
        name = codes.LEAST_EXTENT if inflammation.may_reach_further else codes.EXTENT
        yield content.code(name, codes.EXTENTS[inflammation.extent], CONTAINS)


def _evaluations(filing: Filing) -> Iterator[bytes]:
    study = filing.study
    yield content.text(codes.SUMMARY, filing.statement)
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
            source = content.image(still.header, "INFERRED FROM", still.frame_reference)
            words = f"{still.name}: not assessed: {still.outcome.reason}"
            yield content.text(codes.NOT_ASSESSED, words, ContentSequence=[source])
    for question, reason in study.summary.not_assessed.items():
        yield content.text(codes.NOT_ASSESSED, f"{question}: not assessed: {reason}")
    for name, meaning in study.bundle.card.outputs.items() if study.bundle else ():
        yield content.text(codes.COMMENT, f"{name}: {meaning}")
    for limit in study.limits:
        yield content.text(codes.LIMITATION, limit)
