"""Opens the ledger: SQLite in the data folder, or PostgreSQL."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, create_engine, event, make_url, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.settings import Settings

WRITE_LOCK = {"sqlite": text("BEGIN IMMEDIATE"), "postgresql": text("SELECT pg_advisory_xact_lock(11112)")}


class Ledger:
    """One writer at a time on either database: the audit chain needs that, and it rules out races."""

    def __init__(self, settings: Settings, *, create: bool = False) -> None:
        # Statement parameters are patient data, and must not reach an error message.
        if settings.database_url:
            try:
                url = make_url(settings.database_url).set(drivername="postgresql+psycopg")
            except ValueError as error:
                raise UserError(
                    "Bad database_url. Write postgresql://USER:PASSWORD@HOST:PORT/NAME."
                ) from error
            self.engine = create_engine(
                url, hide_parameters=True, pool_pre_ping=True, connect_args={"connect_timeout": 5}
            )
        else:
            file = settings.data_dir / "scopenode.db"
            if create:
                settings.data_dir.mkdir(parents=True, exist_ok=True)
            elif not file.is_file():
                raise UserError(f"{file} does not exist. Name the node's folder with --data-dir.")
            url = URL.create("sqlite", database=str(file))
            self.engine = create_engine(url, hide_parameters=True, connect_args={"timeout": 30})
            event.listen(self.engine, "connect", _make_durable)
        # Threads queue here, since SQLite's own waiting sleeps for up to 100 ms at a time.
        self._writing = threading.Lock()
        try:
            self._migrate()
        except DBAPIError as error:
            raise UserError(
                f"Cannot open the database {url}: {cause(error)}. Check that it is available and undamaged."
            ) from error
        except CommandError as error:
            raise UserError(f"A newer ScopeNode wrote the database {url}. Upgrade this one.") from error

    def read(self) -> Session:
        return Session(self.engine)

    @contextmanager
    def write(self) -> Iterator[Session]:
        with self._writing, Session(self.engine, expire_on_commit=False) as session, session.begin():
            session.execute(WRITE_LOCK[self.engine.dialect.name])
            yield session

    def _migrate(self) -> None:
        with self.write() as session:
            config = Config(attributes={"connection": session.connection()})
            config.set_main_option(
                "script_location", str(Path(__file__).parent / "migrations").replace("%", "%%")
            )
            command.upgrade(config, "head")


def cause(error: Exception) -> str:
    """An error in a few words that are safe to log: other messages may quote a header."""
    if isinstance(error, DBAPIError):
        return str(error.orig).partition("\n")[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return type(error).__name__


def _make_durable(connection: Any, _: object) -> None:
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")
