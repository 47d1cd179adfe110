"""The storage SCP. It answers Success only once an image's file and row are on disk."""

import hashlib
import logging
import socket
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Any, cast
from weakref import WeakKeyDictionary

from pydicom import Dataset, dcmread
from pynetdicom import _config, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from sqlalchemy.exc import SQLAlchemyError

from dicom_node.imaging.header import Header, HeaderError, reason_to_ignore, text
from dicom_node.imaging.routing import route
from dicom_node.ledger import audit, intake
from dicom_node.ledger.database import Ledger, cause
from dicom_node.ledger.spool import Spool
from dicom_node.network import dimse
from dicom_node.settings import Settings

MAX_ASSOCIATIONS = 100

# Result, source and reason of an A-ASSOCIATE-RJ: PS3.8 table 9-21.
CALLING_AE_UNKNOWN = (1, 1, 3)
CALLED_AE_UNKNOWN = (1, 1, 7)
TEMPORARY_CONGESTION = (2, 3, 1)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    name: str
    called_ae_title: str
    audit_id: int


class Receiver:
    def __init__(self, settings: Settings, ledger: Ledger, spool: Spool) -> None:
        self.settings, self.ledger, self.spool = settings, ledger, spool
        self.callers: WeakKeyDictionary[Association, Caller] = WeakKeyDictionary()
        # A forwarded study may hold objects of any class, and refusing one can fail the whole transfer.
        _config.UNRESTRICTED_STORAGE_SERVICE = True
        self.entity = dimse.application_entity(settings.ae_title)
        self.entity.maximum_associations = MAX_ASSOCIATIONS
        self.entity.add_supported_context(Verification)

    def start(self) -> None:
        handlers: list[Any] = [
            dimse.NO_DELAY,
            (evt.EVT_REQUESTED, self._on_request),
            (evt.EVT_C_STORE, self._on_store),
            (evt.EVT_ABORTED, self._on_trouble, ["association.aborted"]),
            (evt.EVT_REJECTED, self._on_trouble, ["association.refused"]),
        ]
        server = self.entity.start_server(
            (self.settings.host, self.settings.port), False, evt_handlers=handlers
        )
        if server and server.socket:
            server.socket.listen(MAX_ASSOCIATIONS)  # The default queue of five makes a burst of callers wait.

    def stop(self) -> None:
        self.entity.shutdown()

    def _on_request(self, event: Event) -> None:
        association = event.assoc
        rejection: tuple[int, int, int] | None = TEMPORARY_CONGESTION
        try:
            rejection = self._vet(association)
        except SQLAlchemyError as error:
            log.error("Refused an association, since the database fails: %s", cause(error))
        finally:  # pynetdicom swallows a handler's errors and would then accept the caller.
            if rejection:
                association.acse.send_reject(*rejection)
                association.kill()

    def _vet(self, association: Association) -> tuple[int, int, int] | None:
        request, address = cast(A_ASSOCIATE, association.requestor.primitive), association.requestor.address
        calling, called = request.calling_ae_title, request.called_ae_title
        name = f"{calling}@{address}"
        peers = (*self.settings.senders, *self.settings.destinations)
        own_titles = [self.settings.ae_title, *self.settings.pipeline_ae_titles]
        if not any(peer.ae_title == calling and address in _addresses(peer.host) for peer in peers):
            rejection, reason = (
                CALLING_AE_UNKNOWN,
                "it is not a configured peer. Add it to senders in the settings",
            )
        elif called not in own_titles:
            rejection, reason = (
                CALLED_AE_UNKNOWN,
                f"it called {called}. It must call {' or '.join(own_titles)}",
            )
        else:
            audit_id = self._record("association.accepted", actor=name, called=called)
            self.callers[association] = Caller(name, called, audit_id)
            return None
        log.warning("Refused %s: %s.", name, reason)
        self._record("association.refused", actor=name, called=called, reason=reason)
        return rejection

    def _on_trouble(self, event: Event, action: str) -> None:
        if caller := self.callers.get(event.assoc):
            self._record(action, actor=caller.name, association=caller.audit_id)

    def _on_store(self, event: Event) -> int | Dataset:
        caller = self.callers[event.assoc]
        origin: dict[str, Any] = {"actor": caller.name, "association": caller.audit_id}
        study_uid = None
        try:
            content = event.encoded_dataset()
            dataset = dcmread(BytesIO(content))
            study_uid = text(dataset, "StudyInstanceUID")[:64] or None
            if reason := reason_to_ignore(dataset):
                instance = text(dataset, "SOPInstanceUID")
                self._record("object.ignored", study_uid, **origin, sop_instance_uid=instance, reason=reason)
            else:
                self._store(dataset, content, caller, origin)
            return dimse.SUCCESS
        except HeaderError as error:
            code, reason = dimse.CANNOT_UNDERSTAND, str(error)
        except (SQLAlchemyError, OSError) as error:
            code, reason = dimse.OUT_OF_RESOURCES, f"cannot store it: {cause(error)}"
        except Exception as error:  # pydicom has no one error for a malformed data set.
            code, reason = dimse.CANNOT_UNDERSTAND, f"the data set is malformed ({cause(error)})"
        log.error(
            "Refused an image from %s: %s. The sender keeps it, and may send it again.", caller.name, reason
        )
        with suppress(SQLAlchemyError):  # A full disk has no room for this row either.
            self._record("image.refused", study_uid, **origin, reason=reason)
        status = Dataset()
        status.Status, status.ErrorComment = code, reason[:64]
        return status

    def _store(self, dataset: Dataset, content: bytes, caller: Caller, origin: dict[str, Any]) -> None:
        header = Header.of(dataset, hashlib.sha256(dataset.get("PixelData") or b"").hexdigest())
        called = self.settings.pipeline_ae_titles.get(caller.called_ae_title)
        image_route = route(dataset, self.settings.rules, called)
        file = self.spool.store("images/", content)
        with self.ledger.write() as session:
            intake.admit(session, self.spool, header, image_route, file, self.settings.quiet_period, **origin)

    def _record(self, action: str, study_uid: str | None = None, **detail: Any) -> int:
        with self.ledger.write() as session:
            return audit.record(session, action, study_uid, **detail)


def _addresses(host: str) -> set[str]:
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except socket.gaierror:
        log.warning("Cannot look up the peer %s. Check its name in the settings.", host)
        return set()
    return found | {f"::ffff:{address}" for address in found}
