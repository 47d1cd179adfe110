"""This module has the case classifiers, which join a picture of each stain with clinical data."""

from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import get_args

import torch
from torch import Tensor, nn

from models.card import Architecture
from models.colposcopy.outputs import LSIL, TARGETS
from models.findings import Clinical, Hpv, Stain, Zone
from models.nets.calibration import Calibration
from models.nets.encoder import Encoder, fuse, tissue_mean

STAINS: tuple[Stain, ...] = ("acetic", "iodine")
CODED_CYTOLOGY = ("NILM", "ASC-US", "LSIL", "ASC-H", "HSIL", "SCC")
GLANDULAR = ("AGC", "AIS")
CODED_AGES = range(20, 66)
CLINICAL_INPUTS = {"age": "age", "hpv": "HPV", "cytology": "cytology", "zone": "transformation zone"}
"""Each clinical input is given with the name that reports use."""
CYTOLOGY_BITS = slice(5, 11)
GROUP_SIZES = (3, 2, 6, 3)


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


def ranked_code(clinical: Clinical) -> Tensor:
    """Encode the clinical data for a linear model, with NaN in the bits of an unknown value.

    A cytology also sets the bits of all milder ones, so that a rare grade starts from the one below it.
    """
    bits = torch.tensor(clinical_code(clinical), dtype=torch.float32)
    bits[CYTOLOGY_BITS] = bits[CYTOLOGY_BITS].flip(0).cumsum(0).flip(0)
    return torch.cat([group if group.any() else group * torch.nan for group in bits.split(GROUP_SIZES)])


class CaseClassifier(nn.Module, ABC):
    """A case classifier has an encoder for each stain that it learnt, and gives each target's probability."""

    width: int
    """An embedding has this many values before its final 1."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.tolerant = architecture.input_dropout > 0
        self.inputs = architecture.inputs or (*STAINS, *CLINICAL_INPUTS)
        self.targets = architecture.targets or (LSIL,)
        self.encoders = {stain: Encoder(architecture) for stain in STAINS if stain in self.inputs}
        self.towers = nn.ModuleList(self.encoders.values())
        for target in self.targets if architecture.sensitivity else ():
            self.register_buffer(_threshold_name(target), torch.tensor(0.0))

    @abstractmethod
    def features(self, stain: Stain, pooled: Tensor) -> Tensor:
        """Reduce each picture's mean features to `width` values."""

    @abstractmethod
    def calibrated_logits(self, embeddings: Sequence[Tensor], clinical: Sequence[Clinical]) -> Tensor:
        """Return cases x targets, from the embeddings of each of `STAINS`."""

    def embed(self, stain: Stain, feature_maps: Sequence[Tensor], cervix: Tensor) -> Tensor:
        """Return each picture's features, and a final 1 that marks it as present.

        A missing picture is all zeros.
        """
        features = self.features(stain, tissue_mean(fuse(feature_maps), cervix))
        return nn.functional.pad(features, (0, 1), value=1)

    def probabilities(
        self, embeddings: Mapping[Stain, Sequence[float]], clinical: Clinical
    ) -> dict[str, float]:
        """Return one case's probability of each target, from the embeddings of the pictures that it has."""
        device = next(self.parameters()).device
        absent = [0.0] * (self.width + 1)
        stacked = [torch.tensor([embeddings.get(stain, absent)], device=device) for stain in STAINS]
        [values] = nested_probabilities(self.calibrated_logits(stacked, [self.learnt(clinical)])).tolist()
        return dict(zip(self.targets, values, strict=True))

    def learnt(self, clinical: Clinical) -> Clinical:
        """Return the clinical data without the values that the classifier did not learn."""
        return clinical.model_copy(update=dict.fromkeys(CLINICAL_INPUTS.keys() - self.inputs))

    def threshold(self, target: str) -> float | None:
        """Return a target's operating point, if training chose one."""
        return float(getattr(self, _threshold_name(target), 0)) or None

    def set_threshold(self, target: str, value: float) -> None:
        self.get_buffer(_threshold_name(target)).fill_(value)

    def reason_to_decline(self, stains: Sequence[Stain], clinical: Clinical) -> str | None:
        """Return why the classifier cannot answer for a case with these inputs, or None if it can."""
        if clinical.cytology in GLANDULAR:
            return f"the cytology is glandular ({clinical.cytology}), which the model never learnt"
        if self.tolerant:
            return (
                None if self.encoders.keys() & stains else f"no {' or '.join(self.encoders)} image is usable"
            )
        missing = [f"a usable {stain} image" for stain in self.encoders if stain not in stains]
        needed = [name for name in CLINICAL_INPUTS if name in self.inputs]
        missing += [CLINICAL_INPUTS[name] for name in needed if getattr(clinical, name) is None]
        if missing:
            return f"the model needs {', '.join(missing)}"
        if "age" in needed and clinical.age not in CODED_AGES:
            return "the model knows only ages from 20 to 65"
        return None


