"""This spec describes the pipeline that outlines lesions of the cervix and suggests biopsy sites."""

from pathlib import Path
from typing import get_args

from models.codes import ABNORMAL_STRUCTURE, Code, private
from models.colposcopy.provisional import provisional
from models.colposcopy.report_form import FORM
from models.findings import SALINE_OR_ACETIC, Finding, Outcome, Stain
from models.spec import Choice, Labels, PipelineSpec, Question, SegmentDescription

LESION_COLOUR = (0, 230, 160)


def model_labels(outcome: Outcome) -> Labels:
    """Give the stain, unless it was left open between saline and acetic acid."""
    stain = outcome.traits.get("stain")
    return {"stain": stain} if stain in get_args(Stain) else {}


def uncertainty(finding: Finding) -> float:
    """Put white-light images first, since colour cannot tell saline from acetic acid."""
    return {SALINE_OR_ACETIC: 1.0, "acetic": 0.5}.get(finding.traits.get("stain", ""), 0.3)


def _lesion(code_value: str, name: str) -> SegmentDescription:
    lesion_type = private(code_value, name)
    return SegmentDescription(name, ABNORMAL_STRUCTURE, lesion_type, LESION_COLOUR, is_lesion=True)


SPEC = PipelineSpec(
    title="Colposcopy",
    body_part="CERVIX",
    anatomy=Code("71252005", "SCT", "Cervix"),
    # "Cervical" is left out, because it also means the neck.
    routing_words=r"[ck]olpos[ck]op|\bcervix\b",
    routing_codes=["71252005", "392003006", "T-83200"],
    implementation="models.colposcopy.pipeline:ColposcopyPipeline",
    reference_bundle=Path(__file__).parent / "reference",
    training_package="training.colposcopy",
    takes_clinical_data=True,
    provisional=provisional,
    measurements={
        "lesion_share": private("LESION-SHARE", "Outlined share of the cervix"),
        "lsil_probability": private("LSIL-PROBABILITY", "Probability of LSIL or worse, for the whole case"),
        "hsil_probability": private("HSIL-PROBABILITY", "Probability of HSIL or worse, for the whole case"),
        "invasion_probability": private(
            "INVASION-PROB", "Probability of invasive cancer, for the whole case"
        ),
    },
    traits={
        "stain": private("STAIN", "Stain"),
        "stain_basis": private("STAIN-BASIS", "Stain told by"),
    },
    segments={
        "acetowhite": _lesion("ACETOWHITE", "Acetowhite area"),
        "iodine_negative": _lesion("IODINE-NEGATIVE", "Iodine-negative area"),
        "sil": _lesion("SIL-AREA", "Suspected SIL"),
    },
    biopsy_sites={
        "hsil": private("HSIL-SITE", "Suspected HSIL site"),
        # No network suggests an acetowhite site, but stored reports hold some.
        "acetowhite": private("AW-SITE", "Acetowhite site"),
    },
    questions={
        "stain": Question(
            "Stain",
            [
                Choice("saline", "Saline", "s", "saline"),
                Choice("acetic", "Acetic acid", "a", "acetic"),
                Choice("iodine", "Iodine", "i", "iodine"),
                Choice("green filter", "Green filter", "g", "green filter"),
            ],
        ),
    },
    model_labels=model_labels,
    uncertainty=uncertainty,
    report_form=FORM,
)
