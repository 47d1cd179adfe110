"""Puts a report's results in the spool, and says which reports it follows."""

from collections.abc import Iterable

from pydicom import Dataset

from dicom_node.imaging.headers import dataset
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.tables import Result, Study
from dicom_node.results.filing import ResultFile


def store(spool: Spool, study_id: int, version: int, files: Iterable[ResultFile]) -> list[Result]:
    return [
        Result(
            kind=file.kind,
            series_uid=file.series_uid,
            sop_class_uid=file.sop_class_uid,
            sop_instance_uid=file.sop_instance_uid,
            **spool.store(f"results/{study_id}-v{version}-{file.name}-", file.content)._asdict(),
        )
        for file in files
    ]


def cited(results: Iterable[Result]) -> list[Dataset]:
    return [
        dataset(
            SeriesInstanceUID=each.series_uid,
            SOPClassUID=each.sop_class_uid,
            SOPInstanceUID=each.sop_instance_uid,
        )
        for each in results
    ]


def predecessors(study: Study) -> list[Dataset]:
    """All earlier SRs, since a destination may have missed the last one."""
    return cited(result for report in study.reports for result in report.results if result.kind == "SR")
