"""ScopeNode's Python API analyses DICOM files, pydicom data sets and arrays. See docs/python.md."""

from dicom_node import __version__
from models.errors import ScopeNodeError
from models.findings import Clinical
from scopenode.analysis import analyze_arrays, analyze_datasets, analyze_files
from scopenode.results import ImageResult, StudyResult

__all__ = [
    "Clinical",
    "ImageResult",
    "ScopeNodeError",
    "StudyResult",
    "__version__",
    "analyze_arrays",
    "analyze_datasets",
    "analyze_files",
]
