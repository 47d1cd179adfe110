"""This package is the JSON API. Pages render what its functions return, and their forms post to it."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import Path, Query
from pydantic import BaseModel, ConfigDict, PlainSerializer, StringConstraints

MAX_ID = 2**31 - 1
PRINTABLE = r"^[^\x00-\x1f]*$"

Id = Annotated[int, Path(ge=1, le=MAX_ID)]
Etag = Annotated[
    str | None,
    Query(max_length=64, description="Give the `etag` that you read, to be refused if it has changed since."),
]
Line = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200, pattern=PRINTABLE)
]
Time = Annotated[datetime, PlainSerializer(lambda moment: moment.replace(tzinfo=UTC), datetime)]


class Body(BaseModel):
    """A request's body may have no field that its model lacks."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Answer(BaseModel):
    """A response's body can be read from the attributes of a table's row."""

    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)


class Done(Answer):
    """The message tells a person what an action did."""

    message: str
