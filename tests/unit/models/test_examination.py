"""How a whole colonoscopy is graded from its images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.findings import Box, Finding, NotAssessed
from models.uc import wording
from models.uc.examination import Grader

GRADER = Grader(slope=0.5, intercept=0.5, prevalence=0.5, positive_from=0.6)
CLEAR, MILD, SEVERE = (0.03, 0), (0.8, 1), (0.99, 3)


def stills(*images, **traits):
    return [
        Finding(
            statement="",
            positive=probability >= 0.6,
            field_of_view=Box(0, 0, 1, 1),
            measurements={"uc_probability": probability},
            traits={"mayo": str(mayo), **traits},
        )
        for probability, mayo in images
    ]


def grade(*images):
    return GRADER.grade(stills(*images)).grade


@given(st.integers(0, 400), st.integers(0, 400), st.sampled_from([MILD, SEVERE]))
def test_five_inflamed_stills_in_a_row_are_active_however_long_the_rest(before, after, inflamed):
    assert grade(*[CLEAR] * before, *[inflamed] * 5, *[CLEAR] * after)[:2] == ("active", inflamed[1])


@given(st.integers(0, 400), st.integers(2, 3), st.floats(0.6, 1))
def test_proctitis_is_never_remission(before, count, probability):
    assert grade(*[CLEAR] * before, *[(probability, 1)] * count).activity != "none"


@given(st.integers(5, 100), st.integers(5, 100))
def test_one_still_decides_neither_the_call_nor_the_grade(before, after):
    assert grade(*[CLEAR] * before, (1.0, 3), *[CLEAR] * after)[:2] == ("none", 0)
    assert grade(*[MILD] * before, (1.0, 3), *[MILD] * after)[:2] == ("active", 1)


def test_a_longer_healthy_examination_is_no_likelier_to_be_called_active():
    rng = np.random.default_rng(0)

    def false_alarms(length):
        probabilities = 1 / (
            1 + np.exp(-rng.normal(-2.5, 2.5, (200, length)))
        )  # One image in eight is wrong.
        return np.mean([grade(*((each, 1) for each in row)).activity == "active" for row in probabilities])

    short, usual, long = map(false_alarms, (8, 30, 120))
    assert 0.1 > short >= usual >= long


def test_a_frozen_picture_counts_once():
    clear = [
        each.with_changes(notes={"thumbnail": [9.0 * n] * 4}) for n, each in enumerate(stills(*[CLEAR] * 12))
    ]
    frozen = [each.with_changes(notes={"thumbnail": [200.0] * 4}) for each in stills(*[SEVERE] * 8)]
    assert GRADER.grade(clear[:6] + frozen + clear[6:]).grade.activity == "none"


@pytest.mark.parametrize(
    ("outcomes", "reason"),
    [
        (stills(CLEAR, CLEAR), "fewer than 3"),
        (stills(SEVERE), "fewer than 3"),
        (stills(*[CLEAR] * 4) + [NotAssessed(reason="blurred")] * 5, "most images"),
        (stills(*[CLEAR] * 30, SEVERE, SEVERE, *[CLEAR] * 30), "a short stretch"),
    ],
)
def test_too_little_evidence_is_indeterminate(outcomes, reason):
    found = GRADER.grade(outcomes)
    assert (found.is_active, found.grade.mayo) == (None, None)
    assert reason in wording.headline(found)


@pytest.mark.parametrize(
    ("right", "left", "rectum", "sentence"),
    [
        ([CLEAR] * 6, [CLEAR] * 6, [MILD] * 5, "subscore 1. Montreal extent E1: limited to the rectum."),
        ([CLEAR] * 6, [MILD] * 6, [SEVERE] * 3, "subscore 3. Montreal extent E2: reaching the left colon."),
        ([SEVERE] * 6, [MILD] * 6, [CLEAR] * 5, "subscore 3. Montreal extent E3"),
        ([], [MILD] * 6, [MILD] * 5, "Montreal extent at least E2"),
        ([CLEAR] * 6, [], [MILD] * 5, "Montreal extent at least E1: in the rectum."),
        (
            [CLEAR] * 6,
            [CLEAR] * 6,
            [CLEAR] * 5,
            "No active inflammation seen, Mayo endoscopic subscore 0. This",
        ),
    ],
)
def test_the_extent_reaches_the_most_proximal_inflamed_segment(right, left, rectum, sentence):
    segments = {"right colon": right, "left colon": left, "rectum": rectum}
    findings = [each for place, images in segments.items() for each in stills(*images, location=place)]
    assert sentence in wording.headline(GRADER.grade(findings))
