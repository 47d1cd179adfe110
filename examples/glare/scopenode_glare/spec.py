"""This spec tells ScopeNode how to route, report and review the glare pipeline's studies."""

from pathlib import Path

from models.codes import Code
from models.findings import Finding, Outcome
from models.spec import Choice, Labels, PipelineSpec, Question, SegmentDescription

SCHEME = "99EXAMPLE"
MAX_GLARE_SHARE = 0.05
"""An image is overexposed if more than this share of it is glare."""


def model_labels(outcome: Outcome) -> Labels:
    return {"overexposed": outcome.positive} if isinstance(outcome, Finding) else {}


def uncertainty(finding: Finding) -> float:
    """Put the images first whose share of glare is nearest to the limit."""
    return max(0.0, 1 - abs(finding.value - MAX_GLARE_SHARE) / MAX_GLARE_SHARE)


SPEC = PipelineSpec(
    title="Gastroscopy",
    body_part="STOMACH",
    anatomy=Code("69695003", "SCT", "Stomach"),
    routing_words=r"gastros[ck]op|stomach",
    routing_codes=["69695003"],
    implementation="scopenode_glare.model:GlareModel",
    reference_bundle=Path(__file__).parent / "reference",
    measurements={"glare_share": Code("GLARE-SHARE", SCHEME, "Share of the image lost to glare")},
    segments={
        "glare": SegmentDescription(
            "Glare",
            Code("260787004", "SCT", "Physical object"),
            Code("47973001", "SCT", "Artifact"),
            colour=(255, 200, 0),
            is_lesion=False,
        )
    },
    questions={
        "overexposed": Question(
            "Overexposed", [Choice(True, "Yes", "y", "overexposed"), Choice(False, "No", "n", "well exposed")]
        )
    },
    model_labels=model_labels,
    uncertainty=uncertainty,
)
