"""The few loops that torch lacks, written in Halide, which compiles them for this CPU at first use.

Halide counts dimensions from the innermost, so its indices run the other way from a tensor's.
"""

import threading
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

hl: Any = find_spec("halide") and import_module("halide")
"""None on the platforms that it has no build for, where torch does all the work."""
VECTOR = 16
"""Channels are taken in runs of this many."""


class Kernel(threading.local):
    """Each thread compiles its own, since a Halide pipeline holds on to its inputs."""

    def __init__(self, define: Callable[..., Any]) -> None:
        self.define = define
        self.pipeline: Any = None

    def __call__(self, *inputs: Tensor | int, into: Tensor) -> Tensor:
        if self.pipeline is None:
            self.parameters = [_parameter(each) for each in inputs]
            self.pipeline = hl.Pipeline(self.define(*self.parameters))
        # Halide takes only their addresses, so they are held until it is done.
        values = [
            hl.Buffer(each.contiguous().numpy()) if isinstance(each, Tensor) else each for each in inputs
        ]
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.set(value)
        if into.numel():
            self.pipeline.realize(hl.Buffer(into.numpy()))  # Unlike a compiled callable, it frees the GIL.
        return into


def _parameter(example: Tensor | int) -> Any:
    if isinstance(example, Tensor):
        return hl.ImageParam(hl.Float(32) if example.is_floating_point() else hl.Int(16), example.dim())
    return hl.Param(hl.Int(32))
