"""SR, SEG and overlay, for findings that the test chooses."""

import pickle
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from io import BytesIO
from types import SimpleNamespace

import highdicom as hd
import numpy as np
import pytest
import uharfbuzz
from pydicom import dcmread
from pydicom.sr.coding import Code

from dicom_node.imaging.frames import Frames
from dicom_node.imaging.headers import IMAGE_CLASSES
from dicom_node.results import codes, encoder, typefaces
from dicom_node.results.seg import MAX_FRAMES, encoded_mask
from dicom_node.results.sr import content, rejection
from dicom_node.results.verification import Verification
from dicom_node.results.writer import write_results
from models.findings import Box, Grade, Inflammation, NotAssessed, Region
from tests.support.assessments import CLEAR, OUTLINED, assessment, errors_in, results_of
from tests.support.programs import program, run
from tests.support.studies import cited, encoded, of_kind, report_text, study, uncompressed


def test_validation_lifts_research_use_and_nothing_else(tmp_path):
    research = assessment(study("colposcopy", [True]), [OUTLINED], tmp_path)

    before, after = results_of(research), results_of(replace(research, validated=True))

    assert all("research use" in each.SeriesDescription for each in before)
    assert not any("research" in str(each).lower() for each in after)
    assert not {each.SOPInstanceUID for each in before} & {each.SOPInstanceUID for each in after}
    assert of_kind(before, "OT")[0].PixelData != of_kind(after, "OT")[0].PixelData
    [report] = of_kind(after, "SR")
    assert (report.PreliminaryFlag, report.VerificationFlag) == ("PRELIMINARY", "UNVERIFIED")
    assert "not a certified medical device" in report_text(report)


def test_photographs_of_two_sizes_each_get_their_own_mask(tmp_path):
    sizes = [(333, 501), (900, 600)]
    images = [
        uncompressed(image, np.full((*size, 3), 128, np.uint8))
        for image, size in zip(study("colposcopy"), sizes, strict=True)
    ]

    results = results_of(assessment(images, [OUTLINED] * 2, tmp_path))

    for image, size, seg in zip(images, sizes, of_kind(results, "SEG"), strict=True):
        assert cited(seg) == {image.SOPInstanceUID}
        assert "nominal" in seg.ContentDescription
        assert np.array_equal(
            hd.seg.segread(BytesIO(encoded(seg))).get_stored_frame(1), 255 * OUTLINED.region.mask(*size)
        )
        colour = hd.color.CIELabColor.from_dicom_value(seg.SegmentSequence[0].RecommendedDisplayCIELabValue)
        assert colour.to_rgb(clip=True) == pytest.approx((0, 230, 160), abs=10)
    assert errors_in(map(encoded, results), tmp_path) == set()


def test_a_clip_gets_few_results_that_name_its_frames(tmp_path):
    clip = uncompressed(study("colposcopy")[0], np.full((100, 48, 64, 3), 128, np.uint8))
    outlined = list(range(4, 4 + 2 * (MAX_FRAMES + 2), 2))
    outcomes = {2: CLEAR} | dict.fromkeys(outlined, OUTLINED.with_changes(sites=())) | {99: OUTLINED}

    results = results_of(assessment([clip], [outcomes], tmp_path))

    segs = of_kind(results, "SEG")
    sources = [
        group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber
        for seg in segs
        for group in seg.PerFrameFunctionalGroupsSequence
    ]
    assert sources == [*outlined, 99]
    assert [len(seg.pixel_array) for seg in segs] == [MAX_FRAMES, 3]
    read = hd.seg.segread(BytesIO(encoded(segs[1])))
    masks = read.get_pixels_by_source_frame(clip.SOPInstanceUID, sources[-3:])
    assert np.array_equal(masks[..., 0], [OUTLINED.region.mask(48, 64)] * 3)
    pages = [page.ImageComments for page in of_kind(results, "OT")]
    assert len(pages) == 7
    assert "frame 99" in pages[-2]
    assert cited(results[-1].CurrentRequestedProcedureEvidenceSequence[0]) == {clip.SOPInstanceUID}
    assert errors_in(map(encoded, results), tmp_path) == set()


