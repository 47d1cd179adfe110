from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicom_node.imaging.headers import dataset
from dicom_node.imaging.routing import UNKNOWN, Route, route
from dicom_node.settings import Rule


def anatomy(value, scheme="SCT"):
    return [dataset(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning="")]


@pytest.mark.parametrize(
    ("header", "called", "verdict"),
    [
        ({}, None, "unknown"),
        ({}, "uc", "uc"),
        ({"BodyPartExamined": "CERVIX"}, "uc", "uc"),
        ({"AnatomicRegionSequence": anatomy("71252005"), "BodyPartExamined": "COLON"}, None, "colposcopy"),
        ({"AnatomicRegionSequence": anatomy("T-59300", "SRT")}, None, "uc"),
        ({"BodyPartExamined": "RECTUM", "StudyDescription": "Colposcopy"}, None, "uc"),
        ({"StudyDescription": "Gastroenterology: ILEOCOLONOSCOPY"}, None, "uc"),
        ({"SeriesDescription": "Koloskopie"}, None, "uc"),
        ({"ProtocolName": "LOWER_COLON_HD"}, None, "uc"),
        ({"StudyDescription": "Kolposkopie"}, None, "colposcopy"),
        ({"StudyDescription": "Cervical spine"}, None, "unknown"),
        ({"StudyDescription": "Colony count", "Modality": "ES"}, None, "unknown"),
        ({"StudyDescription": "CT colonography"}, None, "unknown"),
        ({"StudyDescription": "Colonoscopy and colposcopy"}, None, "hold"),
        ({"StudyDescription": "Gastroscopy"}, None, "hold"),
        ({"StudyDescription": "EGD + colonoscopy"}, None, "hold"),
        ({"StudyDescription": "Upper GI endoscopy", "BodyPartExamined": "COLON"}, None, "hold"),
        ({"AnatomicRegionSequence": anatomy("69695003")}, "uc", "hold"),
    ],
)
def test_routes(header, called, verdict):
    assert route(dataset(**header), [], called).target == verdict


def test_site_rules_can_limit_the_uc_model_to_an_indication():
    rules = [
        Rule(when={"RequestAttributesSequence": ["colitis", "IBD"]}, pipeline="uc"),
        Rule(when={"BodyPartExamined": "colon"}, pipeline="hold"),
    ]

    def verdict(reason, body_part):
        request = [dataset(ReasonForTheRequestedProcedure=reason)]
        return route(dataset(RequestAttributesSequence=request, BodyPartExamined=body_part), rules).target

    assert verdict("Known ulcerative Colitis", "COLON") == "uc"
    assert verdict("Screening", "COLON") == "hold"
    assert verdict("Known ulcerative colitis", "STOMACH") == "hold"


def test_a_rule_can_vouch_for_a_description_that_names_gastroscopy():
    rule = Rule(when={"StudyDescription": "EGD + colonoscopy", "BodyPartExamined": "COLON"}, pipeline="uc")
    assert (
        route(dataset(StudyDescription="EGD + colonoscopy", BodyPartExamined="COLON"), [rule]).target == "uc"
    )


@given(st.lists(st.sampled_from(["uc", "colposcopy", "hold", "unknown"])))
def test_a_study_is_analysed_only_if_its_images_agree_in_whatever_order_they_come(verdicts):
    joined = reduce(Route.joined_by, [Route(verdict, "") for verdict in verdicts], UNKNOWN)
    said = set(verdicts) - {"unknown"}
    assert joined.target == ("hold" if len(said) > 1 else next(iter(said), "unknown"))
