"""This module sets patients aside for validation, and finds them again."""

import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from training.data.manifest import VALIDATION_FILE, Sample, manifest_file


def manifest_to_score(data: Path) -> Path:
    """Return the manifest that `--data` means for scoring: a folder's patients set aside, if it has any."""
    return data / VALIDATION_FILE if (data / VALIDATION_FILE).is_file() else manifest_file(data)


def patients_to_set_aside(samples: Sequence[Sample], share: float) -> set[str]:
    """Pick a share of the patients at random, evenly by diagnosis. The same samples give the same ones."""
    diagnoses = defaultdict(set)
    for each in samples:
        diagnoses[each.patient].add(f"{each.histology} {each.uc} {each.examination_mayo}")
    patients = sorted(diagnoses)
    random.Random(0).shuffle(patients)
    patients.sort(key=lambda patient: sorted(diagnoses[patient]))
    return {each for dealt, each in enumerate(patients) if int((dealt + 1) * share) > int(dealt * share)}
