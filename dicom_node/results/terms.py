"""These terms and fixed sentences are shared by the results and the console.

They stand apart from `codes`, whose type comes with 14 MB of pydicom's dictionaries that the node can spare.
"""

from dicom_node.results.verification import DRAWN
from models.codes import ABNORMAL_STRUCTURE, Code, private
from models.plugins import SPECS
from models.spec import SegmentDescription

RESEARCH_USE = "research use"
NOT_VALIDATED = f"For {RESEARCH_USE}: this model has not been validated at this site."
NOT_CERTIFIED = "ScopeNode is not a certified medical device."
NOT_VERIFIED = "No clinician has verified this result."

MEASURES = {name: code for spec in SPECS.values() for name, code in spec.measurements.items()}
TRAITS = {name: code for spec in SPECS.values() for name, code in spec.traits.items()}
SITES = {kind: code for spec in SPECS.values() for kind, code in spec.biopsy_sites.items()}
SEGMENTS = {kind: segment for spec in SPECS.values() for kind, segment in spec.segments.items()}

SITES[DRAWN] = private("DRAWN-SITE", "Biopsy site chosen by the clinician")
SEGMENTS[DRAWN] = SegmentDescription(
    label="Lesion outlined by the clinician",
    category=ABNORMAL_STRUCTURE,
    type=Code("52988006", "SCT", "Lesion"),
    colour=(255, 235, 60),
    is_lesion=True,
)
