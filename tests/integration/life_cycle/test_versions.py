"""A late image costs one more report, and nothing that is unchanged goes twice."""

from datetime import timedelta

import pytest

from dicom_node.ledger.studies import quiet_period
from dicom_node.ledger.tables import now
from tests.support.stepped import small_study
from tests.support.studies import cited


def test_unchanged_segs_keep_their_uids_and_go_once(node, pacs):
    node.analyst.model.region_kind = "acetowhite"
    images = small_study(4)
    for image in images:
        node.run([image])
    assert [cited(seg) for seg in pacs.kind("SEG")] == [{image.SOPInstanceUID} for image in images]
    assert len(pacs.kind("SR")) == 4
    assert len(list((node.spool.root / "results").glob("*-seg-*"))) == 4


def test_they_go_once_also_when_the_study_was_purged_in_between(node, pacs):
    first, late = small_study()
    node.run([first])
    node.pass_days(31)
    node.run([first, late])
    assert (len(pacs.kind("SEG")), node.state()) == (2, "delivered")


def test_a_seg_whose_image_gets_another_number_is_written_anew(node, pacs):
    first, second = small_study()
    node.run([second])
    node.run([first])
    assert [each for each in pacs.descriptions if "evidence" in each] == [
        "AI evidence, image 1, v1",
        "AI evidence, image 1, v2",
        "AI evidence, image 2, v2",
    ]


def test_rejecting_superseded_results_spares_the_segs_that_still_hold(node, pacs, command):
    pacs.options["iocm"] = True
    node.start(pacs)
    for image in small_study():
        node.run([image])
    command("retract", 1, "--superseded", "--reason", "Replaced")
    node.run()
    assert cited(pacs.kind("KO")[0]) == {pacs.kind(each)[0].SOPInstanceUID for each in ("SR", "OT")}


def test_after_a_retraction_no_uid_is_used_again(node, pacs, command):
    node.run(small_study())
    command("retract", 1, "--reason", "Wrong")
    command("route", 1, "--as", "uc")
    node.run()
    assert len({each.SOPInstanceUID for each in pacs.kind("SEG")}) == 4


def test_a_superseded_report_that_has_not_left_never_does(node, pacs):
    pacs.is_up = False
    for image in small_study():
        node.run([image])
    pacs.is_up = True
    node.run()
    assert pacs.descriptions == [
        "AI evidence, image 1, v1",
        "AI evidence, image 2, v2",
        "AI overlay v2",
        "AI report v2",
    ]


def test_the_wait_doubles_with_each_report_up_to_a_cap(node):
    waits = []
    for image in small_study(7):
        node.receive([image])
        waits.append((node.study().closes_at - now()).total_seconds())
        node.run()
    assert waits == pytest.approx([30, 60, 120, 240, 480, 900, 900], abs=5)


@pytest.mark.parametrize("gap", [31, 45, 100, 300, 899])
def test_16_images_that_each_come_after_the_quiet_period_give_6_reports_at_most(gap):
    reports = 0
    for _ in range(15):
        reports += quiet_period.closing_time(30, reports) < now() + timedelta(seconds=gap)
    assert reports + 1 <= 6
