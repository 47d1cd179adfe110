"""This module compares an incoming image with a known one that has its SOP Instance UID."""

from contextlib import suppress
from pathlib import Path

from dicom_node.isolation import SubprocessError, in_subprocess
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies.intake import Comparison, IncomingImage
from dicom_node.ledger.tables import Image
lazy from dicom_node.imaging import comparison
lazy from dicom_node.results.assessment import FRAMES


def compare(spool: Spool, incoming: IncomingImage, known: Image) -> Comparison:
    """Compare the pixels' bytes and, where those differ, the decoded pictures."""
    is_intact = not known.purged and spool.is_intact(known.path, known.sha256)
    if known.pixel_sha256 == incoming.header.pixel_sha256:
        return Comparison(True, is_intact)
    if not is_intact and not known.purged and not known.assessment:
        return Comparison(True, is_intact)  # Nothing is left of the first copy, and nothing rests on it.
    with suppress(SubprocessError):  # A picture that crashes its decoder equals no other.
        known_file = spool.root / known.path if is_intact else None
        is_same = in_subprocess(
            _decode_and_compare, spool.root / incoming.file.path, known_file, known.assessment
        )
        return Comparison(is_same, is_intact)
    return Comparison(False, is_intact)


def _decode_and_compare(file: Path, known_file: Path | None, assessment: str | None) -> bool:
    """Compare in the node's subprocess, since the decoders take more memory than the node may."""
    if known_file:
        return comparison.same_picture(file, known_file)
    frames = FRAMES.validate_json(assessment or "[]")
    return any(
        each.thumbnail and comparison.matches_thumbnail(file, each.frame, each.thumbnail) for each in frames
    )
