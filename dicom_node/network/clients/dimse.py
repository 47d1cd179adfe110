"""This module is the node's service class user (SCU)."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from pydicom import Dataset, uid
from pydicom.filereader import read_file_meta_info
from pynetdicom import build_context, build_role
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext
from pynetdicom.status import code_to_category

from dicom_node.imaging.headers import IMAGE_CLASSES, dataset
from dicom_node.imaging.image_file import TRANSFER_SYNTAXES
from dicom_node.ledger.studies.intake import Origin
from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.ledger.tables import Result
from dicom_node.network.clients.association import associated
from dicom_node.network.clients.base import (
    RETURN_KEYS,
    Client,
    Level,
    NotTakenError,
    RetrievalError,
    Store,
    UnavailableError,
)
from dicom_node.network.clients.storage import GetStorageHandler
from dicom_node.network.ingest import OUT_OF_RESOURCES, Ingest
from dicom_node.results import transcoding
from dicom_node.results.encoder import FORMATS

VERIFICATION = uid.UID("1.2.840.10008.1.1")
# These belong to the Study Root Query/Retrieve Information Model.
FIND = uid.UID("1.2.840.10008.5.1.4.1.2.2.1")
MOVE = uid.UID("1.2.840.10008.5.1.4.1.2.2.2")
GET = uid.UID("1.2.840.10008.5.1.4.1.2.2.3")
UNCOMPRESSED: list[str] = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
COMPRESSED = {sop_class: syntax for _, sop_class, syntax in FORMATS.values() if syntax.is_compressed}

LOW_PRIORITY = 2
UNKNOWN_MOVE_DESTINATION = 0xA801
RETRIEVAL_SECONDS = 600


class DimseClient(Client):
    """A DIMSE client reaches its peer by C-ECHO, C-STORE, C-FIND, and C-GET or C-MOVE."""

    def echo(self) -> None:
        with associated(self.settings, self.peer, [build_context(VERIFICATION)]) as association:
            if association.is_established and association.send_c_echo().get("Status") is None:
                raise UnavailableError("it did not answer a C-ECHO; check its log")

    @contextmanager
    def storing(self, results: Sequence[Result]) -> Iterator[Store]:
        classes = {uid.UID(result.sop_class_uid) for result in results}
        # Each syntax has its own context, or a PACS that prefers implicit VR would force a conversion.
        contexts = [build_context(each, syntax) for each in classes for syntax in UNCOMPRESSED]
        contexts += [build_context(each, COMPRESSED[each]) for each in classes & COMPRESSED.keys()]
        with associated(self.settings, self.peer, contexts) as association:
            yield partial(self._store, association)

    def find(self, accession_number: str = "", dates: str = "", modality: str = "") -> Iterator[Dataset]:
        query = dataset(
            SpecificCharacterSet="ISO_IR 100",
            QueryRetrieveLevel="STUDY",
            StudyInstanceUID="",
            AccessionNumber=accession_number,
            StudyDate=dates,
            ModalitiesInStudy=modality,
        )
        return self._find(query)

    def search(self, study_uid: str, level: Level = "STUDY", series_uid: str = "") -> Iterator[Dataset]:
        keys = dict.fromkeys(RETURN_KEYS[level], "")
        if series_uid:
            keys["SeriesInstanceUID"] = series_uid
        return self._find(dataset(QueryRetrieveLevel=level, StudyInstanceUID=study_uid, **keys))

    def _find(self, query: Dataset) -> Iterator[Dataset]:
        with associated(self.settings, self.peer, [build_context(FIND, UNCOMPRESSED)]) as association:
            if not association.is_established:
                raise UnavailableError(f"it refuses C-FIND; allow {self.settings.ae_title} to query it")
            answers = list(association.send_c_find(query, FIND, priority=LOW_PRIORITY))
        if (status := answers[-1][0].get("Status")) != 0:
            raise UnavailableError(
                f"its C-FIND {_outcome(status)}; allow {self.settings.ae_title} to query it"
            )
        return (study for _, study in answers if study)

    def retrieve(self, study_uid: str, ingest: Ingest) -> None:
        query = dataset(QueryRetrieveLevel="STUDY", StudyInstanceUID=study_uid)
        if self.peer.retrieve == "get":
            storage = GetStorageHandler(ingest, Origin(self.peer.ae_title, str(self.peer), bulk=True))
            roles = [build_role(each, scp_role=True) for each in IMAGE_CLASSES]
            connection = associated(self.settings, self.peer, _contexts_for_get(), storage.handlers, roles)
        else:
            connection = associated(self.settings, self.peer, [build_context(MOVE, UNCOMPRESSED)])
        with connection as association:
            if not {GET, MOVE} & {context.abstract_syntax for context in association.accepted_contexts}:
                other = "move" if self.peer.retrieve == "get" else "get"
                raise UnavailableError(f'it refuses C-{self.peer.retrieve.upper()}; try retrieve = "{other}"')
            association.dimse_timeout = RETRIEVAL_SECONDS
            association.network_timeout = RETRIEVAL_SECONDS
            if self.peer.retrieve == "get":
                answers = association.send_c_get(query, GET, priority=LOW_PRIORITY)
            else:
                answers = association.send_c_move(query, self.settings.ae_title, MOVE, priority=LOW_PRIORITY)
            self._check_retrieval(answers)

    def _check_retrieval(self, answers: Iterable[tuple[Dataset, Dataset | None]]) -> None:
        *_, (last, _) = answers
        status = last.get("Status")
        failed = last.get("NumberOfFailedSuboperations")
        if status == UNKNOWN_MOVE_DESTINATION:
            raise UnavailableError(f"it does not know where {self.settings.ae_title} is; add the node to it")
        if status != 0:
            outcome = f"failed for {failed} objects" if failed else _outcome(status)
            raise RetrievalError(f"its C-{self.peer.retrieve.upper()} {outcome}")

    def _store(self, association: Association, result: Result) -> Refusal | None:
        accepted = {
            context.transfer_syntax[0]
            for context in association.accepted_contexts
            if context.abstract_syntax == result.sop_class_uid
        }
        if not accepted:
            return Refusal(f"it does not accept {uid.UID(result.sop_class_uid).name}", final=True)
        if not association.is_established:
            raise NotTakenError("it broke off the association; check its log")
        path = self.settings.spool / result.path
        syntax = read_file_meta_info(path).TransferSyntaxUID
        converted = None if syntax in accepted else transcoding.uncompressed(path)
        try:
            status = association.send_c_store(converted or path).get("Status")
        except RuntimeError as error:  # pynetdicom raises this if the association has just ended.
            raise NotTakenError("it broke off the association; check its log") from error
        if status is None:
            raise UnavailableError("it did not answer a C-STORE; check its log")
        if status & 0xFF00 == OUT_OF_RESOURCES:
            raise NotTakenError("it is out of resources; check its free space")
        if code_to_category(status) in ("Success", "Warning"):
            return None
        return Refusal(f"status 0x{status:04X}")


def _contexts_for_get() -> list[PresentationContext]:
    """Propose a context for each likely syntax, so that the PACS need not transcode. Only 128 fit."""
    contexts = [build_context(GET, UNCOMPRESSED)]
    for sop_class in sorted(IMAGE_CLASSES):
        is_video = sop_class.name.startswith("Video")
        for syntax in TRANSFER_SYNTAXES:
            is_likely = (syntax in uid.MPEGTransferSyntaxes) == is_video or syntax == uid.JPEGBaseline8Bit
            if is_likely and syntax not in uid.UncompressedTransferSyntaxes:
                contexts.append(build_context(sop_class, syntax))
        contexts.append(build_context(sop_class, UNCOMPRESSED))
    return contexts


def _outcome(status: int | None) -> str:
    return "broke off" if status is None else f"ended with status 0x{status:04X}"
