"""This module writes backups of a running node.

Checkpoints are copied before the ledger, and the ledger before its files. So a backup's audit log reaches
its last checkpoint, and its spool has whatever its ledger names.
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlencode

from sqlalchemy import make_url, select, union_all
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.tables import Image, Result
from dicom_node.settings import Settings
from models.card import file_sha256

SQLITE = "ledger.sqlite"
POSTGRESQL = "ledger.pgdump"
STAGING_FOLDER = "draft"


class BackupSummary(NamedTuple):
    """A summary counts the spool's files that a backup holds, and those that it lacks."""

    files: int
    damaged: int
    """The ledger names this many files of which neither the spool nor the backup has a good copy."""


def write_backup(settings: Settings, folder: Path, actor: str) -> BackupSummary:
    """Bring a backup up to date. An earlier backup there stays whole until the new one is."""
    ledger = Ledger(settings)
    staging = folder / STAGING_FOLDER
    if folder.resolve().is_relative_to(settings.spool.resolve()) or _holds_other_things(settings, folder):
        raise UserError(f"{folder} holds other things than a backup of this node. Name a folder of its own.")
    spool = ledger.open_spool()
    with ledger.exclusive("backup") as alone:
        if not alone:
            raise UserError("Another backup of this node is being written. Wait until it ends.")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(0o700, parents=True)
        for name, file in state_files(settings).items():
            if file.exists():
                shutil.copyfile(file, staging / name)
        dump = staging / (POSTGRESQL if settings.database_url else SQLITE)
        if settings.database_url:
            run_postgresql_client(settings.database_url, "pg_dump", "--format=custom", f"--file={dump}")
        else:
            with ledger.engine.connect() as connection:
                connection.exec_driver_sql("VACUUM INTO ?", (str(dump),))
        with ledger.read() as session:
            named = named_files(session)
        lacking = {
            path for path, sha256 in named.items() if not _copy_checked(spool, path, sha256, folder / "spool")
        }
        bundles = files_in(spool.root, "bundles")
        for path in bundles:
            copy_if_changed(spool.root / path, folder / "spool" / path)
        os.sync()
        # The dump moves first, so that the backup's checkpoints are never ahead of its audit log.
        for file in sorted(staging.iterdir(), key=lambda file: file != dump):
            file.replace(folder / file.name)
        staging.rmdir()
        # What the node has purged or erased must not linger here. What it has lost must.
        for path in files_in(folder / "spool", "images", "results") - named.keys():
            (folder / "spool" / path).unlink()
        if settings.database_url:  # This may be left from before the node moved to PostgreSQL.
            (folder / SQLITE).unlink(missing_ok=True)
    with ledger.write() as session:
        summary = BackupSummary(
            len(named) - len(lacking) + len(bundles),
            len(lacking & named_files(session).keys()) if lacking else 0,
        )
        audit.record(session, "backup.written", actor=actor, files=summary.files, damaged=summary.damaged)
    ledger.engine.dispose()
    return summary


def state_files(settings: Settings) -> dict[str, Path]:
    """Return the node's files outside the ledger and the spool, by their names in a backup."""
    checkpoints = Checkpoints(settings)
    files = {name: settings.data_dir / name for name in ("audit-forwarded.txt", "console.crt", "console.key")}
    return files | {"audit-checkpoints.txt": checkpoints.path, "audit-key.pem": checkpoints.key_path}


def named_files(session: Session) -> dict[str, str]:
    """Return the SHA-256 of each file that the ledger needs, by its path."""
    images = select(Image.path, Image.sha256).where(~Image.purged)
    results = select(Result.path, Result.sha256).where(~Result.purged)
    return {row.path: row.sha256 for row in session.execute(union_all(images, results))}


def files_in(spool: Path, *parts: str) -> set[str]:
    """Return the paths of all files in some folders of a spool, relative to the spool."""
    return {
        str(Path(parent, name).relative_to(spool))
        for part in parts
        for parent, _, names in os.walk(spool / part)
        for name in names
    }


def copy_if_changed(original: Path, copy: Path) -> None:
    if not copy.exists() or file_sha256(copy) != file_sha256(original):
        copy.parent.mkdir(0o700, parents=True, exist_ok=True)
        shutil.copyfile(original, copy)


def run_postgresql_client(database_url: str, program: str, *arguments: str) -> None:
    """Run pg_dump or pg_restore. The password goes by the environment, since a command line is public."""
    if not shutil.which(program):
        raise UserError(f"{program} is not installed. Install PostgreSQL's client, of the server's version.")
    url = make_url(database_url).set(drivername="postgresql")
    password = {"PGPASSWORD": url.password} if url.password else {}
    address = url.set(query={})._replace(password=None).render_as_string()
    if url.query:  # SQLAlchemy would write a space as "+", which libpq does not read as one.
        address += f"?{urlencode(url.query, doseq=True, quote_via=quote)}"
    command = [program, "--no-password", f"--dbname={address}", *arguments]
    ran = subprocess.run(command, env=os.environ | password, capture_output=True, text=True, errors="replace")
    if ran.returncode:
        raise UserError(f"{ran.stderr.partition(os.linesep)[0]}.")  # Later lines may quote a row.


def _holds_other_things(settings: Settings, folder: Path) -> bool:
    """Tell whether a folder has, say, a node in it, or another node's backup, which has another key."""
    names = {path.name for path in folder.glob("*")} - {"lost+found"}
    if names - {*state_files(settings), SQLITE, POSTGRESQL, "spool", STAGING_FOLDER}:
        return True
    if names and names.isdisjoint({SQLITE, POSTGRESQL, STAGING_FOLDER}):
        return True
    key = folder / "audit-key.pem"
    return key.exists() and key.read_bytes() != Checkpoints(settings).key_path.read_bytes()


def _copy_checked(spool: Spool, path: str, sha256: str, target: Path) -> bool:
    """Copy a file unless it is damaged or already there, and tell whether the backup now has it."""
    original = spool.root / path
    copy = target / path
    try:
        if copy.exists() and copy.stat().st_size == original.stat().st_size:
            return True
        if spool.is_intact(path, sha256):
            copy.parent.mkdir(0o700, parents=True, exist_ok=True)
            shutil.copyfile(original, copy)
            return True
    except FileNotFoundError:  # It is lost, or was purged meanwhile.
        spool.check_available()
    return copy.exists() and file_sha256(copy) == sha256
