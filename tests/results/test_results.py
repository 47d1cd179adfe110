"""SR, SEG and overlay, for findings that the test chooses."""

from dataclasses import replace

from tests.support.assessments import OUTLINED, assessment, results_of
from tests.support.studies import of_kind, report_text, study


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
