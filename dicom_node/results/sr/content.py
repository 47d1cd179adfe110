"""This module builds the SR content items (PS3.3 C.17.3) that the report uses, from highdicom's classes."""

from collections.abc import Iterable, Sequence

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code

from dicom_node.results import codes
from dicom_node.results.assessment import Still
from dicom_node.results.encoder import instance_uids
from models.findings import BiopsySite, Box

CONTAINS = sr.RelationshipTypeValues.CONTAINS
Point = tuple[float, float]


def container(name: Code, children: Iterable[sr.ContentItem]) -> sr.ContainerContentItem:
    item = sr.ContainerContentItem(name, is_content_continuous=False, relationship_type=CONTAINS)
    item.ContentSequence = sr.ContentSequence(list(children))
    return item


def text(name: Code, value: str) -> sr.TextContentItem:
    return sr.TextContentItem(name, value, CONTAINS)


def code(name: Code, value: Code, finding_site: Code | None = None) -> sr.CodeContentItem:
    item = sr.CodeContentItem(name, value, CONTAINS)
    if finding_site is not None:
        item.ContentSequence = sr.ContentSequence([sr.FindingSite(finding_site)])
    return item


def percentage(name: Code, share: float) -> sr.Measurement:
    """Measure a share in percent, without rounding a small chance to none or a large one to certainty."""
    percent = 100 * float(share)
    if 0 < share < 1:
        percent = min(max(percent, 0.01), 99.99)
    return sr.Measurement(name, round(percent, 2), codes.PERCENT)


def image(
    source: Dataset, relationship: sr.RelationshipTypeValues, frame: int | None = None
) -> sr.ImageContentItem:
    _, sop_class_uid, sop_instance_uid = instance_uids(source)
    return sr.ImageContentItem(
        codes.SOURCE, sop_class_uid, sop_instance_uid, frame, relationship_type=relationship
    )


def rectangle(box: Box, still: Still) -> sr.ImageRegion:
    left, top, right, bottom = box.in_pixels(still.header.Rows, still.header.Columns)
    middle = (left + right) / 2
    return _polygon([(middle, top), (right, top), (right, bottom), (left, bottom), (left, top)], still)


def corner(box: Box, still: Still) -> sr.ImageRegion:
    """Return a bracket in the box's top left corner."""
    left, top, right, bottom = box.in_pixels(still.header.Rows, still.header.Columns)
    x = left + (right - left) / 40
    y = top + (bottom - top) / 10
    return _polygon(
        [(left, top), (x, top), (x, top + 1), (left + 1, top + 1), (left + 1, y), (left, y)], still
    )


def circle(site: BiopsySite, still: Still) -> sr.ImageRegion:
    """Return a biopsy site's circle, as its centre and a point on its rim that lies within the image."""
    x = site.x * still.header.Columns
    y = site.y * still.header.Rows
    radius = site.radius * still.header.Rows
    rim = x + radius if site.x < 0.5 else x - radius
    return _region("CIRCLE", [(x, y), (rim, y)], still)


def _polygon(points: list[Point], still: Still) -> sr.ImageRegion:
    """Close a polygon of five points or more.

    With fewer, OHIF offers to "track" the report, which hides all its findings.
    """
    return _region("POLYLINE", [*points, points[0]], still)


def _region(graphic_type: str, points: Sequence[Point], still: Still) -> sr.ImageRegion:
    _, sop_class_uid, sop_instance_uid = instance_uids(still.header)
    frames = [still.frame_reference] if still.frame_reference else None
    source = sr.SourceImageForRegion(sop_class_uid, sop_instance_uid, frames)
    return sr.ImageRegion(graphic_type, np.array(points, float), source)
