"""This module decodes JPEG frames in a GPU's hardware, through TorchCodec and nvJPEG."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional
lazy from torchcodec.decoders import decode_jpeg

from models.batching import Batcher
from models.findings import Pixels
from models.runtime import Runtime

THREADS = 2
"""One thread can wait for its copy while the other's batch is decoded."""
BATCH_SIZE = 8

log = logging.getLogger(__name__)


class Frame(NamedTuple):
    """A frame is given twice: as it is, and with other bytes after its coded data."""

    closed: bytes
    continued: bytes
    factor: int


class NvJpegDecoder:
    """This decoder takes frames from many threads, and decodes them in batches."""

    def __init__(self, runtime: Runtime) -> None:
        self._decode_jpeg = decode_jpeg  # This loads CUDA's libraries, and fails if torch's build lacks them.
        self._runtime = runtime
        self._batcher = Batcher(runtime.thread_pool(THREADS, "nvjpeg"), BATCH_SIZE)

    def __call__(self, closed: bytes, continued: bytes, factor: int) -> Pixels | None:
        """Return a frame reduced by `factor`, or None if the CPU's decoder must judge it.

        nvJPEG promises nothing for a frame that is cut short. But only a whole frame has the same pixels
        whatever follows its data.
        """
        try:
            return self._batcher.submit(self._decode, Frame(closed, continued, factor)).result()
        except RuntimeError:
            return None

    @torch.inference_mode()
    def _decode(self, frames: Sequence[Frame]) -> list[Pixels | None]:
        streams = [stream for frame in frames for stream in (frame.closed, frame.continued)]
        encoded = [torch.frombuffer(bytearray(stream), dtype=torch.uint8) for stream in streams]
        decoded = cast(list[Tensor], self._decode_jpeg(encoded, device=self._runtime.device))
        reduced = []
        are_whole = []
        for frame, pixels, continued in zip(frames, decoded[::2], decoded[1::2], strict=True):
            are_whole.append((pixels == continued).all())
            means = functional.avg_pool2d(pixels.float(), frame.factor, ceil_mode=True)
            reduced.append(means.round().byte().permute(1, 2, 0))
        flags, *pictures = self._runtime.arrays([torch.stack(are_whole).byte(), *reduced])
        return [picture if is_whole else None for picture, is_whole in zip(pictures, flags, strict=True)]


def hardware_decoder(runtime: Runtime) -> NvJpegDecoder | None:
    """Return a decoder if the GPU has JPEG hardware. Without it, nvJPEG would use more CPU than it saves."""
    if runtime.device.type != "cuda":
        return None
    # The A100 and A30 have it, and the generations from Ada on.
    capability = torch.cuda.get_device_capability(runtime.device)
    if capability != (8, 0) and capability < (8, 9):
        return None
    try:
        return NvJpegDecoder(runtime)
    except ImportError, OSError, RuntimeError:
        log.warning("JPEG is decoded on the CPU: TorchCodec is not built for CUDA %s.", torch.version.cuda)
        return None