@pytest.mark.parametrize("sop_class", sorted(IMAGE_CLASSES))
def test_highdicom_reads_the_mask_of_any_source(tmp_path, sop_class):
    image = uncompressed(study("colposcopy")[0], np.full((33, 51, 3), 128, np.uint8))
    image.SOPClassUID = sop_class

    file = next(write_results(assessment([image], [OUTLINED], tmp_path)))

    seg = hd.seg.segread(BytesIO(file.content))
    masks = seg.get_pixels_by_source_instance([image.SOPInstanceUID])
    assert np.array_equal(masks[0, :, :, 0], OUTLINED.region.mask(33, 51))
    assert seg.SourceImageSequence[0].ReferencedSOPClassUID == sop_class


def test_dcmtk_decodes_a_mask_with_long_runs_and_single_pixels(tmp_path):
    scores = np.zeros((40, 701), np.float32)
    scores[5:15] = np.random.default_rng(0).integers(0, 2, (10, 701))
    scores[20:30, 129:] = 1
    region = Region.from_scores(OUTLINED.region.kind, Box(0, 0, 1, 1), scores)
    image = uncompressed(study("colposcopy")[0], np.full((40, 701, 3), 128, np.uint8))
    file = next(write_results(assessment([image], [OUTLINED.with_changes(region=region)], tmp_path)))
    (tmp_path / "seg").write_bytes(file.content)

    run(program("dcmdrle"), tmp_path / "seg", tmp_path / "plain", check=True)

    assert np.array_equal(dcmread(tmp_path / "plain").pixel_array, 255 * scores)


def test_a_group_is_what_highdicoms_template_would_build(tmp_path):
    [image] = study("colposcopy", [True])
    [report] = of_kind(results_of(assessment([image], [OUTLINED], tmp_path)), "SR")
    *_, group, _ = [each for each in report.ContentSequence[-2].ContentSequence if "ContentSequence" in each]
    name, uid, *_, circle = group.ContentSequence
    [site] = OUTLINED.sites
    kind = codes.SITES[site.kind]

    [expected] = hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(uid.UID, name.TextValue),
        hd.sr.ImageRegion(
            "CIRCLE",
            np.reshape(circle.GraphicData, (2, 2)),
            hd.sr.SourceImageForRegion(image.SOPClassUID, image.SOPInstanceUID),
        ),
        finding_type=kind,
        measurements=[
            hd.sr.Measurement(kind, site.rank, codes.RANK),
            hd.sr.Measurement(codes.CERTAINTY, 100 * site.confidence, codes.PERCENT),
            hd.sr.Measurement(codes.CLOCK_POSITION, site.clock, codes.O_CLOCK),
        ],
    )

    expected.ContinuityOfContent = "SEPARATE"
    assert group.to_json_dict() == expected.to_json_dict()


@pytest.mark.parametrize("character_set", ["ISO_IR 100", "ISO_IR 192", "ISO_IR 144", ""])
def test_a_codes_own_letters_reach_a_report_in_any_character_set(tmp_path, monkeypatch, character_set):
    usual = content.text(codes.FINDING, "Any")
    monkeypatch.setattr(codes, "FINDING", Code(codes.FINDING.value, "DCM", "Läsion"))
    [image] = study("colposcopy", [True])
    image.SpecificCharacterSet = character_set

    [report] = of_kind(results_of(assessment([image], [OUTLINED], tmp_path)), "SR")

    names = [each.value[0] for each in report.iterall() if each.keyword == "ConceptNameCodeSequence"]
    assert {name.CodeMeaning for name in names if name.CodeValue == codes.FINDING.value} == {"Läsion"}
    assert usual.ConceptNameCodeSequence[0].CodeMeaning == "Finding"


def test_a_picture_is_decoded_once_and_no_larger_than_it_is_shown(tmp_path, monkeypatch):
    pixels = np.full((1000, 1500, 3), 128, np.uint8)
    images = [uncompressed(image, pixels) for image in study("colposcopy")]
    assessed = assessment(images, [OUTLINED, CLEAR], tmp_path)
    decode = Frames.decode
    shapes = []

    def noting(*arguments):
        decoded = decode(*arguments)
        shapes.append(decoded.shape[:2])
        return decoded

    monkeypatch.setattr(Frames, "decode", noting)
    results_of(assessed)

    assert shapes == [(500, 750), (250, 375)]


