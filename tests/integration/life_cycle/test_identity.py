"""A result is filed only under the patient whose images it is about."""

import json
from copy import deepcopy

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import RLELossless

from dicom_node.imaging.headers import dataset
from dicom_node.ledger.tables import AuditEvent, Image
from tests.support.programs import program, run
from tests.support.stepped import OTHER_PATIENT, changed, moved, small_study
from tests.support.studies import cited, report_text, save, study, uncompressed

CORRECTIONS = {
    "PatientName": "Quux^Zachary",
    "PatientBirthDate": "19700113",
    "PatientSex": "F",
    "AccessionNumber": "A-NEW",
}


def patients(results):
    return {each.PatientID for each in results}


def test_results_that_wait_do_not_leave_once_the_patient_is_in_doubt(node, pacs, command):
    pacs.is_up = False
    node.run(images := small_study())
    node.receive(changed(images, **OTHER_PATIENT))
    pacs.is_up = True

    node.run()

    assert (node.state(), pacs.received) == ("held", [])
    assert "ID-112233" in command("status", 1)
    command("route", 1, "--as", "uc", "--without-conflicts")
    node.run()
    assert (node.state(), patients(pacs.received)) == ("delivered", {"ID-778899"})


def test_a_doubt_that_arises_between_two_results_stops_the_second(node, pacs):
    images = small_study()
    pacs.on_store = lambda _: node.receive(changed(images[:1], **OTHER_PATIENT))
    node.run(images)
    assert (node.state(), len(pacs.received)) == ("held", 1)


@pytest.mark.parametrize(("keyword", "value"), CORRECTIONS.items())
@pytest.mark.parametrize("sent_again", [1, 2])
def test_a_correction_is_adopted_audited_and_reported_anew(node, pacs, keyword, value, sent_again):
    node.run(images := small_study())
    first = len(pacs.received)

    node.run(changed(images[-sent_again:], **{keyword: value}))

    assert node.state() == "delivered"
    assert [each[keyword].value for each in pacs.received[first:]] == [value] * first
    old, new = pacs.kind("SR")
    assert cited(new.PredecessorDocumentsSequence[0]) == {old.SOPInstanceUID}
    assert node.actions().count("study.corrected") == 1
    assert value not in [
        each for (detail,) in node.rows(AuditEvent.detail) for each in json.loads(detail).values()
    ]
    assert len(list((node.spool.root / "images").iterdir())) == 2


def test_a_corrected_birth_date_gives_the_age_although_only_one_image_has_it(node, pacs):
    node.run(images := small_study(StudyDate="20200601"))
    node.run(changed(images[:1], PatientBirthDate="19800131"))
    assert ["Age: 50" in report_text(pacs.kind("SR")[0]), "Age: 40" in report_text(pacs.kind("SR")[1])] == [
        True
    ] * 2


def test_results_under_the_old_values_that_have_not_left_never_do(node, pacs):
    pacs.is_up = False
    node.run(images := small_study())
    node.receive(changed(images, PatientName="Quux^Zachary"))
    pacs.is_up = True
    node.deliver()
    node.run()
    assert {str(each.PatientName) for each in pacs.received} == {"Quux^Zachary"}


def test_a_late_copy_or_a_late_image_under_the_old_name_does_not_undo_a_correction(node, pacs):
    first, second, late = small_study(3)
    node.run([first, second])
    node.run(changed([first], PatientName="Quux^Zachary"))

    node.run([second, late])

    assert pacs.kind("SR")[-1].PatientName == "Quux^Zachary"
    node.run([first])  # The very image that was corrected comes as it was: the PACS has undone it.
    assert pacs.kind("SR")[-1].PatientName == "Quux^Zebedee"


def test_devices_that_state_different_parts_of_an_identity_complete_each_other(node, pacs):
    first, second, third = small_study(3, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë")
    first.AccessionNumber = ""
    second.PatientBirthDate = second.PatientSex = second.IssuerOfPatientID = ""
    third.PatientName = "MÜLLER^ZOË^^"
    node.run([first, second, third])
    [report] = pacs.kind("SR")
    filed = report.PatientName, report.PatientBirthDate, report.IssuerOfPatientID, report.AccessionNumber
    assert filed == ("Müller^Zoë", "19700131", "NORTH", second.AccessionNumber)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"IssuerOfPatientID": "SOUTH"}, "two patients share"),
        ({"PatientID": ""}, "two patients share"),
        ({"PatientName": "Other^Person", "PatientBirthDate": "19990909"}, "two of name, birth date and sex"),
        ({"PatientName": "Other^Person", "PatientSex": "F"}, "two of name, birth date and sex"),
        ({"PatientBirthDate": "19990909", "PatientSex": "F"}, "two of name, birth date and sex"),
    ],
)
@pytest.mark.parametrize("is_same_image", [False, True])
def test_what_may_be_another_person_is_held(node, pacs, scopenode, tmp_path, change, words, is_same_image):
    first, second = small_study()
    images = [first, *changed([first if is_same_image else second], **change)]
    node.run(images)
    assert (node.state(), pacs.received) == ("held", [])
    assert words in node.study().reason
    save(images, tmp_path / "in")
    assert words in scopenode("analyze", tmp_path / "in", "--out", tmp_path / "out").stdout


