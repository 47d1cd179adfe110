"""This module fills an empty node from a backup. A backup of SQLite can also fill PostgreSQL."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Engine, delete, func, insert, inspect, select, text
from sqlalchemy.exc import DBAPIError

from dicom_node.errors import UserError, cause
from dicom_node.ledger import audit, backup, database, node_status, schema
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.database import COMMAND_IDLE_SECONDS, SQLITE_FILE, Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import reconciliation
from dicom_node.ledger.tables import AuditEvent, Base, NodeStatus
from dicom_node.settings import Settings
from models.card import file_sha256

ROWS_AT_ONCE = 2000


class RestoreSummary(NamedTuple):
    """A summary gives the time of the restored backup, and counts the files that do not match it."""

    as_of: str
    missing: int
    """The ledger names this many files that neither the backup nor the spool has."""
    unknown: int
    """The spool already held this many files that the ledger does not name."""


def restore_backup(settings: Settings, folder: Path, actor: str) -> RestoreSummary:
    """Restore a node so that it sends nothing until it is reconciled. No ledger or key is overwritten."""
    dump = _dump_in(settings, folder)
    targets = {
        folder / name: file for name, file in backup.state_files(settings).items() if (folder / name).exists()
    }
    with database.sole_node(settings.data_dir):
        _check_empty(settings, targets)
        existing = backup.files_in(settings.spool, "images", "results")
        # The files come first, since upgrading an older ledger reads them.
        (settings.spool / "images").mkdir(0o700, parents=True, exist_ok=True)
        copied = backup.files_in(folder / "spool", "images", "results")
        for path in (copied - existing) | backup.files_in(folder / "spool", "bundles"):
            backup.copy_if_changed(folder / "spool" / path, settings.spool / path)
        for source, file in targets.items():
            shutil.copyfile(source, file)

        if dump.name == backup.POSTGRESQL:
            options = "--single-transaction", "--no-owner", "--no-acl"
            backup.run_postgresql_client(str(settings.database_url), "pg_restore", *options, str(dump))
            as_of, named = _prepare(settings, settings, actor)
        else:
            as_of, named = _restore_sqlite(settings, dump, actor)

        # Files that came after the ledger was copied go again, since no purge would ever find them.
        for path in copied - existing - named.keys():
            (settings.spool / path).unlink()
        for path in copied & existing & named.keys():
            if file_sha256(settings.spool / path) != named[path]:
                shutil.copyfile(folder / "spool" / path, settings.spool / path)
        os.sync()
    return RestoreSummary(as_of, len(named.keys() - copied - existing), len(existing - named.keys()))


def _dump_in(settings: Settings, folder: Path) -> Path:
    """Return the file in a backup that holds the ledger."""
    if settings.database_url and (folder / backup.POSTGRESQL).is_file():
        return folder / backup.POSTGRESQL
    if (folder / backup.SQLITE).is_file():
        return folder / backup.SQLITE
    if (folder / backup.POSTGRESQL).is_file():
        raise UserError(f"{folder} is a backup of PostgreSQL. Set database_url to an empty database.")
    raise UserError(f"{folder} has no {backup.SQLITE} or {backup.POSTGRESQL}. Name a backup's folder.")


def _check_empty(settings: Settings, targets: dict[Path, Path]) -> None:
    """Refuse a restore that would overwrite a ledger, or a file that differs from the backup's."""
    differing = [
        file for source, file in targets.items() if file.exists() and file.read_bytes() != source.read_bytes()
    ]
    in_the_way = [*settings.data_dir.glob(f"{SQLITE_FILE}*"), *differing]
    if in_the_way:
        raise UserError(f"{in_the_way[0]} exists. Move it aside, or restore into a new folder.")
    if settings.database_url:
        engine = database.connect(settings)
        try:
            if inspect(engine).has_table("alembic_version"):
                raise UserError(f"A ledger exists in {engine.url}. Restore into a new, empty database.")
        except DBAPIError as error:
            raise UserError(f"Cannot open the database {engine.url}: {cause(error)}.") from error
        finally:
            engine.dispose()


def _restore_sqlite(settings: Settings, dump: Path, actor: str) -> tuple[str, dict[str, str]]:
    """Prepare the ledger in a folder of its own, so that it appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=settings.data_dir, prefix="restoring-") as temporary:
        changes = {"data_dir": Path(temporary), "spool_dir": settings.spool, "database_url": None}
        staged = settings.model_copy(update=changes)
        shutil.copyfile(dump, staged.data_dir / SQLITE_FILE)
        prepared = _prepare(staged, settings, actor)
        if settings.database_url:
            _copy_rows(database.connect(staged), database.connect(settings), settings.spool)
        else:
            (staged.data_dir / SQLITE_FILE).replace(settings.data_dir / SQLITE_FILE)
    return prepared


def _prepare(opened_as: Settings, settings: Settings, actor: str) -> tuple[str, dict[str, str]]:
    """Upgrade a restored ledger, stop its deliveries, and verify its audit log.

    Return the time of its last audit row, and the files that it names.
    """
    ledger = Ledger(opened_as, idle_seconds=COMMAND_IDLE_SECONDS)
    try:
        with ledger.write() as session:
            reconciliation.stop_all_deliveries(session)
            if spool_id := node_status.read(session).spool_id:
                Spool.create(settings.spool, spool_id)
        with ledger.write() as session:
            rows = audit.verify(session, Checkpoints(settings).read())
            as_of = session.scalar(select(AuditEvent.at).where(AuditEvent.id == rows)) or "its start"
            named = backup.named_files(session)
            missing = sum(not (settings.spool / path).exists() for path in named)
            audit.record(session, "backup.restored", actor=actor, as_of=as_of, missing=missing)
    finally:
        ledger.engine.dispose()
    return as_of, named


def _copy_rows(source: Engine, target: Engine, spool: Path) -> None:
    """Create PostgreSQL's tables and fill them, all in one transaction."""
    try:
        with source.connect() as reading, target.begin() as writing:
            database.lock(writing, COMMAND_IDLE_SECONDS)
            schema.upgrade(writing, spool)
            writing.execute(delete(NodeStatus))
            for table in Base.metadata.sorted_tables:
                rows = reading.execute(select(table).execution_options(yield_per=ROWS_AT_ONCE)).mappings()
                for batch in rows.partitions():
                    writing.execute(insert(table), [dict(row) for row in batch])
            # Numbers go on where SQLite's had got to, which after an erasure is beyond the last row.
            used: dict[str, int] = dict(reading.execute(text("SELECT name, seq FROM sqlite_sequence")).all())
            for table in Base.metadata.sorted_tables:
                if (column := table.autoincrement_column) is not None:
                    last = max(used.get(table.name, 0), reading.scalar(select(func.max(column))) or 0)
                    sequence = func.pg_get_serial_sequence(table.name, column.name)
                    writing.execute(select(func.setval(sequence, last + 1, False)))
            writing.execute(text("ANALYZE"))
    except DBAPIError as error:
        raise UserError(
            f"Cannot fill the database {target.url}: {cause(error)}. It is left empty."
        ) from error
    finally:
        source.dispose()
        target.dispose()
