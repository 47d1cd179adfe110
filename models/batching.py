"""This module gathers pictures into batches, whichever studies and threads they come from."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import torch

type BatchWork[Item, Answer] = Callable[[Sequence[Item]], Sequence[Answer]]
"""Such a function gives one answer for each item, in order."""


class Request(NamedTuple):
    """A request is an item that waits for its batch, and the future that gets its answer."""

    item: Any
    answer: Future[Any]


class Batcher:
    """A batcher gives each free thread of a pool the items that are waiting, up to a batch of them.

    It never waits for a batch to fill. So a single picture starts at once, and batches grow with the load.
    """

    def __init__(self, pool: Executor, batch_size: int) -> None:
        self.pool = pool
        self.batch_size = batch_size
        self._waiting: dict[BatchWork[Any, Any], list[Request]] = {}
        self._lock = threading.Lock()

    def submit[Item, Answer](self, work: BatchWork[Item, Answer], item: Item) -> Future[Answer]:
        """Queue an item for the next batch of the same work."""
        request = Request(item, Future())
        with self._lock:
            self._waiting.setdefault(work, []).append(request)
        self.pool.submit(self._run_next, work)
        return request.answer

    def _run_next(self, work: BatchWork[Any, Any]) -> None:
        with self._lock:
            waiting = self._waiting.pop(work, [])
            batch = waiting[: self.batch_size]
            if others := waiting[len(batch) :]:
                self._waiting[work] = others
        if batch:  # An earlier turn may have taken this turn's item along.
            self._run(work, batch)

    def _run(self, work: BatchWork[Any, Any], batch: Sequence[Request]) -> None:
        """Answer a batch. One that fails is tried in halves, so that a picture fails only its own study."""
        half = len(batch) // 2
        try:
            answered = list(zip(batch, work([request.item for request in batch]), strict=True))
        except Exception as error:
            if not half:
                batch[0].answer.set_exception(error)
                return
            if isinstance(error, torch.OutOfMemoryError):
                self.batch_size = min(self.batch_size, half)
        else:
            for request, answer in answered:
                request.answer.set_result(answer)
            return
        # This follows the handler, because its traceback holds on to the failed batch's tensors.
        self._run(work, batch[:half])
        self._run(work, batch[half:])


def prefetch[Item, Answer](
    start: Callable[[Item], Future[Answer]], items: Iterable[Item], lead: int
) -> Iterator[Answer]:
    """Start work on items at most `lead` ahead, and yield the answers. A pool's `map` reads all at once."""
    running = deque[Future[Answer]]()
    for item in items:
        running.append(start(item))
        if len(running) > lead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
