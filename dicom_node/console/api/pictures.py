"""These calls serve frames, and the overlays that go on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Response
from sqlalchemy import select

from dicom_node.console.api import Id
from dicom_node.console.auth.access import Viewer, Visitor
from dicom_node.console.pictures import drawing
from dicom_node.imaging.samples import DecodeError
from dicom_node.isolation import in_subprocess
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies.findings import OUTCOME
from dicom_node.ledger.tables import Image, ReportedFrame, Study
from models.findings import Finding

SHORTER_SIDES = {"small": 160, "screen": 960, "large": 1080}

router = APIRouter(prefix="/images/{image_id}/frames/{frame}", tags=["Studies"])


def returns(media_type: str) -> dict[str, Any]:
    """Return the options of a route that answers with a file of this type."""
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


@router.get("", **returns("image/jpeg"))
def read_a_picture(
    image_id: Id, frame: Id, visitor: Viewer, size: Literal["small", "screen", "large"] = "large"
) -> Response:
    """Return a frame as JPEG, with no overlay. It is for review, not for diagnosis."""
    with source(image_id, visitor) as path:
        return Response(
            in_subprocess(drawing.picture, path, frame, SHORTER_SIDES[size]), media_type="image/jpeg"
        )


@router.get("/{layer}", **returns("image/png"))
def read_an_overlay(image_id: Id, frame: Id, layer: drawing.Layer, visitor: Viewer) -> Response:
    """Return the newest report's outline or biopsy sites, as a transparent PNG."""
    outcome = select(ReportedFrame.outcome).filter_by(image_id=image_id, frame=frame)
    with visitor.ledger.read() as session:
        reported = session.scalar(outcome.where(*visitor.limit(ReportedFrame.study_id)))
    if not reported or not isinstance(finding := OUTCOME.validate_json(reported), Finding):
        raise HTTPException(404, "No current report has a finding for this frame.")
    with source(image_id, visitor) as path:
        return Response(in_subprocess(drawing.overlay, path, finding, layer), media_type="image/png")


@contextmanager
def source(image_id: int, visitor: Visitor) -> Iterator[Path]:
    """Audit the view of an image, yield its file, and explain any failure to read it."""
    with visitor.ledger.read() as session:
        found = session.execute(
            select(Image.path, Image.sha256, Study.study_uid)
            .join(Study)
            .where(Image.id == image_id, *visitor.limit())
        ).first()
    if found is None:
        raise HTTPException(404, f"There is no image {image_id}.")
    visitor.saw("study.viewed", [found.study_uid])
    try:
        file = visitor.spool.root / found.path
        if not _is_intact(visitor.spool, found.path, found.sha256, file.stat().st_ctime_ns):
            raise HTTPException(410, "The node's copy of this image is damaged. Send it again from the PACS.")
        yield file
    except FileNotFoundError as error:
        raise HTTPException(410, "The node no longer has this image. The PACS keeps the original.") from error
    except DecodeError as error:
        raise HTTPException(422, f"The image cannot be shown: {error}.") from error


@lru_cache(1024)
def _is_intact(spool: Spool, path: str, sha256: str, changed_at: int) -> bool:
    """Check a file once for each time of change, since a page asks for hundreds of frames of one clip."""
    return spool.is_intact(path, sha256)
