import pkgutil
import sqlite3
from contextlib import closing
from importlib import import_module

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

import dicom_node.ledger
from dicom_node.ledger import audit
from dicom_node.ledger.checkpoints import Checkpoints
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import AuditEvent, Base
from dicom_node.settings import Settings


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_the_migrations_build_the_declared_tables(database, tmp_path, request):
    for module in pkgutil.iter_modules(dicom_node.ledger.__path__):  # Some declare tables of their own.
        import_module(f"dicom_node.ledger.{module.name}")
    url = request.getfixturevalue("postgresql_url") if database == "postgresql" else None
    ledger = Ledger(Settings(data_dir=tmp_path, database_url=url), create=True)
    with ledger.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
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
