"""This module empties the outbox of one destination."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field

from sqlalchemy.orm import Session

from dicom_node.errors import is_outage, log_bug
from dicom_node.ledger import audit
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import outbox, repair
from dicom_node.ledger.studies.outbox import Answer, Refusal
from dicom_node.ledger.tables import Delivery, Result
from dicom_node.network import commitment
from dicom_node.network.clients.base import Client, NotTakenError, Store, UnavailableError
from dicom_node.periodic import PeerError, report_progress
from dicom_node.settings.peers import Destination

STALL_SECONDS = 5
"""After this long without an answer to a result, other studies go on over a new connection."""
MAX_STALLED = 3
"""While so many connections wait for an answer, no further one is opened."""
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class DeliveryTask:
    """A delivery task sends what is due to one destination, and asks it to commit to what it has stored."""

    client: Client
    ledger: Ledger
    spool: Spool
    checkpoints: Checkpoints
    stopping: threading.Event
    stalled: dict[int, threading.Thread] = field(default_factory=dict)
    """Each thread waits for a late answer, under its study's ID. Nothing else of that study is sent."""

    @property
    def destination(self) -> Destination:
        return self.client.peer

    def __call__(self) -> None:
        with self.ledger.read() as session:
            if not outbox.any_due(session, self.destination):
                return
        with self.ledger.exclusive(f"courier {self.destination.ae_title}") as locked:
            try:
                while locked and not self.stopping.is_set():
                    self._forget_answered()
                    has_delivered = len(self.stalled) < MAX_STALLED and self._deliver()
                    has_asked = self._seek_commitment()
                    if not (has_delivered or has_asked):
                        if not self.stalled:
                            break
                        self.stopping.wait(POLL_SECONDS)
                    report_progress()
            except UnavailableError as error:
                with self.ledger.write() as session:
                    outbox.postpone(session, self.destination, str(error))
                raise PeerError(f"{self.destination} is unavailable: {error}.") from error
            finally:  # The lock must last, or another process could send a retraction ahead of its result.
                while self.stalled and not self.stopping.wait(POLL_SECONDS):
                    self._forget_answered()

    def _forget_answered(self) -> None:
        for study_id, thread in list(self.stalled.items()):
            if not thread.is_alive():
                del self.stalled[study_id]

    def _deliver(self) -> bool:
        """Send one batch, and tell whether anything was due."""
        with self.ledger.read() as session:
            if not (due := outbox.due(session, self.destination, except_studies=list(self.stalled))):
                return False
            unwanted = self._unwanted(session, [delivery.result_id for delivery in due])
        if unwanted:
            with self.ledger.write() as session:
                # Ask again, since the study may have been corrected and dispatched anew meanwhile.
                outbox.drop(session, self.destination, self._unwanted(session, unwanted))
        if wanted := [delivery for delivery in due if delivery.result_id not in unwanted]:
            self._send(wanted)
        return True

    def _unwanted(self, session: Session, result_ids: Sequence[int]) -> list[int]:
        return outbox.unwanted(session, self.destination, self.client.settings.destinations, result_ids)

    def _send(self, deliveries: Sequence[Delivery]) -> None:
        stored: dict[int, Answer] = {}
        try:
            with ExitStack() as connection:
                store = connection.enter_context(self.client.storing([each.result for each in deliveries]))
                with self.ledger.write() as session:
                    audit.record(session, "association.opened", destination=str(self.destination))
                self.checkpoints.write(self.ledger)
                for delivery in deliveries:
                    # What follows a result that cannot go is decided anew, so that no SR overtakes it.
                    if self.stopping.is_set() or not self._release(delivery.result):
                        break
                    answer = _start_storing(store, delivery.result)
                    if not wait([answer], STALL_SECONDS).done:
                        self._leave_waiting(connection.pop_all(), delivery, answer)
                        break
                    stored |= self._take_answer(delivery, answer)
                    if answer.exception():  # The connection is of no further use.
                        break
                    report_progress()
        finally:  # If this is lost, the results go again under the same UIDs.
            if stored:
                with self.ledger.write() as session:
                    outbox.settle(session, self.destination, stored)

    def _release(self, result: Result) -> bool:
        """Check a result's file and its patient at the last moment."""
        needed = filter(None, [result, outbox.enclosure(self.destination, result)])
        lost = next((each for each in needed if not self.spool.is_intact(each.path, each.sha256)), None)
        with self.ledger.write() as session:
            if not lost:
                return outbox.release(session, self.destination, result.id)
            repair.rebuild_result(session, self.spool, lost.id, lost.path, result.id)
            return False

    def _leave_waiting(self, connection: ExitStack, delivery: Delivery, answer: Future[Answer]) -> None:
        """Hand a connection to a thread that waits for its answer, records that, and closes it."""

        def finish() -> None:
            try:
                with connection:
                    stored = self._take_answer(delivery, answer)
                    with self.ledger.write() as session:
                        outbox.settle(session, self.destination, stored)
            except Exception as error:  # The result is still pending, so the task meets any lasting fault.
                if not isinstance(error, UnavailableError) and not is_outage(error):
                    log_bug(f"Delivery to {self.destination.ae_title}", error)

        thread = threading.Thread(target=finish, daemon=True)
        self.stalled[delivery.result.report.study_id] = thread
        thread.start()

    def _take_answer(self, delivery: Delivery, pending: Future[Answer]) -> dict[int, Answer]:
        """Return the answer under its result's ID if that was stored.

        Any other outcome is recorded at once, since a retraction depends on it.
        """
        result_id = delivery.result_id
        try:
            answer = pending.result()
        except NotTakenError:
            with self.ledger.write() as session:
                outbox.send_last(session, self.destination, result_id)
                if not delivery.sent:
                    outbox.note_not_taken(session, self.destination, result_id)
            raise
        except UnavailableError as error:
            with self.ledger.write() as session:
                outbox.note_no_answer(session, self.destination, result_id, str(error))
            return {}
        if not isinstance(answer, Refusal):
            return {result_id: answer}
        with self.ledger.write() as session:
            outbox.settle(session, self.destination, {result_id: answer})
            if not delivery.sent:
                outbox.note_not_taken(session, self.destination, result_id)
        return {}

    def _seek_commitment(self) -> bool:
        """Ask for commitment to the results that are stored, and tell whether there were any."""
        with self.ledger.read() as session:
            stored = [delivery.result_id for delivery in outbox.due(session, self.destination, "stored")]
        if stored and self.destination.commitment:
            commitment.request(self.client.settings, self.ledger, self.destination, stored)
        elif stored:  # The setting was switched off meanwhile.
            with self.ledger.write() as session:
                outbox.settle(session, self.destination, dict.fromkeys(stored))
        return bool(stored)


def _start_storing(store: Store, result: Result) -> Future[Answer]:
    """Send a result in a thread. One of an executor would keep the node from stopping while it stalls."""
    answer = Future[Answer]()

    def send() -> None:
        try:
            answer.set_result(store(result))
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=send, daemon=True).start()
    return answer
