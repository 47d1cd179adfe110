"""This module asks the PACS whether it has followed a merge of patients that the hospital has announced."""

import time
from collections.abc import Mapping
from contextlib import suppress

from dicom_node.imaging.headers import text
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import patients, reconciliation
from dicom_node.ledger.tables import Study
from dicom_node.network.clients.base import Client, UnavailableError
from dicom_node.periodic import report_progress
from dicom_node.settings.peers import Destination

LONGEST_WAIT_SECONDS = 3600


class MergeConfirmation:
    """This task releases each merged study once every PACS that has it lists it under the surviving ID."""

    def __init__(self, ledger: Ledger, clients: Mapping[Destination, Client]) -> None:
        self.ledger = ledger
        self.clients = {destination: client for destination, client in clients.items() if not destination.hl7}
        self.first_asked: dict[int, float] = {}
        self.due: dict[int, float] = {}
        """By its ID, a study waits a quarter of the time that it has waited so far, and an hour at most."""

    def __call__(self) -> None:
        destinations = list(self.clients)
        with self.ledger.read() as session:
            waiting = patients.awaiting_merge(session)
            moment = time.monotonic()
            self.first_asked = {study.id: self.first_asked.get(study.id, moment) for study in waiting}
            self.due = {study.id: self.due.get(study.id, moment) for study in waiting}
            asked = {
                study: reconciliation.destinations_to_ask(session, study, destinations) or destinations
                for study in waiting
                if self.due[study.id] <= moment
            }
        for study, holders in asked.items():
            self.due[study.id] = moment + min((moment - self.first_asked[study.id]) / 4, LONGEST_WAIT_SECONDS)
            with suppress(UnavailableError):  # A PACS that answers no queries leaves it to a person.
                self._ask(study, holders)
            report_progress()

    def _ask(self, study: Study, holders: list[Destination]) -> None:
        patient_ids: set[str] = set()
        for destination in holders:
            patient_ids |= {
                text(each, "PatientID") for each in self.clients[destination].search(study.study_uid)
            }
        with self.ledger.write() as session:
            if current := session.get(Study, study.id):
                patients.confirm_merge(session, current, patient_ids, "node")
