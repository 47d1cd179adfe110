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
    """The commit seemed to fail, for the reason that this is raised from. It may yet have succeeded."""


class Clerk:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.waiting, self.desk = ledger, deque[Entry](), ThreadPoolExecutor(1, "clerk")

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
            if committing:
                doubt = DoubtfulCommitError()
                doubt.__cause__, error = error, doubt
            for entry in entries:
                if committing or len(entries) == 1 or isinstance(error, OperationalError):
                    entry[1].set_exception(error)
                else:  # Only the one at fault shall fail.
                    self._commit([entry])
        else:
            for (_, answer), result in zip(entries, results, strict=True):
                answer.set_result(result)
