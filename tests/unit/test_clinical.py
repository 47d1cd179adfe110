import re
from datetime import date
from zipfile import ZipFile

import pytest
from openpyxl import Workbook

from dicom_node.clinical import vocabulary
from dicom_node.clinical.exports import read_export
from dicom_node.clinical.hpv import parse_hpv
from dicom_node.clinical.matching import Examination, FiledResult, Matcher
from dicom_node.clinical.records import Record, from_headers, read_headers
from dicom_node.errors import UserError
from dicom_node.imaging.headers import dataset
from dicom_node.ledger.tables import now
from dicom_node.settings.laboratory import Laboratory
from models.findings import Clinical

HEADER = "Accession Number,Patient ID,HPV,Cytology,Transformation zone\n"


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None, **settings):
        path = tmp_path / "export.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_export(path, Laboratory(**settings), encoding)

    return read


def records(export):
    return [each.record for each in export.results]


@pytest.mark.parametrize(
    ("parse", "value", "written"),
    [
        (vocabulary.CYTOLOGY, "ASC-US", ["ASC-US", "ascus", "asc_us", "ASC US", "ASC\u2013US"]),
        (vocabulary.CYTOLOGY, "ASC-H", ["ASC-H", "asch", "Atypical squamous cells, cannot exclude HSIL"]),
        (vocabulary.CYTOLOGY, "HSIL", ["hsil", "High-grade squamous intraepithelial lesion"]),
        (vocabulary.CYTOLOGY, "AGC", ["AGC-NOS", "HSIL + AGC", "Atypical glandular cells, favor neoplastic"]),
        (vocabulary.CYTOLOGY, "AIS", ["AIS", "Endocervical adenocarcinoma in situ"]),
        (vocabulary.CYTOLOGY, None, ["Unsatisfactory", "-"]),
        (vocabulary.ZONE, "3", ["3", "type III", "TZ3", "T3", "iii", "Type 3 TZ"]),
        (
            vocabulary.CYTOLOGY,
            "NILM",
            [
                "NILM, no glandular abnormality",
                "Negative for intraepithelial lesion or malignancy (NILM)",
                "NILM; endocervical cells present",
                "Negative, no evidence of AIS",
            ],
        ),
        (
            vocabulary.CYTOLOGY,
            "LSIL",
            ["Low-grade squamous intraepithelial lesion (LSIL)", "mild dyskaryosis", "ASC-US/LSIL"],
        ),
        (vocabulary.CYTOLOGY, "HSIL", ["HSIL with glandular involvement", "high-grade dyskaryosis (severe)"]),
        (vocabulary.CYTOLOGY, None, ["Unsatisfactory, no glandular cells", "n/a", ""]),
        (vocabulary.HISTOLOGY, "normal", ["negative for CIN", "Chronic cervicitis, no dysplasia", "benign"]),
        (vocabulary.HISTOLOGY, "LSIL", ["LSIL-HPV changes", "CIN I", "LSIL (CIN 1)", "Cervicitis and CIN1"]),
        (
            vocabulary.HISTOLOGY,
            "HSIL",
            [
                "CIN 1-2",
                "CIN II/III",
                "CIN2+",
                "CIN 3, no invasion",
                "AIS",
                "HSIL or worse",
                "Squamous cell carcinoma in situ",
            ],
        ),
        (vocabulary.HISTOLOGY, "cancer", ["Microinvasive squamous cell carcinoma", "SCC", "adenocarcinoma"]),
        (vocabulary.HISTOLOGY, "not biopsied", ["No biopsy", "not biopsied"]),
        (
            parse_hpv,
            ("positive", ()),
            ["pos", "+", "HPV+", "hr-HPV detected", "1.0", "pos.", "HPV - positive", "hrHPV +ve"],
        ),
        (
            parse_hpv,
            ("negative", ()),
            [
                "neg",
                "-",
                "Not detected",
                "HPV-negative",
                "0",
                "HPV-",
                "-ve",
                "High-risk negative, low-risk positive",
                "HPV 16 neg, HPV 18 neg, other neg",
                "Negative for high-risk HPV",
            ],
        ),
        (parse_hpv, (None, ()), ["", "n/a", "Not done", "pending", "?"]),
        (parse_hpv, ("positive", ("31",)), ["HPV 31", "HPV31+", "HPV 6, 31"]),
        (
            parse_hpv,
            ("positive", ("16",)),
            ["Positive (HPV 16)", "16 pos; 18 neg", "Positive for 16, negative for 18"],
        ),
        (parse_hpv, ("positive", ("16/18",)), ["HPV 16/18 positive"]),
        (
            parse_hpv,
            ("positive", ("other",)),
            ["HPV 16 negative, other high risk positive", "non-16/18 positive"],
        ),
    ],
)
def test_spellings(parse, value, written):
    assert {each: parse(each) for each in written} == dict.fromkeys(written, value)


