"""What a study's indication says, to site rules and to the colitis pipeline."""

import pytest

from dicom_node.imaging.headers import dataset
from dicom_node.imaging.indication import other_colitis
from dicom_node.imaging.routing import route
from dicom_node.settings import Rule


def requested(reason):
    request = dataset(RequestedProcedureID="K50123", ReasonForTheRequestedProcedure=reason)
    return dataset(BodyPartExamined="COLON", RequestAttributesSequence=[request])


@pytest.mark.parametrize(
    ("reason", "disease"),
    [
        ("Crohn\u2019s disease, follow-up", "Crohn's disease"),
        ("UC vs Crohns", "Crohn's disease"),
        ("r/o Crohn's", "Crohn's disease"),
        ("No bleeding, known M. Crohn", "Crohn's disease"),
        ("No flare of Crohn's disease", "Crohn's disease"),
        ("Crohn's disease not excluded", "Crohn's disease"),
        ("Crohn's disease, no fistula", "Crohn's disease"),
        ("Crohn's negative for C. diff", "Crohn's disease"),
        ("K50.10", "Crohn's disease"),
        ("k5090", "Crohn's disease"),
        ("555.1", "Crohn's disease"),
        ("? ischemic colitis", "ischaemic colitis"),
        ("Radiation proctitis", "radiation colitis"),
        ("K52.831", "microscopic colitis"),
        ("C. diff colitis", "infectious colitis"),
        ("A04.72", "infectious colitis"),
        ("Checkpoint inhibitor colitis", "another colitis"),
        ("Ulcerative colitis, K51.90", None),
        ("Chronic colitis", None),
        ("No history of Crohn's disease", None),
        ("UC, no evidence of Crohn's", None),
        ("No history of UC or Crohn's", None),
        ("Crohn's disease was excluded", None),
        ("Kein Hinweis auf M. Crohn", None),
        ("Family history of Crohn's", None),
        ("Crohn's disease in her mother", None),
        ("Non-infective colitis, K52.9", None),
        ("UC flare, C. diff negative", None),
        ("Call 555.1234", None),
    ],
)
def test_another_colitis(reason, disease):
    assert other_colitis([requested(reason)]) == disease


def test_a_code_counts_without_its_meaning_and_a_denial_ends_with_its_value():
    code = dataset(CodeValue="K50.1", CodingSchemeDesignator="I10")
    assert other_colitis([dataset(AdmittingDiagnosesCodeSequence=[code])]) == "Crohn's disease"
    assert other_colitis([dataset(AdmittingDiagnosesDescription=["Bleeding: no", "Crohn"])])


@pytest.mark.parametrize(
    ("reason", "verdict"),
    [
        ("Ulcerative colitis", "uc"),
        ("Pancolitis", "uc"),
        ("K51.0", "uc"),
        ("No bleeding; colitis", "uc"),
        ("Screening, no history of colitis", "hold"),
        ("No known ulcerative colitis", "hold"),
        ("Negative for IBD", "hold"),
        ("Colitis: no", "hold"),
        ("Z12.11", "hold"),
    ],
)
def test_site_rules_understand_denials_and_codes(reason, verdict):
    rules = [
        Rule(when={"RequestAttributesSequence": ["colitis", "IBD"]}, pipeline="uc"),
        Rule(when={"BodyPartExamined": "COLON"}, pipeline="hold"),
    ]
    assert route(requested(reason), rules).target == verdict
