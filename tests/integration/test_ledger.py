import csv
import json
import sqlite3
from contextlib import closing
from datetime import datetime

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text
from sqlalchemy.exc import DBAPIError

from dicom_node.imaging.identity import Identity
from dicom_node.ledger import audit
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import identity
from dicom_node.ledger.tables import AuditEvent, Base, Study, now
from dicom_node.settings import Settings


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_the_migrations_build_the_declared_tables_and_an_append_only_log(database, tmp_path, request):
    url = request.getfixturevalue("postgresql_url") if database == "postgresql" else None
    ledger = Ledger(Settings(data_dir=tmp_path, database_url=url), create=True)
    with ledger.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
    with ledger.write() as session:
        audit.record(session, "node.started")
    replace = "TRUNCATE audit_event" if url else "REPLACE INTO audit_event SELECT * FROM audit_event"
    for change in "UPDATE audit_event SET actor = 'other'", "DELETE FROM audit_event", replace:
        with pytest.raises(DBAPIError, match="append-only"), ledger.write() as session:
            session.execute(text(change))
    with ledger.exclusive("a duty") as first, ledger.exclusive("a duty") as second:
        assert (first, second) == (True, False)
    ledger.engine.dispose()


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(Settings(data_dir=tmp_path), create=True)
    with ledger.write() as session:
        for number in range(5):
            audit.record(session, "image.stored", "1.2.3", number=number)
    checkpoint(ledger, tmp_path)
    return ledger


def checkpoint(ledger, folder):
    checkpoints = Checkpoints(Settings(data_dir=folder))
    checkpoints.create_key()
    checkpoints.write(ledger)


def tamper(folder, script):
    with closing(sqlite3.connect(folder / "scopenode.db")) as database:
        for change in "insert", "update", "delete":
            database.execute(f"DROP TRIGGER audit_event_{change}")
        database.executescript(script)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("UPDATE audit_event SET detail = '{}' WHERE id = 3", "row 3 was changed"),
        ("UPDATE audit_event SET at = '2020' WHERE id = 1", "row 1 was changed"),
        ("UPDATE audit_event SET study_uid = NULL WHERE id = 5", "row 5 was changed"),
        ("UPDATE audit_event SET actor = x'00ff' WHERE id = 2", "row 2 was changed"),
        ("DELETE FROM audit_event WHERE id = 2", "row 2 is missing"),
        ("UPDATE audit_event SET id = 9 WHERE id = 2; UPDATE audit_event SET id = 2 WHERE id = 3", "row 2"),
        ("DELETE FROM audit_event WHERE id > 3", "ends at row 3, but once reached row 5"),
        ("DELETE FROM audit_event", "ends at row 0"),
        ("DROP TABLE audit_event", "no such table"),
        ("UPDATE alembic_version SET version_num = '9999'", "A newer ScopeNode"),
    ],
)
def test_verify_names_the_damage(ledger, scopenode, tmp_path, script, message):
    assert scopenode("audit", "verify", "--data-dir", tmp_path).stdout == "The audit log is intact: 5 rows.\n"
    tamper(tmp_path, script)
    verify = scopenode("audit", "verify", "--data-dir", tmp_path)
    assert verify.exit_code == 1
    assert message in verify.stderr


def test_a_tail_that_was_cut_off_and_has_grown_again_is_found(ledger, scopenode, tmp_path):
    tamper(tmp_path, "DELETE FROM audit_event WHERE id = 5")
    with ledger.write() as session:
        audit.record(session, "node.started")
    checkpoint(ledger, tmp_path)
    assert "row 5 differs from its checkpoint" in scopenode("audit", "verify", "--data-dir", tmp_path).stderr


def test_checkpoints_cannot_be_forged_or_done_away_with(ledger, scopenode, tmp_path):
    def verify(*options):
        return scopenode("audit", "verify", "--data-dir", tmp_path, *options)

    key = scopenode("audit", "key", "--data-dir", tmp_path).stdout.strip()
    assert verify("--public-key", key).exit_code == 0
    tamper(tmp_path, "DELETE FROM audit_event WHERE id = 5")
    with ledger.write() as session:
        audit.record(session, "node.started")
        forged = audit.head(session)[1]
    notes = tmp_path / "audit-checkpoints.txt"
    notes.write_text(f"5 {forged} {notes.read_text().split()[-1]}")
    assert "not signed with this key" in verify().stderr

    notes.unlink()
    assert "checkpoints are missing" in verify().stderr

    (tmp_path / "audit-key.pem").unlink()
    checkpoint(ledger, tmp_path)
    assert "not signed with this key" in verify("--public-key", key).stderr


def test_the_log_is_searched_and_exported(ledger, scopenode, tmp_path):
    with ledger.write() as session:
        named = {"patient_id": "P7", "patient_name": "", "accession_number": "A1"}
        study = Study(study_uid="1.2.4", route="uc", route_reason="", closes_at=now(), **named)
        session.add(study)
        identity.register(session, study, Identity("P7", accession_number="A1"), bytes)
        audit.record(session, "association.refused", actor="=cmd|A1@10.0.0.50")
        audit.record(session, "image.stored", "1.2.4", "PACS@10.0.0.5")
        audit.record(session, "delivery.stored", "1.2.3", destination="PACS@10.0.0.5:104")

    def found(*search):
        lines = scopenode("audit", "export", *search, "--data-dir", tmp_path).stdout.splitlines()
        return [row["id"] for row in map(json.loads, lines) if row["action"] != "audit.exported"]

    assert found("--patient", "P7") == found("A1") == [7]
    assert found("--peer", "pacs") == found("--peer", "10.0.0.5") == [7, 8]
    assert found("--peer", "%") == found("--until", "2001-01-01") == found("--since", "2999/1/1 10:00") == []
    assert len(found("--since", "20010101", "--until", f"{datetime.now().astimezone():%Y-%m-%d}")) == 8
    assert (
        "newest 1 rows"
        in scopenode("audit", "show", "--peer", "PACS", "--limit", 1, "--data-dir", tmp_path).stderr
    )

    scopenode("audit", "export", "--out", tmp_path / "log.csv", "--data-dir", tmp_path)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert (rows[5]["actor"], rows[5]["previous_hash"]) == ("'=cmd|A1@10.0.0.50", rows[4]["hash"])


def test_a_change_that_is_rolled_back_leaves_no_row(ledger):
    with pytest.raises(ZeroDivisionError), ledger.write() as session:
        audit.record(session, "image.stored") / 0
    with ledger.read() as session:
        assert session.scalars(select(AuditEvent.id).order_by(AuditEvent.id)).all() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("content", "message"), [(None, "does not exist"), (b"junk" * 99, "not a database")])
def test_a_folder_without_a_ledger_does_not_verify(scopenode, tmp_path, content, message):
    if content:
        (tmp_path / "scopenode.db").write_bytes(content)
    verify = scopenode("audit", "verify", "--data-dir", tmp_path)
    assert verify.exit_code == 1
    assert message in verify.stderr
