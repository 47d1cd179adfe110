"""A laboratory's ORU messages reach the patient's colposcopy."""

import pytest

from dicom_node.ledger.studies import clinical
from dicom_node.ledger.tables import AuditEvent, ClinicalRecord, Study
from tests.support.hl7_peers import a40, message, obx, oru, pid, segment, tell
from tests.support.stepped import small_study

HPV = "82675-0^HPV high risk^LN"
PAP = "10524-7^Cytology^LN"
BIOPSY = "65753-6^Biopsy^LN"
DETECTED = "260373001^Detected (qualifier value)^SCT"
NOT_DETECTED = "260415000^^SCT"


def colposcopy(**attributes):
    images = small_study(
        1, StudyDate="20260301", BodyPartExamined="CERVIX", StudyDescription="", **attributes
    )
    for keyword in "AnatomicRegionSequence", "PrimaryAnatomicStructureSequence":
        images[0].pop(keyword, None)
    return images


def on_file(node, study_id=1):
    with node.ledger.read() as session:
        return clinical.record_of(session, session.get(Study, study_id)).summary


@pytest.fixture
def node(node, pacs):
    own = {"columns": {"Z1": "cytology", "V16": "hpv 16"}, "cytology": {"Pap IIID1": "LSIL", "7": "AGC"}}
    node.start(pacs, laboratory=own)
    node.receive(colposcopy(AccessionNumber="A1001"))
    return node


def test_each_way_of_stating_a_result(node):
    genotypes = [("77399-4^^LN", DETECTED), ("77400-0^^LN", NOT_DETECTED), ("71431-1^^LN", NOT_DETECTED)]
    lines = [obx(PAP, "Negative for intraepithelial", "TX"), obx(PAP, "lesion or malignancy", "TX")]
    cases = [
        ([obx(code, value, "CWE") for code, value in genotypes], "HPV positive (16)"),
        ([obx(code, NOT_DETECTED, "CE") for code, _ in genotypes], "HPV negative"),
        ([obx("77399-4^^LN", "negative")], ""),
        ([obx("11083-3^^LN", "HPV 31~HPV 45")], "HPV positive (31, 45)"),
        ([obx("V16^Virus^L", "pos")], "HPV positive (16)"),
        ([obx("X9^HPV 18^L", "Detected")], "HPV positive (18)"),
        ([obx(HPV, "Positive"), obx("718-7^Haemoglobin^LN", "13", "NM")], "HPV positive"),
    ]
    for observations, expected in cases:
        tell(node, oru(*observations, status="C"))
        assert on_file(node) == expected, observations
    tell(node, oru(status="X"))
    for observations, expected in [
        (lines, "NILM"),
        ([obx("19762-4^^LN", "Epithelial cell abnormality"), obx(PAP, "^ASC-H", "CWE")], "ASC-H"),
        ([obx("Z1^Befund^L", "Pap IIID1")], "LSIL"),
        ([obx("Z1", "7^Gruppe 7^L", "CE")], "AGC"),
        ([obx(PAP, r"\H\HSIL\N\\.br\ \T\ inflammation", "FT"), obx(PAP, "^application^pdf", "ED")], "HSIL"),
    ]:
        tell(node, oru(*observations, order="L2"))
        assert on_file(node) == f"cytology {expected}", observations


def test_the_worst_biopsy_of_the_cervix_counts(node):
    diagnosis = obx("22637-3^Final diagnosis^LN", "Adenocarcinoma")
    tell(node, oru(diagnosis, "SPM|1|||^Colon", order="H0", day="20260302"))
    tell(node, oru(obx(BIOPSY, "CIN 3", sub_id="1"), obx(BIOPSY, "normal", sub_id="2"), day="20260302"))
    assert on_file(node) == "histology HSIL"
    tell(node, oru(diagnosis, "SPM|1|||^Cervix", order="H2", day="20260302"))
    assert on_file(node) == "histology cancer"


def test_versions_count_in_the_order_of_their_issue(node):
    preliminary = oru(obx(PAP, "ASC-US", status="P"), at="20260221")
    final = oru(obx(PAP, "LSIL"), at="20260222")
    corrected = oru(obx(PAP, "HSIL", status="C"), at="20260223")
    for text in corrected, preliminary, final, corrected, oru(obx(PAP, "NILM", status="P"), at="20260224"):
        tell(node, text)
        assert on_file(node) == "cytology HSIL"
    # Another laboratory's number L1 is another result.
    tell(node, oru(obx(PAP, "HSIL", status="W"), at="20260225", sender="OTHER"))
    assert on_file(node) == "cytology HSIL"
    tell(node, oru(obx(PAP, "HSIL", status="W"), at="20260225"))
    tell(node, oru(obx(PAP, "LSIL"), at="20260222"))
    assert on_file(node) == ""


@pytest.mark.parametrize(
    "bad", [obx(PAP, "NILM, previous HSIL"), obx(PAP, "1^Quux^L", "CE"), obx(HPV, "16^^L", "CE")]
)
def test_what_is_not_understood_is_named_and_nothing_is_stored(node, caplog, bad):
    answer = tell(node, oru(obx(BIOPSY, "CIN 1"), bad), "AE")
    assert "is not understood; write" in answer
    assert node.rows(ClinicalRecord.id) == []
    kept = caplog.text + str(node.rows(AuditEvent.detail))
    assert "in OBX-5 is not understood" in kept
    assert not any(word in kept for word in ("778899", "Quux", "previous"))


def test_other_tests_and_other_patients_change_nothing(node):
    rows = node.rows(AuditEvent.id)
    tell(node, oru(obx("U1^Urine cytology^L", "carcinoma"), obx("G^HCV genotype^L", "1b")))
    tell(node, oru(obx(HPV, "", status="I")))
    tell(node, oru(status="X"))
    assert (node.rows(AuditEvent.id), node.rows(ClinicalRecord.id)) == (rows, [])
    tell(node, oru(obx(HPV, "positive"), patient="ID-778899^^^SOUTH"))
    tell(node, oru(obx(HPV, "positive"), patient="ID-778899^^^NORTH~1^^^SOUTH", order="L2"), "AE")
    assert on_file(node) == ""
    tell(node, oru(obx(HPV, "positive"), patient="943^^^NHS^NH~ID-778899^^^NORTH^MR", order="L3"))
    assert on_file(node) == "HPV positive"


def test_the_colposcopys_own_number_needs_no_date(node):
    request = segment("OBR", _2="A1001", _3="L1", _4="PAP")
    tell(node, message("ORU^R01", pid(), request, obx(PAP, "LSIL")))
    assert on_file(node) == "cytology LSIL"


def test_results_follow_a_merge_from_either_side(node):
    node.receive(colposcopy(PatientID="ID-NEW", AccessionNumber="A1002"))
    tell(node, oru(obx(PAP, "HSIL")))
    assert on_file(node, 2) == ""
    tell(node, a40())
    tell(node, oru(obx(HPV, "positive"), order="L2"))
    assert node.rows(ClinicalRecord.patient_id) == [("ID-NEW",), ("ID-NEW",)]
    # The first study is still under the former ID.
    assert on_file(node, 1) == on_file(node, 2) == "HPV positive, cytology HSIL"
