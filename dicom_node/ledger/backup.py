"""Backups of a running node. Checkpoints are copied before the ledger, and the ledger before its files.

So a backup's audit log reaches its last checkpoint, and its spool has whatever its ledger names.
"""

import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import make_url, select, union

from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.tables import AuditEvent, Image, Result
from dicom_node.settings import Settings

SQLITE, POSTGRESQL = "ledger.sqlite", "ledger.pgdump"
DRAFT = "draft"


class Restored(NamedTuple):
    as_of: str
    missing: int
    """Files that the ledger names."""


def write_backup(settings: Settings, folder: Path, actor: str) -> int:
    """An earlier backup there stays whole until the new one is. Returns the number of the spool's files."""
    ledger, draft = Ledger(settings), folder / DRAFT
    if folder.resolve().is_relative_to(settings.spool.resolve()) or _holds_other_things(settings, folder):
        raise UserError(f"{folder} holds other things than a backup of this node. Name a folder of its own.")
    if not (settings.spool / "images").is_dir():
        raise UserError(f"The spool {settings.spool} is not there. Check that it is mounted.")
    with ledger.exclusive("backup") as alone:
        if not alone:
            raise UserError("Another backup of this node is being written. Wait until it ends.")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(0o700, parents=True)
        for name, file in _loose_files(settings).items():
            if file.exists():
                shutil.copyfile(file, draft / name)
        dump = draft / _dump_name(settings)
        if settings.database_url:
            _postgresql(settings.database_url, "pg_dump", "--format=custom", f"--file={dump}")
        else:
            with ledger.engine.connect() as connection:
                connection.exec_driver_sql("VACUUM INTO ?", (str(dump),))
        files = _files(settings.spool, "images", "results", "bundles")
        _copy(files, settings.spool, folder / "spool")
        os.sync()
        for file in sorted(draft.iterdir(), key=lambda file: file != dump):
            file.replace(folder / file.name)
        draft.rmdir()
        # What the node has purged must not linger here. What it has lost must.
        for path in _files(folder / "spool", "images", "results") - files - _named(ledger):
            (folder / "spool" / path).unlink()
    with ledger.write() as session:
        audit.record(session, "backup.written", actor=actor, files=len(files))
    ledger.engine.dispose()
    return len(files)


def restore_backup(settings: Settings, folder: Path, actor: str) -> Restored:
    """It overwrites nothing."""
    dump, database = folder / _dump_name(settings), settings.data_dir / "scopenode.db"
    if not dump.is_file():
        raise UserError(
            f"{folder} has no {dump.name}. Name a backup, and use the kind of database that it was made of."
        )
    loose = {folder / name: file for name, file in _loose_files(settings).items() if (folder / name).exists()}
    taken = [file for kept, file in loose.items() if file.exists() and file.read_bytes() != kept.read_bytes()]
    if taken := [*settings.data_dir.glob(f"{database.name}*"), *taken]:
        raise UserError(
            f"{taken[0]} exists. Stop the node, and move that aside or restore into a new folder."
        )
    settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
    if settings.database_url:
        # In one transaction, which fails if any of the tables is there.
        _postgresql(
            settings.database_url, "pg_restore", "--single-transaction", "--no-owner", "--no-acl", str(dump)
        )
    else:
        shutil.copyfile(dump, database)
    for kept, file in loose.items():
        shutil.copyfile(kept, file)

    ledger = Ledger(settings)
    # Files that came after the ledger was copied stay out, since no purge would ever find them.
    files = _named(ledger) | _files(folder / "spool", "bundles")
    missing = _copy(files, folder / "spool", Spool(settings.spool).root)
    os.sync()
    with ledger.read() as session:
        rows = audit.verify(session, Checkpoints(settings).read())
        as_of = session.scalar(select(AuditEvent.at).where(AuditEvent.id == rows)) or "its start"
    with ledger.write() as session:
        audit.record(session, "backup.restored", actor=actor, as_of=as_of, missing=missing)
    ledger.engine.dispose()
    return Restored(as_of, missing)


def _dump_name(settings: Settings) -> str:
    return POSTGRESQL if settings.database_url else SQLITE


def _loose_files(settings: Settings) -> dict[str, Path]:
    checkpoints = Checkpoints(settings)
    files = {name: settings.data_dir / name for name in ("audit-forwarded.txt", "console.crt", "console.key")}
    return files | {"audit-checkpoints.txt": checkpoints.path, "audit-key.pem": checkpoints.key_path}


def _holds_other_things(settings: Settings, folder: Path) -> bool:
    """Such as a node, or another node's backup, which has another key."""
    names = {path.name for path in folder.glob("*")} - {"lost+found"}
    if names - {*_loose_files(settings), _dump_name(settings), "spool", DRAFT}:
        return True
    if names and names.isdisjoint({_dump_name(settings), DRAFT}):
        return True
    key = folder / "audit-key.pem"
    return key.exists() and key.read_bytes() != Checkpoints(settings).key_path.read_bytes()


def _named(ledger: Ledger) -> set[str]:
    images, results = select(Image.path).where(~Image.purged), select(Result.path).where(~Result.purged)
    with ledger.read() as session:
        return set(session.scalars(union(images, results)))


def _files(spool: Path, *parts: str) -> set[str]:
    return {
        str(Path(parent, name).relative_to(spool))
        for part in parts
        for parent, _, names in os.walk(spool / part)
        for name in names
    }


def _copy(paths: Iterable[str], source: Path, target: Path) -> int:
    """A spool's files never change, so one of the right size is there. Returns how many were not found."""
    missing = 0
    for path in paths:
        original, copy = source / path, target / path
        try:
            if not copy.exists() or copy.stat().st_size != original.stat().st_size:
                copy.parent.mkdir(0o700, parents=True, exist_ok=True)
                shutil.copyfile(original, copy)
        except FileNotFoundError:  # Purged meanwhile.
            missing += 1
    return missing


def _postgresql(database_url: str, program: str, *arguments: str) -> None:
    """The password goes by the environment, since any user can read a command line."""
    if not shutil.which(program):
        raise UserError(f"{program} is not installed. Install PostgreSQL's client, of the server's version.")
    url = make_url(database_url).set(drivername="postgresql")
    password = {"PGPASSWORD": url.password} if url.password else {}
    address = url._replace(password=None).render_as_string()
    command = [program, "--no-password", f"--dbname={address}", *arguments]
    ran = subprocess.run(command, env=os.environ | password, capture_output=True, text=True, errors="replace")
    if ran.returncode:
        # Later lines may quote a row.
        remedy = " Restore into a new, empty database." if "already exists" in ran.stderr else ""
        raise UserError(f"{ran.stderr.partition(os.linesep)[0]}.{remedy}")
