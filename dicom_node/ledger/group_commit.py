"""This module lets writes that come at the same time share one transaction, and so one sync."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from dicom_node.ledger.database import Ledger

PendingWrite = tuple[Callable[[Session], Any], Future[Any]]


class DoubtfulCommitError(Exception):
    """The commit seemed to fail, and may yet have succeeded."""

    def __init__(self, fault: Exception) -> None:
        self.fault = fault


class GroupCommit:
    """A group commit runs all waiting writes in one transaction, on the thread of one of their callers."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.waiting: list[PendingWrite] = []
        self.is_committing = False
        self.changed = threading.Condition()

    def write[Value](self, work: Callable[[Session], Value]) -> Value:
        """Run `work` in a transaction, and return its result once that is committed.

        If other work fails in the same transaction, `work` is undone and runs again.
        """
        future = Future[Value]()
        if writes := self._await_turn(work, future):
            try:
                self._commit(writes)
            finally:
                with self.changed:
                    self.is_committing = False
                    self.changed.notify_all()
        return future.result()

    def _await_turn(self, work: Callable[[Session], Any], future: Future[Any]) -> list[PendingWrite]:
        """Return the writes that this thread must commit, or none if another has committed its work."""
        with self.changed:
            self.waiting.append((work, future))
            self.changed.wait_for(lambda: future.done() or not self.is_committing)
            if future.done():
                return []
            writes = self.waiting
            self.waiting = []
            self.is_committing = True
            return writes

    def _commit(self, writes: Sequence[PendingWrite]) -> None:
        results = []
        committing = False
        try:
            with self.ledger.write() as session:
                for work, _ in writes:
                    results.append(work(session))
                    session.flush()
                    session.expire_all()  # The next write may change the same rows without the ORM.
                committing = True
        except Exception as error:
            for work, future in writes:
                if committing:
                    future.set_exception(DoubtfulCommitError(error))
                elif len(writes) == 1 or isinstance(error, OperationalError):
                    future.set_exception(error)
                else:  # Each write is tried alone, so that only the faulty one fails.
                    self._commit([(work, future)])
        else:
            for (_, future), result in zip(writes, results, strict=True):
                future.set_result(result)
