"""Results of headers as devices really write them."""

from dataclasses import replace
from io import BytesIO
from types import SimpleNamespace

import pytest
from pydicom import dcmread
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRBigEndian, ImplicitVRLittleEndian

from dicom_node.imaging.headers import dataset
from dicom_node.results import transcoding
from dicom_node.results.encoder import ResultEncoder
from dicom_node.results.sr import rejection
from dicom_node.results.writer import write_results
from models.card import Bundle
from models.plugins import reference_folder
from tests.support import servers
from tests.support.assessments import OUTLINED, assessment, errors_in, results_of
from tests.support.studies import cited, encoded, picture, study, uncompressed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES = {
    "Latin 1": (b"ISO_IR 100", "Müller^Jörg".encode("latin-1")),
    "Cyrillic": (b"ISO_IR 144", "Иванов^Иван".encode("iso8859_5")),
    "UTF-8": (b"ISO_IR 192", "王^小东".encode()),
    "GB18030, with the byte of a backslash": (b"GB18030", "乗^小东".encode("gb18030")),
    "Japanese": (b"\\ISO 2022 IR 87", "山田^太郎".encode("iso2022_jp")),
    "Japanese, without the default set": (b"ISO 2022 IR 87", "山田^太郎".encode("iso2022_jp")),
    "Korean": (b"\\ISO 2022 IR 149", b"\x1b$)C" + "홍길동".encode("euc_kr")),
    "Katakana": (b"ISO_IR 13", "ﾔﾏﾀﾞ^ﾀﾛｳ".encode("shift_jis")),
    "CP1251 under ASCII": (None, "Иванов^Иван".encode("cp1251")),
    "CP1251 under ISO_IR 6": (b"ISO_IR 6", "Иванов^Иван".encode("cp1251")),
    "CP1251 under UTF-8": (b"ISO_IR 192", "Иванов^Иван".encode("cp1251")),
    "a misspelt character set": (b"ISO IR 100", "Müller^Jörg".encode("latin-1")),
}


def written(**values):
    """A still with these bytes in its header, or without the attribute for None."""
    image = dcmread(BytesIO(encoded(study("colposcopy", [True])[0])))
    for keyword, value in values.items():
        image.pop(keyword, None)
        if value is not None:
            value += b" " * (len(value) % 2)
            image[keyword] = RawDataElement(
                Tag(keyword), dictionary_VR(keyword), len(value), value, 0, False, True
            )
    image.set_original_encoding(False, True, image._character_set)  # Or pydicom would encode them anew.
    return image


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    with servers.orthanc(tmp_path_factory.mktemp("orthanc")) as server:
        yield server


@pytest.mark.parametrize(("character_set", "name"), NAMES.values(), ids=NAMES)
def test_results_file_under_the_patient_whatever_the_character_set(orthanc, tmp_path, character_set, name):
    image = written(
        SpecificCharacterSet=character_set, PatientName=name, PatientID=name, StudyDescription=name
    )
    assessed = assessment([image], [OUTLINED], tmp_path)
    [still] = assessed.stills
    assert still.header.PatientID  # Decoding it must not change what is copied.
    files = [still.path.read_bytes(), *(each.content for each in write_results(assessed))]

    filed = [orthanc.call("/instances", content) for content in files]

    assert len({(each["ParentPatient"], each["ParentStudy"]) for each in filed}) == 1
    for result in (dcmread(BytesIO(content)) for content in files):
        assert {result.get_item(keyword).value.rstrip() for keyword in ("PatientName", "PatientID")} == {name}
    assert errors_in(files[1:], tmp_path) <= errors_in(files[:1], tmp_path)


@pytest.mark.parametrize(
    "repairs",
    [
        dict.fromkeys(
            ["StudyID", "AccessionNumber", "PatientBirthDate", "PatientName", "PatientID"], (None, "")
        ),
        dict.fromkeys(["StudyDate", "StudyTime", "PatientSex", "ReferringPhysicianName"], (None, "")),
        {"PatientBirthDate": (b"1970-01-31", "19700131"), "StudyDate": (b"2026.03.04", "20260304")},
        {"PatientBirthDate": (b"00010101", ""), "StudyDate": (b"20261340", ""), "PatientSex": (b"U", "")},
        {"PatientBirthDate": (b"00000000", ""), "StudyDate": (b"03/04/2026", ""), "StudyTime": (b"25", "")},
        {"StudyTime": (b"10:00:00.5", "100000.5"), "PatientSex": (b"female", "F")},
        {"StudyID": (b"12345678901234567", ""), "StudyDescription": (b"long " * 14, "")},
        {"StudyID": (b"1\\2", ""), "StudyDescription": (b"two\r\nlines", "")},
        {"ReferringPhysicianName": (b"a^b^c^d^e^f", ""), "PatientID": (b"123\0", "123")},
        {
            "SpecificCharacterSet": (b"UNICODE", None),
            "SeriesNumber": (b"one", 9000),
            "InstanceNumber": (None, 1),
        },
        {"SpecificCharacterSet": (b"ISO_IR 6", None)},
        {"SpecificCharacterSet": (b"ISO_IR 192\\ISO_IR 100", None)},
        {"SpecificCharacterSet": (b"", None)},
    ],
)
def test_loose_headers_give_valid_results(tmp_path, repairs):
    image = written(**{keyword: loose for keyword, (loose, _) in repairs.items()})

    files = [each.content for each in write_results(assessment([image], [OUTLINED], tmp_path))]

    report = dcmread(BytesIO(files[-1]))
    assert {key: report.get(key) for key in repairs} == {key: kept for key, (_, kept) in repairs.items()}
    assert errors_in(files, tmp_path) == set()


