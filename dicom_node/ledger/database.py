"""Opens the ledger: SQLite in the data folder, or PostgreSQL."""

import fcntl
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, create_engine, event, func, make_url, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from dicom_node.errors import UserError, cause
from dicom_node.settings import Settings

MIGRATIONS = Path(__file__).parent / "migrations"
WRITE_LOCK = {"sqlite": text("BEGIN IMMEDIATE"), "postgresql": text("SELECT pg_advisory_xact_lock(11112)")}
# A machine that vanishes must neither hang this process, nor keep its locks for long.
POSTGRESQL = {
    "connect_timeout": 5,
    "tcp_user_timeout": 30_000,
    "keepalives_idle": 10,
    "options": "-c tcp_keepalives_idle=10 -c tcp_keepalives_interval=5 -c tcp_keepalives_count=3",
}


class Ledger:
    """One writer at a time on either database: the audit chain needs that, and it rules out races."""

    def __init__(self, settings: Settings, *, create: bool = False) -> None:
        self.data_dir = settings.data_dir
        # Statement parameters are patient data, and must not reach an error message.
        if settings.database_url:
            try:
                url = make_url(settings.database_url).set(drivername="postgresql+psycopg")
            except ValueError as error:
                raise UserError(
                    "Bad database_url. Write postgresql://USER:PASSWORD@HOST:PORT/NAME."
                ) from error
            self.engine = create_engine(
                url, hide_parameters=True, pool_pre_ping=True, connect_args=POSTGRESQL
            )
        else:
            file = settings.data_dir / "scopenode.db"
            if not create and not file.is_file():
                raise UserError(f"{file} does not exist. Name the node's folder with --data-dir.")
            settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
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

    def read(self) -> Session:
        return Session(self.engine)

    @contextmanager
    def write(self) -> Iterator[Session]:
        with self._writing, Session(self.engine, expire_on_commit=False) as session, session.begin():
            session.connection().execute(WRITE_LOCK[self.engine.dialect.name])
            yield session

    @contextmanager
    def exclusive(self, duty: str) -> Iterator[bool]:
        """Whether this process alone has the duty meanwhile. It loses it when it dies."""
        key = zlib.crc32(duty.encode())
        if self.engine.dialect.name == "postgresql":
            with self.engine.connect() as connection:
                yield bool(connection.scalar(select(func.pg_try_advisory_xact_lock(11112, key >> 1))))
            return
        with (self.data_dir / f".{key}.lock").open("a") as file:
            alone = False
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                alone = True
            yield alone

    def _migrate(self) -> None:
        # Revisions are numbered in a row, so Alembic, which is slow to load, is seldom needed.
        newest = len(list(MIGRATIONS.glob("versions/*.py")))
        with suppress(DBAPIError), self.read() as session:
            if session.scalar(text("SELECT version_num FROM alembic_version")) == f"{newest:04}":
                return
        from alembic import command, config, util

        with self.write() as session:
            alembic = config.Config(attributes={"connection": session.connection()})
            alembic.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            try:
                command.upgrade(alembic, "head")
            except util.CommandError as error:
                raise UserError(
                    f"A newer ScopeNode wrote the database {self.engine.url}. Upgrade this one."
                ) from error


def _make_durable(connection: Any, _: object) -> None:
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")
