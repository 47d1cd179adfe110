"""This module matches a laboratory's export with studies in files, by the rules that the node applies."""

from collections.abc import Mapping
from datetime import UTC, datetime

from dicom_node.clinical.exports import Export, sample_of
from dicom_node.clinical.matching import Examination, FiledResult, Matcher, loose
from dicom_node.clinical.records import Record
from dicom_node.settings.laboratory import Laboratory
from models.plugins import SPECS
from workers.offline.folders import StudyFiles


def match_export(
    export: Export, studies: Mapping[str, StudyFiles], laboratory: Laboratory
) -> tuple[dict[str, Record], list[str]]:
    """Return each colposcopy's values by its Study Instance UID, and the lines of the export's account."""
    examinations = list(map(_examination, studies.values()))
    entered_at = datetime.now(UTC)
    filed = [
        FiledResult(result, entered_at, laboratory.sample_days, laboratory.histology_days)
        for result in export.results
        if result.status != "cancelled"
    ]
    matcher = Matcher(filed, examinations)
    records = {each.study_uid: matcher.record_of(each) for each in examinations if each.is_colposcopy}
    matches = {sample_of(each.result): matcher.match(each) for each in filed}
    return records, [*export.notes, *export.account(matches)]


def _examination(files: StudyFiles) -> Examination:
    issuers = {name for each in files.identities for name in (each.issuer, each.universal_issuer) if name}
    pipeline = files.route.pipeline
    return Examination(
        files.first.study_uid,
        files.first.identity.patient_id,
        frozenset(issuers),
        files.first.identity.accession_number,
        files.day,
        bool(pipeline and SPECS[pipeline].takes_clinical_data),
        frozenset(loose(each.accession_number) for each in files.identities),
    )
