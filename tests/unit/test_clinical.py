import pytest
from openpyxl import Workbook

from dicom_node.clinical import vocabulary
from dicom_node.clinical.records import Record, from_headers, key, read_export
from dicom_node.errors import UserError
from dicom_node.imaging.headers import dataset
from models.findings import Clinical

HEADER = "Accession Number,Patient ID,HPV,Cytology,Transformation zone\n"


@pytest.mark.parametrize(
    ("parse", "value", "written"),
    [
        (
            vocabulary.HPV,
            "positive",
            ["pos", "+", "Positive", "HPV+", "hr-HPV detected", "HPV 16", "1.0", "pos."],
        ),
        (vocabulary.HPV, "negative", ["neg", "-", "Not detected", "HPV-negative", "0"]),
        (vocabulary.HPV, None, ["", "n/a", "Not done", "pending", "?"]),
        (vocabulary.CYTOLOGY, "ASC-US", ["ASC-US", "ascus", "asc_us", "ASC US", "ASC\u2013US"]),
        (vocabulary.CYTOLOGY, "ASC-H", ["ASC-H", "asch", "Atypical squamous cells, cannot exclude HSIL"]),
        (vocabulary.CYTOLOGY, "HSIL", ["hsil", "High-grade squamous intraepithelial lesion"]),
        (vocabulary.CYTOLOGY, "AGC", ["AGC-NOS", "HSIL + AGC", "Atypical glandular cells, favor neoplastic"]),
        (vocabulary.CYTOLOGY, "AIS", ["AIS", "Endocervical adenocarcinoma in situ"]),
        (vocabulary.CYTOLOGY, None, ["Unsatisfactory", "-"]),
        (vocabulary.ZONE, "3", ["3", "type III", "TZ3", "T3", "iii", "Type 3 TZ"]),
    ],
)
def test_spellings(parse, value, written):
    assert {each: parse(each) for each in written} == dict.fromkeys(written, value)


@pytest.mark.parametrize("written", ["low-risk positive", "+/-", "equivocal", "HPV 6"])
def test_an_unclear_hpv_result_is_not_guessed(written):
    with pytest.raises(ValueError, match="not understood"):
        vocabulary.HPV(written)


def test_a_workbook_with_a_title_and_numeric_ids_matches_its_study(tmp_path):
    workbook = Workbook()
    sheet = workbook.create_sheet("Results")
    for row in (
        ["Laboratory export"],
        [],
        ["MRN", "Accession", "hrHPV", "Cytology date", "Cervical cyto"],
        [123, "a77", "POS", "2025", "agc"],
    ):
        sheet.append(row)
    workbook.save(tmp_path / "export.xlsx")
    assert read_export(tmp_path / "export.xlsx") == {
        key("A77", "000123"): Record(hpv="positive", cytology="AGC")
    }


@pytest.mark.parametrize(
    ("rows", "hpv"),
    [("A,1,-,NILM,1\nB,2,+,NILM,1", "negative"), ("A,1,-,NILM,1\nB,2,neg,NILM,1", None), ("A,1,-,-,1", None)],
)
def test_a_dash_is_negative_only_where_it_marks_no_gap(rows, hpv, tmp_path):
    (tmp_path / "export.csv").write_text(HEADER + rows)
    assert read_export(tmp_path / "export.csv")[key("A", "1")].hpv == hpv


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "A,1,-,-,1\nB,2,+,,", "may mean negative or not tested"),
        (HEADER + "A,1,pos,,\nA,1,neg,,", "line 3: it contradicts"),
        (HEADER + "A,,pos,,", "line 2: the accession number or the patient ID is missing"),
        (HEADER + "1.23E+15,1,pos,,", "a spreadsheet has spoilt"),
        (HEADER + "A,1,pos,CIN2,", "line 2: 'CIN2' is not understood"),
        ("Accession,HPV\nA,pos", "no header row with the columns accession number and patient ID"),
    ],
)
def test_a_bad_export_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "export.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_export(tmp_path / "export.csv")


def context(**values):
    def item(name, value):
        return dataset(
            ConceptNameCodeSequence=[dataset(CodeMeaning=name.replace("_", " "))],
            ConceptCodeSequence=[dataset(CodeValue="1", CodeMeaning=value)],
        )

    return dataset(AcquisitionContextSequence=[item(*pair) for pair in values.items()])


def test_headers_give_age_and_acquisition_context():
    born = dataset(PatientBirthDate="19800616", StudyDate="20250615", PatientAge="099Y")
    stated = context(
        HPV_test="Positive", HPV_vaccination="No", Cervical_cytology="LSIL", Transformation_zone="Type 2"
    )
    assert from_headers([born, stated]) == Clinical(age=44, hpv="positive", cytology="LSIL", zone="2")
    assert (
        from_headers([dataset(PatientBirthDate="19000101", StudyDate="20250101", PatientAge="031Y")]).age
        == 31
    )


def test_images_that_disagree_leave_a_value_unknown_unless_it_is_glandular():
    assert from_headers([context(HPV="pos", Pap="NILM"), context(HPV="neg", Pap="AGC")]) == Clinical(
        cytology="AGC"
    )
