"""This module creates the ledger's tables, or brings them up to date."""

from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, Engine, text
from sqlalchemy.exc import DBAPIError
lazy from alembic import command, config, util

from dicom_node.errors import UserError

MIGRATIONS = Path(__file__).parent / "migrations"


def is_current(engine: Engine) -> bool:
    """Tell whether the database has the newest revision.

    Alembic is slow to load, so this counts the revisions, which are numbered in a row.
    """
    newest = len(list(MIGRATIONS.glob("versions/*.py")))
    with suppress(DBAPIError), engine.connect() as connection:
        return bool(connection.scalar(text("SELECT version_num FROM alembic_version")) == f"{newest:04}")
    return False


def upgrade(connection: Connection, spool: Path) -> None:
    """Run the migrations in the connection's transaction. Some read the spool's files."""
    alembic = config.Config(attributes={"connection": connection, "spool": spool})
    alembic.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        command.upgrade(alembic, "head")
    except util.CommandError as error:
        url = connection.engine.url
        raise UserError(f"A newer ScopeNode wrote the database {url}. Upgrade this one.") from error
