"""Short rows, which loops take several at a time: any number of them, wherever they lie."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import sparcel as sp
from sparcel.graph.simplify import simplify
from sparcel.runtime.program import Program

RNG = np.random.default_rng(0)
WIDTHS = [2, 3, 8, 11, 16, 21, 32]


def program_of(function, *arrays):
    return Program(simplify(sp.trace(function, *arrays)), Mock())


def normalised(x, y):
    z = np.exp(x) * y
    return z / np.sqrt((z * z).sum(-1, keepdims=True)), z.max(-1), z > 0


@pytest.mark.parametrize("width", WIDTHS)
def test_a_row_has_the_same_bits_in_any_place_of_a_pack_or_after_the_last(width):
    def compute(x, y, wanted):
        return normalised(x[wanted], y)

    x, y = RNG.normal(size=(19, width)).astype(np.float32), RNG.normal(size=width).astype(np.float32)
    program = program_of(compute, x, y, np.ones(19, bool))
    whole = program(x, y, np.ones(19, bool))
    for ours, numpys in zip(whole, normalised(x, y), strict=True):
        assert_allclose(ours, numpys, rtol=1e-5, strict=True)
    for start in range(20):
        for part, rows in zip(program(x, y, np.arange(19) >= start), whole, strict=True):
            assert_array_equal(part, rows[start:], strict=True)


@pytest.mark.parametrize("width", WIDTHS)
def test_one_program_takes_rows_that_lie_in_any_way(width):
    x, y = RNG.normal(size=(2, 3, 349, width))
    spaced = np.concatenate([x, x], -1)[..., :width]
    program, wanted = program_of(normalised, x, y), normalised(x, y)
    for same in (x, spaced, np.flip(np.flip(x, (0, 1)).copy(), (0, 1)), x.swapaxes(0, 1).copy().swapaxes(0, 1), x):
        for ours, numpys in zip(program(same, y), wanted, strict=True):
            assert_allclose(ours, numpys, strict=True)


@pytest.mark.parametrize("inner", [1, 2, 3, 8, 13])
@pytest.mark.parametrize("width", [2, 5, 20])
def test_rows_that_repeat_and_totals_that_they_share(inner, width):
    def compute(table, ids, by_first, by_second):
        z = table[ids] * by_first[:, None] + by_second
        return z.sum(0), z.max(1), z.sum((0, 1))

    ids = RNG.integers(0, 50, (1101, inner))
    arrays = RNG.normal(size=(50, width)), ids, RNG.normal(size=(1101, width)), RNG.normal(size=(inner, width))
    for ours, numpys in zip(program_of(compute, *arrays)(*arrays), compute(*arrays), strict=True):
        assert_allclose(ours, numpys, atol=1e-9, strict=True)


@pytest.mark.parametrize("width", WIDTHS)
def test_each_row_of_a_pack_picks_its_own_class(width):
    x, labels = RNG.normal(size=(1027, width)), RNG.integers(0, width, 1027)
    both = sp.value_and_grad(lambda x, labels: sp.nn.softmax_cross_entropy_with_integer_labels(x, labels).sum())
    loss, gradient = program_of(both, x, labels)(x, labels)
    assert_allclose(loss, -special.log_softmax(x, 1)[np.arange(1027), labels].sum())
    assert_allclose(gradient, special.softmax(x, 1) - np.eye(width)[labels], atol=1e-12)
