"""Generated pictures of each kind of study."""

from collections.abc import Iterable, Iterator
from importlib import import_module

import numpy as np

from models.card import PipelineName
from training.painting import Generated


def generate(pipeline: PipelineName, positives: Iterable[bool], seed: int) -> Iterator[Generated]:
    picture = import_module(f"training.{pipeline}.generate").picture
    rng = np.random.default_rng(seed)
    return (picture(rng, positive) for positive in positives)
