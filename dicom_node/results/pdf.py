"""This module sets a report on one page, and wraps that as an Encapsulated PDF."""

from collections.abc import Sequence
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import highdicom as hd
from fpdf import FPDF
from pydicom import Dataset

from dicom_node.results import codes, typefaces
from dicom_node.results.assessment import StudyAssessment
from dicom_node.results.encoder import FORMATS, PLACEHOLDER_UID, PLACEHOLDERS, ResultEncoder, ResultFile
from dicom_node.results.heading import Heading
from dicom_node.results.overlay.tiles import Tile
from dicom_node.results.prototypes import derived, prototype

SERIES_NUMBER = 9002
PICTURES = 3
MARGIN = 16
GAP = 4
PICTURE_HEIGHT = 46
STANDARD_FONT = "Helvetica"
SMALL_PRINT_SIZE = 8
SCALES = (1, 0.85, 0.7, 0.55, 0.4, 0.25)
"""A report that overflows its page is set again at the next of these sizes."""

INK = (23, 35, 45)
MUTED = (86, 101, 115)
WARNING = (160, 60, 0)


def encapsulated_pdf(encoder: ResultEncoder, tiles: Sequence[Tile]) -> ResultFile:
    """Write the PDF of a study, with the first few of `tiles` as its pictures."""
    study = encoder.study
    title = f"{codes.EXAMINATIONS[study.pipeline].title} report"
    heading = Heading.of(encoder)
    for scale in SCALES:
        content, pages = _typeset(encoder, heading, title, tiles[:PICTURES], scale)
        if pages == 1:
            break
    result = derived(
        _empty_document(),
        DocumentTitle=title,
        VerificationFlag="VERIFIED" if study.verification else "UNVERIFIED",
        EncapsulatedDocument=content + bytes(len(content) % 2),
        EncapsulatedDocumentLength=len(content),
    )
    return encoder.file("PDF", result, "report PDF", SERIES_NUMBER)


@prototype
def _empty_document() -> Dataset:
    modality, sop_class, _ = FORMATS["PDF"]
    result = hd.SOPClass(PLACEHOLDER_UID, sop_class_uid=sop_class, modality=modality, **PLACEHOLDERS)
    result.ConversionType = "SYN"
    result.BurnedInAnnotation = "YES"
    result.AcquisitionDateTime = None
    result.ConceptNameCodeSequence = []
    result.MIMETypeOfEncapsulatedDocument = "application/pdf"
    return result


class _Page(FPDF):
    """A page sets text from top to bottom, at a scale.

    Latin-1 gets a standard font, since embedding one takes longer than all the rest. A paragraph with other
    letters is left out and noted, unless the page has been given fonts for it.
    """

    def __init__(self, scale: float) -> None:
        super().__init__(format="A4")
        self.scale = scale
        self.left_out = ""
        self.set_margin(MARGIN)
        self.add_page()

    def embed_fonts(self, letters: str, folder: Path) -> None:
        """Add fonts with only these letters. fpdf2 would take half a second to read and cut a whole one."""
        for family in ["firago", "cjk"] if typefaces.needs_cjk(letters) else ["firago"]:
            file = folder / f"{family}.otf"
            file.write_bytes(typefaces.subset(letters, is_cjk=family == "cjk"))
            self.add_font(family, fname=file)
        if "cjk" in self.fonts:
            self.set_fallback_fonts(["cjk"])

    def paragraph(
        self,
        words: str,
        size: float = 10,
        colour: tuple[int, int, int] = INK,
        bold: bool = False,
        width: float = 0,
    ) -> None:
        words = typefaces.settable(words)
        is_latin = max(words, default="") <= "\xff"
        if is_latin:
            self.set_font(STANDARD_FONT, "B" if bold else "", size * self.scale)
        elif "firago" in self.fonts:
            self.set_font("firago", size=size * self.scale)
        else:
            self.left_out += f"{words} "
            return
        self.set_text_shaping(not is_latin)
        self.set_text_color(colour)
        height = 0.47 * size * self.scale
        room = (width or self.w - self.r_margin - self.x) - 2 * self.c_margin
        # Breaking lines takes most of a page's time, and most paragraphs need no break.
        if words.isascii() and words.isprintable() and self.get_string_width(words) <= room:
            self.cell(width, height, words, new_x="LEFT", new_y="NEXT")
        else:
            self.multi_cell(width, height, words, align="L", new_x="LEFT", new_y="NEXT")

    def section(self, title: str) -> None:
        self.ln(GAP * self.scale)
        self.set_draw_color(200)
        self.line(MARGIN, self.y, self.w - MARGIN, self.y)
        self.ln(GAP * self.scale / 2)
        self.paragraph(title, 9, MUTED, bold=True)

    def facts(self, facts: Sequence[tuple[str, str]]) -> None:
        """Set labelled values in three columns."""
        width = self.epw / 3
        for start in range(0, len(facts), 3):
            if self.will_page_break(12 * self.scale):
                self.add_page()
            top = self.y + self.scale
            bottom = top
            for column, (label, value) in enumerate(facts[start : start + 3]):
                self.set_xy(MARGIN + column * width, top)
                self.paragraph(label, 7.5, MUTED, width=width)
                self.paragraph(value, width=width)
                bottom = max(bottom, self.y)
            self.set_y(bottom)

    def pictures(self, tiles: Sequence[Tile]) -> None:
        """Set pictures side by side, each above its caption."""
        width = (self.epw + GAP) / PICTURES - GAP
        height = PICTURE_HEIGHT * self.scale
        if self.will_page_break(height + 20 * self.scale):
            self.add_page()
        top = self.y + 1
        bottom = top
        for column, tile in enumerate(tiles):
            left = MARGIN + column * (width + GAP)
            jpeg = BytesIO()
            tile.picture.save(jpeg, "JPEG", quality=90)
            self.image(jpeg, left + self.c_margin, top, width, height, keep_aspect_ratio=True)
            self.set_xy(left, top + height + 1)
            self.paragraph(tile.name, 7.5, MUTED, width=width)
            self.paragraph(tile.caption, 8, width=width)
            bottom = max(bottom, self.y)
        self.set_y(bottom)


