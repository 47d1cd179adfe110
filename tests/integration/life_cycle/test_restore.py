"""A restored node sends nothing until it knows what the PACS has."""

import shutil

import pytest
from sqlalchemy import func, select

from dicom_node.ledger.studies import reconciliation
from dicom_node.ledger.tables import Base, Study
from tests.support.stepped import OTHER_PATIENT, changed, small_study
from tests.support.studies import cited


@pytest.fixture
def backup(command, tmp_path):
    return lambda: command("backup", "write", tmp_path / "backup")


@pytest.fixture
def restore(node, command, tmp_path):
    def lose_and_restore():
        node.ledger.engine.dispose()
        shutil.rmtree(node.data_dir)
        assert "It sends nothing yet" in command("backup", "restore", tmp_path / "backup")
        node.start(*node.pacs.values())

    return lose_and_restore


def start_reconciling(node):
    with node.ledger.write() as session:
        reconciliation.keep_reconciling(session, "test")
    node.run()


def test_nothing_goes_out_until_a_person_says_so(node, pacs, command, backup, restore):
    pacs.is_up = False
    node.run(small_study())
    backup()
    restore()
    pacs.is_up = True

    node.run(small_study())

    assert pacs.received == []
    assert command("status").count("scopenode backup reconcile") == 2
    assert "Resume?" in command("backup", "resume", fails=True)
    command("backup", "resume", "--yes")
    node.run()
    assert (node.state(1), node.state(2)) == ("delivered", "delivered")
    assert "has not been restored" in command("backup", "resume", "--yes", fails=True)


def test_reconciling_sends_what_the_pacs_lacks_and_nothing_that_it_has(node, pacs, backup, restore):
    node.receive(small_study())
    node.analyse()
    backup()
    node.deliver()
    restore()
    node.run(small_study())
    start_reconciling(node)
    assert (node.state(1), node.state(2), len(pacs.received)) == ("delivered", "delivered", 8)


@pytest.mark.parametrize("iocm", [False, True])
def test_a_report_that_was_retracted_after_the_backup_is_not_sent_again(
    node, pacs, command, backup, restore, iocm
):
    pacs.options["iocm"] = iocm
    node.start(pacs)
    node.receive(small_study())
    node.analyse()
    backup()
    node.deliver()
    command("retract", 1, "--reason", "Wrong")
    node.deliver()
    if iocm:  # It hides the results, and the note too.
        pacs.received.clear()
    before = len(pacs.received)
    restore()

    start_reconciling(node)

    assert (node.state(), len(pacs.received)) == ("held", before)
    assert "Send it again or pull it" in command("route", 1, "--as", "uc", fails=True)


@pytest.mark.parametrize("is_in_backup", [False, True])
def test_no_version_is_written_twice(node, pacs, command, backup, restore, is_in_backup):
    images = small_study(3)
    node.receive(images[:1] if is_in_backup else [])
    backup()
    for image in images[:2]:
        node.run([image])
    restore()

    node.run(images)
    start_reconciling(node)

    assert "the PACS has results that the restored backup lacks" in node.study().reason
    command("route", "--state", "held", "--as", "uc", "--yes")
    node.run()
    first, second, third = pacs.kind("SR")
    assert third.SeriesDescription.startswith("AI report v3")
    assert cited(third.PredecessorDocumentsSequence[0]) > {first.SOPInstanceUID, second.SOPInstanceUID}


def test_a_study_that_the_pacs_has_corrected_or_deleted_since_is_held(node, pacs, backup, restore):
    corrected, deleted = small_study(), small_study()
    pacs.is_up = False
    node.run([*corrected, *deleted])
    backup()
    restore()
    pacs.is_up = True
    pacs.patients = {corrected[0].StudyInstanceUID: changed(corrected, **OTHER_PATIENT)[0]}
    start_reconciling(node)
    assert (node.state(1), node.state(2), pacs.received) == ("held", "held", [])


def test_a_sqlite_backup_fills_postgresql(
    node, pacs, command, backup, postgresql_url, scopenode, tmp_path, monkeypatch
):
    node.run(small_study())
    command("retract", 1, "--reason", "größe")
    node.run(small_study(**OTHER_PATIENT))
    command("erase", "--patient", "ID-112233", "--reason", "Request", "--yes")
    backup()

    def counts():
        with node.ledger.read() as session:
            return {
                table.name: session.scalar(select(func.count()).select_from(table))
                for table in Base.metadata.sorted_tables
                if table.name != "audit_event"
            }

    before = counts()
    monkeypatch.setenv("SCOPENODE_DATABASE_URL", postgresql_url)
    node.data_dir = tmp_path / "grown"

    assert "intact audit log" in command("backup", "restore", tmp_path / "backup")

    node.start(pacs)
    assert (node.ledger.engine.dialect.name, counts()) == ("postgresql", before)
    assert not (node.data_dir / "scopenode.db").exists()
    command("backup", "resume", "--yes")
    command("route", 1, "--as", "uc")
    node.run(small_study())
    assert node.rows(Study.id, Study.state) == [(1, "delivered"), (3, "delivered")]
    assert 'reason="größe"' in command("audit", "show", 1)
    assert "intact" in command("audit", "verify")
    backup()
    assert [path.name for path in (tmp_path / "backup").glob("ledger.*")] == ["ledger.pgdump"]
    node.ledger.engine.dispose()
