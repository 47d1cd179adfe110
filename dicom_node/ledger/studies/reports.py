"""This module puts a report's results in the spool, and says which reports it follows."""

from collections.abc import Iterable

from pydicom import Dataset

from dicom_node.imaging.headers import dataset
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.tables import Result, Study
from dicom_node.results.encoder import ResultFile


def store(spool: Spool, study_id: int, file: ResultFile) -> Result:
    """Write a result to the spool, and return the row that is to name it."""
    stored = spool.store(f"results/{study_id}-v{file.first_version}-{file.name}-", file.content)
    return Result(
        kind=file.kind,
        series_uid=file.series_uid,
        sop_class_uid=file.sop_class_uid,
        sop_instance_uid=file.sop_instance_uid,
        first_version=file.first_version,
        content_sha256=file.content_sha256,
        path=stored.path,
        sha256=stored.sha256,
    )


def cited(results: Iterable[Result]) -> list[Dataset]:
    """Return the UIDs by which another DICOM object refers to each result."""
    return [
        dataset(
            SeriesInstanceUID=each.series_uid,
            SOPClassUID=each.sop_class_uid,
            SOPInstanceUID=each.sop_instance_uid,
        )
        for each in results
    ]


def predecessors(study: Study, version: int) -> list[Dataset]:
    """List all SRs before a version, since a destination may have missed the last one."""
    earlier = (report for report in study.reports if report.version < version)
    return cited(result for report in earlier for result in report.results if result.kind == "SR")
