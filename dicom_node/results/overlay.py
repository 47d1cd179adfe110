"""Burned-in pages, for the many viewers that show neither SR nor SEG."""

from collections import Counter
from collections.abc import Iterator

import cv2
import highdicom as hd
import numpy as np
from PIL import Image, ImageDraw, ImageOps
from pydicom import Dataset, dcmread

from dicom_node.imaging.frames import decode
from dicom_node.results import codes
from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.filing import Filing
from dicom_node.results.page import AMBER, BLUE, GAP, INK, INNER_WIDTH, MUTED, PANEL, Page, font
from models.findings import Finding, NotAssessed, Pixels, Region

SERIES_NUMBER = 9001
TILES, TILES_PER_ROW = 6, 3
STRIP_HEIGHT = 72


def overlays(filing: Filing) -> Iterator[tuple[Still | None, Dataset]]:
    """A page for the study, then one for each still on which a lesion is outlined."""
    study = filing.study
    yield None, _capture(filing, _study_page(study), None)
    for still in study.stills:
        finding = still.finding
        if finding and finding.region and codes.SEGMENTS[finding.region.kind].is_lesion:
            yield still, _capture(filing, _still_page(study, still, finding), still)


def _study_page(study: StudyAssessment) -> Pixels:
    page = _new_page(study)
    page.paragraph(study.statement, 23, INK)
    page.space()
    found = [(still, still.finding) for still in study.stills if still.finding]
    if found:
        measure = codes.MEASURES[found[0][1].measure].meaning
        page.paragraph(f"{measure}, for each image in capture order. A cross means not assessed.")
        _strip(page, study.stills)
        highest = sorted(found, key=lambda pair: -pair[1].value)[:TILES]
        kinds = {finding.region.kind for _, finding in highest if finding.region}
        legend = "".join(f" Outlined: {codes.SEGMENTS[kind].label}." for kind in kinds)
        page.paragraph(f"The images with the highest values.{legend}")
        page.space(4)
        width = (INNER_WIDTH + GAP) // TILES_PER_ROW - GAP
        tiles = [_tile(still, finding, width, 4 * width // 5) for still, finding in highest]
        for start in range(0, len(tiles), TILES_PER_ROW):
            page.row(tiles[start : start + TILES_PER_ROW])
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


def _still_page(study: StudyAssessment, still: Still, finding: Finding) -> Pixels:
    page = _new_page(study)
    page.row([_tile(still, finding, INNER_WIDTH, 2 * INNER_WIDTH // 3)])
    page.paragraph(f"{codes.MEASURES[finding.measure].meaning}: {_percent(finding.value)}.", colour=INK)
    return _finish(page, study)


def _new_page(study: StudyAssessment) -> Page:
    page = Page()
    page.heading(f"{codes.EXAMINATIONS[study.pipeline].title}: AI findings", codes.RESEARCH_USE.upper())
    return page


def _finish(page: Page, study: StudyAssessment) -> Pixels:
    page.space(GAP // 2)
    page.paragraph(" ".join([codes.DISCLAIMER, *study.limits]), 15)
    page.paragraph("Model: {}, version {}. Report version {}.".format(*study.model, study.version), 15)
    return page.pixels()


def _strip(page: Page, stills: list[Still]) -> None:
    _, draw = page.band(STRIP_HEIGHT + 40)
    left, top, bottom = 48, 8, STRIP_HEIGHT + 8
    draw.text((left - 8, top), "100%", MUTED, font(14), anchor="rm")
    draw.text((left - 8, bottom), "0", MUTED, font(14), anchor="rm")
    step = min((INNER_WIDTH - left) / len(stills), 64)
    for index, still in enumerate(stills):
        start = left + index * step
        end, middle = start + max(0.9 * step - 1, 0), start + 0.45 * step
        draw.rectangle((start, top, end, bottom), PANEL)
        if finding := still.finding:
            bar_top = bottom - max(finding.value * STRIP_HEIGHT, 1)
            draw.rectangle((start, bar_top, end, bottom), AMBER if finding.positive else BLUE)
        else:
            draw.text((middle, (top + bottom) / 2), "x", MUTED, font(20), anchor="mm")
        if index % int(np.ceil(26 / step)) == 0:
            draw.text((middle, bottom + 5), str(still.position), MUTED, font(14), anchor="mt")


def _tile(still: Still, finding: Finding, width: int, height: int) -> Image.Image:
    pixels = decode(dcmread(still.path), still.frame, shorter_side=height)
    left, top, right, bottom = finding.field_of_view.in_pixels(*pixels.shape[:2])
    picture = ImageOps.contain(Image.fromarray(pixels[top:bottom, left:right]), (width, height))
    if finding.region:
        picture = _outlined(picture, finding.region.within(finding.field_of_view))
    tile = Image.new("RGB", (width, height + 56), PANEL)
    tile.paste(picture, ((width - picture.width) // 2, (height - picture.height) // 2))
    draw, colour = ImageDraw.Draw(tile), AMBER if finding.positive else INK
    draw.text((10, height + 6), still.name, MUTED, font(15))
    draw.text((width - 10, height + 5), _percent(finding.value), colour, font(19), anchor="ra")
    draw.text((10, height + 28), finding.statement, colour, font(16))
    return tile


def _outlined(picture: Image.Image, region: Region) -> Image.Image:
    """A line and no fill, since the colour inside is what a reader must judge."""
    mask = region.mask(picture.height, picture.width).view(np.uint8)
    outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_TC89_KCOS)
    pixels = np.array(picture)
    cv2.drawContours(pixels, outlines, -1, codes.SEGMENTS[region.kind].colour, 2, cv2.LINE_AA)
    return Image.fromarray(pixels)


def _percent(share: float) -> str:
    """Rounding must not turn a small chance into none, or a large one into certainty."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _capture(filing: Filing, pixels: Pixels, still: Still | None) -> Dataset:
    capture = hd.sc.SCImage(
        pixel_array=pixels,
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),  # highdicom demands one; a page has none.
        study_instance_uid=filing.identity.StudyInstanceUID,
        **filing.arguments("overlay", SERIES_NUMBER, 1 + (still.position if still else 0)),
    )
    capture.PatientOrientation = []
    capture.BurnedInAnnotation = "YES"
    capture.BodyPartExamined = codes.EXAMINATIONS[filing.study.pipeline].body_part
    capture.ImageComments = still.name if still else filing.study.statement
    return filing.file(capture)