@pytest.mark.parametrize("syntax", [ImplicitVRLittleEndian, ExplicitVRBigEndian])
def test_issuers_and_overlong_identifiers_are_kept(tmp_path, syntax):
    identifiers = {
        "AccessionNumber": "2026-000000000000001",
        "IssuerOfPatientID": "WARD",
        "IssuerOfPatientIDQualifiersSequence": [
            dataset(UniversalEntityID="1.2.3", UniversalEntityIDType="ISO")
        ],
        "IssuerOfAccessionNumberSequence": [dataset(LocalNamespaceEntityID="RIS")],
    }
    image = uncompressed(study("colposcopy", [True], **identifiers)[0], picture("colposcopy", True).pixels)
    image.file_meta.TransferSyntaxUID = syntax
    for result in results_of(assessment([image], [OUTLINED], tmp_path)):
        assert {keyword: result.get(keyword) for keyword in identifiers} == identifiers


@pytest.mark.parametrize("case", ["Katakana", "CP1251 under UTF-8"])
def test_the_patient_survives_a_pacs_that_takes_only_implicit_vr(tmp_path, case):
    character_set, name = NAMES[case]
    image = written(SpecificCharacterSet=character_set, PatientName=name, PatientID=name)
    for file in write_results(assessment([image], [OUTLINED], tmp_path)):
        (tmp_path / file.name).write_bytes(file.content)
        result = transcoding.uncompressed(tmp_path / file.name)
        result.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian

        received = dcmread(BytesIO(encoded(result)))

        assert {received.get_item(keyword).value.rstrip() for keyword in ("PatientName", "PatientID")} == {
            name
        }
        assert file.kind in ("SR", "PDF") or received.pixel_array.any()


def results_saying(words, case, folder):
    """Write every kind of result, with these words in the bundle's card and in the statement."""
    character_set, name = NAMES[case] if case else (None, b"Doe^Jane")
    image = written(SpecificCharacterSet=character_set, PatientName=name, PatientID=name)
    assessed = assessment([image], [OUTLINED], folder)
    card = Bundle.open(reference_folder("uc"), "uc").card.model_copy(
        update={"name": words, "limits": (words,)}
    )
    assessed = replace(
        assessed,
        bundle=SimpleNamespace(card=card, checksum="0" * 64),
        summary=assessed.summary.with_changes(statement=words),
    )
    files = list(write_results(assessed))
    held = [dcmread(BytesIO(file.content)) for file in files]
    files.append(rejection.rejection_note(ResultEncoder(assessed), rejection.WRONG, held))
    return [dcmread(BytesIO(file.content)) for file in files]


def assert_they_say(words, results):
    seg, _, study_page, _, report, note = results
    assert {result.ManufacturerModelName for result in results} == {words}
    assert seg.SegmentSequence[0].SegmentAlgorithmName == words
    assert study_page.ImageComments.startswith(words)
    assert report.ContentSequence[-1].ContentSequence[-1].TextValue == words
    assert note.ContentSequence[0].TextValue.startswith(words)


def raw_identities(results):
    return {
        each.get_item(keyword).value.rstrip() for each in results for keyword in ("PatientName", "PatientID")
    }


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("Latin 1", "Modèle à côté"),
        ("Cyrillic", "Другой пациент"),
        ("GB18030, with the byte of a backslash", "患者错误"),
        ("Japanese", "AI 患者の誤り"),
        ("Korean", "AI 환자 오류"),
        ("Katakana", "ﾓﾃﾞﾙ"),
        ("CP1251 under UTF-8", "Другой пациент"),
    ],
)
def test_own_text_that_fits_the_character_set_leaves_the_patient_byte_for_byte(tmp_path, case, words):
    results = results_saying(words, case, tmp_path)

    assert raw_identities(results) == {NAMES[case][1]}
    assert_they_say(words, results)


@pytest.mark.parametrize(
    ("case", "name", "words"),
    [
        (None, "Doe^Jane", "Modèle"),
        ("Latin 1", "Müller^Jörg", "Другой пациент"),
        ("Japanese", "山田^太郎", "Modèle at 37 °C"),
        ("Katakana", "ﾔﾏﾀﾞ^ﾀﾛｳ", "患者"),
    ],
)
def test_own_text_that_does_not_fit_makes_the_result_utf_8(tmp_path, case, name, words):
    results = results_saying(words, case, tmp_path)

    assert raw_identities(results) == {name.encode()}
    assert {result.SpecificCharacterSet for result in results} == {"ISO_IR 192"}
    assert_they_say(words, results)
    assert errors_in(map(encoded, results), tmp_path) == set()


@pytest.mark.parametrize("case", ["CP1251 under ASCII", "CP1251 under ISO_IR 6", "a misspelt character set"])
def test_own_text_is_transliterated_where_the_source_cannot_be_decoded(tmp_path, case):
    results = results_saying("Modèle Иван", case, tmp_path)

    assert raw_identities(results) == {NAMES[case][1]}
    assert_they_say("Modele Ivan", results)


def test_ascii_survives_a_character_set_that_lacks_it(tmp_path):
    *_, report, _ = results_saying("Plain words", "Japanese, without the default set", tmp_path)
    assert report.get_item("ManufacturerModelName").value.rstrip() == b"Plain words"
    assert "Imaging Measurement Report" in str(report)


def test_malformed_uids_are_cited_as_they_are(tmp_path):
    image = written(StudyInstanceUID=b"study-01", SeriesInstanceUID=b"1.02.x", SOPInstanceUID=b"image_01")
    seg, *_, report = results_of(assessment([image], [OUTLINED], tmp_path))
    assert cited(seg) == cited(report) == {"image_01"}
    assert seg.StudyInstanceUID == report.StudyInstanceUID == "study-01"
