"""This module gives each colonoscopy still a probability of inflammation, and grades the examination."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.batch import Batch, Features, Outputs
from models.card import PUT_TOGETHER
from models.findings import (
    NO_MODEL,
    Clinical,
    Finding,
    Inflammation,
    NotAssessed,
    Outcome,
    Picture,
    Region,
    Summary,
    Trait,
)
from models.nets.encoder import coarsen, tissue_mean
from models.pipeline import Pipeline
from models.uc import wording
from models.uc.network import LOCATIONS, UcNetwork
from models.uc.smoothing import smooth
from models.view import MaskedPicture, find_field, reddish

UC = "UC probability"
MAYO = "Mayo grade"
LOCATION = "Location"

# The fill is a constant, so that the shape of a border or an inset says as little as possible.
NEUTRAL_MUCOSA = np.array([170, 105, 90], np.float32)
EVIDENCE_SHAPE = (112, 112)
EVIDENCE_SHARE = 1 / 3
THUMBNAIL_SHAPE = (8, 8)

EXAMINATION_ACCURACY = "balanced accuracy by examination"
"""The figure that must clear its baseline for an examination to be graded."""


class Mucosa(MaskedPicture):
    """The views of mucosa have everything but the tissue filled with one colour."""

    fill = NEUTRAL_MUCOSA


class UcPipeline(Pipeline):
    """The UC pipeline scores each still, and then judges the stills of an examination together."""

    expected_images = "white-light colonoscopy images"
    preprocessing = "The field of view is cut out and scaled; borders and insets are filled with one colour."
    network_types = {"classifier": UcNetwork}  # noqa: RUF012
    optional_weights = ("classifier.examination_calibration.*",)

    @property
    def network(self) -> UcNetwork:
        return cast(UcNetwork, self.networks["classifier"])

    @staticmethod
    def find(picture: Picture) -> Mucosa | NotAssessed:
        field = find_field(picture.pixels, reddish)
        return field if isinstance(field, NotAssessed) else Mucosa(picture.pixels, field.area)

    def score(self, batch: Batch) -> None:
        network = self.network
        features = batch.encode(network.encoder)
        uc_features, location_features, patches = network([features.fused], features.tissue_share)
        logits = network.uc_classifier(patches.movedim(1, -1)).movedim(-1, 1)
        green = batch.inputs(network.encoder).pictures[:, 1]
        batch.keep(
            probability=network.calibration(tissue_mean(logits, features.tissue_share))[:, 0].sigmoid(),
            indeterminate=network.indeterminate_range.expand(len(logits), 2),
            mayo=(network.severity(uc_features) > network.cut_points).sum(dim=1),
            location=network.location_classifier(location_features).argmax(dim=1),
            evidence=_evidence(logits, features),
            thumbnail=(255 * functional.adaptive_avg_pool2d(green, THUMBNAIL_SHAPE)).round().flatten(1),
        )

    def finding(self, batch: Batch, row: int, outputs: Outputs) -> Finding:
        traits: dict[Trait, str] = {}
        if LOCATION in self.outputs:
            traits["location"] = LOCATIONS[int(outputs["location"])]
        if MAYO in self.outputs:
            traits["mayo"] = str(int(outputs["mayo"]))
        probability = float(outputs["probability"])
        positive = _call(probability, *outputs["indeterminate"].tolist())  # `conclude` may revise it.
        box = batch.inputs(self.network.encoder).views[row].box
        return Finding(
            statement=wording.IMAGE_STATEMENTS[positive],
            positive=positive,
            field_of_view=box,
            measurements={"uc_probability": probability},
            traits=traits,
            region=Region.from_scores("uc_evidence", box, outputs["evidence"]),
            notes={"thumbnail": outputs["thumbnail"].tolist()},
        )

    def conclude(self, outcomes: Sequence[Outcome], clinical: Clinical) -> Summary:
        findings = [each for each in outcomes if isinstance(each, Finding)]
        if persistence := float(self.network.persistence):
            smoothed = smooth([each.value for each in findings], float(self.network.prevalence), persistence)
            findings = [
                each.with_changes(
                    measurements=each.measurements | {"uc_probability_in_context": float(value)}
                )
                for each, value in zip(findings, smoothed, strict=True)
            ]
        inflammation = self.network.grader().grade(outcomes)
        indeterminate = self.network.indeterminate_range.tolist()
        findings = [_decided(each, _call(each.value, *indeterminate), inflammation) for each in findings]
        revised = iter(findings)
        questions = {MAYO: MAYO, LOCATION: "Segments and extent"}
        summary = Summary(
            wording.headline(inflammation),
            [next(revised) if isinstance(each, Finding) else each for each in outcomes],
            details=wording.details(inflammation, findings),
            not_assessed={
                question: NO_MODEL for output, question in questions.items() if output not in self.outputs
            },
            inflammation=inflammation,
        )
        # The figures of stress tests, such as those with a drawn inset, have longer names and do not decide.
        names = EXAMINATION_ACCURACY, EXAMINATION_ACCURACY + PUT_TOGETHER
        measured = [each for each in self.figures if each.name in names]
        if not measured:
            return summary.with_changes(statement=f"{summary.statement} {wording.NOT_MEASURED}")
        if measured[-1].clears_baseline:
            return summary
        return summary.with_changes(statement=wording.NOT_GRADED, details=[], inflammation=None)


def _call(probability: float, indeterminate_from: float, indeterminate_to: float) -> bool | None:
    return None if indeterminate_from <= probability < indeterminate_to else probability >= indeterminate_to


def _decided(finding: Finding, positive: bool | None, inflammation: Inflammation) -> Finding:
    """Give a finding its final call, and make it agree with the examination's grade."""
    statement = wording.IMAGE_STATEMENTS[positive]
    traits = dict(finding.traits)
    if "mayo" in traits and positive is not None:  # Active disease is Mayo 1 or more: the two must agree.
        traits["mayo"] = max(traits["mayo"], "1") if positive else "0"
    if positive is not False and inflammation.grade.activity == "none":
        traits.pop("mayo", None)  # It would contradict the examination's.
        statement = wording.ISOLATED if positive else statement
    region = finding.region if positive else None
    return finding.with_changes(statement=statement, positive=positive, traits=traits, region=region)


def _evidence(logits: Tensor, features: Features) -> Tensor:
    """Score each picture so that the third of its mucosa that speaks most for UC reaches one half."""
    weighted = torch.cat([logits * features.tissue_share, features.tissue_share], dim=1)
    for _ in range(2):
        weighted = functional.avg_pool2d(weighted, 3, stride=1, padding=1)
    local = weighted[:, :1] / weighted[:, 1:].clamp(min=1e-6)
    local = functional.interpolate(local, EVIDENCE_SHAPE, mode="bicubic")
    inside = (coarsen(features.tissue, like=local) > 0.5).flatten(1)
    # Masking with NaN keeps the shape. Selecting the pixels would wait for a GPU to count them.
    values = local.flatten(1).masked_fill(~inside, torch.nan)
    spread = (values - values.nanmean(dim=1, keepdim=True)).square().nanmean(dim=1, keepdim=True).sqrt()
    excess = (values - values.nanquantile(1 - EVIDENCE_SHARE, dim=1, keepdim=True)) / spread.clamp(min=1e-6)
    return excess.sigmoid().nan_to_num().view(-1, *EVIDENCE_SHAPE)
