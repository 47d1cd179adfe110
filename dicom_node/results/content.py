"""SR content items (PS3.3 C.17.3), as plain data sets: highdicom's take several times as long to build."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from pydicom import Dataset
from pydicom.sr.coding import Code

from dicom_node.results import codes
from dicom_node.results.assessment import Still
from models.findings import Box, Site

CONTAINS = "CONTAINS"
MODIFIER = "HAS CONCEPT MOD"
CONTEXT = "HAS OBS CONTEXT"


def dataset(**attributes: Any) -> Dataset:
    result = Dataset()
    for keyword, value in attributes.items():
        setattr(result, keyword, value)
    return result


def container(name: Code, children: Iterable[Dataset], template: str | None = None) -> Dataset:
    item = _item(CONTAINS, "CONTAINER", name, ContinuityOfContent="SEPARATE", ContentSequence=list(children))
    if template:
        item.ContentTemplateSequence = [dataset(MappingResource="DCMR", TemplateIdentifier=template)]
    return item


def text(name: Code, value: str, relationship: str = CONTAINS) -> Dataset:
    # Results keep their source's character set, and ASCII is what all of those share.
    plain = "".join(
        letter for letter in unicodedata.normalize("NFKD", value) if not unicodedata.combining(letter)
    )
    return _item(relationship, "TEXT", name, TextValue=plain.encode("ascii", "replace").decode())


def code(name: Code, value: Code, relationship: str) -> Dataset:
    return _item(relationship, "CODE", name, ConceptCodeSequence=[_concept(value)])


def uid(name: Code, value: str) -> Dataset:
    return _item(CONTEXT, "UIDREF", name, UID=value)


def number(name: Code, value: str, unit: Code = codes.NO_UNITS) -> Dataset:
    measured = dataset(NumericValue=value, MeasurementUnitsCodeSequence=[_concept(unit)])
    return _item(CONTAINS, "NUM", name, MeasuredValueSequence=[measured])


def percentage(name: Code, share: float) -> Dataset:
    return number(name, f"{100 * share:.1f}", codes.PERCENT)


def image(header: Dataset, relationship: str, frame: int | None = None) -> Dataset:
    cited = reference(header)
    if frame:
        cited.ReferencedFrameNumber = frame
    return _item(relationship, "IMAGE", codes.SOURCE, ReferencedSOPSequence=[cited])


def rectangle(box: Box, still: Still) -> Dataset:
    left, top, right, bottom = box.in_pixels(still.header.Rows, still.header.Columns)
    return _region(
        "POLYLINE", [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)], still
    )


def circle(site: Site, still: Still) -> Dataset:
    """Its centre, and a point on its rim that lies within the image."""
    x, y, radius = site.x * still.header.Columns, site.y * still.header.Rows, site.radius * still.header.Rows
    return _region("CIRCLE", [(x, y), (x + radius if site.x < 0.5 else x - radius, y)], still)


def _region(graphic_type: str, points: Sequence[tuple[float, float]], still: Still) -> Dataset:
    return _item(
        CONTAINS,
        "SCOORD",
        codes.IMAGE_REGION,
        GraphicType=graphic_type,
        GraphicData=[float(coordinate) for point in points for coordinate in point],
        ContentSequence=[image(still.header, "SELECTED FROM", still.frame_reference)],
    )


def reference(header: Dataset) -> Dataset:
    return dataset(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID)


def _item(relationship: str, value_type: str, name: Code, **value: Any) -> Dataset:
    return dataset(
        RelationshipType=relationship, ValueType=value_type, ConceptNameCodeSequence=[_concept(name)], **value
    )


@cache
def _concept(concept: Code) -> Dataset:
    return dataset(
        CodeValue=concept.value, CodingSchemeDesignator=concept.scheme_designator, CodeMeaning=concept.meaning
    )
