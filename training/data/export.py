"""This module turns a node's studies and their reviews into a data set that holds no identifiers."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, cast, get_args

import cv2
from pydicom import Dataset
from sqlalchemy import exists, func, select
from tqdm import tqdm

from dicom_node.clinical import records
from dicom_node.errors import UserError
from dicom_node.imaging.frames import open_frames
from dicom_node.imaging.headers import caption, text
from dicom_node.imaging.samples import DecodeError
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.review import pseudonyms, reviews
from dicom_node.ledger.review.pseudonyms import patient_of
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import findings, sign_offs
from dicom_node.ledger.studies.clinical import record_of
from dicom_node.ledger.studies.findings import ListedFrame
from dicom_node.ledger.tables import Image, Pseudonym, State, Study
from dicom_node.results.verification import Verification
from models.colposcopy.stain_words import described_stain
from models.findings import BY_DESCRIPTION, Pixels, Stain
from models.plugins import SPECS, PipelineName
from models.spec import Labels, LabelValue
from training.data.manifest import HEADINGS, VALIDATION_FILE, Sample, write_manifest
from training.data.pre_annotations import carry_over, is_draft, write_outline
from training.data.redaction import redacted

SHORTER_SIDE = 1000
"""Larger pictures are halved while they stay above this, which is more than any recipe reads."""
OLDEST_AGE = 90
"""Higher ages are rare enough to identify a person."""
STUDIES_PER_TRANSACTION = 200
MAX_THREADS = 8
UNSETTLED = State.RECEIVING, State.ANALYSING, State.HELD, State.FAILED


@dataclass(frozen=True)
class Exported:
    """This record says what an export wrote, and what it left out."""

    training: list[Sample]
    validation: list[Sample]
    left_out: Counter[str]
    devices: dict[str, str]
    """Each device has the node's name for it here. That includes the station, so the data set lacks it."""


