"""Our own loops give torch's answers, for any shape."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from models.nets.products import Product
from models.nets.streamlining import Unfolded
from models.nets.winograd import Winograd

pytest.importorskip("halide")

ERRORS = {torch.float32: 1e-5, torch.int16: 1e-3}
widths, sides = st.integers(1, 5).map(lambda runs: 16 * runs), st.integers(1, 70)


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_near(found, expected, error):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= error * expected.norm()


@given(st.integers(0, 120), widths, widths, st.booleans())
def test_a_product_is_torchs(rows, inputs, outputs, gelu):
    layer, features = nn.Linear(inputs, outputs), torch.randn(inputs, rows).T
    expected = functional.gelu(layer(features)) if gelu else layer(features)
    assert_near(Product(layer.weight, layer.bias)(features, gelu), expected, ERRORS[torch.int16])


@pytest.mark.parametrize("inputs", [16, 12_544])
def test_no_sum_overflows_and_no_row_is_too_large_or_small(inputs):
    """The sums are largest where a row of features points the way of a row of weights."""
    rows = torch.cat([torch.ones(4, inputs), torch.eye(4, inputs), torch.randn(8, inputs)])
    features = rows * torch.tensor([1e-12, -1, 1, 1e12]).repeat(4)[:, None]
    for found, expected in zip(Product(rows)(features), features @ rows.T, strict=True):
        assert_near(found, expected, 0.004)


def test_zeros_stay_zeros_and_what_is_no_number_stays_none():
    features = torch.zeros(3, 16)
    features[1, 5], features[2, 5] = torch.nan, torch.inf
    result = Product(torch.randn(16, 16) * (torch.arange(16) > 0)[:, None])(features)
    assert not result[0].any()
    assert not result[1:].isfinite().any()


def test_threads_do_not_mix_their_inputs():
    layer, inputs = Product(torch.randn(64, 64)), torch.randn(200, 50, 64)
    with ThreadPoolExecutor(2) as threads:
        assert all(map(torch.equal, threads.map(layer, inputs), map(layer, inputs)))


@pytest.mark.parametrize(("precision", "error"), ERRORS.items(), ids=str)
@settings(max_examples=25)
@given(st.integers(0, 3), sides, sides, widths, widths, st.booleans())
def test_winograds_convolution_is_torchs(precision, error, size, rows, columns, inputs, outputs, bias):
    layer, grid = (
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias),
        torch.randn(size, inputs, rows, columns),
    )
    assert_near(Winograd(layer, precision)(grid), layer(grid), error)


@pytest.mark.parametrize(("precision", "error"), ERRORS.items(), ids=str)
@settings(max_examples=25)
@given(st.integers(0, 2), sides, st.sampled_from([(1, 1, 0), (1, 2, 0), (3, 2, 1), ((1, 3), 2, (0, 1))]))
def test_an_unfolded_convolution_is_torchs(precision, error, size, rows, form):
    layer, grid = nn.Conv2d(16, 32, *form), torch.randn(size, 16, rows, 9)
    assert Unfolded.suits(layer)
    assert_near(Unfolded(layer, precision)(grid), layer(grid), error)
