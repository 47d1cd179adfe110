"""A prototype is a data set that is built and encoded once, and from which many others are derived.

Most of a result recurs in every study, or for every image. Building an element and encoding it take far
longer than copying its bytes, which is all that pydicom does for one that it has read and never parsed.
"""

from collections.abc import Callable
from functools import cache, wraps
from io import BytesIO
from typing import Any

from pydicom import DataElement, Dataset
from pydicom.charset import convert_encodings, default_encoding
from pydicom.datadict import dictionary_VR
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import read_dataset
from pydicom.filewriter import write_dataset
from pydicom.tag import BaseTag, Tag

from dicom_node.results import character_sets

SPECIFIC_CHARACTER_SET = Tag("SpecificCharacterSet")


def prototype[**Arguments](build: Callable[Arguments, Dataset]) -> Callable[Arguments, Dataset]:
    """Make a function build its data set once for the same arguments, and keep it encoded.

    It is kept for good and shared, so the arguments must not depend on a study, and nobody may change it.
    """
    kept: dict[str, Dataset] = {}

    @wraps(build)
    def built_once(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Dataset:
        key = repr((arguments, keywords))  # Codes that differ only in their meaning compare as equal.
        if key not in kept:
            kept[key] = encoded(build(*arguments, **keywords))
        return kept[key]

    return built_once


def derived(source: Dataset, **attributes: Any) -> Dataset:
    """Return a data set that shares the elements of `source`, and has these attributes over them."""
    elements = dict(source.items())
    for keyword, value in attributes.items():
        tag, vr = _tag_and_vr(keyword)
        elements[tag] = DataElement(tag, vr, value)
    return _as_if_read(Dataset(elements))


def merged(*datasets: Dataset) -> Dataset:
    """Return a data set that shares the elements of these. A later one overrides an earlier one."""
    elements = {}
    for each in datasets:
        elements.update(dict(each.items()))
    return _as_if_read(Dataset(elements))


def _as_if_read(result: Dataset) -> Dataset:
    """Tell pydicom that a data set is in the results' encoding already, or it would parse every element."""
    declared = result.get(SPECIFIC_CHARACTER_SET)
    encodings = convert_encodings(declared.value) if declared else default_encoding
    result.set_original_encoding(False, True, encodings)
    return result


def encoded(source: Dataset) -> Dataset:
    """Encode the elements whose text is ASCII. The others must wait for their study's character set."""
    constant = Dataset({each.tag: each for each in source if character_sets.is_ascii(each)})
    content = DicomBytesIO()
    content.is_implicit_VR = False
    content.is_little_endian = True
    write_dataset(content, constant)
    unparsed = read_dataset(BytesIO(content.getvalue()), is_implicit_VR=False, is_little_endian=True)
    return merged(source, unparsed)


@cache
def _tag_and_vr(keyword: str) -> tuple[BaseTag, str]:
    return Tag(keyword), dictionary_VR(keyword)
