"""This module gives each colonoscopy still a probability of inflammation, and grades the examination."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.card import PUT_TOGETHER, Architecture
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
from models.pipeline import Batch, MaskedPicture, Pipeline
from models.uc import wording
from models.uc.network import LOCATIONS, UcNetwork
from models.uc.smoothing import smooth
from models.view import View, find_field, reddish, resize

UC = "UC probability"
MAYO = "Mayo grade"
LOCATION = "Location"

# The fill is a constant, so that the shape of a border or an inset says as little as possible.
NEUTRAL_MUCOSA = np.array([170, 105, 90], np.uint8)
EVIDENCE_SHAPE = (112, 112)
EVIDENCE_SHARE = 1 / 3
THUMBNAIL_SHAPE = (8, 8)

EXAMINATION_ACCURACY = "balanced accuracy by examination"
"""The figure that must clear its baseline for an examination to be graded."""


class Mucosa(MaskedPicture):
    """The views of mucosa have everything but the tissue filled with one colour."""

    def view(self, architecture: Architecture) -> View:
        view = super().view(architecture)
        return replace(view, pixels=np.where(view.tissue[..., None], view.pixels, NEUTRAL_MUCOSA))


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

    def examine(self, batch: Batch, rows: Sequence[int]) -> list[Outcome]:
        network = self.network
        views, feature_maps, tissue = batch.encode(network.encoder, rows)
        uc_features, location_features, patches = network(feature_maps, tissue)
        logits = network.uc_classifier(patches.movedim(1, -1)).movedim(-1, 1)
        probabilities = network.calibration(tissue_mean(logits, tissue))[:, 0].sigmoid()
        grades = (network.severity(uc_features) > network.cut_points).sum(dim=1)
        locations = network.location_classifier(location_features).argmax(dim=1)
        findings: list[Outcome] = []
        for row, view in enumerate(views):
            traits: dict[Trait, str] = {}
            if LOCATION in self.outputs:
                traits["location"] = LOCATIONS[locations[row]]
            if MAYO in self.outputs:
                traits["mayo"] = str(int(grades[row]))
            positive = self._is_positive(float(probabilities[row]))  # `conclude` may revise it.
            findings.append(
                Finding(
                    statement=wording.IMAGE_STATEMENTS[positive],
                    positive=positive,
                    field_of_view=view.box,
                    measurements={"uc_probability": float(probabilities[row])},
                    traits=traits,
                    region=_evidence(view, logits[row], tissue[row]),
                    notes={"thumbnail": resize(view.pixels, THUMBNAIL_SHAPE)[..., 1].flatten().tolist()},
                )
            )
        return findings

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
        findings = [self._decided(each, inflammation) for each in findings]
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

    def _is_positive(self, probability: float) -> bool | None:
        if self.network.indeterminate_from <= probability < self.network.indeterminate_to:
            return None
        return bool(probability >= self.network.indeterminate_to)

    def _decided(self, finding: Finding, inflammation: Inflammation) -> Finding:
        positive = self._is_positive(finding.value)
        statement = wording.IMAGE_STATEMENTS[positive]
        traits = dict(finding.traits)
        if "mayo" in traits and positive is not None:  # Active disease is Mayo 1 or more: the two must agree.
            traits["mayo"] = max(traits["mayo"], "1") if positive else "0"
        if positive is not False and inflammation.grade.activity == "none":
            traits.pop("mayo", None)  # It would contradict the examination's.
            statement = wording.ISOLATED if positive else statement
        region = finding.region if positive else None
        return finding.with_changes(statement=statement, positive=positive, traits=traits, region=region)


def _evidence(view: View, logits: Tensor, tissue: Tensor) -> Region:
    """Outline the third of the mucosa whose neighbourhoods speak most for UC."""
    share = coarsen(tissue, like=logits)
    weighted = torch.cat([logits * share, share])
    for _ in range(2):
        weighted = functional.avg_pool2d(weighted, 3, stride=1, padding=1)
    local = weighted[:1] / weighted[1:].clamp(min=1e-6)
    local = functional.interpolate(local[None], EVIDENCE_SHAPE, mode="bicubic")[0, 0]
    inside = coarsen(tissue, like=local)[0] > 0.5
    excess = (local - local[inside].quantile(1 - EVIDENCE_SHARE)) / local[inside].std().clamp(min=1e-6)
    return Region.from_scores("uc_evidence", view.box, (excess.sigmoid() * inside).cpu().numpy())
