"""Chooses a character set that holds both a source's patient and the words that a person typed."""

from contextlib import suppress
from typing import Any

from anyascii import anyascii
from pydicom.charset import convert_encodings, decode_bytes, python_encoding
from pydicom.valuerep import PN_DELIMS, TEXT_VR_DELIMS

UTF_8 = "ISO_IR 192"
KATAKANA = "ISO_IR 13"
"""Python's codec for it also writes kanji, which the set does not have."""


def is_defined(terms: list[str]) -> bool:
    """Check Specific Character Set by PS3.3 C.12.1.1.2: only sets with code extensions combine."""
    if len(terms) > 1 and not all(term.startswith("ISO 2022") for term in terms if term):
        return False
    return all(term in python_encoding and term != "ISO_IR 6" for term in terms)


def fit(attributes: dict[str, Any], words: str) -> tuple[dict[str, Any], bytes]:
    """Return the attributes and the words in one character set.

    That is the source's own if it has the words' letters, and otherwise UTF-8. If the source cannot be
    decoded, its bytes stay as they are and the words are transliterated.
    """
    if words.isascii():
        return attributes, words.encode()
    match attributes.get("SpecificCharacterSet"):
        case [term] if is_defined([term]) and term != KATAKANA and not term.startswith("ISO 2022"):
            with suppress(UnicodeEncodeError):
                return attributes, words.encode(python_encoding[term])
    if converted := to_utf8(attributes):
        return converted, words.encode()
    return attributes, anyascii(words).encode()


def to_utf8(attributes: dict[str, Any]) -> dict[str, Any] | None:
    """Convert the attributes' text, or return None if it is not what its character set says."""
    terms = attributes.get("SpecificCharacterSet", [])

    def converted(keyword: str, value: Any) -> Any:
        if isinstance(value, list) and keyword.endswith("Sequence"):
            return [{name: converted(name, each) for name, each in item.items()} for item in value]
        if not isinstance(value, bytes):
            return value
        if not terms or not is_defined(terms):
            return value.decode("ascii").encode()
        delimiters = PN_DELIMS if keyword.endswith("Name") else TEXT_VR_DELIMS
        decoded = decode_bytes(value, convert_encodings(terms), delimiters)
        if "\N{REPLACEMENT CHARACTER}" in decoded or "\x1b" in decoded:
            raise UnicodeError
        return decoded.encode()

    try:
        values = {keyword: converted(keyword, value) for keyword, value in attributes.items()}
    except UnicodeError:
        return None
    return values | {"SpecificCharacterSet": [UTF_8]}
