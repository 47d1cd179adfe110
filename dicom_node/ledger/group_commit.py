"""Lets writes that come at the same time share one transaction, and so one sync."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from dicom_node.ledger.database import Ledger

Answer = TypeVar("Answer")
Entry = tuple[Callable[[Session], Any], Future[Any]]


class DoubtfulCommitError(Exception):
    """The commit seemed to fail, and may yet have succeeded."""

    def __init__(self, fault: Exception) -> None:
        self.fault = fault


class GroupCommit:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.waiting, self.desk = ledger, deque[Entry](), ThreadPoolExecutor(1, "group_commit")

    def write(self, work: Callable[[Session], Answer]) -> Answer:
        """Returns once it is committed. If other work fails beside it, `work` is undone and runs again."""
        answer = Future[Answer]()
        self.waiting.append((work, answer))
        self.desk.submit(self._attend)
        return answer.result()

    def _attend(self) -> None:
        if entries := [self.waiting.popleft() for _ in range(len(self.waiting))]:
            self._commit(entries)

    def _commit(self, entries: Sequence[Entry]) -> None:
        results, committing = [], False
        try:
            with self.ledger.write() as session:
                for work, _ in entries:
                    results.append(work(session))
                    session.flush()
                    session.expire_all()  # The next may change the same rows, and not through the ORM.
                committing = True
        except Exception as error:
            for work, answer in entries:
                if committing:
                    answer.set_exception(DoubtfulCommitError(error))
                elif len(entries) == 1 or isinstance(error, OperationalError):
                    answer.set_exception(error)
                else:  # Only the one at fault shall fail.
                    self._commit([(work, answer)])
        else:
            for (_, answer), result in zip(entries, results, strict=True):
                answer.set_result(result)
