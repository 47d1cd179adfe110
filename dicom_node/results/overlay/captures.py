"""This module writes pages of findings as Secondary Captures, for viewers that show neither SR nor SEG."""

from collections.abc import Container, Generator
from io import BytesIO

import highdicom as hd
import numpy as np
from PIL import Image
from pydicom import Dataset
from pydicom.encaps import encapsulate

from dicom_node.results import codes, terms
from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.encoder import FORMATS, PLACEHOLDER_UID, PLACEHOLDERS, ResultEncoder, ResultFile
from dicom_node.results.heading import Heading
from dicom_node.results.overlay.page import AMBER, BLUE, GAP, INK, INNER_WIDTH, MUTED, PANEL, Page
from dicom_node.results.overlay.tiles import Tile, tiles_of
from dicom_node.results.prototypes import derived, prototype
from dicom_node.results.verification import DRAWN
from models.findings import Finding, percent
from models.plugins import PipelineName

SERIES_NUMBER = 9001
JPEG_QUALITY = 95
TILES = 6
TILES_PER_ROW = 3
TILE_WIDTH = (INNER_WIDTH + GAP) // TILES_PER_ROW - GAP
SMALL_TILE = (TILE_WIDTH, 4 * TILE_WIDTH // 5)
LARGE_TILE = (INNER_WIDTH, 2 * INNER_WIDTH // 3)
CAPTION_HEIGHT = 56
CHART_HEIGHT = 72
BAR_COLOURS = {True: AMBER, False: BLUE, None: MUTED}


def overlays(encoder: ResultEncoder) -> Generator[ResultFile, None, list[Tile]]:
    """Write a page for each still with an outlined lesion or a biopsy site, and one for the study.

    Return the tiles of the study's page, with the most affected first.
    """
    study = encoder.study
    heading = Heading.of(encoder)
    ranks = {still.position: rank for rank, (still, _) in enumerate(study.most_affected[:TILES])}
    wanted = []
    for still, finding in study.endorsed_findings:
        sizes = [SMALL_TILE] if still.position in ranks else []
        if _has_page(still, finding, ranks):
            sizes.append(LARGE_TILE)
        if sizes:
            wanted.append((still, finding, sizes))
    tiles = []
    for by_size in tiles_of(wanted):
        if small := by_size.get(SMALL_TILE):
            tiles.append(small)
        if large := by_size.get(LARGE_TILE):
            yield _capture(encoder, _still_page(study, heading, large), large.still)
    tiles.sort(key=lambda tile: ranks[tile.still.position])
    yield _capture(encoder, _study_page(study, heading, tiles), None)
    return tiles


def _has_page(still: Still, finding: Finding, most_affected: Container[int]) -> bool:
    """Tell whether a still gets a page of its own.

    A clip shows one lesion in frame after frame, so an outline alone does not earn each of them a page.
    """
    outlined = finding.region is not None and terms.SEGMENTS[finding.region.kind].is_lesion
    return bool(finding.sites) or (
        outlined and (not still.frame_reference or still.position in most_affected)
    )


def _study_page(study: StudyAssessment, heading: Heading, tiles: list[Tile]) -> Image.Image:
    page = _new_page(study, heading)
    page.paragraph(study.statement, 23, INK)
    if verification := study.verification:
        if verification.comment:
            page.paragraph(f"Comment: {verification.comment}", colour=INK)
        page.space()
        page.paragraph(f"{study.model_title}:")
        if verification.decision != "accepted":
            page.paragraph(study.model_statement)
    for detail in study.summary.details:
        page.paragraph(detail, colour=MUTED if study.verification else INK)
    page.space()
    measured = [finding.measurements for _, finding in study.endorsed_findings if finding.measurements]
    if measured:
        *_, measure = measured[0]  # A finding's statement rests on its last measurement.
        page.paragraph(f"{codes.MEASURES[measure].meaning}, in capture order. A cross means not assessed.")
        _bar_chart(page, study.stills)
    if tiles:
        page.paragraph(f"The most affected images. {codes.outline_legend(tile.finding for tile in tiles)}")
        page.space(4)
        for start in range(0, len(tiles), TILES_PER_ROW):
            _row(page, tiles[start : start + TILES_PER_ROW], TILE_WIDTH)
    for sentence in study.gaps:
        page.paragraph(sentence, colour=INK)
    return _finish(page, study)


def _still_page(study: StudyAssessment, heading: Heading, tile: Tile) -> Image.Image:
    page = _new_page(study, heading)
    finding = tile.finding
    _row(page, [tile], INNER_WIDTH)
    for site in finding.sites:
        if site.kind == DRAWN:
            page.paragraph(f"{site.rank}. {codes.SITES[DRAWN].meaning}.", 19, AMBER)
            continue
        ppv = ""
        if site.ppv is not None:
            ppv = f" On held-out images, {percent(site.ppv)} of such sites were right."
        place = f"{site.rank}. {codes.SITES[site.kind].meaning} {site.place}"
        page.paragraph(f"{place}, confidence {percent(site.confidence)}.{ppv}", 19, AMBER)
    if any(site.clock for site in finding.sites):
        page.paragraph("Hours are counted around the white cross, which the model takes for the os.")
    of_study = {} if study.verification else study.summary.measurements
    for name, value in (finding.measurements | of_study).items():
        page.paragraph(f"{codes.MEASURES[name].meaning}: {percent(value)}.", colour=INK)
    page.paragraph(
        " ".join(f"{codes.TRAITS[name].meaning}: {value}." for name, value in finding.traits.items())
    )
    return _finish(page, study)


def _new_page(study: StudyAssessment, heading: Heading) -> Page:
    page = Page()
    if study.is_withdrawal:
        badge = "WITHDRAWN"
    elif not study.validated:
        badge = terms.RESEARCH_USE.upper()
    else:
        badge = "VERIFIED" if study.verification else "UNVERIFIED"
    subject = "signed report" if study.verification else "AI findings"
    page.heading(f"{codes.EXAMINATIONS[study.pipeline].title}: {subject}", badge)
    page.paragraph(heading.name, 19, INK)
    page.paragraph(f"Patient ID {heading.patient_id}. Born: {heading.born}. Examined: {heading.examined}.")
    page.space()
    return page


def _finish(page: Page, study: StudyAssessment) -> Image.Image:
    """Add the footer, and draw the page."""
    page.space(GAP // 2)
    for paragraph in study.small_print:
        page.paragraph(paragraph, 15)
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


def _row(page: Page, tiles: list[Tile], width: int) -> None:
    """Add tiles side by side, each above its caption."""
    height = max(tile.picture.height for tile in tiles)
    for index, tile in enumerate(tiles):
        _, finding, picture = tile
        left = index * (width + GAP)
        colour = AMBER if finding.positive else INK
        page.fill(left, 0, width, height + CAPTION_HEIGHT, PANEL)
        page.paste(left + (width - picture.width) // 2, (height - picture.height) // 2, picture)
        page.write(left + 10, height + 6, tile.name, 14, MUTED)
        page.write(left + 10, height + 29, tile.caption, 15, colour)
        if finding.measurements:
            page.write(left + width - 8, height + 26, percent(finding.value), 19, colour, "ra")
    page.space(height + CAPTION_HEIGHT + GAP)


def _capture(encoder: ResultEncoder, page: Image.Image, still: Still | None) -> ResultFile:
    """Write a page as a Secondary Capture. `still` is None for the page of the whole study."""
    jpeg = BytesIO()
    page.save(jpeg, "JPEG", quality=JPEG_QUALITY)
    pixel_data = encapsulate([jpeg.getvalue()])
    capture = derived(
        _empty_capture(encoder.study.pipeline),
        Rows=page.height,
        Columns=page.width,
        ImageComments=still.name if still else encoder.study.statement,
        LossyImageCompressionRatio=f"{3 * page.width * page.height / len(pixel_data):.1f}",
    )
    capture.add_new("PixelData", "OB", pixel_data)
    instance_number = 1 + (still.position if still else 0)
    return encoder.file("overlay", capture, "overlay", SERIES_NUMBER, instance_number, still)


@prototype
def _empty_capture(pipeline: PipelineName) -> Dataset:
    capture = hd.sc.SCImage(
        pixel_array=np.zeros((1, 1, 3), np.uint8),
        photometric_interpretation="YBR_FULL_422",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),
        study_instance_uid=PLACEHOLDER_UID,
        transfer_syntax_uid=FORMATS["overlay"].transfer_syntax,
        **PLACEHOLDERS,
    )
    capture.PatientOrientation = []  # highdicom demands an orientation, but a page has none.
    capture.ConversionType = "SYN"
    capture.ImageType = ["DERIVED", "SECONDARY"]
    # The encoder gives all results one time, which these would contradict.
    del capture.DateOfSecondaryCapture, capture.TimeOfSecondaryCapture
    del capture.PixelData
    capture.BurnedInAnnotation = "YES"
    capture.BodyPartExamined = codes.EXAMINATIONS[pipeline].body_part
    capture.LossyImageCompression = "01"
    capture.LossyImageCompressionMethod = "ISO_10918_1"
    return capture
