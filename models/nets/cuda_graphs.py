"""This module replays an encoder's pass as a CUDA graph.

A pass launches some hundred small kernels, and Python takes longer to launch them than a GPU to run them.
"""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from models.nets.inference import Extract, check_finite

TOLERANCE = 0.01
"""A graph's features may differ from those of a plain pass by this share of their norm."""

log = logging.getLogger(__name__)


class Graph(NamedTuple):
    """A graph always reads and writes the same memory: replaying it fills its outputs anew."""

    replay: Callable[[], None]
    outputs: list[Tensor]


class Recorder:
    """A recorder captures graphs that share their memory, and so must take turns."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self._memory = torch.cuda.graph_pool_handle()

    def capture(self, extract: Extract, pictures: Tensor) -> Graph:
        """Record what a function launches for some pictures."""
        # Libraries choose their kernels in a first pass, which must not be on the default stream.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            extract(pictures)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # Other threads may be serving another bundle meanwhile.
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            outputs = extract(pictures)
        return Graph(graph.replay, outputs)


class GraphedExtractor:
    """A graphed extractor has a graph for the largest batch, half of that, and so on down to one picture."""

    def __init__(self, extract: Extract, example: Tensor, recorder: Recorder) -> None:
        self._extract = extract
        self._turn = recorder.turn
        self._pictures = torch.zeros_like(example)
        sizes = [len(example) >> halvings for halvings in range(len(example).bit_length())]
        self._graphs = {size: recorder.capture(extract, self._pictures[:size]) for size in sizes}
        for size in sizes:
            for found, expected in zip(self(example[:size]), extract(example[:size]), strict=True):
                if not (found - expected).norm() <= TOLERANCE * expected.norm():
                    raise ArithmeticError("its graph gives other features than a plain pass")

    def __call__(self, pictures: Tensor) -> list[Tensor]:
        count = len(pictures)
        if count > len(self._pictures) or pictures.shape[1:] != self._pictures.shape[1:]:
            return self._extract(pictures)
        graph = self._graphs[min(size for size in self._graphs if size >= count)]
        with self._turn:
            self._pictures[:count] = pictures  # The rest hold earlier pictures, whose features are dropped.
            graph.replay()
            feature_maps = [each[:count].clone() for each in graph.outputs]
        check_finite(feature_maps)
        return feature_maps


@torch.inference_mode()
def graphed(extract: Extract, example: Tensor, recorder: Recorder) -> Extract:
    """Return a function that replays `extract` for batches up to the example's size.

    A site may choose any of timm's networks, and some cannot be captured. Those are returned as they are.
    """
    try:
        return GraphedExtractor(extract, example, recorder)
    except (RuntimeError, ArithmeticError) as error:
        log.warning(
            "An encoder runs without a CUDA graph, and so more slowly: %s", str(error).partition("\n")[0]
        )
        return extract
