"""This module defines what the node needs of a peer, whether it speaks DIMSE or DICOMweb."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from pydicom import Dataset

from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.ledger.tables import Result
from dicom_node.network.ingest import Ingest
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination

Level = Literal["STUDY", "SERIES", "IMAGE"]
RETURN_KEYS: dict[Level, list[str]] = {
    "STUDY": ["PatientID"],
    "SERIES": ["SeriesInstanceUID", "SeriesDescription", "Modality"],
    "IMAGE": ["SOPInstanceUID"],
}
Store = Callable[[Result], Refusal | None]


class UnavailableError(Exception):
    """The peer is of no use for now. The message goes on from its name, with the cause and the remedy."""


class NotTakenError(UnavailableError):
    """The peer is of no use for now, and has certainly not stored the result that it was sent."""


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
    def find(self, accession_number: str = "", dates: str = "", modality: str = "") -> Iterator[Dataset]:
        """List the studies that match, with their UID and accession number."""

    @abstractmethod
    def search(self, study_uid: str, level: Level = "STUDY", series_uid: str = "") -> Iterator[Dataset]:
        """List a study, its series, or the instances of one series, with that level's `RETURN_KEYS`."""

    @abstractmethod
    def retrieve(self, study_uid: str, ingest: Ingest) -> None:
        """Fetch a study's images into the node, or raise RetrievalError."""
