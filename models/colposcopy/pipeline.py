"""This module outlines lesions and suggests biopsy sites, with whichever networks a bundle has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from models.batch import Batch, Outputs
from models.colposcopy import stain_classifier, wording
from models.colposcopy.case import conclude_case
from models.colposcopy.cervix import Colpophotograph, find_colpophotograph
from models.colposcopy.classifier import STAINS, CaseClassifier, case_classifier
from models.colposcopy.detector import Detector
from models.colposcopy.outputs import HSIL_SITES, PPV, REGION_KINDS, SIL_AREAS, area_words
from models.colposcopy.provisional import GREEN_FILTER_NOTE
from models.colposcopy.segmenter import Segmenter
from models.colposcopy.sites import detected_sites
from models.colposcopy.stain import AssignedStain, assign_stains
from models.colposcopy.stain_classifier import StainClassifier, colour_percentiles
from models.colposcopy.stain_words import described_stain
from models.findings import (
    BY_COLOUR,
    BY_DESCRIPTION,
    BY_REVIEW,
    NO_MODEL,
    SALINE_OR_ACETIC,
    BiopsySite,
    Clinical,
    Finding,
    NotAssessed,
    Outcome,
    Picture,
    Region,
    Stain,
    Summary,
)
from models.model import PictureSource
from models.nets.encoder import Encoder
from models.pipeline import Pipeline
from models.screen import Screen
from models.view import MaskedPicture

MIN_SHARE = 0.005
"""An outline under this share of the cervix is a speck, and is dropped."""


class ColposcopyPipeline(Pipeline):
    """The colposcopy pipeline tells each picture's stain, and runs that stain's networks on it."""

    expected_images = "images of the cervix"
    preprocessing = (
        "Segmenters and detectors see the lit field without its borders; the classifier sees the cervix."
    )
    network_types = {  # noqa: RUF012
        "classifier": case_classifier,
        "acetic_segmenter": Segmenter,
        "iodine_segmenter": Segmenter,
        "acetic_detector": Detector,
        "iodine_detector": Detector,
    }

    optional_weights = (f"{stain_classifier.NAME}.*", "*_segmenter.min_peak", "*_detector.threshold")

    find = staticmethod(find_colpophotograph)

    def __init__(self, screen: Screen, networks: Mapping[str, nn.Module], *others: Any, **named: Any) -> None:
        stains = networks.get(stain_classifier.NAME) or StainClassifier.reference()
        self.stain_classifier = cast(StainClassifier, stains)
        super().__init__(screen, {**networks, stain_classifier.NAME: stains}, *others, **named)

    @property
    def classifier(self) -> CaseClassifier | None:
        return cast(CaseClassifier | None, self.networks.get("classifier"))

    @property
    def batched_encoders(self) -> list[Encoder]:
        own_batches = [each.encoder for each in self.networks.values() if isinstance(each, Detector)]
        return [each for each in super().batched_encoders if each not in own_batches]

    def _classifies(self, stain: Stain) -> bool:
        return self.classifier is not None and stain in self.classifier.encoders

    def admit(self, picture: Picture) -> MaskedPicture | NotAssessed:
        """Tell the stain from this picture alone, so that work can start. `reconsider` settles it."""
        found = super().admit(picture)
        if not isinstance(found, Colpophotograph):
            return found
        colours = colour_percentiles(found.middle)
        if stain := picture.stain:
            basis = BY_REVIEW
        elif stain := described_stain(picture.caption):
            basis = BY_DESCRIPTION
        else:
            stain = stain_classifier.CLASSES[self.stain_classifier([colours]).argmax()]
            basis = BY_COLOUR
        assigned = AssignedStain(stain, basis)
        stained = replace(found, stain=stain, traits=assigned.traits, colours=colours)
        return self._decline_stain(assigned, colours) or stained

    def reconsider(
        self, outcomes: Sequence[Outcome], picture_at: PictureSource, reviewed: Mapping[int, Stain]
    ) -> list[Outcome]:
        revised = list(outcomes)

        def stained(index: int, stain: Stain | None) -> Picture | NotAssessed:
            picture = picture_at(index)
            return replace(picture, stain=stain) if isinstance(picture, Picture) else picture

        def assess_again(stains: Mapping[int, Stain | None]) -> None:
            pictures = starmap(stained, stains.items())
            for index, outcome in zip(stains, self.assess(pictures), strict=True):
                revised[index] = outcome

        # A stored outcome may lack its colours.
        unmeasured = (index for index, each in enumerate(outcomes) if "colours" not in each.notes)
        assess_again({i: None for i in unmeasured if i in reviewed or isinstance(outcomes[i], Finding)})
        assignments = assign_stains(self.stain_classifier, revised, reviewed)
        misread: dict[int, Stain | None] = {}
        for index, assigned in assignments.items():
            stain = cast(Stain, "acetic" if assigned.stain == SALINE_OR_ACETIC else assigned.stain)
            if declined := self._decline_stain(
                assigned._replace(stain=stain), revised[index].notes["colours"]
            ):
                revised[index] = declined
            elif stain != revised[index].traits["stain"]:
                misread[index] = stain
        assess_again(misread)
        return [_with_stain(each, assignments.get(index)) for index, each in enumerate(revised)]

    def _decline_stain(self, assigned: AssignedStain, colours: list[float]) -> NotAssessed | None:
        """Decline a picture if no network reads its stain."""
        stain, basis = assigned
        if stain not in STAINS:
            reason = f"no model reads {stain} images"
        elif not (self._classifies(stain) or any(name.startswith(stain) for name in self.networks)):
            reason = f"{NO_MODEL} for {stain} images"
        else:
            return None
        return NotAssessed(
            reason=f"{reason} (told by {basis})", traits=assigned.traits, notes={"colours": colours}
        )

    def score(self, batch: Batch) -> None:
        photographs = cast(Sequence[Colpophotograph], batch.pictures)
        for stain in STAINS:
            if rows := [row for row, each in enumerate(photographs) if each.stain == stain]:
                self._segment(batch, stain, rows)
                self._embed(batch, stain, rows)

    def finding(self, batch: Batch, row: int, outputs: Outputs) -> Finding:
        photograph = cast(Colpophotograph, batch.pictures[row])
        stain = cast(Stain, photograph.stain)
        notes = {"sharpness": [float(outputs["sharpness"])], "colours": photograph.colours}
        if stain == "acetic" and photograph.traits["stain_basis"] == BY_DESCRIPTION:
            [chances] = self.stain_classifier([photograph.colours]).tolist()
            notes[GREEN_FILTER_NOTE] = [chances[stain_classifier.CLASSES.index("green filter")]]
        if "embedding" in outputs:
            notes["embedding"] = outputs["embedding"].tolist()
        finding = Finding(
            statement=wording.NOT_OUTLINED,
            positive=None,
            field_of_view=batch.inputs(self.screen.encoder).views[row].box,
            traits=photograph.traits,
            sites=self._detect(photograph, stain),
            notes=notes,
        )
        if not (segmenter := self._segmenter(stain)):
            return finding
        opening, within = area_words(stain, self.outputs)
        share = float(outputs["lesion_share"])
        if share < MIN_SHARE or outputs["is_faint"]:
            statement = f"No {within} outlined"
            return finding.with_changes(
                statement=statement, positive=False, measurements={"lesion_share": 0.0}
            )
        view = batch.inputs(segmenter.encoder).views[row]
        kind = "sil" if SIL_AREAS[stain] in self.outputs else REGION_KINDS[stain]
        return finding.with_changes(
            statement=f"{opening} outlined",
            positive=True,
            measurements={"lesion_share": share},
            region=Region.from_scores(kind, view.box, outputs["lesion_scores"][view.window]),
        )

    def conclude(self, outcomes: Sequence[Outcome], clinical: Clinical) -> Summary:
        return conclude_case(outcomes, clinical, self.classifier, self.outputs)

    def _segmenter(self, stain: Stain) -> Segmenter | None:
        return cast(Segmenter | None, self.networks.get(f"{stain}_segmenter"))

    def _segment(self, batch: Batch, stain: Stain, rows: list[int]) -> None:
        if not (segmenter := self._segmenter(stain)):
            return
        features = batch.encode(segmenter.encoder, rows)
        tissue = features.tissue[:, 0]
        logits = functional.interpolate(segmenter(features.maps), tissue.shape[1:], mode="bilinear")[:, 0]
        scores = (logits - segmenter.threshold.logit()).sigmoid() * tissue
        outlined = scores >= 0.5
        views = batch.inputs(segmenter.encoder).views
        photographs = cast(Sequence[Colpophotograph], batch.pictures)
        cervix = self.runtime.tensor(
            np.stack([views[row].place(photographs[row].cervix) > 127 for row in rows])
        )
        batch.keep(
            rows,
            lesion_scores=scores,
            lesion_share=outlined.sum(dim=(1, 2)) / (outlined | cervix).sum(dim=(1, 2)),
            is_faint=logits.masked_fill(tissue == 0, -torch.inf).amax(dim=(1, 2)) < segmenter.min_peak,
        )

    def _embed(self, batch: Batch, stain: Stain, rows: list[int]) -> None:
        if self.classifier is None or not self._classifies(stain):
            return
        close_ups = Batch([cast(Colpophotograph, batch.pictures[row]).close_up for row in rows], self.runtime)
        features = close_ups.encode(self.classifier.encoders[stain])
        batch.keep(rows, embedding=self.classifier.embed(stain, features.maps, features.tissue))

    def _detect(self, photograph: Colpophotograph, stain: Stain) -> tuple[BiopsySite, ...]:
        """Suggest biopsy sites for one picture.

        A detector takes no batch: it waits for its own proposals, and a batch at full size takes gigabytes.
        """
        if not isinstance(detector := self.networks.get(f"{stain}_detector"), Detector):
            return ()
        [view], pictures, _ = Batch([photograph], self.runtime).inputs(detector.encoder)
        [detections] = detector.network(list(pictures))
        found = detected_sites(photograph, view, detections)
        sites = [site for site in found if site.confidence >= float(detector.threshold)]
        return self._with_ppv(sites, HSIL_SITES[stain])

    def _with_ppv(self, sites: Sequence[BiopsySite], output: str) -> tuple[BiopsySite, ...]:
        ppv = next((each.value for each in self.figures if (each.output, each.name) == (output, PPV)), None)
        return tuple(site.model_copy(update={"ppv": ppv}) for site in sites)


def _with_stain(outcome: Outcome, assigned: AssignedStain | None) -> Outcome:
    if assigned is None:
        return outcome
    if assigned.stain == SALINE_OR_ACETIC and isinstance(outcome, Finding):
        return Finding(
            statement=wording.MAY_PRECEDE_ACID,
            positive=None,
            field_of_view=outcome.field_of_view,
            traits=assigned.traits,
            notes=outcome.notes,
        )
    return outcome.with_changes(traits=assigned.traits)