def _typeset(
    encoder: ResultEncoder, heading: Heading, title: str, tiles: Sequence[Tile], scale: float
) -> tuple[bytes, int]:
    """Return the report as a PDF, and its number of pages."""
    page = _Page(scale)
    _fill(page, encoder, heading, title, tiles)
    if not (letters := page.left_out):
        return bytes(page.output()), page.pages_count
    with TemporaryDirectory() as folder:
        page = _Page(scale)
        page.embed_fonts(letters, Path(folder))
        _fill(page, encoder, heading, title, tiles)
        return bytes(page.output()), page.pages_count


def _fill(page: _Page, encoder: ResultEncoder, heading: Heading, title: str, tiles: Sequence[Tile]) -> None:
    study = encoder.study
    page.set_title(title)
    page.set_creation_date(encoder.written_at)
    page.paragraph(title, 18, bold=True)
    if heading.institution:
        page.paragraph(heading.institution, colour=MUTED)
    page.paragraph(study.status, 10, INK if study.verification and study.validated else WARNING, bold=True)
    page.section("Patient")
    page.paragraph(heading.name, 13, bold=True)
    page.facts(
        [
            ("Patient ID", heading.patient_id),
            ("Born", heading.born),
            ("Examined", heading.examined),
            ("Accession number", heading.accession_number),
        ]
    )
    _clinicians_part(page, study)
    _models_part(page, study)
    if tiles:
        page.section("The most affected images")
        page.pictures(tiles)
        if legend := codes.outline_legend(tile.finding for tile in tiles):
            page.paragraph(legend, 8, MUTED)
    page.section("About this report")
    for line in _lines(" ".join(study.small_print), SMALL_PRINT_SIZE * page.scale):
        page.paragraph(line, SMALL_PRINT_SIZE, MUTED)


@lru_cache(64)
def _lines(words: str, size: float) -> list[str]:
    """Break a paragraph that recurs in every report into lines. Only ASCII is, which needs no font file."""
    if not words.isascii():
        return [words]
    page = FPDF(format="A4")
    page.set_margin(MARGIN)
    page.add_page()
    page.set_font(STANDARD_FONT, size=size)
    return cast(list[str], page.multi_cell(0, text=words, align="L", dry_run=True, output="LINES"))


def _clinicians_part(page: _Page, study: StudyAssessment) -> None:
    if not (verification := study.verification):
        return
    page.section("Clinician's assessment")
    page.paragraph(study.statement, 11, bold=True)
    entered = study.form.in_words(verification.entries)
    page.facts([words for name, words in entered.items() if not study.form.is_main(name)])
    if verification.comment:
        page.ln(2 * page.scale)
        page.paragraph(f"Comment: {verification.comment}")


def _models_part(page: _Page, study: StudyAssessment) -> None:
    page.section("Notice" if study.is_withdrawal else study.model_title)
    if not study.verification:
        page.paragraph(study.statement, 11, bold=True)
    elif study.verification.decision != "accepted":
        page.paragraph(study.model_statement, 9, MUTED)
    for sentence in [*study.summary.details, *study.gaps]:
        page.paragraph(sentence, 9, MUTED if study.verification else INK)
