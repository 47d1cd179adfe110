"""This module defines what the node needs of a peer, whether it speaks DIMSE, DICOMweb or HL7."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydicom import Dataset

from dicom_node.ledger.studies.outbox import Answer
from dicom_node.ledger.tables import Result
from dicom_node.network.ingest import Ingest
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination

Level = Literal["STUDY", "SERIES", "IMAGE"]
RETURN_KEYS: dict[Level, list[str]] = {
    "STUDY": ["PatientID"],
    "SERIES": ["SeriesInstanceUID", "SeriesDescription", "Modality"],
    "IMAGE": ["SOPInstanceUID", "SOPClassUID"],
}
Store = Callable[[Result], Answer]


class Part(NamedTuple):
    """A part of a study is one instance, one series or, with neither UID, all of it."""

    series_uid: str = ""
    sop_instance_uid: str = ""


WHOLE_STUDY = (Part(),)


class UnavailableError(Exception):
    """The peer is of no use for now. The message goes on from its name, with the cause and the remedy."""


class NotTakenError(UnavailableError):
    """The peer is of no use for now, and has certainly not acted on the request or stored its result."""


class CappedSearchError(UnavailableError):
    """The peer has ended a search early, perhaps since too much matches."""

    def __init__(self, message: str, matches: Sequence[Dataset]) -> None:
        super().__init__(message)
        self.matches = matches


class RetrievalError(Exception):
    """One study did not arrive whole. The message gives the cause."""


@dataclass(frozen=True)
class Client(ABC):
    """A client stores results in one destination, and queries and retrieves its studies."""

    settings: Settings
    peer: Destination

    @abstractmethod
    def echo(self) -> None:
        """Raise UnavailableError unless the peer answers."""

    @abstractmethod
    def storing(self, results: Sequence[Result]) -> AbstractContextManager[Store]:
        """Connect to the peer, and provide a function that sends any of these results."""

    @abstractmethod
    def find(self, **keys: str) -> Iterator[Dataset]:
        """List the studies that match these attributes, with their UID, accession number and size."""

    @abstractmethod
    def search(self, study_uid: str, level: Level = "STUDY", series_uid: str = "") -> Iterator[Dataset]:
        """List a study, its series, or the instances of one series, with that level's `RETURN_KEYS`."""

    @abstractmethod
    def retrieve(self, study_uid: str, ingest: Ingest, parts: Sequence[Part] = WHOLE_STUDY) -> None:
        """Fetch parts of a study into the node, or raise RetrievalError."""
