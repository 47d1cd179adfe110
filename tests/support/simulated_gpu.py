"""A second device that computes on the CPU, but keeps a GPU's rules about which tensors may meet.

Tensors on torch's `meta` device, and its fake ones, have no values, and a fit cannot do without them.
This shows nothing about CUDA's kernels, memory or speed, and holds only in the thread that enters it.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
MAY_MIX = {"copy_", "__set__", "__setitem__", "_has_compatible_shallow_copy_type"}
NEED_VALUES = {
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "nonzero",
    "unique",
    "bincount",
}
COPY_VALUES = {"tensor", "as_tensor", "new_tensor"}


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_device", False)


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


class SimulatedGpu(TorchFunctionMode):
    """This mode raises an error where CUDA would, and lists where the CPU would wait for the GPU."""

    def __init__(self):
        super().__init__()
        self.waits = [[]]
        """Each backward pass starts a new list of the files and lines that wait."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if function == Tensor.device.__get__ and is_on_device(args[0]):
            return DEVICE
        if name in ("to", "cpu"):
            return self._move(function, args, kwargs)
        if function is Tensor.backward:
            self.waits.append([])

        inputs = tensors_in(args, kwargs)
        if not any(map(is_on_device, inputs)) and kwargs.get("device") != DEVICE:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become an array.")
        mixes = any(each.ndim and not is_on_device(each) for each in inputs)
        is_indexed = name in ("__getitem__", "__setitem__") and is_on_device(args[0])
        if mixes and not is_indexed and name not in MAY_MIX:
            raise RuntimeError(f"{name} got tensors on both the CPU and the GPU.")
        if mixes or name in NEED_VALUES | COPY_VALUES or (is_indexed and _index_waits(args[1])):
            self._wait()

        result = function(*args, **kwargs)
        for output in tensors_in(result):
            if not any(output is each for each in inputs):
                output.untyped_storage().is_on_device = True
        return result

    def _move(self, function, args, kwargs):
        source, *options = [*args, *kwargs.values()]
        to_device = is_on_device(source) and function.__name__ == "to"
        for option in options:
            if isinstance(option, Tensor):
                to_device = is_on_device(option)
            elif isinstance(option, torch.device | str):
                to_device = option == DEVICE
        result = function(*args, **kwargs)
        if to_device != is_on_device(source):
            result = result.clone()
            if not (to_device and kwargs.get("non_blocking")):
                self._wait()
        result.untyped_storage().is_on_device = to_device
        return result

    def _wait(self):
        frame = sys._getframe()
        while Path(frame.f_code.co_filename).name in (Path(__file__).name, "overrides.py", "_tensor.py"):
            frame = frame.f_back
        self.waits[-1].append((Path(frame.f_code.co_filename), frame.f_lineno))


def _index_waits(index):
    """Tell whether an index is copied to the GPU first, or gives a result whose size its values decide."""
    parts = index if isinstance(index, tuple) else [index]
    return any(isinstance(each, list) or getattr(each, "dtype", None) == torch.bool for each in parts)
