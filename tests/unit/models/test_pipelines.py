"""The reference bundles on awkward pictures, and the pipelines' own logic."""

from itertools import product

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from models.card import Architecture, Bundle
from models.colposcopy.cervix import find_colpophotograph
from models.colposcopy.classifier import clinical_code
from models.findings import Clinical, Finding, Picture, Region
from models.plugins import PIPELINES, reference_folder
from models.preprocessing import pictures_of
from models.runtime import Runtime
from models.uc.smoothing import smooth
from models.view import SEARCH_SHAPE, MaskedPicture, resize
from tests.support.models import reference
from tests.support.programs import SHARED, needs_real_images
from tests.support.studies import picture
from training.colposcopy.generate import photograph
from training.data.pictures import read_picture
from training.synthetic.counter_examples import GENERATORS


def assess(name, *pictures):
    return reference(name).assess([Picture(pixels) for pixels in pictures])


def stained(stain):
    return photograph(np.random.default_rng(1), 400, stain, []).pixels


def on_a_monitor(pixels):
    """At 1080p, among patient data, a scope guide and the previous still."""
    still, screen = Image.fromarray(pixels), Image.new("RGB", (1920, 1080))
    screen.paste(
        still.resize((1040 * still.width // still.height, 1040), Image.Resampling.LANCZOS), (640, 20)
    )
    screen.paste(Image.fromarray(picture("uc", True).pixels).resize((350, 300)), (40, 400))
    draw = ImageDraw.Draw(screen)
    draw.text((40, 40), "ID 123456\nDOE JANE\n01/02/2025", "white", font_size=48)
    draw.rectangle((40, 760, 400, 1060), (20, 160, 130))
    return np.asarray(screen)


@pytest.mark.parametrize("name", PIPELINES)
def test_each_reference_output_clears_its_baseline_on_real_images(name):
    card = Bundle.open(reference_folder(name)).card
    assert "from real images only" in card.method
    assert card.training_data.sources
    for output in card.outputs:
        figure = next(each for each in card.figures if each.output == output)
        assert figure.low > figure.baseline


@pytest.mark.parametrize("name", PIPELINES)
def test_unusable_pictures_are_declined_each_with_its_reason(name):
    sharp, [other] = picture(name, True).pixels, set(PIPELINES) - {name}
    noise = np.random.default_rng(0).normal((190, 110, 110), 25, sharp.shape).clip(0, 255).astype(np.uint8)
    pictures = [
        sharp,
        0 * sharp,
        sharp[:50, :50],
        cv2.GaussianBlur(sharp, (0, 0), 12),
        noise,
        picture(other, False).pixels,
    ]
    good, *declined = assess(name, *pictures)
    assert isinstance(good, Finding)
    for outcome, reason in zip(declined, ["blank", "under 96 pixels", "blurred", "unlike", ""], strict=True):
        assert reason in outcome.reason


@needs_real_images
def test_borders_text_and_insets_do_not_decide_the_uc_probability():
    stills = [read_picture(path) for path in sorted((SHARED / "colon/images").iterdir())[::9]]
    plain, framed = assess("uc", *stills), assess("uc", *map(on_a_monitor, stills))
    changes = [abs(one.value - other.value) for one, other in zip(plain, framed, strict=True)]
    assert np.mean(changes) < 0.06
    assert all(finding.field_of_view.left > 0.3 for finding in framed)


def test_an_unclear_probability_is_indeterminate_and_outlines_nothing():
    [finding] = assess("uc", picture("uc", True).pixels)
    findings = [finding.with_changes(measurements={"uc_probability": value}) for value in (0.1, 0.5, 0.9)]
    summary = reference("uc").summarise(findings, Clinical())
    assert [(each.positive, bool(each.region)) for each in summary.outcomes] == [
        (False, False),
        (None, False),
        (True, True),
    ]
    assert summary.details[0] == "Images that look inflamed: 1 of 3 assessed."


def test_an_examination_is_graded_only_as_far_as_the_card_supports(monkeypatch):
    pipeline = reference("uc")
    outcomes = assess("uc", *(picture("uc", True, seed).pixels for seed in range(3)))
    [measured] = (each for each in pipeline.figures if each.name.startswith("balanced accuracy by exam"))
    assert pipeline.summarise(outcomes, Clinical()).inflammation.is_active

    monkeypatch.setattr(pipeline, "figures", [])
    assert "how often this call is right is unknown" in pipeline.summarise(outcomes, Clinical()).statement
    monkeypatch.setattr(pipeline, "figures", [measured.model_copy(update={"low": 0.45})])
    summary = pipeline.summarise(outcomes, Clinical())
    assert (summary.inflammation, summary.statement[:31]) == (None, "The examination is not assessed")


def test_the_reference_cards_meet_their_targets():
    uc, colposcopy = ({each.name: each.value for each in reference(name).figures} for name in PIPELINES)
    assert uc["sensitivity by examination, put together from stills"] >= 0.9
    assert uc["false alarms by examination, put together from stills"] <= 0.1
    assert uc["healthy but indeterminate by examination, put together from stills"] <= 0.25
    assert colposcopy["green filter passed as acetic in the colour table"] <= 0.1
    assert colposcopy["iodine passed as acetic in the colour table"] <= 0.03
    assert colposcopy["acetic kept in the colour table"] >= 0.9
    assert colposcopy["images without a lesion left empty"] >= 0.55
    assert min(uc["images assessed"], colposcopy["images assessed"]) >= 0.9


@given(st.lists(st.floats(0.01, 0.99), min_size=1, max_size=6), st.floats(0.1, 0.9), st.floats(0, 0.95))
def test_smoothing_agrees_with_summing_over_every_course_of_disease(own, prevalence, persistence):
    courses = np.array(list(product([0, 1], repeat=len(own))))
    prior = np.where(courses, prevalence, 1 - prevalence)
    steps = persistence * (courses[:, 1:] == courses[:, :-1]) + (1 - persistence) * prior[:, 1:]
    weights = (
        prior[:, 0] * steps.prod(axis=1) * (np.where(courses, own, 1 - np.array(own)) / prior).prod(axis=1)
    )
    assert smooth(own, prevalence, persistence) == pytest.approx(weights @ courses / weights.sum())


def test_the_clinical_code_is_the_papers():
    def code(**values):
        return "".join(map(str, clinical_code(Clinical(**values))))

    assert code(age=45, hpv="positive", cytology="ASC-US", zone="3") == "01001010000001"
    assert [code(age=age)[:3] for age in (24, 25, 54, 55)] == ["100", "010", "010", "001"]
    assert code() == "0" * 14


@pytest.mark.parametrize("name", PIPELINES)
def test_grey_pictures_and_other_tissue_are_declined(name):
    grey = np.dstack([cv2.cvtColor(picture(name, True).pixels, cv2.COLOR_RGB2GRAY)] * 3)
    rng = np.random.default_rng(77)
    outcomes = assess(name, grey, *(paint(rng) for paint in GENERATORS))
    assert not any(isinstance(each, Finding) for each in outcomes)


@pytest.mark.parametrize("stain", ["acetic", "iodine"])
def test_the_cervix_is_found(stain):
    overlaps = []
    for seed in range(6):
        planted = photograph(np.random.default_rng(seed), 300, stain, [])
        found = find_colpophotograph(Picture(planted.pixels)).cervix > 0
        truth = resize(255 * planted.cervix.view(np.uint8), SEARCH_SHAPE) > 127
        overlaps.append((found & truth).sum() / (found | truth).sum())
    assert np.mean(overlaps) > 0.75


def test_the_reference_segmenter_reads_only_acetic_images_and_marks_no_sites():
    lesions = [picture("colposcopy", True, seed).pixels for seed in range(3)]
    glaring = lesions[0].copy()
    glaring[150:450, 250:650] = 255
    outcomes = assess("colposcopy", *lesions, stained("iodine"), stained("green filter"), glaring)
    summary = reference("colposcopy").summarise(outcomes, Clinical())
    *findings, iodine, green, glare = summary.outcomes

    assert iodine.reason == "no model installed for iodine images (told by colour)"
    assert "green filter" in green.reason
    assert "glare" in glare.reason
    assert [(bool(finding.region), finding.sites) for finding in findings] == [(True, ())] * 3
    assert "nothing about grade or cancer" in summary.statement
    assert (
        summary.not_assessed["LSIL+ probability"]
        == summary.not_assessed["Biopsy sites"]
        == "no model installed"
    )


def test_no_hour_is_given_without_a_clear_os():
    pixels = stained("acetic")
    hidden, doubled = pixels.copy(), pixels.copy()
    hidden[130:270, 200:400] = pixels[100, 300]
    doubled[:] = hidden
    for across in 250, 350:
        cv2.circle(doubled, (across, 200), 14, (55, 10, 18), -1)
    for unclear in hidden, doubled:
        found = find_colpophotograph(Picture(unclear))
        assert (found.os, found.clock(0.7, 0.5)) == (None, None)


def test_hours_are_counted_around_the_os():
    found = find_colpophotograph(Picture(stained("acetic")))
    slit = np.argwhere(np.abs(found.pixels.astype(int) - (60, 11, 20)).max(axis=-1) < 6).mean(axis=0)
    y, x = slit / found.pixels.shape[:2]
    points = [(x, y - 0.1), (x + 0.1, y), (x, y + 0.1), (x - 0.1, y)]
    assert [found.clock(*point) for point in points] == [12, 3, 6, 9]


@given(st.integers(200, 700), st.integers(200, 700), st.integers(0, 50), st.integers(0, 50), st.booleans())
def test_a_view_maps_back_to_the_source_pixels(rows, columns, top, left, keep_aspect):
    area, marked = np.zeros(SEARCH_SHAPE, np.uint8), np.zeros((rows, columns), np.uint8)
    area[top:150, left:150] = 255
    marked[rows // 2 : 3 * rows // 4, 2 * columns // 5 : 3 * columns // 5] = 255
    architecture = Architecture(encoder="any", blocks=(0,), input_size=(512, 768), keep_aspect=keep_aspect)
    view = MaskedPicture(np.dstack([marked] * 3), area).view(architecture)

    scores = pictures_of([view], Runtime.create("cpu"))[0, 0].numpy()
    assert (
        Region.from_scores("acetowhite", view.box, scores[view.window]).mask(rows, columns) != (marked > 0)
    ).sum() <= 4
    y, x = np.argwhere(scores > 0.5).mean(axis=0) + 0.5
    assert np.multiply(view.locate(x, y), (columns, rows)) == pytest.approx(
        np.argwhere(marked).mean(axis=0)[::-1] + 0.5, abs=1.2
    )
