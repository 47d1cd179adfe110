"""This module parses a header with pydicom, within limits of size and nesting.

pydicom parses a sequence of defined length only when it is first used, and without limits. A header is
therefore checked whole when it is opened, so that no later use of it can exhaust the stack or the memory.
"""

import io
from collections.abc import Callable
from typing import Any

from pydicom import Dataset, FileMetaDataset
from pydicom.datadict import DicomDictionary
from pydicom.dataelem import RawDataElement
from pydicom.filereader import data_element_generator, read_dataset, read_sequence
from pydicom.tag import BaseTag
from pydicom.valuerep import VR

from dicom_node.imaging.headers import HeaderError

MAX_HEADER_BYTES = 16 * 10**6
MAX_DEPTH = 32
MAX_READS = 100_000
"""pydicom reads two or three times for each element and item, so this bounds their number."""
BYTES_PER_LEVEL = 16
"""A level of nesting takes at least a sequence's tag and length, and an item's."""
KNOWN_VRS = {None, *(vr.value for vr in VR)}
ITEM = b"\xfe\xff\x00\xe0"

StopCondition = Callable[[BaseTag, str | None, int], bool]


class ComplexityError(HeaderError):
    """The header has too many elements, or they are nested too deeply."""


class HeaderParser:
    """A header parser stands between pydicom and a file, and counts what pydicom reads."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self.reads = 0
        self.damaged_tags: list[BaseTag] = []
        self._use(file)

    def read(self, length: int) -> bytes:
        """Read for pydicom. Past the limit the file seems to end, which stops it at once."""
        self.reads += 1
        return self._read(length) if self.reads <= MAX_READS else b""

    def file_meta(self) -> FileMetaDataset:
        """Parse the File Meta Information.

        Some senders repeat its elements at the start of the data set, with stale values. The first value
        stands, since the receiver wrote that one from the negotiation.
        """
        source: Any = self
        elements: dict[BaseTag, Any] = {}
        for element in data_element_generator(source, False, True, _is_after_meta):
            elements.setdefault(element.tag, element)
        self._check_reads()
        return FileMetaDataset(elements)

    def data_set(self, is_implicit: bool, is_little_endian: bool, stop_when: StopCondition) -> Dataset:
        """Parse the data set up to where `stop_when` says, and check all that is nested in it."""
        source: Any = self
        try:
            header = read_dataset(source, is_implicit, is_little_endian, stop_when=stop_when)
        except Exception as error:
            self._check_failure(error)
            raise
        self._check_elements(header, 0)
        self._check_reads()
        return header

    def _use(self, file: io.BufferedIOBase) -> None:
        self._read = file.read
        self.seek = file.seek
        self.tell = file.tell

    def _check_elements(self, dataset: Dataset, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _too_deep()
        damaged = []
        for element in dataset.values():
            if element.VR not in KNOWN_VRS:
                damaged.append(element.tag)
            elif element.VR in ("SQ", "UN", None) and element.value:
                for item in self._items(element, depth):
                    self._check_elements(item, depth + 1)
        for tag in damaged:  # pydicom would raise on any use of it.
            del dataset[tag]
        self.damaged_tags += damaged

    def _items(self, element: Any, depth: int) -> list[Dataset]:
        """Return the items that need a check, if the element is a sequence."""
        if not isinstance(element, RawDataElement):
            return list(element.value) if element.VR == "SQ" else []
        value = element.value or b""
        is_listed = DicomDictionary.get(int(element.tag), [""])[0] == "SQ"
        if not (element.VR == "SQ" or is_listed or value.startswith(ITEM)):
            return []
        if len(value) < BYTES_PER_LEVEL * (MAX_DEPTH - depth):  # It is too short to be nested too deeply.
            self.reads += len(value) // 8
            return []
        source: Any = self
        self._use(io.BytesIO(value))
        is_little_endian = element.is_little_endian or element.VR == "UN"
        try:
            return list(read_sequence(source, element.VR != "SQ", is_little_endian, len(value), "latin_1"))
        except Exception as error:  # A sequence that is merely malformed is read as absent when it is used.
            self._check_failure(error)
            return []

    def _check_failure(self, error: Exception) -> None:
        """Raise if a limit is what made pydicom fail. It wraps some errors in an OSError."""
        self._check_reads()
        if isinstance(error, RecursionError) or isinstance(error.__context__, RecursionError):
            raise _too_deep() from None

    def _check_reads(self) -> None:
        if self.reads > MAX_READS:
            raise ComplexityError("header has too many elements and items")


def _too_deep() -> ComplexityError:
    return ComplexityError(f"header has sequences nested more than {MAX_DEPTH} deep")


def _is_after_meta(tag: int, _: str | None, length: int) -> bool:
    return tag >> 16 != 2 or length > MAX_HEADER_BYTES