@pytest.mark.parametrize(
    ("parse", "wordings"),
    [
        (
            parse_hpv,
            [
                "low-risk positive",
                "+/-",
                "equivocal",
                "HPV 6",
                "HPV 16 negative",
                "not positive",
                "Positive (HPV 11)",
            ],
        ),
        (
            vocabulary.CYTOLOGY,
            [
                "Negative for AIS",
                "HSIL?",
                "NILM, previous HSIL",
                "no AIS, HSIL",
                "AIS: negative",
                "AGC excluded",
                "glandular cells",
            ],
        ),
        (
            vocabulary.HISTOLOGY,
            ["no HSIL", "negative for malignancy", "negative for CIN 2", "cancer not excluded", "CIN 4"],
        ),
    ],
)
def test_an_unclear_statement_is_named_and_not_guessed(parse, wordings):
    for written in wordings:
        with pytest.raises(ValueError, match=re.escape(f"{written!r} is not understood")):
            parse(written)


def test_a_site_adds_its_own_headings_and_wordings(read):
    own = {"columns": {"Fall": "patient ID", "Befund": "cytology"}, "cytology": {"Pap IIID1": "LSIL"}}
    assert records(read("Fall;Datum;Befund\n1;03.04.2026;PAP iiid1", **own)) == [Record(cytology="LSIL")]
    assert from_headers([context(Befund="Pap IIID1")], None, Laboratory(**own)).cytology == "LSIL"


def test_columns_for_genotypes_make_one_result(read):
    export = read(
        "Accession,MRN,HPV16,HPV 18 result,Other HR HPV\nA,1,neg,pos,neg\nB,2,neg,neg,neg\nC,3,neg,neg,"
    )
    assert records(export) == [Record(hpv="positive", hpv_genotypes=["18"]), Record(hpv="negative")]
    header = context(HPV_16="Negative", HPV_18="Negative", HPV_other_high_risk_types="Detected", Pap="odd")
    assert read_headers([header]) == (Record(hpv="positive", hpv_genotypes=["other"]), ['cytology "odd"'])


@pytest.mark.parametrize(
    "heading",
    ["HPV tested", "HPV immunised", "Low-risk HPV", "HPV 6/11", "Previous HPV", "Papillomavirus vaccine"],
)
def test_a_column_that_only_mentions_hpv_is_named_as_unread(read, heading):
    export = read(f"Accession,MRN,{heading},Cytology\nA,1,yes,NILM")
    assert (records(export), export.notes[-1]) == (
        [Record(cytology="NILM")],
        f"Columns not read: {heading!r}.",
    )
    assert from_headers([context(**{heading: "yes"})]) == Clinical()


@pytest.mark.parametrize(("other", "hpv"), [("+", "negative"), ("neg", None), ("-", None)])
def test_a_dash_is_negative_only_beside_a_plus(read, other, hpv):
    assert records(read(f"{HEADER}A,1,-,NILM,1\nB,2,{other},NILM,1"))[0].hpv == hpv


def test_every_row_of_every_sheet_is_read_whatever_range_is_stored(tmp_path):
    workbook = Workbook()
    for month in 1, 2:
        sheet = workbook.create_sheet(f"Month {month}")
        for row in ["Laboratory export"], [], ["MRN", "Collected", "hrHPV", "Cervical cyto"]:
            sheet.append(row)
        sheet.append([123, date(2026, month, 3), "POS", "agc"])
        sheet["A4"].number_format = "000000"
    workbook.save(tmp_path / "whole.xlsx")
    with ZipFile(tmp_path / "whole.xlsx") as whole, ZipFile(tmp_path / "short.xlsx", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name).replace(b'ref="A1:D4"', b'ref="A1:B3"'))
    export = read_export(tmp_path / "short.xlsx", Laboratory())
    assert [(each.patient.id, each.sampled_on.month, each.record.cytology) for each in export.results] == [
        ("000123", 1, "AGC"),
        ("000123", 2, "AGC"),
    ]
    assert "Sheet 'Sheet' was not read" in export.notes[0]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_what_excel_saves_is_read(read, encoding):
    content = "Accession\tMRN\tName\tHPV\r\nA\t1\tM\u00fcller\tpos\r\n".encode(encoding)
    assert records(read(content)) == [Record(hpv="positive")]


def test_a_used_cell_in_another_encoding_needs_it_named(read):
    content = "Accession,MRN,HPV\nA,\u00dc1,pos".encode("cp1252")
    with pytest.raises(UserError, match=r"line 2 is not UTF-8.*--encoding"):
        read(content)
    assert read(content, "cp1252").results[0].patient.id == "\u00dc1"


