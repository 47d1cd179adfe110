"""This module measures where a still's time goes on one core, and how far that is from the least possible."""

import time
from io import BytesIO

import torch
from PIL import Image
from pydicom.encaps import get_frame
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks import inputs
from benchmarks.rig import CORES
from dicom_node.results.writer import write_results
from models.findings import Clinical
from models.runtime import Runtime
from workers.analyst import Analyst, AssessedImage, pictures

CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(
        *shapes[:3]
    )
}


def stages(rig):
    runtime = Runtime.create("cpu", threads=1)
    square = torch.rand(1024, 1024).to(runtime.precision)
    operations_per_ms = 2 * 1024**3 / _milliseconds(lambda: square @ square, 10)
    for kind in inputs.STILLS:
        yield from _stages_of(rig, kind, runtime, operations_per_ms)
    torch.set_num_threads(CORES)


def _stages_of(rig, kind, runtime, operations_per_ms):
    analyst = Analyst(inputs.pipeline_of(kind), rig.bundle(kind), runtime=runtime)
    images = inputs.study(kind, 1)
    [path] = rig.saved([images])
    stream = get_frame(images[0].PixelData, 0, number_of_frames=1)

    def decode():
        return [picture for _, picture in pictures(path, analyst.model.working_size, 1)]

    def unpack():
        image = Image.open(BytesIO(stream))
        image.draft("L", (1, 1))
        image.load()

    def beside(stage, taken, floor, why):
        measured = f"{taken:.0f} ms, {taken / floor:.1f}x that"
        return f"One {kind} still: {stage}", f"Floor: {floor:.0f} ms {why}", measured

    yield beside("decoding", _milliseconds(decode), _milliseconds(unpack), "to unpack the JPEG's bits")
    decoded = decode()
    operations = _operations(lambda: analyst.model.assess_batch(decoded))
    taken = _milliseconds(lambda: analyst.model.assess_batch(decoded), 2 if kind == "paper" else 5)
    floor = operations / operations_per_ms
    yield beside("models", taken, floor, f"for {operations / 1e9:.0f} billion operations")
    if kind != "paper":
        paths = rig.saved([inputs.study(kind, 2 if rig.small else None)])
        assessed = [
            AssessedImage(each, each.name, frames)
            for each, frames in zip(paths, analyst.assess(paths), strict=True)
        ]
        taken = _milliseconds(lambda: list(write_results(analyst.conclude(assessed, Clinical()))), 3)
        yield f"One {kind} study: building its results", "", f"{taken:.0f} ms"


def _operations(work):
    """Count the floating-point operations of the convolutions and matrix products."""
    with FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION) as counter:
        work()
    return counter.get_total_flops()


def _milliseconds(work, repeats=5):
    """Return the least CPU time of some repeats."""

    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return 1000 * min(once() for _ in range(repeats))
