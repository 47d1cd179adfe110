"""In 16 bits, the reference bundles give real images the answers that they give in float32 on a CPU."""

import numpy as np
import pytest

from models.card import Bundle
from models.findings import Clinical, Finding, Picture
from models.pipeline import as_trained, load
from models.plugins import reference_folder
from models.runtime import Runtime
from tests.support.programs import SHARED, needs_real_images
from training.data.pictures import read_picture

FOLDERS = {"uc": ["colon", "polyps"], "colposcopy": ["annocerv"]}


def real_pictures(name, step):
    paths = [path for folder in FOLDERS[name] for path in sorted((SHARED / folder / "images").iterdir())]
    return (Picture(read_picture(path)) for path in paths[::step])


def call(pipeline, outcome):
    """Return what a report says of one image: positive, negative, indeterminate, or why it is declined."""
    if not isinstance(outcome, Finding):
        return outcome.reason
    return pipeline.summarise([outcome], Clinical()).outcomes[0].positive


def mask(outcome):
    if isinstance(outcome, Finding) and outcome.region:
        return outcome.region.mask(400, 600)
    return np.zeros((400, 600), bool)


@needs_real_images
@pytest.mark.parametrize("step", [30, pytest.param(1, marks=pytest.mark.slow)], ids=["some", "all"])
@pytest.mark.parametrize("name", FOLDERS)
def test_16_bits_agree_with_float32(name, step):
    bundle = Bundle.open(reference_folder(name))
    runtime = Runtime.create()
    if runtime.precision_name == "float32":  # This CPU has to emulate 16 bits.
        runtime = Runtime.create(precision="bfloat16")
    served = load(bundle, runtime)
    plain = as_trained(bundle, Runtime.create("cpu", "float32"))

    same_calls = []
    changes = []
    overlap = 0
    outlined = 0
    answers = (pipeline.assess(real_pictures(name, step)) for pipeline in (served, plain))
    for found, expected in zip(*answers, strict=True):
        same_calls.append(call(served, found) == call(plain, expected))
        overlap += 2 * (mask(found) & mask(expected)).sum()
        outlined += mask(found).sum() + mask(expected).sum()
        # An outlined share jumps where an outline has come or gone, which the calls already count.
        are_findings = isinstance(found, Finding) and isinstance(expected, Finding)
        if are_findings and (name == "uc" or found.positive == expected.positive):
            changes.append(abs(found.value - expected.value))

    print(
        f"{name} in {runtime.precision_name}: the same call on {sum(same_calls)} of {len(same_calls)}, "
        f"largest change {max(changes):.4f}, pooled Dice {overlap / outlined:.4f}"
    )
    assert np.mean(same_calls) >= 0.99
    assert max(changes) <= 0.02
    assert overlap / outlined >= 0.98