class Export:
    """An export writes one pipeline's studies into a folder, as pictures and a manifest."""

    def __init__(
        self, ledger: Ledger, spool: Spool, pipeline: PipelineName, out: Path, earlier: Path | None
    ) -> None:
        """`earlier` is an export whose corrected outlines are to be kept."""
        self.ledger = ledger
        self.spool = spool
        self.pipeline = pipeline
        self.out = out
        self.spec = SPECS[pipeline]
        outlines = earlier.glob("images/*/*.json") if earlier else ()
        self.corrected = {_identity(path): path for path in outlines if not is_draft(path)}
        if earlier and not self.corrected:
            raise UserError(
                f"{earlier} has no corrected or checked outlines. Name an earlier export's folder."
            )
        self.devices: dict[str, str] = {}

    def run(self, reviewed_only: bool, set_aside: float, keep: bool, actor: str) -> Exported:
        studies, kinds, left_out = self._choose(reviewed_only)
        with self.ledger.write() as session:
            names = pseudonyms.assign(session, kinds, set_aside)
        with self.ledger.read() as session:
            in_order = select(Study.device).group_by(Study.device).order_by(func.min(Study.id))
            self.devices = {name: f"device-{n}" for n, name in enumerate(session.scalars(in_order), 1)}
        self._record(studies, names, keep, actor)

        parts: dict[bool, list[Sample]] = {False: [], True: []}
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
        try:
            written = pool.map(lambda study: self._write(study, names[patient_of(study)]), studies)
            for study, outcomes in zip(
                studies, tqdm(written, "Exporting", len(studies), disable=None), strict=True
            ):
                parts[names[patient_of(study)].set_aside] += [o for o in outcomes if isinstance(o, Sample)]
                left_out.update(f"images {each}" for each in outcomes if isinstance(each, str))
        finally:
            pool.shutdown(cancel_futures=True)
        left_out.update("corrected outlines without their image" for _ in self.corrected)
        if not any(parts.values()):
            raise UserError(f"No image could be exported. Left out: {describe(left_out)}.")
        for name, samples in (VALIDATION_FILE, parts[True]), ("manifest.csv", parts[False]):
            if samples:
                write_manifest(self.out / name, samples)
        devices = {self.devices[study.device]: study.device for study in studies}
        return Exported(parts[False], parts[True], left_out, devices)

    def _choose(self, reviewed_only: bool) -> tuple[list[Study], dict[str, str], Counter[str]]:
        """Return the studies to export, each patient's stratum for the split, and what is left out."""
        studies = []
        kinds: dict[str, str] = {}
        left_out = Counter[str]()
        routed = select(
            Study,
            exists().where(Image.study_id == Study.id, ~Image.purged).label("has_images"),
        ).where(Study.route == self.pipeline)
        with self.ledger.read() as session:
            for study, has_images in session.execute(routed.order_by(Study.id)).all():
                if study.state in UNSETTLED or study.hold or not has_images:
                    left_out[f"studies {study.state if has_images else 'purged'}"] += 1
                    continue
                histology = record_of(session, study).histology
                if histology == "not biopsied":
                    histology = None
                reviewed = findings.labels(session, study).values()
                has_labels = any(each.labels or each.unclear or each.disputed for each in reviewed)
                has_reviews = bool(has_labels or sign_offs.of_current_report(session, study))
                is_positive = any(each.labels.get(self.spec.main_label) is True for each in reviewed)
                if reviewed_only and not (has_reviews or histology):
                    left_out["studies without labels"] += 1
                    continue
                for each in reviewed:
                    if self.spec.main_label not in each.disputed:
                        left_out.update(f"disputed labels for {name}" for name in each.disputed)
                studies.append(study)
                kind = f"{bool(histology)} {histology} {has_reviews} {is_positive}"
                kinds[patient_of(study)] = max(kind, kinds.get(patient_of(study), ""))
        if not studies:
            remedy = f"Left out: {describe(left_out)}" if left_out else "Send some, or run `scopenode pull`"
            raise UserError(f"The node has no {self.pipeline} study to export. {remedy}.")
        return studies, kinds, left_out

    def _record(self, studies: Sequence[Study], names: dict[str, Pseudonym], keep: bool, actor: str) -> None:
        """Audit the export before any picture is written. Short transactions let intake go on."""
        for start in range(0, len(studies), STUDIES_PER_TRANSACTION):
            with self.ledger.write() as session:
                for study in studies[start : start + STUDIES_PER_TRANSACTION]:
                    detail = {
                        "folder": str(self.out.absolute()),
                        "pseudonym": names[patient_of(study)].pseudonym,
                    }
                    audit.record(session, "study.exported", study.study_uid, actor, **detail)
                    if keep:
                        reviews.keep_for_training(session, session.get_one(Study, study.id), True, actor)

    def _write(self, study: Study, name: Pseudonym) -> list[Sample | str]:
        """Write a study's pictures, and return each frame's sample, or the reason why it has none."""
        with self.ledger.read() as session:
            frames = findings.frames(session, study)
            labels = findings.labels(session, study)
            record = record_of(session, study)
            sign_off = sign_offs.of_current_report(session, session.get_one(Study, study.id))
        verification = sign_offs.verification_of(sign_off) if sign_off else None
        ordered = all(frame.outcome for frame in frames)
        folder = self.out / "images" / name.pseudonym
        headers = []
        samples: list[Sample] = []
        faults: list[str] = []
        for frame, header, pixels in self._pictures(frames):
            if isinstance(pixels, str):
                faults.append(pixels)
                continue
            headers.append(header)
            review = labels.get((frame.image.id, frame.frame))
            # Without its label, the image would be exported with the model's own guess, such as of its stain.
            if review and self.spec.main_label in review.disputed:
                faults.append("whose reviewers disagree")
                continue
            image = folder / f"{study.id}-{frame.position:04}-{frame.image.id}.{frame.frame}.png"
            folder.mkdir(parents=True, exist_ok=True)
            image.write_bytes(cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes())
            sample = Sample(
                image,
                name.pseudonym,
                examination=str(study.id),
                order=frame.position if ordered else None,
                device=self.devices[study.device],
                generated=text(header, "SyntheticData") == "YES" or None,
            )
            if review:
                sample = _with_labels(sample, review.labels)
            if "stain" in self.spec.questions:
                sample = _with_stain(sample, frame, caption(header))
            if self._takes_outline(sample):
                sample = self._outlined(sample, frame, pixels, verification)
            if verification:
                sample = replace(sample, further_labels=(*sample.further_labels, *self._signed(verification)))
            samples.append(sample)
        if self.spec.takes_clinical_data:
            in_headers = records.from_headers(headers, laboratory=self.ledger.settings.laboratory)
            known = records.combined(in_headers, record.inputs).model_dump()
            known |= {"age": known["age"] and min(known["age"], OLDEST_AGE), "histology": record.histology}
            samples = [replace(sample, **known) for sample in samples]
        return [*samples, *faults]

    def _pictures(self, frames: Sequence[ListedFrame]) -> Iterator[tuple[ListedFrame, Dataset, Pixels | str]]:
        for image, of_image in groupby(frames, lambda frame: frame.image):
            waiting = list(of_image)
            try:
                if not self.spool.is_intact(image.path, image.sha256):
                    raise FileNotFoundError
                with open_frames(self.spool.root / image.path) as file:
                    for frame in waiting:
                        try:
                            pixels = redacted(file.decode(frame.frame, SHORTER_SIDE))
                            yield frame, file.header, "without a field of view" if pixels is None else pixels
                        except DecodeError:
                            yield frame, file.header, "that cannot be decoded"
            except FileNotFoundError:
                yield from ((frame, Dataset(), "missing from the spool, or damaged") for frame in waiting)

    def _signed(self, verification: Verification) -> list[tuple[str, LabelValue]]:
        """Return a sign-off as labels of the whole examination, by the names of their columns."""
        values = {**verification.entries, **self.spec.report_form.totals(verification.entries)}
        return [
            ("sign_off", verification.decision),
            *((f"signed_{name}", each) for name, each in values.items()),
        ]

    def _takes_outline(self, sample: Sample) -> bool:
        return self.spec.outlines_lesions and sample.stain not in ("saline", "green filter")

    def _outlined(
        self, sample: Sample, frame: ListedFrame, pixels: Pixels, verification: Verification | None
    ) -> Sample:
        """Give a sample its labelme file: a corrected one, the clinician's drawing, or the model's."""
        path = sample.image.with_suffix(".json")
        if corrected := self.corrected.pop(_identity(path), None):
            carry_over(corrected, path, sample.image)
            return replace(sample, region=path)
        region = frame.finding.region if frame.finding else None
        drawing = verification.drawing_of(frame.position) if verification else None
        # An outline that was merely accepted is still the model's own, and so is no label.
        is_drawn = drawing is not None and drawing.outline is not None
        if drawing and is_drawn:
            region = drawing.region()
        sites = drawing.biopsy_sites() if drawing else ()
        write_outline(path, sample.image, region, (pixels.shape[0], pixels.shape[1]), is_drawn, sites)
        return replace(sample, region=path)


def _with_labels(sample: Sample, labels: Labels) -> Sample:
    columns: dict[str, Any] = {name: value for name, value in labels.items() if name in HEADINGS}
    others = tuple(
        (name, value) for name, value in labels.items() if name not in HEADINGS and value is not None
    )
    return replace(sample, **columns, further_labels=others)


def _with_stain(sample: Sample, frame: ListedFrame, image_caption: str) -> Sample:
    """Give a sample the stain that serving assumed, unless a reviewer has named it."""
    if sample.stain:
        return sample
    traits = frame.outcome.traits if frame.outcome else {}
    if traits.get("stain") in get_args(Stain):
        is_guess = traits["stain_basis"] != BY_DESCRIPTION
        return replace(sample, stain=cast(Stain, traits["stain"]), stain_guessed=is_guess or None)
    return replace(sample, stain=described_stain(image_caption))


def describe(left_out: Counter[str]) -> str:
    return ", ".join(f"{count} {what}" for what, count in left_out.most_common())


def _identity(path: Path) -> tuple[str, str]:
    """Identify a file by patient, image and frame. A late image would change its position."""
    return path.parent.name, path.stem.rpartition("-")[2]
