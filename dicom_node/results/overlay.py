"""Burned-in pages, for the many viewers that show neither SR nor SEG."""

from collections import Counter
from collections.abc import Iterator

import highdicom as hd
import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset

from dicom_node.imaging.frames import decode
from dicom_node.results import codes
from dicom_node.results.annotation import annotated
from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.filing import Filing
from dicom_node.results.page import AMBER, BLUE, GAP, INK, INNER_WIDTH, MUTED, PANEL, Page, font
from models.findings import Finding, NotAssessed, Pixels, percent

SERIES_NUMBER = 9001
TILES, TILES_PER_ROW = 6, 3
STRIP_HEIGHT = 72
BARS = {True: AMBER, False: BLUE, None: MUTED}


def overlays(filing: Filing) -> Iterator[tuple[Still | None, Dataset]]:
    """A page for the study, then one for each still with an outlined lesion or a biopsy site."""
    study = filing.study
    yield None, _capture(filing, _study_page(study), None)
    for still, finding in study.findings:
        if finding.sites or (finding.region and codes.SEGMENTS[finding.region.kind].is_lesion):
            yield still, _capture(filing, _still_page(study, still, finding), still)


def _study_page(study: StudyAssessment) -> Pixels:
    page = _new_page(study)
    page.paragraph(study.statement, 23, INK)
    for detail in study.summary.details:
        page.paragraph(detail, colour=INK)
    page.space()
    if found := study.findings:
        if measure := next((name for _, finding in found for name in reversed(finding.measurements)), None):
            page.paragraph(
                f"{codes.MEASURES[measure].meaning}, in capture order. A cross means not assessed."
            )
            _strip(page, study.stills)
        highest = sorted(found, key=lambda pair: _severity(pair[1]), reverse=True)[:TILES]
        labels = sorted(
            {codes.SEGMENTS[finding.region.kind].label for _, finding in highest if finding.region}
        )
        legend = f" Outlined: {'; '.join(labels)}." if labels else ""
        page.paragraph(f"The most affected images.{legend}")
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


def _severity(finding: Finding) -> tuple[bool, bool, str, float]:
    return bool(finding.sites), bool(finding.positive), finding.traits.get("mayo", ""), finding.value


def _still_page(study: StudyAssessment, still: Still, finding: Finding) -> Pixels:
    page = _new_page(study)
    page.row([_tile(still, finding, INNER_WIDTH, 2 * INNER_WIDTH // 3)])
    for site in finding.sites:
        record = (
            "" if site.ppv is None else f" On held-out images, {percent(site.ppv)} of such sites were right."
        )
        place = f"{site.rank}. {codes.SITES[site.kind].meaning} at {site.clock} o'clock"
        page.paragraph(f"{place}, confidence {percent(site.confidence)}.{record}", 19, AMBER)
    if finding.sites:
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
    page.heading(f"{codes.EXAMINATIONS[study.pipeline].title}: AI findings", badge)
    return page


def _finish(page: Page, study: StudyAssessment) -> Pixels:
    page.space(GAP // 2)
    page.paragraph(" ".join([study.disclaimer, *study.limits]), 15)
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
        if (finding := still.finding) and finding.measurements:
            bar_top = bottom - max(finding.value * STRIP_HEIGHT, 1)
            draw.rectangle((start, bar_top, end, bottom), BARS[finding.positive])
        else:
            draw.text((middle, (top + bottom) / 2), "x", MUTED, font(20), anchor="mm")
        if index % int(np.ceil(26 / step)) == 0:
            draw.text((middle, bottom + 5), str(still.position), MUTED, font(14), anchor="mt")


def _tile(still: Still, finding: Finding, width: int, height: int) -> Image.Image:
    pixels = decode(still.path, still.frame, shorter_side=height)
    # Scaled whole and cut afterwards, since a finding's positions refer to the whole picture.
    field, (rows, columns) = finding.field_of_view, pixels.shape[:2]
    scale = min(width / ((field.right - field.left) * columns), height / ((field.bottom - field.top) * rows))
    whole = Image.fromarray(pixels).resize((round(scale * columns), round(scale * rows)))
    picture = annotated(whole, finding).crop(field.in_pixels(whole.height, whole.width))
    tile = Image.new("RGB", (width, height + 56), PANEL)
    tile.paste(picture, ((width - picture.width) // 2, (height - picture.height) // 2))
    draw, colour = ImageDraw.Draw(tile), AMBER if finding.positive else INK
    traits = [finding.traits.get("location"), finding.traits.get("stain")]
    grade = f", Mayo {finding.traits['mayo']}" if "mayo" in finding.traits else ""
    draw.text((10, height + 6), ", ".join(filter(None, [still.name, *traits])), MUTED, font(14))
    if finding.measurements:
        draw.text((width - 10, height + 4), percent(finding.value), colour, font(19), anchor="ra")
    draw.text((10, height + 29), finding.statement + grade, colour, font(15))
    return tile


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
