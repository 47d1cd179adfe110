"""How the stain of each picture of a colposcopy is told."""

import numpy as np
import pytest

from models.colposcopy.provisional import provisional
from models.colposcopy.stain_words import described_stain
from models.findings import BY_COLOUR, BY_DESCRIPTION, BY_ORDER, BY_REVIEW, Clinical, Picture
from tests.support.models import reference
from training.colposcopy.generate import Lesion, photograph


def shown(stain, caption=""):
    lesions = [Lesion("HSIL", 0, 0.14, 1)] if stain == "acetic" else []
    return Picture(photograph(np.random.default_rng(1), 400, stain, lesions).pixels, caption)


def settled(pictures, reviewed=None, device="auto"):
    pipeline = reference("colposcopy", device)
    return pipeline.reconsider(pipeline.assess(pictures), pictures.__getitem__, reviewed or {})


def stains(outcomes):
    return [(each.traits["stain"], each.traits["stain_basis"]) for each in outcomes]


@pytest.mark.parametrize(
    ("caption", "stain"),
    [
        ("Lugol", "iodine"),
        ("after Lugol's iodine", "iodine"),
        ("373757009 SCT", "saline"),
        ("Before acetic acid", "saline"),
        ("pre-acetic", "saline"),
        ("PREACETIC", "saline"),
        ("Acetic acid, 60 s\nSaline", "acetic"),
        ("Acetic acid, before Lugol", "acetic"),
        ("Essigsäure 5%", "acetic"),
        ("Green", "green filter"),
        ("GREEN_FILTER", "green filter"),
        ("Acetic acid, green filter", "green filter"),
        ("Dr Green\nAcetic acid", "acetic"),
        ("Acetic acid and iodine", None),
        ("before Lugol", None),
        ("prior to the application of iodine", None),
        ("Dr Green", None),
        ("Dr. A. Schiller", None),
        ("Green, Anna", None),
        ("iodine allergy", None),
        ("Lugol not applied", None),
        ("paracetamol given", None),
        ("alternative view, periodic", None),
    ],
)
def test_words(caption, stain):
    assert described_stain(caption) == stain


def test_a_provisional_finding_is_withheld_where_the_green_filter_is_captioned_as_acetic_acid():
    pictures = [shown(each, "Acetic acid") for each in ("green filter", "acetic")]
    filtered, acetic = provisional(reference("colposcopy").assess(pictures))
    assert filtered.reason == "it seems to show the green filter"
    assert acetic.positive


def test_the_first_of_several_white_light_pictures_gets_no_outline():
    pictures = [shown(each) for each in ("green filter", "acetic", "acetic", "iodine")]

    _, first, second, iodine = outcomes = settled(pictures)

    assert stains(outcomes) == [
        ("green filter", BY_COLOUR),
        ("saline or acetic", BY_ORDER),
        ("acetic", BY_COLOUR),
        ("iodine", BY_COLOUR),
    ]
    assert (first.region, first.positive, first.measurements, second.positive) == (None, None, {}, True)
    assert iodine.reason == "no model installed for iodine images (told by colour)"
    assert reference("colposcopy").summarise(outcomes, Clinical()).statement == (
        "Acetowhite area outlined in 1 of 1 acetic-acid image. "
        "Image 2 may precede the acetic acid, and was not examined. "
        "An outline tells nothing about grade or cancer."
    )


def test_a_description_counts_unless_the_filter_is_plainly_on():
    outcomes = settled([shown(each, "Acetic acid") for each in ("acetic", "green filter", "acetic")])
    assert stains(outcomes) == [
        ("acetic", BY_DESCRIPTION),
        ("green filter", BY_COLOUR),
        ("acetic", BY_DESCRIPTION),
    ]
    assert outcomes[0].region


def test_a_review_overrules_colour_description_and_order():
    pictures = [shown("acetic"), shown("acetic", "Lugol"), shown("acetic")]

    # Only a CPU gives a picture the same outline, to the last bit, in batches of different sizes.
    outcomes = settled(pictures, {0: "acetic", 1: "acetic", 2: "saline"}, device="cpu")

    assert stains(outcomes) == [("acetic", BY_REVIEW), ("acetic", BY_REVIEW), ("saline", BY_REVIEW)]
    assert outcomes[0].region == outcomes[1].region is not None
    assert outcomes[2].reason == "no model reads saline images (told by a reviewer)"


def test_a_stored_finding_without_colours_is_assessed_again():
    pipeline, picture = reference("colposcopy"), shown("green filter")
    [stored] = pipeline.assess([shown("acetic")])
    [outcome] = pipeline.reconsider([stored.with_changes(notes={})], lambda _: picture, {})
    assert "green filter" in outcome.reason
