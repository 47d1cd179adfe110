"""SR, SEG and overlay, for findings that the test chooses."""

from dataclasses import replace

import highdicom as hd
import numpy as np
import pytest

from dicom_node.results.seg import MAX_FRAMES
from tests.support.assessments import CLEAR, OUTLINED, assessment, errors_in, results_of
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
        assert not any(element.keyword == "PixelSpacing" for element in seg.iterall())
        assert np.array_equal(hd.Image.from_dataset(seg).get_frame(1), 255 * OUTLINED.region.mask(*size))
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
    pages = [page.ImageComments for page in of_kind(results, "OT")]
    assert len(pages) == 7
    assert "frame 99" in pages[-2]
    assert cited(results[-1].CurrentRequestedProcedureEvidenceSequence[0]) == {clip.SOPInstanceUID}
    assert errors_in(map(encoded, results), tmp_path) == set()
