"""A signed report is written from what the clinician saw, and not by the model that is active now."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sqlalchemy.orm import Session

from dicom_node.clinical import records
from dicom_node.ledger.registry import bundle_store
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import sign_offs
from dicom_node.ledger.tables import Study
from dicom_node.results import patient_study
from dicom_node.results.assessment import StudyAssessment
from dicom_node.results.verification import Verification
from dicom_node.settings.laboratory import Laboratory
from models.card import Bundle
from models.findings import Clinical
from models.plugins import PipelineName
from workers.analyst import AssessedImage, in_capture_order


class SignedReport(NamedTuple):
    """A signed report holds the columns of the sign-off that is in force for a study."""

    sign_off_id: int
    bundle_checksum: str | None
    verification: str
    shown: str

    def assessment(
        self,
        pipeline: PipelineName,
        paths: Mapping[str, Path],
        patient: bytes,
        exported: Clinical,
        laboratory: Laboratory,
        spool: Spool,
    ) -> StudyAssessment:
        """Return the content of the signed version. `paths` holds the images, by their checksums."""
        shown = sign_offs.ShownReport.model_validate_json(self.shown)
        images = [AssessedImage(path, checksum, shown.frames[checksum]) for checksum, path in paths.items()]
        stills = in_capture_order(images)
        bundle = None
        if checksum := self.bundle_checksum:
            bundle = Bundle.open(bundle_store.folder(spool.root, checksum), checksum=checksum)
        in_headers = records.from_headers(
            (still.header for still in stills), patient_study.as_dataset(patient), laboratory
        )
        return StudyAssessment(
            pipeline,
            bundle,
            stills,
            shown.summary.with_changes(outcomes=[still.outcome for still in stills]),
            input_sha256=hashlib.sha256(repr((self, sorted(paths))).encode()).hexdigest(),
            clinical=records.combined(in_headers, exported),
            validated=shown.validated,
            patient_study=patient,
            verification=Verification.model_validate_json(self.verification),
        )


def signed_report(session: Session, study: Study) -> SignedReport | None:
    """Return the sign-off that the study's next report is to carry, if there is one."""
    if not (sign_off := sign_offs.in_force(session, study)):
        return None
    return SignedReport(sign_off.id, sign_off.bundle_checksum, sign_off.verification, sign_off.shown)