class FusedClassifier(CaseClassifier):
    """Yuan et al.'s classifier passes the pictures' features and the clinical code through two layers."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.width = architecture.width
        self.necks = nn.ModuleDict(
            {
                stain: nn.Sequential(nn.Linear(each.width, self.width), nn.ReLU())
                for stain, each in self.encoders.items()
            }
        )
        inputs = len(STAINS) * (self.width + 1) + sum(GROUP_SIZES)
        self.fusion = nn.Sequential(nn.Linear(inputs, self.width), nn.ReLU(), nn.Linear(self.width, 1))
        self.calibration = Calibration()

    def features(self, stain: Stain, pooled: Tensor) -> Tensor:
        features: Tensor = self.necks[stain](pooled)
        return features

    def forward(self, embeddings: Sequence[Tensor], clinical: Sequence[Clinical]) -> Tensor:
        codes = embeddings[0].new_tensor([clinical_code(each) for each in clinical])
        logits: Tensor = self.fusion(torch.cat([*embeddings, codes], dim=1))
        return logits[:, 0]

    def calibrated_logits(self, embeddings: Sequence[Tensor], clinical: Sequence[Clinical]) -> Tensor:
        logits: Tensor = self.calibration(self(embeddings, clinical))
        return logits[:, None]


class AdditiveClassifier(CaseClassifier):
    """An additive classifier adds one term for each picture to the logit of the clinical data alone.

    Every term is zero for an average input, so a missing input moves the answer neither way.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.width = len(self.targets)
        self.heads = nn.ModuleDict(
            {stain: nn.Linear(each.width, self.width) for stain, each in self.encoders.items()}
        )
        self.clinical = nn.Linear(sum(GROUP_SIZES), self.width)
        self.mean_code = nn.Buffer(torch.zeros(sum(GROUP_SIZES)))

    def features(self, stain: Stain, pooled: Tensor) -> Tensor:
        terms: Tensor = self.heads[stain](pooled)
        return terms

    def centred_codes(self, clinical: Sequence[Clinical]) -> Tensor:
        codes = torch.stack([ranked_code(each) for each in clinical]).to(self.mean_code.device)
        return (codes - self.mean_code).nan_to_num()

    def calibrated_logits(self, embeddings: Sequence[Tensor], clinical: Sequence[Clinical]) -> Tensor:
        logits: Tensor = self.clinical(self.centred_codes(clinical))
        return logits + torch.stack(list(embeddings)).sum(dim=0)[:, :-1]


def case_classifier(architecture: Architecture) -> CaseClassifier:
    """Build the kind of classifier that an architecture names."""
    return AdditiveClassifier(architecture) if architecture.additive else FusedClassifier(architecture)


def nested_probabilities(logits: Tensor) -> Tensor:
    """Turn cases x targets into probabilities, of which none exceeds that of a milder target."""
    return logits.sigmoid().cummin(dim=1).values


def _threshold_name(target: str) -> str:
    return f"{TARGETS[target].measurement}_threshold"
