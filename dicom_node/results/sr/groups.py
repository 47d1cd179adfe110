"""This module builds the report's measurement groups (TID 1410), one for each image, circle and box."""

from collections.abc import Iterable, Iterator, Mapping

from pydicom import Dataset

from dicom_node.results import codes
from dicom_node.results.assessment import Still
from dicom_node.results.encoder import ResultEncoder
from dicom_node.results.sr import content
from dicom_node.results.verification import DRAWN
from models.findings import BiopsySite, Finding, Measure


def measurement_groups(encoder: ResultEncoder) -> Iterator[Dataset]:
    """Yield the groups of each assessed image. Each has a region, since OHIF fails on one without."""
    # The study's own measurements have no region, so they join those of the first image.
    verification = encoder.study.verification
    of_study = (
        {} if verification and verification.decision != "accepted" else encoder.study.summary.measurements
    )
    # OHIF opens on the first group's image and cannot draw on a video, so a still with a finding comes first.
    findings = sorted(
        encoder.study.endorsed_findings,
        key=lambda pair: (bool(pair[0].frame_reference), not pair[1].positive),
    )
    for still, finding in findings:
        yield _image_group(encoder, still, finding, finding.measurements | of_study)
        of_study = {}
        for site in finding.sites:
            yield from _site_groups(encoder, still, site)


def _image_group(
    encoder: ResultEncoder, still: Still, finding: Finding, shares: Mapping[Measure, float]
) -> Dataset:
    measurements = [content.percentage(codes.MEASURES[measure], share) for measure, share in shares.items()]
    # The subscore is a number as well as a text, since OHIF shows only numbers. It shows 0 as a blank.
    if mayo := int(finding.traits.get("mayo", "0")):
        measurements.append(content.score(codes.TRAITS["mayo"], mayo, codes.RANGE_0_TO_3))
    # OHIF writes a group's numbers to the right of its region, which for the whole field is off the screen.
    region = content.corner(finding.field_of_view, still)
    organ = content.finding_site(codes.EXAMINATIONS[encoder.study.pipeline].site)
    statement = content.text(codes.FINDING, finding.statement)
    traits = [content.text(codes.TRAITS[trait], words) for trait, words in finding.traits.items()]
    return _group(encoder, still, still.name, [organ, *measurements, region, statement, *traits])


def _site_groups(encoder: ResultEncoder, still: Still, site: BiopsySite) -> Iterator[Dataset]:
    kind = codes.SITES[site.kind]
    name = f"{kind.meaning} {site.rank}"
    measurements = [content.score(kind, site.rank, codes.RANK)]
    if site.kind != DRAWN:
        measurements.append(content.percentage(codes.CERTAINTY, site.confidence))
    if site.clock:
        measurements.append(content.score(codes.CLOCK_POSITION, site.clock, codes.O_CLOCK))
    if site.ppv is not None:
        measurements.append(content.percentage(codes.MEASURED_PPV, site.ppv))
    circle = content.circle(site, still)
    finding_type = content.code(codes.FINDING, kind)
    yield _group(encoder, still, f"{name}, biopsy circle", [finding_type, *measurements, circle])
    if site.kind == "hsil":
        yield _group(encoder, still, f"{name}, box", [finding_type, content.rectangle(site.box, still)])


def _group(encoder: ResultEncoder, still: Still, name: str, rows: Iterable[Dataset]) -> Dataset:
    """Return a group's container, in which `rows` follow its identifiers."""
    tracking = content.tracking(encoder.uid("group", still.position, name), name)
    return content.container(codes.MEASUREMENT_GROUP, [*tracking, *rows], template_id="1410")
