"""This module is the node's service class user (SCU)."""

from collections.abc import Iterator, Sequence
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
from dicom_node.ledger.studies.outbox import Answer, Refusal, StorageWarning
from dicom_node.ledger.tables import Result
from dicom_node.network.clients.association import associated
from dicom_node.network.clients.base import (
    RETURN_KEYS,
    WHOLE_STUDY,
    CappedSearchError,
    Client,
    Level,
    NotTakenError,
    Part,
    RetrievalError,
    Store,
    UnavailableError,
)
from dicom_node.network.clients.statuses import read_failure
from dicom_node.network.clients.storage import GetStorageHandler
from dicom_node.network.ingest import Ingest
from dicom_node.periodic import report_progress
from dicom_node.results import transcoding
from dicom_node.results.encoder import FORMATS

VERIFICATION = uid.UID("1.2.840.10008.1.1")
# These belong to the Study Root Query/Retrieve Information Model.
FIND = uid.UID("1.2.840.10008.5.1.4.1.2.2.1")
MOVE = uid.UID("1.2.840.10008.5.1.4.1.2.2.2")
GET = uid.UID("1.2.840.10008.5.1.4.1.2.2.3")
UNCOMPRESSED: list[str] = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
COMPRESSED = {sop_class: syntax for _, sop_class, syntax in FORMATS.values() if syntax.is_compressed}
OTHER_CLASSES = [
    uid.EncapsulatedPDFStorage,
    uid.ComprehensiveSRStorage,
    uid.BasicTextSRStorage,
    uid.EnhancedSRStorage,
    uid.KeyObjectSelectionDocumentStorage,
    uid.SegmentationStorage,
]
"""A C-GET also takes these, and drops them, in case the PACS does not say which objects are images."""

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

    def find(self, **keys: str) -> Iterator[Dataset]:
        wanted = {"StudyInstanceUID": "", "AccessionNumber": "", "NumberOfStudyRelatedInstances": ""}
        query = dataset(SpecificCharacterSet="ISO_IR 100", QueryRetrieveLevel="STUDY", **(wanted | keys))
        return self._find(query)

    def search(self, study_uid: str, level: Level = "STUDY", series_uid: str = "") -> Iterator[Dataset]:
        keys = dict.fromkeys(RETURN_KEYS[level], "")
        if series_uid:
            keys["SeriesInstanceUID"] = series_uid
        return self._find(dataset(QueryRetrieveLevel=level, StudyInstanceUID=study_uid, **keys))

    def _find(self, query: Dataset) -> Iterator[Dataset]:
        with associated(self.settings, self.peer, [build_context(FIND, UNCOMPRESSED)]) as association:
            if not association.is_established:
                raise NotTakenError(f"it refuses C-FIND; allow {self.settings.ae_title} to query it")
            answers = list(association.send_c_find(query, FIND, priority=LOW_PRIORITY))
        matches = [match for _, match in answers if match]
        status = answers[-1][0].get("Status")
        if status == 0:
            return iter(matches)
        fault = f"its C-FIND {_outcome(status)}; allow {self.settings.ae_title} to query it"
        if status is None:
            raise UnavailableError(fault)
        # No status is set apart for a cap: PACS use "unable to process", "out of resources" and others.
        raise CappedSearchError(fault, matches)

    def retrieve(self, study_uid: str, ingest: Ingest, parts: Sequence[Part] = WHOLE_STUDY) -> None:
        if self.peer.retrieve == "get":
            storage = GetStorageHandler(ingest, Origin(self.peer.ae_title, str(self.peer), bulk=True))
            roles = [build_role(each, scp_role=True) for each in (*IMAGE_CLASSES, *OTHER_CLASSES)]
            connection = associated(self.settings, self.peer, _contexts_for_get(), storage.handlers, roles)
        else:
            connection = associated(self.settings, self.peer, [build_context(MOVE, UNCOMPRESSED)])
        with connection as association:
            if not {GET, MOVE} & {context.abstract_syntax for context in association.accepted_contexts}:
                other = "move" if self.peer.retrieve == "get" else "get"
                raise NotTakenError(f'it refuses C-{self.peer.retrieve.upper()}; try retrieve = "{other}"')
            association.dimse_timeout = RETRIEVAL_SECONDS
            association.network_timeout = RETRIEVAL_SECONDS
            faults = [self._retrieve_part(association, _identifier(study_uid, part)) for part in parts]
        if fault := next(filter(None, faults), None):
            raise RetrievalError(f"its C-{self.peer.retrieve.upper()} {fault}")

    def _retrieve_part(self, association: Association, query: Dataset) -> str | None:
        """Ask for one part of a study, and say what went wrong, if anything did."""
        if not association.is_established:
            return _outcome(None)
        if self.peer.retrieve == "get":
            answers = association.send_c_get(query, GET, priority=LOW_PRIORITY)
        else:
            answers = association.send_c_move(query, self.settings.ae_title, MOVE, priority=LOW_PRIORITY)
        last = Dataset()
        for answer, _ in answers:
            last = answer
            report_progress()
        status = last.get("Status")
        failed = last.get("NumberOfFailedSuboperations")
        if status == UNKNOWN_MOVE_DESTINATION:
            raise NotTakenError(f"it does not know where {self.settings.ae_title} is; add the node to it")
        if status == 0:
            return None
        return f"failed for {failed} objects" if failed else _outcome(status)

    def _store(self, association: Association, result: Result) -> Answer:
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
        if code_to_category(status) == "Warning":
            return StorageWarning(f"status 0x{status:04X}")
        return read_failure(status, result, path) if status else None


def _identifier(study_uid: str, part: Part) -> Dataset:
    query = dataset(QueryRetrieveLevel="STUDY", StudyInstanceUID=study_uid)
    if part.series_uid:
        query.QueryRetrieveLevel = "SERIES"
        query.SeriesInstanceUID = part.series_uid
    if part.sop_instance_uid:
        query.QueryRetrieveLevel = "IMAGE"
        query.SOPInstanceUID = part.sop_instance_uid
    return query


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
    return contexts + [build_context(each, [*UNCOMPRESSED, uid.RLELossless]) for each in OTHER_CLASSES]


def _outcome(status: int | None) -> str:
    return "broke off" if status is None else f"ended with status 0x{status:04X}"
