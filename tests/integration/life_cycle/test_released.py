"""What the last release stored opens whole, and its pending work gets done."""

import sqlite3
import tarfile
from contextlib import closing

import pytest
from pydicom import dcmread

from dicom_node.errors import UserError
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import clinical, retention
from dicom_node.ledger.tables import Account, ClinicalRecord, InstalledBundle, Review, Study
from dicom_node.settings import Settings
from models.card import Bundle
from models.findings import Picture
from models.pipeline import load
from tests.support.programs import ROOT
from tests.support.stepped import Pacs, SteppedNode, changed
from tests.support.studies import picture, report_text

NAMES = ["delivered", "purged", "retracted", "corrected", "conflict", "unknown", "owed", "open"]
STATES = ["delivered", "delivered", "retracted", "delivered", "held", "held", "delivering", "receiving"]


@pytest.fixture
def released(tmp_path):
    """tests/released/write_archive.py says what it holds."""
    with tarfile.open(ROOT / "tests/released/0545f6f.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


def images_of(released, name):
    return [dcmread(path) for path in sorted((released / "studies" / name).iterdir())]


@pytest.mark.parametrize(
    ("stored", "database"),
    [
        ("data-folder", "SQLite"),
        ("sqlite-backup", "SQLite"),
        ("sqlite-backup", "PostgreSQL"),
        ("postgresql-backup", "PostgreSQL"),
    ],
)
def test_all_that_was_stored_goes_on(
    released, stored, database, pacs, scopenode, tmp_path, request, monkeypatch
):
    data_dir = released / stored if stored == "data-folder" else tmp_path / "node"
    if database == "PostgreSQL":
        monkeypatch.setenv("SCOPENODE_DATABASE_URL", request.getfixturevalue("postgresql_url"))

    def command(*arguments):
        outcome = scopenode(*arguments, "--data-dir", data_dir)
        assert outcome.exit_code == 0, outcome.output
        return outcome.output

    if stored != "data-folder":
        assert "Warning" not in command("backup", "restore", released / stored)
        command("backup", "resume", "--yes")
    node = SteppedNode(data_dir, pacs)
    assert node.rows(Study.accession_number, Study.state) == list(zip(NAMES, STATES, strict=True))
    assert [
        len(node.rows(each))
        for each in (Account.name, Review.labels, ClinicalRecord.values, InstalledBundle.title)
    ] == [1, 1, 1, 3]
    assert node.rows(Review.labels) == [({"uc": True, "mayo": 2},)]
    assert "The study is retracted" in command("status", "retracted")
    files = node.files()
    node.pass_days(29)  # Their clock starts with the upgrade.
    assert node.files() == files

    node.run()
    owed, opened = pacs.kind("SR")
    assert (owed.PatientID, opened.PatientID, opened.PatientName) == ("ID-owed", "ID-open", "TÄST^OPEN")

    pacs.received.clear()
    for name in "delivered", "purged":
        node.run(images_of(released, name))
    assert pacs.received == []
    command("retract", "purged", "--reason", "Wrong")
    command("route", "retracted", "unknown", "--as", "uc")
    command("route", "conflict", "--as", "uc", "--corrected")
    node.run(changed(images_of(released, "delivered")[:1], PatientBirthDate="19700113"))
    assert {
        (each.PatientID, each.IssuerOfPatientID, each.SeriesDescription[10:12]) for each in pacs.kind("SR")
    } == {
        ("ID-delivered", "NORTH", "v2"),
        ("ID-purged", "NORTH", "v2"),
        ("ID-retracted", "NORTH", "v3"),
        ("ID-other", "NORTH", "v1"),
        ("ID-unknown", "NORTH", "v1"),
    }
    node.run(images_of(released, "corrected"))
    assert node.state(4) == "held"

    command("erase", "--patient", "ID-corrected", "--reason", "Request", "--yes")
    command("discard", "delivered", "--yes")
    node.pass_days(91)
    retention.OrphanCleaner(node.ledger, node.spool, min_age=0)()
    assert node.files() == []
    assert "intact" in command("audit", "verify")
    node.ledger.engine.dispose()


def test_what_was_owed_stays_owed_although_the_first_start_has_a_test_destination(released, pacs):
    node = SteppedNode(released / "data-folder", trial := Pacs("TRIAL"))
    node.run()
    node.start(pacs)
    node.run()
    assert (trial.received, len(pacs.kind("SR"))) == ([], 2)


def test_the_upgrade_is_refused_without_the_spool_and_changes_nothing(released):
    folder = released / "data-folder"
    with pytest.raises(UserError, match="cannot be upgraded without it"):
        Ledger(Settings(data_dir=folder, spool_dir=released / "unmounted"))
    with closing(sqlite3.connect(folder / "scopenode.db")) as database:
        assert database.execute("SELECT * FROM alembic_version").fetchall() == [("0005",)]


def test_the_upgrade_keeps_every_row_and_reference(released):
    def contents():
        with closing(sqlite3.connect(released / "data-folder/scopenode.db")) as database:
            assert database.execute("PRAGMA foreign_key_check").fetchall() == []
            tables = [
                name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            ]
            return {name: database.execute(f"SELECT count(*) FROM {name}").fetchone() for name in tables}

    before = contents()
    Ledger(Settings(data_dir=released / "data-folder")).engine.dispose()
    assert contents().items() >= before.items()


def test_released_clinical_records_keep_matching(released):
    with closing(sqlite3.connect(released / "data-folder/scopenode.db")) as database, database:
        database.execute("UPDATE study SET route = 'colposcopy'")
        [(uid,)] = database.execute("SELECT study_uid FROM study WHERE id = 2")
        rows = [("delivered", "id-delivered", '{"hpv":"positive"}'), (uid, "", '{"histology":"HSIL"}')]
        database.executemany("INSERT OR REPLACE INTO clinical_record VALUES (?, ?, ?)", rows)
    ledger = Ledger(Settings(data_dir=released / "data-folder"))
    with ledger.read() as session:
        found = [clinical.record_of(session, session.get_one(Study, each)).summary for each in (1, 2, 3)]
    ledger.engine.dispose()
    assert found == ["HPV positive", "histology HSIL", ""]


def test_a_released_bundle_serves(released, scopenode, tmp_path):
    (tmp_path / "settings.toml").write_text(f'bundles = {{ uc = "{released / "bundle"}" }}')
    analysed = scopenode(
        "analyze",
        released / "studies/open",
        "--out",
        tmp_path / "out",
        "--config",
        tmp_path / "settings.toml",
    )
    assert analysed.exit_code == 0, analysed.output
    [report] = (tmp_path / "out").glob("*-sr.dcm")
    assert "uc-site" in report_text(dcmread(report))
    assert "how often this call is right is unknown" in analysed.stdout
    assert "Images that look inflamed: 1 of 2 assessed" in report_text(dcmread(report))


def test_a_released_colposcopy_bundle_outlines_but_suggests_no_biopsy(released):
    cards = released.glob("*/spool/bundles/*/card.json")
    bundle = next(each for card in cards if (each := Bundle.open(card.parent)).card.pipeline == "colposcopy")
    pipeline = load(bundle)

    [finding] = pipeline.assess([Picture(picture("colposcopy", True).pixels)])

    assert (list(bundle.card.outputs), finding.positive, finding.sites) == (["Acetowhite area"], True, ())
