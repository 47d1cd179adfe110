"""SR content items (PS3.3 C.17.3), encoded."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from pydicom import Dataset
from pydicom.sr.coding import Code

from dicom_node.imaging import headers
from dicom_node.results import codes
from dicom_node.results.assessment import Still
from dicom_node.results.encoding import encode
from models.findings import BiopsySite, Box

CONTAINS = "CONTAINS"
MODIFIER = "HAS CONCEPT MOD"
CONTEXT = "HAS OBS CONTEXT"


def container(name: Code, children: Iterable[bytes], template: str | None = None) -> bytes:
    return encode(RelationshipType=CONTAINS, **root(name, children, template))


def root(name: Code, children: Iterable[bytes], template: str | None) -> dict[str, Any]:
    """The attributes of a container, as a document has them at its top."""
    attributes = {
        "ValueType": "CONTAINER",
        "ConceptNameCodeSequence": [concept(name)],
        "ContinuityOfContent": "SEPARATE",
        "ContentSequence": list(children),
    }
    if template:
        attributes["ContentTemplateSequence"] = [encode(MappingResource="DCMR", TemplateIdentifier=template)]
    return attributes


def text(name: Code, value: str | bytes, relationship: str = CONTAINS, **attributes: Any) -> bytes:
    return _item(relationship, "TEXT", name, TextValue=value, **attributes)


@cache
def code(name: Code, value: Code, relationship: str, modifier: bytes | None = None) -> bytes:
    children = {"ContentSequence": [modifier]} if modifier else {}
    return _item(relationship, "CODE", name, ConceptCodeSequence=[concept(value)], **children)


def uid(name: Code, value: str) -> bytes:
    return _item(CONTEXT, "UIDREF", name, UID=value)


def number(name: Code, value: str, unit: Code) -> bytes:
    measured = encode(NumericValue=value, MeasurementUnitsCodeSequence=[concept(unit)])
    return _item(CONTAINS, "NUM", name, MeasuredValueSequence=[measured])


def percentage(name: Code, share: float) -> bytes:
    """Rounding must not turn a small chance into none, or a large one into certainty."""
    hundredths = min(max(100 * share, 0.01), 99.99) if 0 < share < 1 else 100 * share
    return number(name, f"{hundredths:.2f}", codes.PERCENT)


def image(source: Dataset, relationship: str, frame: int | None = None) -> bytes:
    return _item(relationship, "IMAGE", codes.SOURCE, ReferencedSOPSequence=[reference(source, frame)])


def rectangle(box: Box, still: Still) -> bytes:
    left, top, right, bottom = box.in_pixels(still.header.Rows, still.header.Columns)
    return _polygon(
        [((left + right) / 2, top), (right, top), (right, bottom), (left, bottom), (left, top)], still
    )


def corner(box: Box, still: Still) -> bytes:
    """A bracket in the box's top left corner."""
    left, top, right, bottom = box.in_pixels(still.header.Rows, still.header.Columns)
    x, y = left + (right - left) / 40, top + (bottom - top) / 10
    return _polygon(
        [(left, top), (x, top), (x, top + 1), (left + 1, top + 1), (left + 1, y), (left, y)], still
    )


def circle(site: BiopsySite, still: Still) -> bytes:
    """Its centre, and a point on its rim that lies within the image."""
    x, y, radius = site.x * still.header.Columns, site.y * still.header.Rows, site.radius * still.header.Rows
    return _region("CIRCLE", [(x, y), (x + radius if site.x < 0.5 else x - radius, y)], still)


def _polygon(points: list[tuple[float, float]], still: Still) -> bytes:
    """Give five points or more. Otherwise OHIF offers to "track" the report, which hides all its findings."""
    return _region("POLYLINE", [*points, points[0]], still)


def _region(graphic_type: str, points: Sequence[tuple[float, float]], still: Still) -> bytes:
    return _item(
        CONTAINS,
        "SCOORD",
        codes.IMAGE_REGION,
        GraphicType=graphic_type,
        GraphicData=[float(coordinate) for point in points for coordinate in point],
        ContentSequence=[image(still.header, "SELECTED FROM", still.frame_reference)],
    )


def reference(source: Dataset, frame: int | None = None, **attributes: Any) -> bytes:
    return encode(
        ReferencedSOPClassUID=headers.text(source, "SOPClassUID"),
        ReferencedSOPInstanceUID=headers.text(source, "SOPInstanceUID"),
        **({"ReferencedFrameNumber": frame} if frame else {}),
        **attributes,
    )


def evidence(study_uid: str, instances: Iterable[Dataset]) -> list[bytes]:
    """A sequence that lists instances by study and series."""
    by_series = defaultdict(list)
    for instance in instances:
        by_series[headers.text(instance, "SeriesInstanceUID")].append(reference(instance))
    series = [encode(SeriesInstanceUID=uid, ReferencedSOPSequence=cited) for uid, cited in by_series.items()]
    return [encode(StudyInstanceUID=study_uid, ReferencedSeriesSequence=series)]


def _item(relationship: str, value_type: str, name: Code, **value: Any) -> bytes:
    return encode(
        RelationshipType=relationship, ValueType=value_type, ConceptNameCodeSequence=[concept(name)], **value
    )


@cache
def concept(concept: Code) -> bytes:
    return encode(
        CodeValue=concept.value, CodingSchemeDesignator=concept.scheme_designator, CodeMeaning=concept.meaning
    )
