"""A frame as JPEG, and what the model drew on it as transparent layers of the same shape."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, HTTPException, Response
from PIL import Image as Canvas
from PIL import ImageDraw, ImageFont
from sqlalchemy import select

from dicom_node.console.access import Viewer, Visitor
from dicom_node.console.api import Id
from dicom_node.imaging.frames import decode, read_header
from dicom_node.imaging.header import number
from dicom_node.imaging.samples import DecodeError
from dicom_node.ledger.findings import OUTCOME, ReportedFrame
from dicom_node.ledger.tables import Image, Study
from dicom_node.results import codes
from models.findings import Finding, Mask

SHORTER_SIDES = {"small": 160, "large": 1080}
LAYER_ROWS = 1200  # More than a screen shows, which smooths the lines.
AMBER, DARK = (255, 196, 61, 255), (0, 0, 0, 200)

# One picture at a time: this process also takes images in, and must stay small.
_drawing = threading.Lock()
router = APIRouter(prefix="/images/{image_id}/frames/{frame}", tags=["Studies"])


def _returns(media_type: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


@router.get("", **_returns("image/jpeg"))
def read_a_picture(
    image_id: Id, frame: Id, visitor: Viewer, size: Literal["small", "large"] = "large"
) -> Response:
    """As JPEG, with no overlay. It is for review, not for diagnosis."""
    side = SHORTER_SIDES[size]
    with _source(image_id, visitor) as path:
        picture = Canvas.fromarray(decode(path, frame, side))
        picture.thumbnail((2 * side, 2 * side))
        return _encoded(picture, "jpeg", quality=92, subsampling=0)


@router.get("/{layer}", **_returns("image/png"))
def read_an_overlay(image_id: Id, frame: Id, layer: Literal["outline", "sites"], visitor: Viewer) -> Response:
    """The newest report's outline or biopsy sites, as a transparent PNG to lay over the picture."""
    with visitor.ledger.read() as session:
        reported = session.scalar(select(ReportedFrame.outcome).filter_by(image_id=image_id, frame=frame))
    if not reported or not isinstance(finding := OUTCOME.validate_json(reported), Finding):
        raise HTTPException(404, "No current report has a finding for this frame.")
    with _source(image_id, visitor) as path:
        header = read_header(path)
        rows, columns = number(header, "Rows"), number(header, "Columns")
        scale = min(LAYER_ROWS / rows, 2 * LAYER_ROWS / columns)
        size = round(scale * columns), round(scale * rows)
        return _encoded((_outline if layer == "outline" else _sites)(finding, size), "png", compress_level=1)


@contextmanager
def _source(image_id: int, visitor: Visitor) -> Iterator[Path]:
    with visitor.ledger.read() as session:
        found = session.execute(
            select(Image.path, Study.study_uid).join(Study).where(Image.id == image_id)
        ).first()
    if found is None:
        raise HTTPException(404, f"There is no image {image_id}.")
    visitor.saw("study.viewed", [found.study_uid])
    try:
        with _drawing:
            yield visitor.settings.spool / found.path
    except FileNotFoundError as error:
        raise HTTPException(410, "The node no longer has this image. The PACS keeps the original.") from error
    except DecodeError as error:
        raise HTTPException(422, f"The image cannot be shown: {error}.") from error


def _outline(finding: Finding, size: tuple[int, int]) -> Canvas.Image:
    """A line and no fill, since the colour inside is what a reader must judge."""
    if finding.region is None:
        return Canvas.new("LA", size)
    mask = finding.region.mask(size[1], size[0])
    edge = _grown(mask) & _grown(~mask)
    line = _grown(edge)
    layer = Canvas.fromarray(line.astype(np.uint8) + _grown(line))
    layer.putpalette([0, 0, 0, 0, 0, 0, 0, 110, *codes.SEGMENTS[finding.region.kind].colour, 255], "RGBA")
    return layer


def _grown(mask: Mask) -> Mask:
    grown = mask.copy()
    grown[1:] |= mask[:-1]
    grown[:-1] |= mask[1:]
    grown[:, 1:] |= mask[:, :-1]
    grown[:, :-1] |= mask[:, 1:]
    return grown


def _sites(finding: Finding, size: tuple[int, int]) -> Canvas.Image:
    layer, (width, height) = Canvas.new("RGBA", size), size
    draw, font = ImageDraw.Draw(layer), ImageFont.load_default(height // 24)
    lettering: dict[str, Any] = {"font": font, "stroke_width": 3, "stroke_fill": DARK}
    for site in finding.sites:
        x, y, radius = site.x * width, site.y * height, site.radius * height
        draw.text((site.os[0] * width, site.os[1] * height), "+", "white", anchor="mm", **lettering)
        if site.kind == "hsil":
            draw.rectangle(site.box.in_pixels(height, width), outline=AMBER, width=2)
        draw.circle((x, y), radius + 2, outline=DARK, width=9)
        draw.circle((x, y), radius, outline=AMBER, width=5)
        draw.text((x, max(y - radius - 8, height // 20)), str(site.rank), AMBER, anchor="mb", **lettering)
    return layer


def _encoded(picture: Canvas.Image, kind: str, **options: int) -> Response:
    content = BytesIO()
    picture.save(content, kind, **options)
    return Response(content.getvalue(), media_type=f"image/{kind}")
