"""The node mends what it can, and says what it cannot."""

import errno
import os
import random
import struct

import pytest
from pydicom import Dataset

from dicom_node.errors import UserError
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import bundle_store
from dicom_node.ledger.studies import intake, jobs
from dicom_node.ledger.tables import AuditEvent, Job, Result
from dicom_node.network.receipts import CANNOT_UNDERSTAND, PROCESSING_FAILURE
from dicom_node.results import seg
from dicom_node.settings import Settings
from models.card import Bundle
from models.plugins import reference_folder
from tests.support.stepped import small_study
from tests.support.studies import cited, encoded, report_text
from workers import analyst

DAMAGE = {
    "deleted": lambda file: file.unlink(),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:300]),
    "altered": lambda file: file.write_bytes(file.read_bytes().replace(b"778899", b"112233")),
}
each_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


@each_damage
@pytest.mark.parametrize("is_assessed", [False, True])
def test_a_damaged_image_is_never_used_and_sending_it_again_mends_it(node, pacs, damage, is_assessed):
    node.receive(images := small_study())
    if is_assessed:
        node.worker.work("uc")
    damage(node.image_files()[0])

    node.run()

    assert (node.state(), pacs.received) == ("held", [])
    assert "damaged or missing" in node.study().reason
    node.run(images)
    assert (node.state(), {each.PatientID for each in pacs.received}) == ("delivered", {"ID-778899"})
    assert len(list((node.spool.root / "images").iterdir())) == 2


@each_damage
def test_a_damage_that_nobody_has_noticed_is_mended_too(node, pacs, damage):
    node.run(images := small_study())
    damage(node.image_files()[0])
    node.run(images)
    assert [file.read_bytes() for file in node.image_files()] == list(map(encoded, images))
    assert len(pacs.kind("SR")) == 1


def test_a_file_that_is_put_back_by_hand_is_found_on_a_retry(node, command, tmp_path):
    node.receive(small_study())
    file = node.image_files()[0]
    file.rename(tmp_path / "away")
    node.run()
    (tmp_path / "away").rename(file)
    command("retry", 1)
    node.run()
    assert node.state() == "delivered"


@each_damage
@pytest.mark.parametrize("kind", ["SEG", "overlay", "PDF", "SR"])
def test_a_lost_result_is_rebuilt_under_its_own_uid(node, pacs, damage, kind):
    pacs.options["results"] = ["SEG", "overlay", "PDF", "SR"]
    node.start(pacs)
    node.receive(small_study())
    node.analyse()
    results = node.rows(Result.kind, Result.path, Result.sop_instance_uid)
    damage(node.spool.root / next(each.path for each in results if each.kind == kind))

    node.run(rounds=2)

    assert [each.SOPInstanceUID for each in pacs.received] == [each.sop_instance_uid for each in results]
    assert (node.state(), {each.PatientID for each in pacs.received}) == ("delivered", {"ID-778899"})
    assert len(node.files()) == 2 + len(results)


@pytest.mark.parametrize("iocm", [False, True])
def test_a_lost_notice_is_written_again(node, pacs, command, iocm):
    pacs.options["iocm"] = iocm
    node.start(pacs)
    node.run(small_study())
    command("retract", 1, "--reason", "Wrong")
    for file in (node.spool.root / "results").iterdir():
        file.unlink()
    node.run()
    assert (node.state(), [each.Modality for each in pacs.received[4:]]) == (
        "retracted",
        ["KO"] if iocm else ["OT", "SR"],
    )


def test_a_backup_keeps_its_good_copy_of_a_damaged_file(node, command, tmp_path):
    node.run(small_study())
    command("backup", "write", tmp_path / "backup")
    first = node.image_files()[0]
    content = first.read_bytes()
    DAMAGE["cut"](first)
    node.run(small_study())
    DAMAGE["altered"](node.image_files()[-1])
    assert "left out: 1" in command("backup", "write", tmp_path / "backup")
    assert (tmp_path / "backup/spool/images" / first.name).read_bytes() == content


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_studies_outlast_a_spool_that_cannot_be_written(node, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "It cannot be written")

    node.receive(small_study())
    monkeypatch.setattr(node.spool, "mark", refuse)
    node.run(rounds=3 * jobs.MAX_ATTEMPTS)
    assert (node.state(), node.actions().count("analysis.postponed")) == ("analysing", 1)
    monkeypatch.undo()
    node.run()
    assert node.state() == "delivered"


def test_a_spool_that_vanishes_while_a_node_starts_is_not_made_anew(tmp_path):
    bundle = Bundle.open(reference_folder("uc"))

    with pytest.raises(FileNotFoundError):
        bundle_store.keep(tmp_path / "spool", bundle)
    with pytest.raises(FileNotFoundError):
        bundle_store.share(tmp_path / "spool", bundle.card.backbones)

    assert not (tmp_path / "spool").exists()


def test_a_spool_that_is_unmounted_for_a_while_loses_nothing(node, pacs, tmp_path):
    pacs.is_up = False
    node.run(small_study())
    node.receive(small_study())
    node.spool.root.rename(tmp_path / "unmounted")
    node.spool.root.mkdir()
    pacs.is_up = True

    node.analyse()
    for step in node.deliver, lambda: node.pass_days(1):
        with pytest.raises(OSError, match="check that it is mounted"):
            step()
    with pytest.raises(UserError, match="Check that it is mounted"):
        node.start(pacs)

    assert list(node.spool.root.iterdir()) == []
    (tmp_path / "unmounted").replace(node.spool.root)
    node.start(pacs)
    node.run()
    assert (node.state(1), node.state(2), "damaged" in str(node.actions())) == (
        "delivered",
        "delivered",
        False,
    )


