"""This module lets writes that come at the same time share one transaction, and so one sync."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from dicom_node.ledger.database import Ledger

Value = TypeVar("Value")
PendingWrite = tuple[Callable[[Session], Any], Future[Any]]


class DoubtfulCommitError(Exception):
    """The commit seemed to fail, and may yet have succeeded."""

    def __init__(self, fault: Exception) -> None:
        self.fault = fault


class GroupCommit:
    """A group commit runs all waiting writes in one transaction, on a thread of its own."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.waiting = deque[PendingWrite]()
        self.executor = ThreadPoolExecutor(1, "group_commit")

    def write(self, work: Callable[[Session], Value]) -> Value:
        """Run `work` in a transaction, and return its result once that is committed.

        If other work fails in the same transaction, `work` is undone and runs again.
        """
        future = Future[Value]()
        self.waiting.append((work, future))
        self.executor.submit(self._commit_waiting)
        return future.result()

    def _commit_waiting(self) -> None:
        if writes := [self.waiting.popleft() for _ in range(len(self.waiting))]:
            self._commit(writes)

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
