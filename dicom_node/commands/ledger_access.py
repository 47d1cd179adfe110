"""This module opens the ledger for a command, finds the study that it names, and says who runs it."""

import getpass
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from dicom_node.errors import UserError, cause
from dicom_node.ledger.database import COMMAND_IDLE_SECONDS, Ledger
from dicom_node.ledger.tables import Study
from dicom_node.settings import Settings


@contextmanager
def open_ledger(settings: Settings) -> Iterator[Ledger]:
    """Open the ledger for a command, and turn a database failure into a message for the user."""
    ledger = Ledger(settings, idle_seconds=COMMAND_IDLE_SECONDS)
    try:
        yield ledger
    except DBAPIError as error:
        raise UserError(f"The database fails: {cause(error)}. Check it, or restore a backup.") from error
    finally:
        ledger.engine.dispose()


@contextmanager
def opened(settings: Settings, write: bool = False) -> Iterator[Session]:
    """Open the ledger for one transaction."""
    with open_ledger(settings) as ledger, ledger.write() if write else ledger.read() as session:
        yield session


def find(session: Session, name: str) -> Study:
    """Return the one study that has this number, accession number or Study Instance UID."""
    matches = (Study.study_uid == name) | (Study.accession_number == name)
    if name.isdecimal() and len(name) < 10:
        matches |= Study.id == int(name)
    match session.scalars(select(Study).where(matches).limit(10)).all():
        case [study]:
            return study
        case []:
            raise UserError(f"There is no study {name}. `scopenode status` lists them.")
        case several:
            uids = ", ".join(study.study_uid for study in several)
            raise UserError(f"{name} fits several studies. Name one by its UID: {uids}")


def user() -> str:
    """Return the name under which the audit log records whoever runs the command."""
    return f"user {getpass.getuser()}"
