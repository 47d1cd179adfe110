"""This module divides a data set by patient."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, cycle
from typing import Any

import numpy as np
from sklearn.cluster import KMeans

from dicom_node.errors import UserError
from models.view import resize
from training.data.manifest import Sample
from training.data.pictures import read_picture
from training.recipe import Recipe

MIN_PATIENTS = 20
VALIDATION_EVERY = 6
"""Where only the held-out patients are given, one in this many of the others validates."""


@dataclass(frozen=True)
class Split:
    """A split lists the rows for training, validation and test.

    Its name is that of its checkpoints' folder.
    """

    name: str
    train: list[int]
    validation: list[int]
    test: list[int]


class Splitter:
    """A splitter makes stratified splits.

    It sorts patients by kind and hands them to the parts in turn, so that every part gets its share of each
    kind.
    """

    def __init__(self, samples: Sequence[Sample], hashes: Sequence[str], recipe: Recipe) -> None:
        self.samples = samples
        self.hashes = hashes
        self.recipe = recipe
        rows_of = defaultdict(list)
        for row, sample in enumerate(samples):
            rows_of[sample.patient].append(row)
        if len(rows_of) < MIN_PATIENTS:
            raise UserError(
                f"The manifest has {len(rows_of)} patients. Training needs at least {MIN_PATIENTS}."
            )
        patients = list(rows_of.values())
        keys: list[Any] = [np.random.default_rng(recipe.seed).random(len(patients)), self._clusters(patients)]
        self.patients = [patients[index] for index in np.lexsort([*keys, list(map(self._kind, patients))])]

    def held_out(self) -> list[Split]:
        """Return the manifest's own split, or else the recipe's folds, or one split by its shares."""
        if any(sample.split for sample in self.samples):
            return [self._given()]
        if (folds := self.recipe.folds) > 1:
            return [
                self.without(f"fold-{fold + 1}", _rows(self.patients[fold::folds])) for fold in range(folds)
            ]
        parts = np.repeat(range(3), self.recipe.shares)
        rows_by_part: list[list[int]] = [[], [], []]
        for rows, part in zip(self.patients, cycle(parts)):
            rows_by_part[part] += rows
        return [self._checked(Split("split", *(sorted(rows) for rows in rows_by_part)))]

    def across_devices(self) -> dict[str, Split]:
        """Return a split for each device, which tests on that device's patients. One device gives none."""
        devices = sorted({sample.device for sample in self.samples})
        if len(devices) < 2:
            return {}
        splits = {}
        for number, device in enumerate(devices, 1):
            seen = [rows for rows in self.patients if any(self.samples[row].device == device for row in rows)]
            splits[device] = self.without(f"device-{number}", _rows(seen))
        return splits

    def without(self, name: str, test: list[int]) -> Split:
        """Return the split that tests on some rows, and trains and validates on all other patients."""
        held_out = set(test)
        others = [rows for rows in self.patients if rows[0] not in held_out]
        train = [rows for index, rows in enumerate(others) if index % VALIDATION_EVERY]
        return self._checked(Split(name, _rows(train), _rows(others[::VALIDATION_EVERY]), test))

    def _given(self) -> Split:
        train, validation, test = (
            [row for row, sample in enumerate(self.samples) if (sample.split or "train") == part]
            for part in ("train", "validation", "test")
        )
        if not test:
            raise UserError("The split column names no test patient. Mark some, or remove the column.")
        return (
            self._checked(Split("split", train, validation, test))
            if validation
            else self.without("split", test)
        )

    def _checked(self, split: Split) -> Split:
        """Refuse one file under two patients, which would be learnt in one part and scored in another."""
        for one, other in combinations([split.train, split.validation, split.test], 2):
            seen = {self.hashes[row]: row for row in one}
            for row in other:
                if self.hashes[row] in seen:
                    first = self.samples[seen[self.hashes[row]]].image
                    second = self.samples[row].image
                    raise UserError(f"{first} and {second} are one image under two patients. Remove one.")
        return split

    def _kind(self, rows: list[int]) -> str:
        samples = [self.samples[row] for row in rows]
        has_uc = any(each.uc or each.examination_mayo for each in samples)
        return f"{max(each.histology or '' for each in samples)} {has_uc}"

    def _clusters(self, patients: list[list[int]]) -> list[int]:
        """Cluster by appearance with K-means, as Yuan et al. do.

        Each patient's first picture counts, so that patients stay whole.
        """
        if not self.recipe.clusters:
            return [0] * len(patients)
        firsts = (self.samples[rows[0]] for rows in patients)
        thumbnails = [
            resize(read_picture(each.image, each.frame), (16, 16)).flatten() / 255 for each in firsts
        ]
        clusters = min(self.recipe.clusters, len(patients) // sum(self.recipe.shares)) or 1
        return list(KMeans(clusters, random_state=self.recipe.seed).fit_predict(thumbnails))


def _rows(patients: Sequence[list[int]]) -> list[int]:
    return sorted(row for rows in patients for row in rows)
