"""This module opens the ledger's database: SQLite in the data folder, or PostgreSQL."""

import fcntl
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.orm import Session

from dicom_node.errors import UserError, cause
from dicom_node.ledger import schema
from dicom_node.ledger.spool import AFTER_COMMIT, Spool, SpoolUnavailableError
from dicom_node.ledger.tables import NodeStatus
from dicom_node.settings import Settings

SQLITE_FILE = "scopenode.db"
LOCK_SECONDS = 30
"""A writer waits this long at most for the write lock."""
IDLE_SECONDS = 20
"""PostgreSQL ends a transaction that does nothing for so long, so that a frozen writer blocks nobody."""
COMMAND_IDLE_SECONDS = 600
"""A command may work through a large import between two statements."""

_SQLITE_LOCK = text("BEGIN IMMEDIATE")
# A machine that vanishes must not keep its locks for long. PgBouncer takes no options at connection, and
# lends a connection for one transaction, so each transaction that takes a lock sets its own.
_KEEP_ALIVE = (
    "set_config('tcp_keepalives_idle', '10', true), set_config('tcp_keepalives_interval', '5', true), "
    "set_config('tcp_keepalives_count', '3', true)"
)
_POSTGRESQL_LOCK = text(
    f"SELECT {_KEEP_ALIVE}, set_config('lock_timeout', :lock, true), "
    "set_config('idle_in_transaction_session_timeout', :idle, true), pg_advisory_xact_lock(11112)"
)
_POSTGRESQL_TRY_LOCK = text(f"SELECT pg_try_advisory_xact_lock(11112, CAST(:key AS integer)), {_KEEP_ALIVE}")
POSTGRESQL_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "10"}
"""With these, a server that vanishes does not hang this process. The URL may set others."""


class Ledger:
    """The ledger is the node's database.

    It has one writer at a time, which the audit chain needs and which rules out races.
    """

    def __init__(self, settings: Settings, *, create: bool = False, idle_seconds: int = IDLE_SECONDS) -> None:
        self.settings = settings
        self.idle_seconds = idle_seconds
        file = settings.data_dir / SQLITE_FILE
        if not settings.database_url and not file.is_file():
            if not create:
                raise UserError(f"{file} does not exist. Name the node's folder with --data-dir.")
            check_that_node_is_new(settings)
            settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
        self.engine = connect(settings)
        # Threads queue here, since SQLite's own waiting sleeps for up to 100 ms at a time.
        self._writing = threading.Lock()
        try:
            if not schema.is_current(self.engine):
                self._migrate()
        except DBAPIError as error:
            raise UserError(
                f"Cannot open the database {self.engine.url}: {cause(error)}. "
                "Check that it is available and undamaged."
            ) from error

    def read(self) -> Session:
        """Open a session for reading, which takes no write lock."""
        return Session(self.engine)

    @contextmanager
    def read_consistently(self) -> Iterator[Session]:
        """Open a session whose queries all see the ledger as it was at the first of them."""
        with self.read() as session:
            if self.engine.dialect.name == "sqlite":
                session.execute(text("BEGIN"))
            else:
                session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Open a transaction that commits when the block ends."""
        after_commit: list[Callable[[], None]] = []
        with self._thread_lock(), Session(self.engine, expire_on_commit=False) as session, session.begin():
            session.info[AFTER_COMMIT] = after_commit
            lock(session.connection(), self.idle_seconds)
            yield session
        for step in after_commit:
            with suppress(OSError):  # The file keeps its marker, by which it is cleaned up later.
                step()

    @contextmanager
    def exclusive(self, task: str) -> Iterator[bool]:
        """Try to lock a task for this process during the block, and yield whether that succeeded.

        The lock ends when the process dies.
        """
        key = zlib.crc32(task.encode())
        if self.engine.dialect.name == "postgresql":
            with self.engine.connect() as connection:
                yield bool(connection.scalar(_POSTGRESQL_TRY_LOCK, {"key": key >> 1}))
        else:
            with _locked(self.settings.data_dir / f".{key}.lock") as alone:
                yield alone

    def open_spool(self) -> Spool:
        """Return this ledger's spool. It is created on first use, and never again."""
        with self.read() as session:
            spool_id = session.get_one(NodeStatus, 1).spool_id
        if spool_id is None:
            with self.write() as session:
                status = session.get_one(NodeStatus, 1)
                if status.spool_id is None:
                    check_that_node_is_new(self.settings)
                    status.spool_id = Spool.create(self.settings.spool, uuid.uuid4().hex).id
                spool_id = status.spool_id
        spool = Spool(self.settings.spool, spool_id)
        try:
            spool.check_available()
        except SpoolUnavailableError as error:
            raise UserError(
                f"The spool {spool.root} is not there, or is another node's. Check that it is mounted, and "
                f"check spool_dir. If it is lost for good, restore a backup; or, to go on without its files, "
                "make the folders images, results and incoming in it, "
                f"and write {spool_id} to {spool.id_file}."
            ) from error
        return spool

    def compact(self) -> None:
        """Rewrite the database's files, so that no free page holds what was deleted."""
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            if self.engine.dialect.name == "postgresql":
                # The audit log never loses a row, so it has nothing to hide. Statistics hold sample values.
                for table in sorted(set(inspect(connection).get_table_names()) - {"audit_event"}):
                    connection.exec_driver_sql(f'VACUUM (FULL, ANALYZE) "{table}"')
                connection.exec_driver_sql("VACUUM FULL pg_catalog.pg_statistic")
                return
            with self._thread_lock():
                connection.exec_driver_sql("VACUUM")
                is_blocked = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            if is_blocked:
                raise OperationalError(None, None, TimeoutError("a long query still reads the old pages"))

    @contextmanager
    def _thread_lock(self) -> Iterator[None]:
        if not self._writing.acquire(timeout=LOCK_SECONDS):
            raise OperationalError(None, None, TimeoutError("database is locked"))
        try:
            yield
        finally:
            self._writing.release()

    def _migrate(self) -> None:
        with self.engine.connect() as connection:
            connection.detach()  # Its settings must not return to the pool.
            if self.engine.dialect.name == "sqlite":  # It alters a table by replacing it.
                connection.exec_driver_sql("PRAGMA foreign_keys=OFF")
            lock(connection, COMMAND_IDLE_SECONDS)
            if not inspect(connection).has_table("alembic_version"):
                check_that_node_is_new(self.settings)
            schema.upgrade(connection, self.settings.spool)
            connection.commit()


