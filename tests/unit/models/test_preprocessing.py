"""The tensor operations give what OpenCV gives, on which stored bundles were trained."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.card import Architecture
from models.preprocessing import pictures_of, scaled, sharpness_of
from models.runtime import Runtime
from models.uc.pipeline import NEUTRAL_MUCOSA, Mucosa
from models.view import SEARCH_SHAPE, resize
from tests.support.studies import picture

SIDES = st.integers(1, 90)


@given(SIDES, SIDES, SIDES, SIDES)
def test_scaling_is_within_one_level_of_opencv(rows, columns, scaled_rows, scaled_columns):
    if rows >= scaled_rows:  # Where only the columns grow, OpenCV skips rows instead of averaging them.
        scaled_columns = min(columns, scaled_columns)
    pixels = np.random.default_rng(0).integers(0, 256, (rows, columns, 3), np.uint8)
    found = scaled(Runtime.create().tensor(pixels), (scaled_rows, scaled_columns)).round().cpu().numpy()
    assert np.abs(found - resize(pixels, (scaled_rows, scaled_columns))).max() <= 1


@pytest.mark.parametrize("keep_aspect", [False, True])
def test_a_batch_is_cut_filled_and_measured_as_by_opencv(keep_aspect):
    runtime = Runtime.create()
    architecture = Architecture(encoder="any", blocks=(0,), input_size=(96, 128), keep_aspect=keep_aspect)
    views = []
    for radius, positive in (50, True), (75, False):
        area = cv2.circle(np.zeros(SEARCH_SHAPE, np.uint8), (80, 80), radius, 255, cv2.FILLED)
        views.append(Mucosa(picture("uc", positive).pixels, area).view(architecture))
    pictures = pictures_of(views, runtime)

    for view, found, sharpness in zip(views, pictures, sharpness_of(views, pictures, runtime), strict=True):
        expected = np.where(view.tissue[..., None], view.place(view.source), NEUTRAL_MUCOSA)
        assert np.abs(255 * found.permute(1, 2, 0).cpu().numpy() - expected).mean() < 0.01
        green = expected[..., 1]
        soft, softer = (cv2.GaussianBlur(green, (0, 0), sigma) for sigma in (1.5, 5))
        inside = cv2.erode(view.tissue.astype(np.uint8), np.ones((21, 21), np.uint8)) > 0
        fine = np.square(green - soft)[inside].sum()
        coarse = np.square(soft - softer)[inside].sum() + inside.sum() + 1
        assert float(sharpness) == pytest.approx(np.sqrt(fine / coarse), rel=1e-3)
