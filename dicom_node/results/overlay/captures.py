"""This module writes pages of findings as Secondary Captures, for viewers that show neither SR nor SEG."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import cv2
import highdicom as hd
import numpy as np
from PIL import Image

from dicom_node.imaging.frames import open_frames
from dicom_node.results import codes
from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.encoder import FORMATS, PLACEHOLDERS, ResultEncoder, ResultFile
from dicom_node.results.overlay.annotation import annotated
from dicom_node.results.overlay.page import AMBER, BLUE, GAP, INK, INNER_WIDTH, MUTED, PANEL, Page
from models.findings import WORKING_SIZE, Finding, NotAssessed, Pixels, percent

SERIES_NUMBER = 9001
TILES = 6
TILES_PER_ROW = 3
TILE_WIDTH = (INNER_WIDTH + GAP) // TILES_PER_ROW - GAP
CAPTION_HEIGHT = 56
CHART_HEIGHT = 72
BAR_COLOURS = {True: AMBER, False: BLUE, None: MUTED}


class Tile(NamedTuple):
    """A tile is a still's picture with its finding drawn on it, scaled for a page."""

    still: Still
    finding: Finding
    picture: Image.Image


def overlays(encoder: ResultEncoder) -> Iterator[ResultFile]:
    """Write a page for each still with an outlined lesion or a biopsy site, and one for the study."""
    study = encoder.study
    most_affected = sorted(study.findings, key=lambda pair: _severity(pair[1]), reverse=True)[:TILES]
    ranks = {still.position: rank for rank, (still, _) in enumerate(most_affected)}
    with_page = {still.position for still, finding in study.findings if _has_page(still, finding, ranks)}
    positions = ranks.keys() | with_page
    shown = [(still, finding) for still, finding in study.findings if still.position in positions]
    tiles = {}
    for still, finding, pixels in _with_pixels(shown):
        if still.position in ranks:
            tiles[ranks[still.position]] = _tile(still, finding, pixels, TILE_WIDTH, 4 * TILE_WIDTH // 5)
        if still.position in with_page:
            tile = _tile(still, finding, pixels, INNER_WIDTH, 2 * INNER_WIDTH // 3)
            yield _capture(encoder, _still_page(study, tile), still)
    yield _capture(encoder, _study_page(study, [tiles[rank] for rank in sorted(tiles)]), None)


def _has_page(still: Still, finding: Finding, most_affected: Container[int]) -> bool:
    """Tell whether a still gets a page of its own.

    A clip shows one lesion in frame after frame, so an outline alone does not earn each of them a page.
    """
    outlined = finding.region is not None and codes.SEGMENTS[finding.region.kind].is_lesion
    return bool(finding.sites) or (
        outlined and (not still.frame_reference or still.position in most_affected)
    )


def _with_pixels(findings: Iterable[tuple[Still, Finding]]) -> Iterator[tuple[Still, Finding, Pixels]]:
    """Add each still's pixels. A clip is opened once, and decoded from the key frame before each still."""
    for path, of_file in groupby(findings, key=lambda pair: pair[0].path):
        with open_frames(path) as frames:
            for still, finding in of_file:
                pixels = frames.decode(still.frame, WORKING_SIZE) if still.pixels is None else still.pixels
                yield still, finding, pixels


def _study_page(study: StudyAssessment, tiles: list[Tile]) -> Image.Image:
    page = _new_page(study)
    page.paragraph(study.statement, 23, INK)
    if not study.statement.isascii():
        page.paragraph("These words are transliterated. See also the report.")
    for detail in study.summary.details:
        page.paragraph(detail, colour=INK)
    page.space()
    if study.findings:
        measured = [finding.measurements for _, finding in study.findings if finding.measurements]
        if measured:
            *_, measure = measured[0]  # A finding's statement rests on its last measurement.
            page.paragraph(
                f"{codes.MEASURES[measure].meaning}, in capture order. A cross means not assessed."
            )
            _bar_chart(page, study.stills)
        regions = [tile.finding.region for tile in tiles]
        labels = {codes.SEGMENTS[region.kind].label for region in regions if region}
        legend = f" Outlined: {'; '.join(sorted(labels))}." if labels else ""
        page.paragraph(f"The most affected images.{legend}")
        page.space(4)
        for start in range(0, len(tiles), TILES_PER_ROW):
            _row(page, tiles[start : start + TILES_PER_ROW], TILE_WIDTH)
    reasons = Counter(
        still.outcome.reason for still in study.stills if isinstance(still.outcome, NotAssessed)
    )
    for reason, count in reasons.most_common():
        page.paragraph(f"{count} {'image' if count == 1 else 'images'} not assessed: {reason}.", colour=INK)
    questions = study.summary.not_assessed
    for reason in dict.fromkeys(questions.values()):
        unanswered = "; ".join(question for question in questions if questions[question] == reason)
        page.paragraph(f"Not assessed ({reason}): {unanswered}.", colour=INK)
    return _finish(page, study)


def _severity(finding: Finding) -> tuple[bool, bool, str, float]:
    return bool(finding.sites), bool(finding.positive), finding.traits.get("mayo", ""), finding.value


def _still_page(study: StudyAssessment, tile: Tile) -> Image.Image:
    page = _new_page(study)
    finding = tile.finding
    _row(page, [tile], INNER_WIDTH)
    for site in finding.sites:
        ppv = ""
        if site.ppv is not None:
            ppv = f" On held-out images, {percent(site.ppv)} of such sites were right."
        place = f"{site.rank}. {codes.SITES[site.kind].meaning} {site.place}"
        page.paragraph(f"{place}, confidence {percent(site.confidence)}.{ppv}", 19, AMBER)
    if any(site.clock for site in finding.sites):
        page.paragraph("Hours are counted around the white cross, which the model takes for the os.")
    for name, value in (finding.measurements | study.summary.measurements).items():
        page.paragraph(f"{codes.MEASURES[name].meaning}: {percent(value)}.", colour=INK)
    page.paragraph(
        " ".join(f"{codes.TRAITS[name].meaning}: {value}." for name, value in finding.traits.items())
    )
    return _finish(page, study)


def _new_page(study: StudyAssessment) -> Page:
    page = Page()
    badge = "UNVERIFIED" if study.validated else codes.RESEARCH_USE.upper()
    if study.is_withdrawal:
        badge = "WITHDRAWN"
    page.heading(f"{codes.EXAMINATIONS[study.pipeline].title}: AI findings", badge)
    return page


def _finish(page: Page, study: StudyAssessment) -> Image.Image:
    """Add the footer, and draw the page."""
    page.space(GAP // 2)
    if study.is_withdrawal:  # No model has a part in it.
        page.paragraph(f"Report version {study.version}.", 15)
        return page.picture()
    page.paragraph(" ".join([study.disclaimer, *study.limits]), 15)
    page.paragraph("Model: {}, version {}. Report version {}.".format(*study.model, study.version), 15)
    return page.picture()


def _bar_chart(page: Page, stills: list[Still]) -> None:
    """Chart the measurement of each still, in capture order."""
    left = 48
    top = 8
    bottom = top + CHART_HEIGHT
    page.write(left - 8, top, "100%", 14, MUTED, "rm")
    page.write(left - 8, bottom, "0", 14, MUTED, "rm")
    step = min((INNER_WIDTH - left) / len(stills), 64)
    label_width = 9 * len(str(len(stills))) + 8
    for index, still in enumerate(stills):
        start = left + index * step
        width = 0.9 * step
        page.fill(start, top, width, CHART_HEIGHT, PANEL)
        finding = still.finding
        if finding and finding.measurements:
            height = max(round(finding.value * CHART_HEIGHT), 2)
            page.fill(start, bottom - height, width, height, BAR_COLOURS[finding.positive])
        else:
            page.write(start + width / 2, (top + bottom) / 2, "x", 20, MUTED, "mm")
        if index % int(np.ceil(label_width / step)) == 0:
            page.write(start + width / 2, bottom + 5, str(still.position), 14, MUTED, "mt")
    page.space(CHART_HEIGHT + 40)


def _tile(still: Still, finding: Finding, pixels: Pixels, width: int, height: int) -> Tile:
    """Fit a still's field of view into a width and height, with its finding drawn on it."""
    # The picture is cropped last, since a finding's positions refer to the whole of it.
    field = finding.field_of_view
    rows, columns = pixels.shape[:2]
    scale = min(width / ((field.right - field.left) * columns), height / ((field.bottom - field.top) * rows))
    while pixels.shape[0] >= 2 * max(scale * rows, 1):  # Interpolation alone would skip pixels.
        pixels = np.asarray(cv2.pyrDown(pixels), np.uint8)
    size = max(round(scale * columns), 1), max(round(scale * rows), 1)
    whole = annotated(np.asarray(cv2.resize(pixels, size), np.uint8), finding)
    return Tile(still, finding, whole.crop(field.in_pixels(whole.height, whole.width)))


def _row(page: Page, tiles: list[Tile], width: int) -> None:
    """Add tiles side by side, each above its caption."""
    height = max(tile.picture.height for tile in tiles)
    for index, (still, finding, picture) in enumerate(tiles):
        left = index * (width + GAP)
        colour = AMBER if finding.positive else INK
        page.fill(left, 0, width, height + CAPTION_HEIGHT, PANEL)
        page.paste(left + (width - picture.width) // 2, (height - picture.height) // 2, picture)
        traits = [finding.traits.get("location"), finding.traits.get("stain")]
        grade = f", Mayo {finding.traits['mayo']}" if "mayo" in finding.traits else ""
        page.write(left + 10, height + 6, ", ".join(filter(None, [still.name, *traits])), 14, MUTED)
        page.write(left + 10, height + 29, finding.statement + grade, 15, colour)
        if finding.measurements:
            page.write(left + width - 8, height + 26, percent(finding.value), 19, colour, "ra")
    page.space(height + CAPTION_HEIGHT + GAP)


def _capture(encoder: ResultEncoder, page: Image.Image, still: Still | None) -> ResultFile:
    """Write a page as a Secondary Capture. `still` is None for the page of the whole study."""
    capture = hd.sc.SCImage(
        pixel_array=np.asarray(page),
        photometric_interpretation="YBR_FULL_422",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),
        study_instance_uid=encoder.study_uid,
        transfer_syntax_uid=FORMATS["overlay"].transfer_syntax,
        **PLACEHOLDERS,
    )
    capture.PatientOrientation = []  # highdicom demands an orientation, but a page has none.
    capture.ConversionType = "SYN"
    capture.ImageType = ["DERIVED", "SECONDARY"]
    # The encoder gives all results one time, which these would contradict.
    del capture.DateOfSecondaryCapture, capture.TimeOfSecondaryCapture
    capture.BurnedInAnnotation = "YES"
    capture.BodyPartExamined = codes.EXAMINATIONS[encoder.study.pipeline].body_part
    capture.ImageComments = still.name if still else encoder.study.statement
    capture.LossyImageCompression = "01"
    capture.LossyImageCompressionMethod = "ISO_10918_1"
    capture.LossyImageCompressionRatio = f"{3 * page.width * page.height / len(capture.PixelData):.1f}"
    instance_number = 1 + (still.position if still else 0)
    return encoder.file("overlay", capture, "overlay", SERIES_NUMBER, instance_number, still)
