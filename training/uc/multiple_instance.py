"""This module infers labels for images from their examination's Mayo subscore: multiple-instance learning.

An examination is a bag of images, and its subscore is that of its worst stretch. So with Mayo 0 every image
is normal. Otherwise only the key instances, which look worst to the model, take the subscore, and the other
images stay unlabelled. Training alternates between choosing key instances and learning from them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from models.uc.examination import MIN_VIEWS
from training.data.manifest import Sample, examinations
from training.uc.losses import MISSING

KEY_SHARE = 0.2
"""This share of an active examination's images are its key instances. Proctitis fills about as many."""


class ImageLabels(NamedTuple):
    """Image labels hold the UC label and the Mayo grade of every row, or `MISSING`."""

    uc: Tensor
    mayo: Tensor


def bags_of(samples: Sequence[Sample], rows: Iterable[int]) -> list[list[int]]:
    """Group the rows whose examination has a subscore by examination."""
    return examinations(samples, (row for row in rows if samples[row].examination_mayo is not None))


def inferred_labels(
    samples: Sequence[Sample], own: ImageLabels, rows: Iterable[int], severities: Mapping[int, float] | None
) -> ImageLabels:
    """Add to the images' own labels, which always stand, those that the subscores of `rows` imply.

    Before a model can give `severities`, every image takes its examination's subscore.
    """
    uc = own.uc.tolist()
    mayo = own.mayo.tolist()
    for bag in bags_of(samples, rows):
        subscore = samples[bag[0]].examination_mayo or 0
        is_active = subscore > 0
        instances = [row for row in bag if uc[row] in (MISSING, is_active)]
        if is_active and severities is not None:
            count = max(math.ceil(KEY_SHARE * len(bag)), MIN_VIEWS)
            instances = sorted(instances, key=severities.__getitem__)[-count:]
        for row in instances:
            uc[row] = int(is_active)
            if mayo[row] == MISSING:
                mayo[row] = subscore
    return ImageLabels(own.uc.new_tensor(uc), own.mayo.new_tensor(mayo))


def is_labelled_by_examination(samples: Sequence[Sample]) -> bool:
    """Tell whether subscores say more of these patients than the labels of their images do."""
    with_subscore = {each.patient for each in samples if each.examination_mayo is not None}
    if len({each.uc for each in samples} - {None}) < 2:
        return bool(with_subscore)
    return len(with_subscore) > len({each.patient for each in samples if each.uc is not None})
