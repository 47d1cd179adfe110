"""Batches gather the items of all callers, and one caller's fault stays its own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest
import torch

from models.batching import Batcher
from models.runtime import Runtime

CPU = torch.device("cpu")


@pytest.fixture
def busy():
    """A batcher whose only thread is busy until the event is set."""
    with ThreadPoolExecutor(1) as pool:
        free = threading.Event()
        pool.submit(free.wait)
        yield Batcher(pool, 4), free
        free.set()


def test_threads_keep_the_order_and_draw_only_a_few_batches_ahead():
    numbers = count()
    squares = Runtime(CPU, torch.float32, threads=3, batch_size=2).map(
        lambda batch: np.square(batch).tolist(), numbers
    )
    assert list(islice(squares, 100)) == [each**2 for each in range(100)]
    assert next(numbers) <= 100 + 2 * 3 * 2


def test_waiting_items_share_a_batch_only_with_those_of_the_same_work(busy):
    batcher, free = busy

    def uc(batch):
        return ["".join(batch)] * len(batch)

    def colposcopy(batch):
        return uc(batch)

    answers = [batcher.submit(uc if item.islower() else colposcopy, item) for item in "aAbcBde"]
    free.set()
    assert [each.result() for each in answers] == ["abcd", "AB", "abcd", "abcd", "AB", "abcd", "e"]


def test_an_item_that_fails_does_not_fail_the_others_of_its_batch(busy):
    batcher, free = busy

    def inverses(batch):
        return [1 / each for each in batch]

    first, faulty, *others = (batcher.submit(inverses, number) for number in (1, 0, 2, 4))
    free.set()
    assert [each.result() for each in (first, *others)] == [1, 0.5, 0.25]
    assert isinstance(faulty.exception(), ZeroDivisionError)
    assert batcher.batch_size == 4


def test_batches_shrink_when_memory_runs_out_and_stay_small(busy):
    batcher, free = busy

    def work(batch):
        if len(batch) > 2 or "too large" in batch:
            raise torch.OutOfMemoryError
        return batch

    answers = [batcher.submit(work, number) for number in range(40)]
    free.set()
    assert [each.result() for each in answers] == list(range(40))
    assert batcher.batch_size == 2
    with pytest.raises(torch.OutOfMemoryError):
        batcher.submit(work, "too large").result()
