"""This module has Yuan et al.'s case classifier, which fuses a picture of each stain with clinical data."""

from bisect import bisect
from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor, nn

from models.card import Architecture
from models.findings import Clinical, Hpv, Stain, Zone
from models.nets.calibration import Calibration
from models.nets.encoder import Encoder, fuse, tissue_mean

STAINS: tuple[Stain, ...] = ("acetic", "iodine")
CODED_CYTOLOGY = ("NILM", "ASC-US", "LSIL", "ASC-H", "HSIL", "SCC")
GLANDULAR = ("AGC", "AIS")
CODED_AGES = range(20, 66)


def clinical_code(clinical: Clinical) -> list[int]:
    """Encode age, HPV, cytology and transformation zone one-hot, as the paper's 14 bits.

    An unknown value sets no bit. An age outside the paper's 20 to 65 takes the nearest group.
    """
    age_group = None if clinical.age is None else bisect([25, 55], clinical.age)
    groups = [
        (age_group, range(3)),
        (clinical.hpv, get_args(Hpv)),
        (clinical.cytology, CODED_CYTOLOGY),
        (clinical.zone, get_args(Zone)),
    ]
    return [int(value == option) for value, options in groups for option in options]


class CaseClassifier(nn.Module):
    """A case classifier has an encoder for each stain, and gives the logit of LSIL or worse."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.tolerant = architecture.input_dropout > 0
        self.width = architecture.width
        self.encoders = {stain: Encoder(architecture) for stain in STAINS}
        self.towers = nn.ModuleList(self.encoders.values())
        self.necks = nn.ModuleDict(
            {
                stain: nn.Sequential(nn.Linear(each.width, self.width), nn.ReLU())
                for stain, each in self.encoders.items()
            }
        )
        inputs = len(STAINS) * (self.width + 1) + len(clinical_code(Clinical()))
        self.fusion = nn.Sequential(nn.Linear(inputs, self.width), nn.ReLU(), nn.Linear(self.width, 1))
        self.calibration = Calibration()

    def embed(self, stain: Stain, feature_maps: Sequence[Tensor], cervix: Tensor) -> Tensor:
        """Return each picture's features, and a final 1 that marks it as present.

        A missing picture is all zeros.
        """
        return nn.functional.pad(self.necks[stain](tissue_mean(fuse(feature_maps), cervix)), (0, 1), value=1)

    def forward(self, embeddings: Sequence[Tensor], codes: Tensor) -> Tensor:
        logits: Tensor = self.fusion(torch.cat([*embeddings, codes], dim=1))
        return logits[:, 0]

    def probability(self, embeddings: Sequence[Sequence[float]], clinical: Clinical) -> float:
        """Return one case's calibrated probability of LSIL or worse, from an embedding for each stain."""
        as_tensor = self.calibration.slope.new_tensor  # It gives float32, on the network's device.
        logit = self([as_tensor([each]) for each in embeddings], as_tensor([clinical_code(clinical)]))
        return float(self.calibration(logit).sigmoid())

    def reason_to_decline(self, stains: Sequence[Stain], clinical: Clinical) -> str | None:
        """Return why the classifier cannot answer for a case with these inputs, or None if it can."""
        if clinical.cytology in GLANDULAR:
            return f"the cytology is glandular ({clinical.cytology}), which the model never learnt"
        if self.tolerant:
            return None if stains else "no acetic or iodine image is usable"
        missing = [f"a usable {stain} image" for stain in STAINS if stain not in stains]
        missing += [name for name, value in clinical.described().items() if value is None]
        if missing:
            return f"the model needs {', '.join(missing)}"
        return None if clinical.age in CODED_AGES else "the model knows only ages from 20 to 65"
