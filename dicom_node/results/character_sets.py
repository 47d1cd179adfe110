"""This module chooses a character set that holds both a source's patient and ScopeNode's own text."""

from collections.abc import Callable, Collection
from copy import deepcopy
from functools import partial
from typing import Any

from anyascii import anyascii
from pydicom import DataElement, Dataset
from pydicom.charset import (
    convert_encodings,
    custom_encoders,
    decode_bytes,
    default_encoding,
    encode_string,
    python_encoding,
)
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, PN_DELIMS, TEXT_VR_DELIMS

UTF_8 = "ISO_IR 192"

Attributes = dict[str, Any]
"""The patient and study attributes are held by keyword, with their text as the bytes that the source had."""


def is_defined(terms: list[str]) -> bool:
    """Check Specific Character Set by PS3.3 C.12.1.1.2: only sets with code extensions combine."""
    if len(terms) > 1 and not all(term.startswith("ISO 2022") for term in terms if term):
        return False
    return all(term in python_encoding and term != "ISO_IR 6" for term in terms)


def is_ascii(element: DataElement) -> bool:
    """Tell whether an element's text, at any depth, is written alike in every character set."""
    return all(str(each.value).isascii() for each in _text_elements(Dataset({element.tag: element})))


def reconcile(result: Dataset, attributes: Attributes) -> tuple[Dataset, Attributes]:
    """Return a result and its patient's attributes in one character set. Neither argument is changed.

    That is the source's own set if the result's text fits it, and otherwise UTF-8. If the source cannot be
    decoded, its bytes stay as they are and the result's text is transliterated.
    """
    terms = attributes.get("SpecificCharacterSet", [])
    beyond_ascii = [element for element in _text_elements(result) if not str(element.value).isascii()]
    if not beyond_ascii:
        return (result if _pydicom_keeps_ascii(terms) else _encoded(result, str.encode)), attributes
    if _fits(beyond_ascii, terms):
        return _encoded(result, partial(encode_string, encodings=convert_encodings(terms))), attributes
    if converted := to_utf8(attributes):
        return result, converted
    return _encoded(result, lambda words: anyascii(words).encode()), attributes


def to_utf8(attributes: Attributes) -> Attributes | None:
    """Convert the attributes' text to UTF-8, or return None if it is not what its character set says."""
    try:
        converted = _item_to_utf8(attributes, attributes.get("SpecificCharacterSet", []))
    except UnicodeError:
        return None
    return converted | {"SpecificCharacterSet": [UTF_8]}


def _item_to_utf8(item: Attributes, terms: list[str]) -> Attributes:
    converted = dict(item)
    for keyword, value in item.items():
        if keyword.endswith("Sequence"):
            converted[keyword] = [_item_to_utf8(each, terms) for each in value]
        elif isinstance(value, bytes):
            converted[keyword] = _decoded(value, terms, is_name=keyword.endswith("Name")).encode()
    return converted


def _decoded(value: bytes, terms: list[str], is_name: bool) -> str:
    """Decode a value, and raise UnicodeError where pydicom would guess or replace characters."""
    if not terms or not is_defined(terms):
        return value.decode("ascii")
    decoded = decode_bytes(value, convert_encodings(terms), PN_DELIMS if is_name else TEXT_VR_DELIMS)
    if "\N{REPLACEMENT CHARACTER}" in decoded or "\x1b" in decoded:
        raise UnicodeError
    return decoded


def _text_elements(result: Dataset) -> list[DataElement]:
    """List the elements, at any depth, to which Specific Character Set applies.

    Those that a prototype has encoded are left out, since they are ASCII.
    """
    found = []
    for element in result.values():
        if not isinstance(element, DataElement):
            continue
        if element.VR == "SQ":
            for item in element.value:
                found += _text_elements(item)
        elif element.VR in CUSTOMIZABLE_CHARSET_VR and element.value:
            found.append(element)
    return found


def _encoded(result: Dataset, encode: Callable[[str], bytes]) -> Dataset:
    """Return a copy whose text is bytes, which pydicom writes as they are."""
    copy = deepcopy(result)
    # Items that are derived from one prototype share its elements, which must be encoded only once.
    distinct = {id(element): element for element in _text_elements(copy)}
    for element in distinct.values():
        words = str(element.value)
        element.value = words.encode() if words.isascii() else encode(words)
    return copy


def _pydicom_keeps_ascii(terms: list[str]) -> bool:
    """Tell whether pydicom writes ASCII unchanged. Under a lone ISO 2022 IR 87, it writes question marks."""
    return not terms or (is_defined(terms) and python_encoding[terms[0]] not in custom_encoders)


def _fits(elements: Collection[DataElement], terms: list[str]) -> bool:
    """Tell whether the elements' text can be written in a character set, and read back unchanged."""
    if not terms or not is_defined(terms):
        return False
    encodings = convert_encodings(terms)
    letters = {letter for element in elements for letter in str(element.value) if not letter.isascii()}
    # pydicom takes the default repertoire for Latin 1, though it is ASCII.
    if default_encoding in encodings and min(letters) <= "\xff":
        return False
    if not all(any(_has_letter(encoding, letter) for encoding in encodings) for letter in letters):
        return False
    try:
        return all(
            _decoded(encode_string(str(each.value), encodings), terms, each.VR == "PN") == str(each.value)
            for each in elements
        )
    except UnicodeError:
        return False


def _has_letter(encoding: str, letter: str) -> bool:
    try:
        if encoding in custom_encoders:  # Python's Japanese codecs write more than DICOM's sets have.
            custom_encoders[encoding](letter)
        else:
            letter.encode(encoding)
    except UnicodeError:
        return False
    return True
