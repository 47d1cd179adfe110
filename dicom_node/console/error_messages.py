"""This module turns an error into an HTTP status and a message in plain words."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from dicom_node.console.api.etags import StaleError
from dicom_node.errors import cause, is_outage, log_bug
from models.errors import ScopeNodeError
from models.spec import LabelError

MAX_FAULTS_LISTED = 20
FAULT_MESSAGES = {
    "missing": "Fill in {field}.",
    "string_too_short": "Fill in {field}.",
    "string_too_long": "Shorten {field} to {max_length} characters.",
    "string_pattern_mismatch": "There is a character in {field} that it cannot have.",
    "literal_error": "Choose {expected} for {field}.",
    "extra_forbidden": "This call takes no {field}.",
    "json_invalid": "The request is not valid JSON.",
}
"""These replace pydantic's messages for the faults that people make most, by pydantic's error type."""

log = logging.getLogger(__name__)


def status_and_detail(error: Exception) -> tuple[int, str]:
    """Return the status and the message for an error, and log it if the request is not at fault."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        lines = map(_describe_fault, error.errors()[:MAX_FAULTS_LISTED])
        return 422, "\n".join(lines).encode(errors="replace").decode()
    if isinstance(error, StaleError):
        return 409, str(error)
    if isinstance(error, LabelError):
        return 422, str(error)
    if isinstance(error, ScopeNodeError):
        return 400, str(error)
    if is_outage(error):
        log.warning("The console cannot use the database or the spool: %s", cause(error))
        return 503, "The database or the spool is unavailable. The node's log says why."
    log_bug("The console", error)
    return 500, "ScopeNode failed, through no fault of this request. Its log says where."


def _describe_fault(fault: Mapping[str, Any]) -> str:
    place = " ".join(f"item {step + 1}" if isinstance(step, int) else step for step in fault["loc"][1:])
    if message := FAULT_MESSAGES.get(fault["type"]):
        return message.format(field=f"“{place}”" if place else "the body", **fault.get("ctx", {}))
    return f"{place or 'body'}: {fault['msg'].removeprefix('Value error, ')}"
