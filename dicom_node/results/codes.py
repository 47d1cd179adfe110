"""These codes and fixed sentences are shared by all results. Each pipeline's spec adds its own codes."""

from typing import NamedTuple

from pydicom.sr.coding import Code

from models.findings import Activity, Extent, Location
from models.plugins import SPECS
from models.spec import PRIVATE_SCHEME

SCHEME = PRIVATE_SCHEME

RESEARCH_USE = "research use"
NOT_VALIDATED = f"For {RESEARCH_USE}: this model has not been validated at this site."
DISCLAIMER = "ScopeNode is not a certified medical device. No clinician has verified this result."


class Examination(NamedTuple):
    title: str
    body_part: str
    site: Code


class SegmentCodes(NamedTuple):
    label: str
    category: Code
    type: Code
    colour: tuple[int, int, int]
    is_lesion: bool


EXAMINATIONS = {
    name: Examination(spec.title, spec.body_part, Code(*spec.anatomy)) for name, spec in SPECS.items()
}
MEASURES = {name: Code(*code) for spec in SPECS.values() for name, code in spec.measurements.items()}
TRAITS = {name: Code(*code) for spec in SPECS.values() for name, code in spec.traits.items()}
SITES = {kind: Code(*code) for spec in SPECS.values() for kind, code in spec.biopsy_sites.items()}
SEGMENTS = {
    kind: SegmentCodes(each.label, Code(*each.category), Code(*each.type), each.colour, each.is_lesion)
    for spec in SPECS.values()
    for kind, each in spec.segments.items()
}

ACTIVITY = Code("ACTIVITY", SCHEME, "Endoscopic activity")
ACTIVITIES: dict[Activity, Code] = {
    "active": Code("ACTIVE", SCHEME, "Active inflammation"),
    "none": Code("NOT-ACTIVE", SCHEME, "No active inflammation"),
    "indeterminate": Code("INDETERMINATE", SCHEME, "Indeterminate"),
}
MAYO_GRADES = [Code(f"MAYO-{grade}", SCHEME, f"Mayo {grade}") for grade in range(4)]
EXTENT = Code("EXTENT", SCHEME, "Montreal extent")
LEAST_EXTENT = Code("LEAST-EXTENT", SCHEME, "Montreal extent, at least")
EXTENTS: dict[Extent, Code] = {
    "E1": Code("E1", SCHEME, "E1, rectum"),
    "E2": Code("E2", SCHEME, "E2, left-sided"),
    "E3": Code("E3", SCHEME, "E3, extensive"),
}
LOCATIONS: dict[Location, Code] = {
    "right colon": Code("RIGHT-COLON", SCHEME, "Right colon: caecum to transverse colon"),
    "left colon": Code("LEFT-COLON", SCHEME, "Left colon: descending and sigmoid colon"),
    "rectum": Code("34402009", "SCT", "Rectum"),
}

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
