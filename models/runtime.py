"""This module decides where networks run, in which precision, and on how many threads."""

import ctypes
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from models.batching import Batcher, BatchWork, prefetch
from models.errors import ScopeNodeError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MAX_PARALLEL_BATCHES = 4
"""This many batches may be in work at once. Each takes half a gigabyte with the largest networks."""
GPU_BATCH_SIZE = 16
MAX_DECODERS = 8

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# These are the numbers of mallopt's options, from malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3


class RuntimeChoiceError(ScopeNodeError):
    """The device, precision or number of threads that was asked for cannot be used."""


class RuntimeSettings(Protocol):
    """A runtime is built from these three of the node's settings."""

    @property
    def device(self) -> str: ...

    @property
    def precision(self) -> str: ...

    @property
    def threads(self) -> int | None: ...


@dataclass
class Runtime:
    """A runtime holds the device, the precision and the threads with which networks run."""

    device: torch.device
    precision: torch.dtype
    """Convolutions and matrix products use this type. Everything else is computed in float32."""
    threads: int
    batch_size: int = 1
    """A CPU takes pictures singly: that is as fast as a batch, and no answer depends on another picture."""
    niceness: int = 0
    """The threads that decode and infer lower their priority by this much."""

    @classmethod
    def create(cls, device: str = "auto", precision: str = "auto", threads: int | None = None) -> Self:
        """Build a runtime, and set this process up for it. What is left open becomes the fastest choice."""
        if threads is not None and threads < 1:
            raise RuntimeChoiceError(f"threads is {threads}, and must be at least 1.")
        found = _find_device(device)
        runtime = cls(
            found,
            _find_precision(precision, found),
            threads or torch.get_num_threads(),
            GPU_BATCH_SIZE if found.type == "cuda" else 1,
        )
        _set_up_thread(found, runtime.threads)
        _keep_freed_memory()
        return runtime

    @classmethod
    def from_settings(cls, settings: RuntimeSettings) -> Self:
        return cls.create(settings.device, settings.precision, settings.threads)

    @property
    def precision_name(self) -> str:
        """Return the precision as the settings and the audit log spell it, such as "bfloat16"."""
        return str(self.precision).removeprefix("torch.")

    @property
    def is_cpu_bfloat16(self) -> bool:
        return self.device.type == "cpu" and self.precision == torch.bfloat16

    @property
    def free_gpu_bytes(self) -> int:
        """Return how much of the GPU's memory is free, or 0 on a CPU."""
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0

    @property
    def parallel_batches(self) -> int:
        """Return how many batches `map` works on at once, so that each gets an equal share of the threads."""
        return max(count for count in range(1, MAX_PARALLEL_BATCHES + 1) if self.threads % count == 0)

    @property
    def decoders(self) -> int:
        """Return how many threads decode images. One alone could not keep up with a GPU, or many cores."""
        return min(max(self.threads // 2, 1), MAX_DECODERS)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """Return an array as a tensor on the device."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()  # Only pinned memory can be copied while the GPU computes.
        return tensor.to(self.device, non_blocking=True)

    def arrays(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        """Return some tensors of one type as arrays, in one copy from the device."""
        parts = (
            torch.cat([each.flatten() for each in tensors]).cpu().split([each.numel() for each in tensors])
        )
        return [part.view(each.shape).numpy() for part, each in zip(parts, tensors, strict=True)]

    def map[Item, Answer](self, work: BatchWork[Item, Answer], items: Iterable[Item]) -> Iterator[Answer]:
        """Apply `work` to batches of items in parallel, and yield the answers in order.

        Callers with the same `work` share batches. One thread takes a batch all the way from pixels to
        findings, so that no core waits for another. Items are read only a few batches ahead.
        """
        lead = (self.parallel_batches + 1) * self.batch_size
        return prefetch(partial(self.batcher.submit, work), items, lead)

    def thread_pool(self, size: int, name: str, threads_each: int = 1) -> ThreadPoolExecutor:
        """Return a pool whose threads use this runtime's device and priority."""

        def set_up() -> None:
            _set_up_thread(self.device, threads_each)
            if self.niceness and platform.system() == "Linux":  # Elsewhere, it would hold for the process.
                os.nice(self.niceness)

        return ThreadPoolExecutor(size, name, set_up)

    @cached_property
    def batcher(self) -> Batcher:
        pool = self.thread_pool(self.parallel_batches, "inference", self.threads // self.parallel_batches)
        return Batcher(pool, self.batch_size)

    @cached_property
    def decoder_pool(self) -> ThreadPoolExecutor:
        return self.thread_pool(self.decoders, "decoder")


def return_freed_memory() -> None:
    """Hand unused memory back to the system. glibc keeps the gaps that converted weights leave."""
    if GLIBC:
        GLIBC.malloc_trim(0)


def _set_up_thread(device: torch.device, threads: int) -> None:
    """Set the thread count and the current GPU, which torch keeps for each thread separately."""
    torch.get_num_threads()  # A thread's first call resets its count to the one that any thread set last.
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _keep_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor at once. Mapping it again takes a tenth of a pass."""
    if GLIBC:
        for option, megabytes in (M_TRIM_THRESHOLD, 256), (M_TOP_PAD, 64), (M_MMAP_THRESHOLD, 32):
            GLIBC.mallopt(option, megabytes << 20)


def _find_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    if name == "auto":
        return torch.device(gpus[0] if gpus else "cpu")
    wanted = "cuda:0" if name == "cuda" else name
    if wanted in gpus:
        return torch.device(wanted)
    if gpus or not name.startswith("cuda"):
        choices = ", ".join(["auto", "cpu", *gpus])
        raise RuntimeChoiceError(f'device is "{name}", which this machine lacks. Choose one of {choices}.')
    if torch.backends.cuda.is_built():
        cause = "torch finds no usable NVIDIA GPU. Check the driver and CUDA_VISIBLE_DEVICES"
    else:
        cause = "this build of torch has no CUDA. Install one that has"
    raise RuntimeChoiceError(f'device is "{name}", but {cause}, or set device = "cpu".')


def _find_precision(name: str, device: torch.device) -> torch.dtype:
    if name in PRECISIONS:
        return PRECISIONS[name]
    if name != "auto":
        raise RuntimeChoiceError(f'precision is "{name}". Choose one of auto, {", ".join(PRECISIONS)}.')
    if device.type == "cuda":
        return torch.float16
    # A CPU without these instructions emulates bfloat16, which is several times slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
