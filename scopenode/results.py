"""The Python API returns these plain objects."""

from dataclasses import dataclass, field
from typing import Any

from pydicom import Dataset

from models.findings import Mask, Region


@dataclass(frozen=True)
class ImageResult:
    """An image result is the answer for one still, or for one frame of a clip."""

    statement: str
    """The statement is the report's sentence. It starts with "Not assessed" where there is no finding."""
    positive: bool | None
    """It is None if the image was not assessed, or the model cannot tell."""
    findings: dict[str, Any] = field(repr=False)
    """This is the image's entry in findings.json."""
    _region: Region | None = field(repr=False)
    _size: tuple[int, int] = field(repr=False)

    def mask(self) -> Mask | None:
        """Return what the model outlined, at the image's own size, or None if it has no outline."""
        return self._region.mask(*self._size) if self._region else None


@dataclass(frozen=True)
class StudyResult:
    """A study result holds all that the node would have filed for one study."""

    summary: str
    """The summary is the report's headline."""
    pipeline: str | None
    """It is None for a study that the node would hold. The summary then says why."""
    images: list[ImageResult] = field(repr=False)
    """The images are in capture order."""
    findings: dict[str, Any] = field(repr=False)
    """This is the study's entry in findings.json."""
    dicom: list[Dataset] = field(repr=False)
    """These are the SEGs, the overlays and, last, the SR."""