@pytest.mark.parametrize(
    "name", ["Nguye\u0302\u0303n", "قباني (لنزار", "क्षत्रिय श्री", "นามสกุล น้ำ", "Łukasz Griffin", "山田 홍길동"]
)
def test_a_font_that_is_cut_down_sets_a_name_as_the_whole_one_does(name):
    def outlines(file):
        font = uharfbuzz.Font(uharfbuzz.Face(file))
        text = uharfbuzz.Buffer()
        text.add_str(name)
        text.guess_segment_properties()
        uharfbuzz.shape(font, text)
        glyphs = zip(text.glyph_infos, text.glyph_positions, strict=True)
        return [(font.get_glyph_extents(glyph.codepoint), place.position) for glyph, place in glyphs]

    is_cjk = typefaces.needs_cjk(name)
    whole = typefaces.CJK_FILE.read_bytes() if is_cjk else typefaces.alphabetic_font()

    assert outlines(typefaces.subset(name, is_cjk)) == outlines(whole)


def test_results_differ_only_by_the_time_of_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "datetime", SimpleNamespace(now=lambda: datetime(2026, 3, 4).astimezone()))
    assessed = assessment(study("colposcopy", [True]), [OUTLINED], tmp_path)

    def written():
        encoded_mask.cache_clear()
        files = pickle.loads(pickle.dumps(list(write_results(pickle.loads(pickle.dumps(assessed))))))
        held = [dcmread(BytesIO(file.content)) for file in files]
        return [*files, rejection.rejection_note(encoder.ResultEncoder(assessed), rejection.WRONG, held)]

    assert written() == written()


def test_a_signed_report_and_its_coded_grades_follow_tid_1500(tmp_path):
    segments = {
        "right colon": Grade("indeterminate"),
        "left colon": Grade("active", 2),
        "rectum": Grade("none", 0),
    }
    graded = OUTLINED.with_changes(traits={"mayo": "2", "location": "left colon"})
    assessed = assessment(study("uc", [True, False]), [graded, NotAssessed(reason="it is blank")], tmp_path)
    summary = assessed.summary.with_changes(inflammation=Inflammation(Grade("active", 2), segments, "E2"))
    entries = {"mayo": 1, "mayo_rectum": 1, "uceis_vascular": 1, "uceis_bleeding": 0, "uceis_ulcers": 1}
    signed = Verification(
        decision="amended", name="Test", signed_at=datetime.now(UTC), shown_version=1, entries=entries
    )
    *_, file = write_results(replace(assessed, pipeline="uc", summary=summary, verification=signed))
    (tmp_path / "report").write_bytes(file.content)

    limits = " ".join(f"-Djdk.xml.xpath{name}Limit=0" for name in ("ExprGrp", "ExprOp", "TotalOp"))
    checked = run(program("DicomSRValidator"), tmp_path / "report", env={"JAVA_TOOL_OPTIONS": limits})

    lines = (checked.stdout + checked.stderr).splitlines()
    assert "Found Root Template TID_1500 (MeasurementReport)" in lines
    assert [line for line in lines if line.startswith("Error")] == []
    assert errors_in([file.content], tmp_path) == set()
    evaluations = hd.sr.srread(tmp_path / "report").ContentSequence[-1].ContentSequence[-1].ContentSequence
    coded = [
        (item.name.value, item.value.value, *(site.value.meaning for site in item.get("ContentSequence", [])))
        for item in evaluations
        if item.ValueType == "CODE" and item.RelationshipType == "CONTAINS"
    ]
    assert coded[:2] == [("ACTIVITY", "ACTIVE", "Colon"), ("MAYO", "MAYO-2", "Colon")]
    assert coded[-3:] == [
        ("ACTIVITY", "NOT-ACTIVE", "Rectum"),
        ("MAYO", "MAYO-0", "Rectum"),
        ("LEAST-EXTENT", "E2"),
    ]


def test_the_receiver_starts_without_highdicom():
    """Its tables of the standard would take much of the receiver's memory."""
    script = """
import importlib, pkgutil, sys
import dicom_node.server
for module in pkgutil.walk_packages(dicom_node.server.__path__, "dicom_node.server."):
    importlib.import_module(module.name)
sys.exit("highdicom" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
