"""The errors that users see, and how any other error is put into safe words."""

import click


class UserError(click.ClickException):
    """Something that the user can put right. The message names the cause and the remedy."""


def cause(error: Exception) -> str:
    """An error in a few words that are safe to log: other messages may quote a header."""
    from sqlalchemy.exc import DBAPIError  # Slow to import, and `--help` does without it.

    if isinstance(error, DBAPIError):
        return str(error.orig).partition("\n")[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return type(error).__name__
