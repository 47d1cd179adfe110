"""How this machine runs networks: on what, in which precision, and how many pictures at once."""

import ctypes
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from models.kernels import hl

Item = TypeVar("Item")
Answer = TypeVar("Answer")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

MAX_LANES = 4
"""Each takes memory of its own: half a gigabyte with the largest networks."""
GPU_BATCH_SIZE = 8


def fastest_precision() -> torch.dtype:
    """Of the products. A CPU without instructions for bf16 emulates it, several times slower than fp32."""
    if DEVICE.type == "cuda":
        return torch.float16
    if torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.int16 if hl and torch.backends.cpu.get_cpu_capability() == "AVX2" else torch.float32


def keep_freed_memory() -> None:
    """glibc hands each large tensor's pages back at once. Fetching them anew takes a tenth of a pass."""
    if GLIBC:
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # From malloc.h.
        for option, megabytes in (trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32):
            GLIBC.mallopt(option, megabytes << 20)


def return_freed_memory() -> None:
    """glibc keeps the gaps that replaced weights leave between the others."""
    if GLIBC:
        GLIBC.malloc_trim(0)


def to_device(array: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(DEVICE, non_blocking=True) if DEVICE.type == "cuda" else tensor


def ahead(
    pool: Executor, work: Callable[[Item], Answer], items: Iterable[Item], lead: int
) -> Iterator[Answer]:
    """As the pool's own `map`, which would take all items at once."""
    running = deque[Future[Answer]]()
    for item in items:
        running.append(pool.submit(work, item))
        if len(running) > lead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


@dataclass
class Runtime:
    """Lanes are threads. Each takes a batch from pixels to findings, so that no core waits for another."""

    lanes: int
    cores_per_lane: int
    batch_size: int

    def map(
        self, work: Callable[[Sequence[Item]], Sequence[Answer]], items: Iterable[Item]
    ) -> Iterator[Answer]:
        """In order. `items` are drawn while the lanes work, but only a few batches ahead."""
        remaining = iter(items)
        batches = iter(lambda: list(islice(remaining, self.batch_size)), [])
        return chain.from_iterable(
            ahead(self._pool, partial(self._within_memory, work), batches, 2 * self.lanes)
        )

    def _within_memory(
        self, work: Callable[[Sequence[Item]], Sequence[Answer]], batch: Sequence[Item]
    ) -> Sequence[Answer]:
        try:
            return work(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        # Outside the handler, whose traceback holds on to the failed batch's tensors.
        half = len(batch) // 2
        self.batch_size = min(self.batch_size, half)
        return [*self._within_memory(work, batch[:half]), *self._within_memory(work, batch[half:])]

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.lanes, "lane", torch.set_num_threads, (self.cores_per_lane,))


@cache
def fastest_runtime() -> Runtime:
    """A CPU takes pictures singly: that is as fast as a batch, and no answer can depend on its neighbours."""
    keep_freed_memory()
    cores = torch.get_num_threads()
    if fastest_precision() == torch.int16:
        # The spare cores go to Halide alone: torch's threads would spin on them between its own loops.
        lanes = min(cores, MAX_LANES)
        os.environ["HL_NUM_THREADS"] = str(1 + cores - lanes)
        return Runtime(lanes, 1, 1)
    os.environ["HL_NUM_THREADS"] = "1"
    lanes = max(count for count in range(1, MAX_LANES + 1) if cores % count == 0)
    return Runtime(lanes, cores // lanes, GPU_BATCH_SIZE if DEVICE.type == "cuda" else 1)
