"""This module defines the base class of the ledger's tables, and the time that they keep."""

from datetime import UTC, datetime
from enum import StrEnum

from sqlalchemy import Enum, MetaData
from sqlalchemy.orm import DeclarativeBase


def now() -> datetime:
    """Return the time in UTC without a zone, as the tables store it."""
    return datetime.now(UTC).replace(tzinfo=None)


class Base(DeclarativeBase):
    # SQLite migrations can alter only constraints that have names.
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )


def enum_column(members: type[StrEnum]) -> Enum:
    """Return a column type that stores an enumeration's values as plain text."""
    return Enum(members, native_enum=False, length=16, values_callable=lambda each: list(map(str, each)))
