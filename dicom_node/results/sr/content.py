"""This module builds the report's content items (PS3.3 C.17.3), each from a prototype by highdicom."""

from collections.abc import Iterable, Sequence

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.valuerep import DSfloat

from dicom_node.results import codes
from dicom_node.results.assessment import Still
from dicom_node.results.encoder import FORMATS, PLACEHOLDER_UID, instance_uids, reference
from dicom_node.results.prototypes import derived, prototype
from models.findings import BiopsySite, Box

CONTAINS = sr.RelationshipTypeValues.CONTAINS
Point = tuple[float, float]


def container(name: Code, children: Iterable[Dataset], template_id: str | None = None) -> Dataset:
    return derived(_container(name, template_id), ContentSequence=list(children))


def text(name: Code, value: str) -> Dataset:
    return derived(_text(name), TextValue=value)


@prototype
def code(name: Code, value: Code, finding_site: Code | None = None) -> Dataset:
    item = sr.CodeContentItem(name, value, CONTAINS)
    if finding_site is not None:
        item.ContentSequence = sr.ContentSequence([sr.FindingSite(finding_site)])
    return item


@prototype
def finding_site(site: Code) -> Dataset:
    return sr.FindingSite(site)


@prototype
def score(name: Code, value: int, unit: Code) -> Dataset:
    """Measure something that has only a few values, such as a grade or a rank."""
    return sr.NumContentItem(name, value, unit, relationship_type=CONTAINS)


def percentage(name: Code, share: float) -> Dataset:
    """Measure a share in percent, without rounding a small chance to none or a large one to certainty."""
    percent = 100 * float(share)
    if 0 < share < 1:
        percent = min(max(percent, 0.01), 99.99)
    percent = round(percent, 2)
    value = derived(_percent(), NumericValue=DSfloat(percent, auto_format=True), FloatingPointValue=percent)
    return derived(score(name, 0, codes.PERCENT), MeasuredValueSequence=[value])


def tracking(uid: str, name: str) -> list[Dataset]:
    """Return the Tracking Identifier and the Tracking Unique Identifier of a measurement group."""
    return [derived(_tracking(0), TextValue=name), derived(_tracking(1), UID=uid)]


def image(source: Dataset, relationship: sr.RelationshipTypeValues, frame: int | None = None) -> Dataset:
    cited = reference(*instance_uids(source)[1:])
    if frame:
        cited.ReferencedFrameNumber = frame
    return derived(_image(relationship), ReferencedSOPSequence=[cited])


def rectangle(box: Box, still: Still) -> Dataset:
    left, top, right, bottom = box.in_pixels(still.header.Rows, still.header.Columns)
    middle = (left + right) / 2
    return _polygon([(middle, top), (right, top), (right, bottom), (left, bottom), (left, top)], still)


def corner(box: Box, still: Still) -> Dataset:
    """Return a bracket in the box's top left corner."""
    left, top, right, bottom = box.in_pixels(still.header.Rows, still.header.Columns)
    x = left + (right - left) / 40
    y = top + (bottom - top) / 10
    return _polygon(
        [(left, top), (x, top), (x, top + 1), (left + 1, top + 1), (left + 1, y), (left, y)], still
    )


def circle(site: BiopsySite, still: Still) -> Dataset:
    """Return a biopsy site's circle, as its centre and a point on its rim that lies within the image."""
    x = site.x * still.header.Columns
    y = site.y * still.header.Rows
    radius = site.radius * still.header.Rows
    rim = x + radius if site.x < 0.5 else x - radius
    return _region("CIRCLE", [(x, y), (rim, y)], still)


def _polygon(points: list[Point], still: Still) -> Dataset:
    """Close a polygon of five points or more.

    With fewer, OHIF offers to "track" the report, which hides all its findings.
    """
    return _region("POLYLINE", [*points, points[0]], still)


def _region(graphic_type: str, points: Sequence[Point], still: Still) -> Dataset:
    source = image(still.header, sr.RelationshipTypeValues.SELECTED_FROM, still.frame_reference)
    coordinates = [float(coordinate) for point in points for coordinate in point]
    return derived(_image_region(graphic_type), GraphicData=coordinates, ContentSequence=[source])


@prototype
def _container(name: Code, template_id: str | None) -> Dataset:
    # Were its content continuous, a viewer would run its items together as one sentence.
    return sr.ContainerContentItem(name, False, template_id, CONTAINS)


@prototype
def _text(name: Code) -> Dataset:
    return sr.TextContentItem(name, "", CONTAINS)


@prototype
def _percent() -> Dataset:
    value: Dataset = sr.NumContentItem(codes.CERTAINTY, 0, codes.PERCENT).MeasuredValueSequence[0]
    return value


@prototype
def _tracking(row: int) -> Dataset:
    item: Dataset = sr.TrackingIdentifier(PLACEHOLDER_UID, "placeholder")[row]
    return item


@prototype
def _image(relationship: sr.RelationshipTypeValues) -> Dataset:
    sop_class = FORMATS["overlay"].sop_class
    return sr.ImageContentItem(codes.SOURCE, sop_class, PLACEHOLDER_UID, relationship_type=relationship)


@prototype
def _image_region(graphic_type: str) -> Dataset:
    source = sr.SourceImageForRegion(FORMATS["overlay"].sop_class, PLACEHOLDER_UID)
    return sr.ImageRegion(graphic_type, np.zeros((2, 2)), source)