def connect(settings: Settings) -> Engine:
    """Return an engine for the database that the settings name."""
    # Statement parameters are patient data, and must not reach an error message.
    if not settings.database_url:
        url = URL.create("sqlite", database=str(settings.data_dir / SQLITE_FILE))
        # A connection forgets its cached pages when another writes, so the last one used is used again.
        engine = create_engine(
            url, hide_parameters=True, pool_use_lifo=True, connect_args={"timeout": LOCK_SECONDS}
        )
        event.listen(engine, "connect", _make_durable)
        return engine
    try:
        url = make_url(settings.database_url).set(drivername="postgresql+psycopg")
    except ValueError as error:
        raise UserError("Bad database_url. Write postgresql://USER:PASSWORD@HOST:PORT/NAME.") from error
    options: dict[str, Any] = {
        name: value for name, value in POSTGRESQL_DEFAULTS.items() if name not in url.query
    }
    options["prepare_threshold"] = None  # Behind PgBouncer, the next transaction may lack the statement.
    return create_engine(url, hide_parameters=True, pool_pre_ping=True, connect_args=options)


def lock(connection: Connection, idle_seconds: int) -> None:
    """Wait until this connection's transaction is the only one that writes."""
    if connection.dialect.name == "sqlite":
        connection.execute(_SQLITE_LOCK)
    else:
        connection.execute(_POSTGRESQL_LOCK, {"lock": f"{LOCK_SECONDS}s", "idle": f"{idle_seconds}s"})


def check_that_node_is_new(settings: Settings) -> None:
    """Refuse to start an empty ledger beside the files of a node that has run."""
    used = [settings.spool / folder for folder in ("images", "results", "bundles")]
    traces = [folder for folder in used if next(folder.glob("*"), None)]
    if settings.checkpoints_file.exists() and settings.checkpoints_file.stat().st_size:
        traces.append(settings.checkpoints_file)
    if traces:
        database = "The database" if settings.database_url else settings.data_dir / SQLITE_FILE
        raise UserError(
            f"{database} is missing or empty, but {traces[0]} shows that this node has run. Check data_dir "
            "and database_url, or restore a backup. For a new node, name new folders."
        )


@contextmanager
def sole_node(data_dir: Path) -> Iterator[None]:
    """Keep a data folder to this process, or say that a node is running on it."""
    data_dir.mkdir(0o700, parents=True, exist_ok=True)
    with _locked(data_dir / ".node.lock") as alone:
        if not alone:
            raise UserError(
                f"Another node is already running on {data_dir}. Stop it, or name another --data-dir."
            )
        yield


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Try to lock a file during the block, and yield whether that succeeded."""
    with path.open("a") as file:
        alone = False
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone = True
        yield alone


def _make_durable(connection: Any, _: object) -> None:
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")
