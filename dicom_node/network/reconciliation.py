"""This module asks the destinations what they have of a study, after the node was restored from a backup."""

from collections.abc import Mapping

from dicom_node.imaging.headers import text
from dicom_node.ledger import node_status
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import reconciliation
from dicom_node.ledger.studies.reconciliation import StoredResult, StoredStudy
from dicom_node.ledger.tables import Hold, Study
from dicom_node.network.clients.base import Client, UnavailableError
from dicom_node.periodic import PeerError, report_progress
from dicom_node.results.encoder import FORMATS, version_in
from dicom_node.settings.peers import Destination

Clients = Mapping[Destination, Client]
KINDS = {modality: (kind, sop_class) for kind, (modality, sop_class, _) in FORMATS.items()}
RESUME = "To send without that check, run `scopenode backup resume`."


def reconcile(ledger: Ledger, clients: Clients, study_id: int) -> Hold | None:
    """Reconcile one study, and return why it is held, if it now is."""
    with ledger.read() as session:
        if not (study := session.get(Study, study_id)):
            return None
        asked = reconciliation.destinations_to_ask(session, study, list(clients))
    stored = {}
    for destination in asked:
        try:
            stored[destination] = stored_study(clients[destination], study.study_uid)
        except UnavailableError as error:
            raise PeerError(f"Cannot ask {destination} what it has: {error}. {RESUME}") from error
    with ledger.write() as session:
        study = session.get(Study, study_id)
        return reconciliation.reconcile(session, study, stored) if study and not study.reconciled else None


def reconcile_waiting(ledger: Ledger, clients: Clients) -> None:
    """Reconcile each study that has something to send, once a person has started that."""
    with ledger.read() as session:
        restore = node_status.read(session).restore
        waiting = [study.id for study in reconciliation.waiting(session)] if restore == "reconciling" else []
    if restore == "waiting":
        raise PeerError(
            f"The node was restored, and sends nothing until you run `scopenode backup reconcile`. {RESUME}"
        )
    for study_id in waiting:
        reconcile(ledger, clients, study_id)
        report_progress()


def stored_study(client: Client, study_uid: str) -> StoredStudy:
    """Query a destination for a study's Patient IDs, and for the results of ours that it holds."""
    patient_ids = {text(study, "PatientID") for study in client.search(study_uid)}
    results = []
    for series in client.search(study_uid, "SERIES") if patient_ids else ():
        series_uid = text(series, "SeriesInstanceUID")
        version = version_in(text(series, "SeriesDescription"))
        if version and series_uid.startswith("2.25.") and text(series, "Modality") in KINDS:
            kind, sop_class = KINDS[text(series, "Modality")]
            results += [
                StoredResult(kind, version, series_uid, sop_class, text(instance, "SOPInstanceUID"))
                for instance in client.search(study_uid, "IMAGE", series_uid)
            ]
    return StoredStudy(patient_ids, results)
