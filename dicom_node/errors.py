"""This module defines the errors that users see, and logs any other error without patient data."""

import errno
import logging
import traceback
from pathlib import Path

lazy from sqlalchemy import exc

from models.errors import ScopeNodeError

PROJECT_ROOT = Path(__file__).parents[1]
PACKAGES = ("dicom_node", "workers", "models", "training")

bug_log = logging.getLogger("dicom_node.bugs")
"""Each record of this log is a bug of ScopeNode's own. The health check listens to it."""


class UserError(ScopeNodeError):
    """A request, file or setting cannot be used. The message names the cause and the remedy."""


def cause(error: Exception) -> str:
    """Describe an error in a few words that are safe to log: other messages may quote a header."""
    if isinstance(error, exc.DBAPIError) and is_outage(error):
        return str(error.orig).partition("\n")[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return type(error).__name__


def is_outage(error: Exception) -> bool:
    """Tell whether a disk or the database failed, so that the same work can succeed later."""
    if isinstance(error, OSError):
        return error.errno not in (None, errno.ENOMEM)
    is_bad_statement = isinstance(error, exc.IntegrityError | exc.ProgrammingError | exc.DataError)
    return isinstance(error, exc.DBAPIError | exc.TimeoutError) and not is_bad_statement


def log_bug(activity: str, error: Exception) -> None:
    """Log an unexpected error by its type and place. Its message is left out, since it may hold values."""
    bug_log.error("%s met a bug in ScopeNode: %s at %s", activity, type(error).__name__, note_place(error))


def note_place(error: Exception) -> str:
    """Return where an error was raised, and keep that with it, since its traceback stays in its process."""
    raised_at: str = vars(error).setdefault("raised_at", place(traceback.extract_tb(error.__traceback__)))
    return raised_at


def place(frames: traceback.StackSummary) -> str:
    """Name the innermost line of ScopeNode's own code in a stack."""
    for frame in reversed(frames):
        file = Path(frame.filename)
        if any(file.is_relative_to(PROJECT_ROOT / package) for package in PACKAGES):
            return f"{file.relative_to(PROJECT_ROOT)}:{frame.lineno}"
    return "an unknown place"
