"""These codes are shared by all results. Each pipeline's spec adds its own codes."""

from collections.abc import Iterable
from typing import NamedTuple

from pydicom.sr.coding import Code

from dicom_node.results import terms
from models.codes import PRIVATE_SCHEME
from models.findings import Finding
from models.plugins import SPECS
from models.uc import codes as uc_codes

SCHEME = PRIVATE_SCHEME


class Examination(NamedTuple):
    title: str
    body_part: str
    site: Code


EXAMINATIONS = {
    name: Examination(spec.title, spec.body_part, Code(*spec.anatomy)) for name, spec in SPECS.items()
}
MEASURES = {name: Code(*code) for name, code in terms.MEASURES.items()}
TRAITS = {name: Code(*code) for name, code in terms.TRAITS.items()}
SITES = {kind: Code(*code) for kind, code in terms.SITES.items()}

ACTIVITY = Code(*uc_codes.ACTIVITY)
ACTIVITIES = {activity: Code(*code) for activity, code in uc_codes.ACTIVITIES.items()}
MAYO_GRADES = [Code(*code) for code in uc_codes.MAYO_GRADES]
EXTENT = Code(*uc_codes.EXTENT)
LEAST_EXTENT = Code(*uc_codes.LEAST_EXTENT)
EXTENTS = {extent: Code(*code) for extent, code in uc_codes.EXTENTS.items()}
LOCATIONS = {location: Code(*code) for location, code in uc_codes.LOCATIONS.items()}

ASSESSMENT_STATUS = Code("AI-ASSESSMENT", SCHEME, "Clinician's assessment of the AI result")
DECISIONS = {
    "accepted": Code("ACCEPTED", SCHEME, "Accepted"),
    "amended": Code("AMENDED", SCHEME, "Amended"),
    "rejected": Code("REJECTED", SCHEME, "Rejected"),
}
CLINICIANS_RESULT = Code("SIGNED-RESULT", SCHEME, "The clinician's result")
MODEL_RESULT = Code("AI-RESULT", SCHEME, "The model's own result")
PERSON = Code("121006", "DCM", "Person")

ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
CERTAINTY = Code("111012", "DCM", "Certainty of Finding")
CLOCK_POSITION = Code("CLOCK", SCHEME, "Clock position")
COMMENT = Code("121106", "DCM", "Comment")
DEVICE = Code("121007", "DCM", "Device")
ENGLISH = Code("en", "RFC5646", "English")
FINDING = Code("121071", "DCM", "Finding")
IMAGE_LIBRARY = Code("111028", "DCM", "Image Library")
IMAGE_LIBRARY_GROUP = Code("126200", "DCM", "Image Library Group")
IMAGING_MEASUREMENTS = Code("126010", "DCM", "Imaging Measurements")
IMAGING_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
LIMITATION = Code("LIMITATION", SCHEME, "Limitation")
MEASUREMENT_GROUP = Code("125007", "DCM", "Measurement Group")
MEASUREMENT_REPORT = Code("126000", "DCM", "Imaging Measurement Report")
NOT_ASSESSED = Code("NOT-ASSESSED", SCHEME, "Not assessed")
O_CLOCK = Code("{o'clock}", "UCUM", "o'clock, with the top of the image as 12")
MEASURED_PPV = Code("PPV", SCHEME, "PPV on held-out images")
PERCENT = Code("%", "UCUM", "Percent")
PROCEDURE_REPORTED = Code("121058", "DCM", "Procedure reported")
QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
RANGE_0_TO_3 = Code("{0:3}", "UCUM", "range: 0:3")
RANK = Code("{rank}", "UCUM", "rank in the study")
SEGMENTATION = Code("113076", "DCM", "Segmentation")
SOURCE = Code("260753009", "SCT", "Source")
SOURCE_FOR_PROCESSING = Code("121322", "DCM", "Source image for image processing operation")
SUMMARY = Code("121111", "DCM", "Summary")


def outline_legend(findings: Iterable[Finding]) -> str:
    """Say what the outlines of some findings show, or nothing if they have none."""
    labels = {terms.SEGMENTS[finding.region.kind].label for finding in findings if finding.region}
    return f"Outlined: {'; '.join(sorted(labels))}." if labels else ""
