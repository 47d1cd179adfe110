"""This spec describes the pipeline that looks for active ulcerative colitis (UC) in a colonoscopy."""

from pathlib import Path

from models.codes import Code, private
from models.findings import Finding, Outcome
from models.spec import Choice, LabelError, Labels, LabelValue, PipelineSpec, Question, SegmentDescription
from models.uc import codes
from models.uc.report_form import FORM

SNOMED_CT_CODES = "71854001 9040008 485005 32622004 60184004 34402009 32713005 14742008 73761001"
SNOMED_RT_CODES = "T-59300 T-59470 T-59600 T-59000"


def model_labels(outcome: Outcome) -> Labels:
    if not isinstance(outcome, Finding) or outcome.positive is None:
        return {}
    labels: dict[str, LabelValue] = {"uc": outcome.positive}
    if "mayo" in outcome.traits:
        labels["mayo"] = int(outcome.traits["mayo"])
    if "location" in outcome.traits:
        labels["location"] = outcome.traits["location"]
    return labels


def uncertainty(finding: Finding) -> float:
    """Put indeterminate images first, and order each group by how near its probability is to one half."""
    closeness = 1 - abs(2 * finding.value - 1)
    return (closeness + (finding.positive is None)) / 2


def reconcile_labels(stored: Labels, given: Labels) -> Labels:
    """Keep `uc` and `mayo` in agreement: active UC is Mayo 1 or more."""
    if (mayo := given.get("mayo")) is not None:
        if given.get("uc") == (mayo == 0):
            raise LabelError("Active UC means Mayo 1 or more.")
        return {**given, "uc": mayo != 0}
    if "uc" in given and "mayo" in stored and given["uc"] != (stored["mayo"] != 0):
        return {**given, "mayo": None}
    return given


SPEC = PipelineSpec(
    title="Colonoscopy",
    body_part="COLON",
    anatomy=codes.COLON,
    routing_words=(
        r"[ck]olo(no)?s[ck]op|sigmoid|\bre[ck]t(um|os[ck]op)|\b(as|des)cendingcolon|transversecolon|\bcolon\b"
        r"|\bca?ecum\b|large ?(intestine|bowel)"
    ),
    routing_codes=[*SNOMED_CT_CODES.split(), *SNOMED_RT_CODES.split()],
    implementation="models.uc.pipeline:UcPipeline",
    reference_bundle=Path(__file__).parent / "reference",
    training_package="training.uc",
    reads_indication=True,
    measurements={
        "uc_probability": private("UC-PROBABILITY", "Probability of active inflammation"),
        "uc_probability_in_context": private(
            "UC-IN-CONTEXT", "Probability of inflammation, given the neighbouring images"
        ),
    },
    traits={
        "location": private("LOCATION", "Location"),
        "mayo": codes.MAYO,
    },
    segments={
        "uc_evidence": SegmentDescription(
            "Model evidence for UC, not a lesion outline",
            Code("85756007", "SCT", "Tissue"),
            private("UC-EVIDENCE", "Model evidence for ulcerative colitis"),
            colour=(80, 200, 255),
            is_lesion=False,
        ),
    },
    chart_title="Inflammation along the examination",
    questions={
        "uc": Question(
            "Active ulcerative colitis",
            [Choice(True, "Yes", "u", "active UC"), Choice(False, "No", "n", "no active UC")],
        ),
        "mayo": Question(
            "Mayo endoscopic subscore",
            [Choice(grade, str(grade), str(grade), f"Mayo {grade}") for grade in range(4)],
        ),
        "location": Question(
            "Location in the colon",
            [
                Choice("right colon", "Right", "r", "right colon"),
                Choice("left colon", "Left", "l", "left colon"),
                Choice("rectum", "Rectum", "e", "rectum"),
            ],
            completes_review=False,
        ),
    },
    model_labels=model_labels,
    uncertainty=uncertainty,
    reconcile_labels=reconcile_labels,
    report_form=FORM,
)