@pytest.mark.parametrize(
    "written",
    [
        "2026-04-03",
        "20260403",
        "3.4.26",
        "3-Apr-2026",
        "April 3, 2026",
        "46115",
        "2026-04-03T10:00:00Z",
        "03/04/2026 10:00",
    ],
)
def test_dates_as_tables_hold_them(read, written):
    export = read(f"MRN;Date of birth;Sample date;HPV\n1;1980-01-01;{written};pos\n2;;13/04/2026;pos")
    assert export.results[0].sampled_on == date(2026, 4, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "A,1,-,-,1\nB,2,+,,", "may mean negative or not tested"),
        (HEADER + "A,1,pos,,\nA,1,neg,,", "line 3: it contradicts"),
        (HEADER + "A,,pos,,", "line 2: the patient ID is missing"),
        (HEADER + ",1,pos,,", "line 2: it has neither an accession number nor a sample date"),
        (HEADER + "1.23E+15,1,pos,,", "a spreadsheet has spoilt"),
        (HEADER + "A,1,pos,CIN2,", "line 2: 'CIN2' is not understood"),
        ("Accession,HPV\nA,pos", "no header row with the columns patient ID"),
        ("MRN,Date,HPV\n1,03/04/2026,pos", "line 2: the date .* may have the day or the month first"),
        ('Accession,MRN,HPV,Note\nA,1,pos,"open\nB,2,neg,\n', "line 2 has a quotation mark"),
        ('Accession,MRN,HPV,Note\nA,1,pos,"open\nB,2,neg,"shut"\nC,3,neg,', "line 2 has a quotation mark"),
    ],
)
def test_a_bad_export_is_refused_with_the_cause(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def colposcopy(patient_id="000123", issuer="", accession_number="A1", day=date(2026, 3, 1)):
    return Examination(
        f"{issuer}{accession_number}", patient_id, frozenset({issuer} - {""}), accession_number, day
    )


@pytest.fixture
def match(read):
    """Return each study's values in words, and each row's state."""

    def match(rows, *studies):
        export = read("\n".join(["Patient ID,Issuer,Accession,Date,Cytology,Histology", *rows]))
        entered_at = now()
        filed = [FiledResult(each, entered_at, 365, 90) for each in export.results]
        matcher = Matcher(filed, studies)
        return [matcher.record_of(each).summary for each in studies], [
            matcher.match(each).state for each in filed
        ]

    return match


@pytest.mark.parametrize(
    ("row", "values", "state"),
    [
        ("123,,a1,,LSIL,CIN1", "cytology LSIL, histology LSIL", "matched"),
        ("000123,,LAB-9,2026-02-01,LSIL,CIN1", "cytology LSIL", "matched"),
        ("000123,,,2026-03-04,LSIL,CIN1", "histology LSIL", "matched"),
        ("000123,,,2024-02-01,LSIL,", "", "nearly"),
        ("000123,,LAB-9,,LSIL,", "", "nearly"),
        ("123,,,2026-02-01,LSIL,", "", "nearly"),
        ("000123,SOUTH,A1,2026-02-01,LSIL,", "", "nearly"),
        ("124,,A1,,LSIL,", "", "nearly"),
        ("124,,,2026-02-01,LSIL,", "", "waiting"),
    ],
)
def test_a_row_matches_by_accession_number_or_by_date(match, row, values, state):
    assert match([row], colposcopy(issuer="NORTH")) == ([values], [state])


def test_the_latest_test_and_the_worst_biopsy_go_to_their_own_colposcopy(match):
    rows = [
        "2026-02-01,LSIL,",
        "2025-09-01,HSIL,",
        "2026-03-01,,CIN2",
        "2026-03-20,,CIN1",
        "2026-03-25,NILM,",
        "2026-04-02,,SCC",
    ]
    studies = colposcopy(), colposcopy(accession_number="A2", day=date(2026, 4, 1))
    values, _ = match([f"000123,,,{row}" for row in rows], *studies)
    assert values == ["cytology LSIL, histology HSIL", "cytology NILM, histology cancer"]


@pytest.mark.parametrize("second_id", ["123", "000123"])
def test_two_issuers_patients_are_two_women(match, second_id):
    studies = colposcopy("000123", "NORTH"), colposcopy(second_id, "SOUTH", "B1")
    rows = ["000123,NORTH,,2026-02-01,HSIL,", f"{second_id},SOUTH,,2026-02-01,NILM,"]
    assert match(rows, *studies)[0] == ["cytology HSIL", "cytology NILM"]
    assert match([f"{second_id},,,2026-02-01,NILM,"], *studies) == (["", ""], ["nearly"])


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