@pytest.mark.parametrize("left", [None, b""])
def test_no_new_database_is_made_beside_a_spool_that_was_used(node, left):
    node.run(small_study())
    node.ledger.engine.dispose()
    for file in node.data_dir.glob("scopenode.db*"):
        file.unlink()
    if left is not None:
        (node.data_dir / "scopenode.db").write_bytes(left)
    with pytest.raises(UserError, match=r"scopenode\.db is missing or empty"):
        Ledger(node.settings, create=True)


def test_an_empty_postgresql_is_refused_beside_a_used_spool(node, postgresql_url, tmp_path):
    node.run(small_study())
    elsewhere = Settings(data_dir=tmp_path / "new", spool_dir=node.spool.root, database_url=postgresql_url)
    with pytest.raises(UserError, match="database is missing or empty"):
        Ledger(elsewhere, create=True)


class Crash(BaseException):
    """Like a segmentation fault, nothing in the worker catches it."""


def break_on(images, step, error, node, monkeypatch):
    uids = {image.SOPInstanceUID for image in images}
    module, name, uid_of = {
        "decoder": (analyst, "sample", lambda frames, *_: frames.header.SOPInstanceUID),
        "writer": (seg, "_segmentation", lambda _, frames: frames[0][0].header.SOPInstanceUID),
    }[step]
    real = getattr(module, name)

    def faulty(*arguments):
        if uid_of(*arguments) in uids:
            raise error("Quux")
        return real(*arguments)

    monkeypatch.setattr(module, name, faulty)


def run_through_crashes(node, rounds=20):
    for _ in range(rounds):
        try:
            node.run()
        except Crash:
            continue


@pytest.mark.parametrize("step", ["decoder", "writer"])
@pytest.mark.parametrize("error", [Crash, ZeroDivisionError])
@pytest.mark.parametrize("faulty", [[0], [1, 2, 4]], ids=str)
def test_an_image_that_crashes_the_worker_alone_is_not_assessed(
    node, pacs, command, monkeypatch, step, error, faulty
):
    node.receive(images := small_study(5))
    break_on([images[each] for each in faulty], step, error, node, monkeypatch)

    run_through_crashes(node)

    [report] = pacs.kind("SR")
    assert report_text(report).count("not assessed: the software failed each time") == len(faulty)
    assert (len(cited(report)), len(pacs.kind("SEG"))) == (5, min(5 - len(faulty), 3))
    monkeypatch.undo()
    command("retry", 1)
    node.run()
    assert "Not assessed" not in report_text(pacs.kind("SR")[1])


@pytest.mark.parametrize("step", ["decoder", "writer"])
def test_a_fault_that_strikes_every_image_fails_the_study(node, pacs, monkeypatch, caplog, step):
    node.receive(images := small_study(5))
    break_on(images, step, ZeroDivisionError, node, monkeypatch)
    run_through_crashes(node)
    assert (node.state(), pacs.received, node.rows(Job.study_id)) == ("failed", [], [])
    assert "bug in ScopeNode: ZeroDivisionError at " in caplog.text
    assert "Quux" not in caplog.text


def test_a_bug_in_intake_is_logged_by_its_place_and_not_blamed_on_the_sender(node, monkeypatch, caplog):
    monkeypatch.setattr(intake, "_add_arrival", lambda *_: {}["Quux"])
    receipt = node.offer(encoded(small_study()[0]))
    assert (receipt.status, receipt.reason) == (
        PROCESSING_FAILURE,
        "the node failed, through no fault of the image",
    )
    assert "KeyError at dicom_node/ledger/studies/intake.py:" in caplog.text
    assert "Quux" not in caplog.text + str(node.rows(AuditEvent.detail))
    assert node.files() == []


def nested(depth):
    """A sequence within itself, with defined lengths, which pydicom parses only on demand."""
    content = b""
    for _ in range(depth):
        item = struct.pack("<HHI", 0xFFFE, 0xE000, len(content)) + content
        content = struct.pack("<HH2s2xI", 0x0008, 0x2218, b"SQ", len(item)) + item
    return content


@pytest.mark.parametrize("depth", [10, 193, 2000])
def test_deep_nesting_is_no_bug_of_the_nodes(node, depth):
    content = encoded(small_study(1)[0])
    place = content.index(b"\x10\x00\x10\x00PN")
    assert node.offer(content[:place] + nested(depth) + content[place:]).status in (0, CANNOT_UNDERSTAND)


def test_no_damage_to_a_header_passes_for_a_bug_of_the_nodes(node, caplog):
    dice = random.Random(0)
    for _ in range(int(os.environ.get("STATE_MACHINE_RUNS", 25)) * 6):
        [image] = small_study(
            1, SpecificCharacterSet="ISO_IR 100", IssuerOfPatientIDQualifiersSequence=[Dataset()]
        )
        content = bytearray(encoded(image))
        for _ in range(dice.randint(1, 4)):
            content[dice.randrange(132, content.index(b"\xe0\x7f\x10\x00"))] = dice.choice(
                b"\0\x01\xff\\SQ=^\x1b\x80"
            )
        assert node.offer(bytes(content)).status in (0, CANNOT_UNDERSTAND), caplog.text