def test_issuers_are_also_told_apart_by_their_universal_ids(node):
    images = small_study(IssuerOfPatientID="")
    for image, issuer in zip(images, ["1.2.3", "1.2.4"], strict=True):
        image.IssuerOfPatientIDQualifiersSequence = [
            dataset(UniversalEntityID=issuer, UniversalEntityIDType="ISO")
        ]
    node.run(images)
    assert node.state() == "held"


def test_one_report_never_covers_images_that_differ_in_two_ways(node):
    first, second, third = small_study(3)
    second.PatientName = third.PatientName = "Other^Person"
    third.PatientBirthDate = "19990909"
    node.run([first, second, third])
    assert node.state() == "held"


def adopt(node, command):
    command("retract", 1, "--reason", "Wrong patient")
    command("route", 1, "--as", "uc", "--corrected")
    node.run()


def test_adopting_the_last_again_keeps_the_corrected_patient(node, pacs, command):
    node.run(images := small_study())
    node.run(changed(images, **OTHER_PATIENT))
    adopt(node, command)
    adopt(node, command)
    assert [each.PatientID[3:] for each in pacs.kind("SR")] == ["778899"] * 2 + ["112233"] * 3


def test_a_correction_that_the_pacs_undoes_is_held_and_can_be_adopted(node, pacs, command):
    node.run(images := small_study())
    node.run(changed(images, **OTHER_PATIENT))
    adopt(node, command)

    node.run(images)

    assert node.state() == "held"
    adopt(node, command)
    assert (node.state(), pacs.kind("SR")[-1].PatientID) == ("delivered", "ID-778899")
    assert len(node.rows(Image.id)) == 4


def test_a_correction_that_is_undone_before_anyone_looks_is_not_the_last(node, pacs, command):
    images = small_study()
    node.run([*images, *changed(images, **OTHER_PATIENT), *images])
    command("route", 1, "--as", "uc", "--corrected")
    node.run()
    assert patients(pacs.received) == {"ID-778899"}


def test_a_stray_image_that_was_left_out_stays_out_when_the_study_comes_again(node, pacs, command):
    own, stray = small_study()
    stray.update(OTHER_PATIENT)
    node.run([own, stray])
    command("route", 1, "--as", "uc", "--without-conflicts")
    node.run()
    node.run([own, stray])
    assert (node.state(), len(pacs.kind("SR"))) == ("delivered", 1)


@pytest.mark.parametrize("days", [0, 31])
def test_images_that_arrive_in_another_patients_study_need_a_person(node, pacs, command, days):
    node.run(images := small_study())
    node.pass_days(days)

    node.run(moved(images, **OTHER_PATIENT))

    assert (node.state(1), node.state(2)) == ("held", "delivered")
    assert "another patient's study" in node.study(1).reason
    assert "retract its results" in command("route", 1, "--as", "uc", fails=True)
    command("retract", 1, "--reason", "Not this patient's images")
    node.run()
    assert (node.state(1), pacs.kind("SR")[-1].PatientID) == ("retracted", "ID-778899")


def test_images_that_move_within_one_patient_or_out_of_a_retracted_study_need_nobody(node, command):
    node.run(images := small_study())
    node.run(moved(images))
    assert (node.state(1), node.state(2)) == ("delivered", "delivered")
    command("retract", 1, 2, "--reason", "Wrong patient")
    node.run(moved(images, **OTHER_PATIENT))
    assert [node.state(each) for each in (1, 2, 3)] == ["retracted", "retracted", "delivered"]


@pytest.mark.parametrize("days", [0, 31])
@pytest.mark.parametrize("syntax", ["RLE", "JPEG-LS", "decompressed JPEG"])
def test_a_recompressed_image_is_a_duplicate_also_after_the_purge(node, pacs, tmp_path, syntax, days):
    [image] = study(positives=[True]) if "decompressed" in syntax else small_study(1)
    [file] = save([image], tmp_path / "in")
    converter = {"RLE": "dcmcrle", "JPEG-LS": "dcmcjpls", "decompressed JPEG": "dcmdjpeg"}[syntax]
    run(program(converter), file, tmp_path / "again.dcm", check=True)
    node.run([image])
    node.pass_days(days)

    node.run([dcmread(tmp_path / "again.dcm")])

    assert (node.state(), len(pacs.kind("SR")), len(node.rows(Image.id))) == ("delivered", 1, 1)
    assert ("image.restored" if days else "image.duplicate") in node.actions()


def test_a_lossless_image_that_differs_in_one_pixel_is_another_image(node):
    [image] = small_study(1)
    pixels = np.array(image.pixel_array)
    pixels[3, 3, 0] ^= 1
    other = uncompressed(deepcopy(image), pixels)
    other.compress(RLELossless, generate_instance_uid=False)
    node.run([image, other])
    assert "two different images" in node.study().reason


def test_another_picture_under_a_purged_images_uid_is_held(node):
    node.run(images := study(positives=[True]))
    node.pass_days(31)
    other = study(positives=[False, False])[1]
    node.run(changed(images, PixelData=other.PixelData))
    assert "two different images" in node.study().reason
