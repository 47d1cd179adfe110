"""Outlines lesions and suggests biopsy sites in each still, with whichever networks a bundle has."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from models.colposcopy.case import conclude_case
from models.colposcopy.cervix import Colpophotograph, find_colpophotograph
from models.colposcopy.classifier import STAINS, CaseClassifier
from models.colposcopy.detector import Detector
from models.colposcopy.outputs import ACETOWHITE_SITES, AREAS, HSIL_SITES, PPV, REGION_KINDS
from models.colposcopy.segmenter import Segmenter
from models.colposcopy.sites import acetowhite_sites, detected_sites
from models.findings import (
    NO_MODEL,
    Clinical,
    Finding,
    NotAssessed,
    Outcome,
    Picture,
    Region,
    Site,
    Stain,
    Summary,
)
from models.nets.encoder import pictures_of
from models.pipeline import Batch, Pipeline, Subject

MIN_SHARE = 0.005
"""Of the cervix. Anything smaller is a speck."""
DOUBT = {torch.bfloat16: 0.1, torch.float16: 0.01, torch.int16: 0.01}
"""How near the threshold a logit is in doubt. The other two round ten times as finely as bf16."""


class ColposcopyPipeline(Pipeline):
    subject = "images of the cervix"
    preprocessing = (
        "Segmenters and detectors see the lit field without its borders; the classifier sees the cervix."
    )
    network_types = {  # noqa: RUF012
        "classifier": CaseClassifier,
        "acetic_segmenter": Segmenter,
        "iodine_segmenter": Segmenter,
        "acetic_detector": Detector,
        "iodine_detector": Detector,
    }

    find = staticmethod(find_colpophotograph)

    @property
    def classifier(self) -> CaseClassifier | None:
        return cast(CaseClassifier | None, self.networks.get("classifier"))

    def admit(self, picture: Picture) -> Subject | NotAssessed:
        found = super().admit(picture)
        if isinstance(found, Colpophotograph) and not any(
            name == "classifier" or name.startswith(found.stain) for name in self.networks
        ):
            return NotAssessed(reason=f"{NO_MODEL} for {found.stain} images (told by {found.stain_basis})")
        return found

    def examine(self, batch: Batch, rows: Sequence[int]) -> list[Outcome]:
        photographs, views = cast(Sequence[Colpophotograph], batch.subjects), batch.views(self.screen.encoder)
        findings = {
            row: Finding(
                statement=f"Lesions not outlined: {NO_MODEL}",
                positive=None,
                field_of_view=views[row].box,
                traits={"stain": photographs[row].stain, "stain_basis": photographs[row].stain_basis},
                notes={"sharpness": [views[row].sharpness]},
            )
            for row in rows
        }
        for stain in STAINS:
            if stained := [row for row in rows if photographs[row].stain == stain]:
                self._segment(batch, stain, stained, findings)
                self._detect(batch, stain, stained, findings)
                self._embed(batch, stain, stained, findings)
        return list(findings.values())

    def conclude(self, outcomes: Sequence[Outcome], clinical: Clinical) -> Summary:
        return conclude_case(outcomes, clinical, self.classifier, self.outputs)

    def _segment(self, batch: Batch, stain: Stain, rows: list[int], findings: dict[int, Finding]) -> None:
        if not isinstance(segmenter := self.networks.get(f"{stain}_segmenter"), Segmenter):
            return
        views, grids, _ = batch.encode(segmenter.encoder, rows)
        threshold, encoder = segmenter.threshold.logit().cpu(), segmenter.encoder

        def logits(grids: Sequence[Tensor]) -> Tensor:
            return functional.interpolate(segmenter(grids), views[0].tissue.shape, mode="bilinear")[
                :, 0
            ].cpu()

        for row, view, each in zip(rows, views, logits(grids), strict=True):
            if encoder.read_exactly and _is_faint((each - threshold).numpy()[view.tissue], encoder.precision):
                [each] = logits(encoder(pictures_of([view]), encoder.read_exactly))
            photograph = cast(Colpophotograph, batch.subjects[row])
            scores = (each - threshold).sigmoid().numpy() * view.tissue
            outlined = scores >= 0.5
            share = float(outlined.sum() / (outlined | (view.place(photograph.cervix) > 127)).sum())
            if share < MIN_SHARE:
                statement = f"No {AREAS[stain].lower()} outlined"
                findings[row] = findings[row].but(
                    statement=statement, positive=False, measurements={"lesion_share": 0.0}
                )
                continue
            sites: Iterable[Site] = ()
            if stain == "acetic" and ACETOWHITE_SITES in self.outputs:
                sites = acetowhite_sites(photograph, view, each.sigmoid().numpy(), outlined)
            findings[row] = findings[row].but(
                statement=f"{AREAS[stain]} outlined",
                positive=True,
                measurements={"lesion_share": share},
                region=Region.from_scores(REGION_KINDS[stain], view.box, scores[view.window]),
                sites=self._with_ppv(sites, ACETOWHITE_SITES),
            )

    def _detect(self, batch: Batch, stain: Stain, rows: list[int], findings: dict[int, Finding]) -> None:
        if not isinstance(detector := self.networks.get(f"{stain}_detector"), Detector):
            return
        for row in rows:  # One at a time: at full size, a batch gains nothing and takes gigabytes.
            view = batch.views(detector.encoder)[row]
            [detections] = detector.network(list(pictures_of([view])))
            sites = detected_sites(cast(Colpophotograph, batch.subjects[row]), view, detections)
            findings[row] = findings[row].but(sites=self._with_ppv(sites, HSIL_SITES[stain]))

    def _embed(self, batch: Batch, stain: Stain, rows: list[int], findings: dict[int, Finding]) -> None:
        if self.classifier is None:
            return
        close_ups = Batch([cast(Colpophotograph, batch.subjects[row]).close_up for row in rows])
        _, grids, cervix = close_ups.encode(self.classifier.encoders[stain], range(len(rows)))
        for row, embedding in zip(rows, self.classifier.embed(stain, grids, cervix).tolist(), strict=True):
            findings[row] = findings[row].but(notes=findings[row].notes | {"embedding": embedding})

    def _with_ppv(self, sites: Iterable[Site], output: str) -> tuple[Site, ...]:
        ppv = next((each.value for each in self.figures if (each.output, each.name) == (output, PPV)), None)
        return tuple(site.model_copy(update={"ppv": ppv}) for site in sites)


def _is_faint(logits: NDArray[np.float32], precision: torch.dtype) -> bool:
    """So much lies near the threshold that rounding could move the outline."""
    in_doubt = np.mean(np.abs(logits) < DOUBT.get(precision, 0))
    return bool(in_doubt > max(0.12 * np.mean(logits >= 0), MIN_SHARE / 10))


PIPELINE = ColposcopyPipeline
