"""Exact ops in compiled loops, against NumPy's bits."""

from itertools import product

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph.alignment import by_element
from sparcel.graph.ops.elementwise import UFUNC_OPS
from sparcel.graph.registry import OPS
from sparcel.runtime.lanes import instructions_for
from sparcel.runtime.loops import loop_of

EDGES = [0.0, 0.4, 0.5, 1, 1.5, 2.5, 3, 1e-42, 1e-7, 2047, 8388607.5, 1e19, np.inf, np.nan]
UFUNCS = [ufunc for op, ufunc in UFUNC_OPS.values() if OPS[op].exact]
COMPARISONS = [np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal]
LOGIC = [np.logical_and, np.logical_or, np.logical_xor, np.logical_not]


def operands(dtype, count):
    with np.errstate(over="ignore"):
        values = np.array([*EDGES, *np.negative(EDGES)] if dtype.kind in "fb" else [0, 1, 127, -128, -1]).astype(dtype)
    return np.random.default_rng(0).choice(values[[0, 1]] if dtype.kind == "b" else values, (count, 200, 27))


ON_FLOATS = [ufunc for ufunc in UFUNCS if ufunc not in LOGIC and any(loop[0] == "f" for loop in ufunc.types)]
ON_BOOLEANS = [*COMPARISONS, *LOGIC, np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert]
ON_BOOLEANS += [np.add, np.multiply, np.maximum, np.minimum]
CASES = [*product(ON_FLOATS, "efd"), *product(ON_BOOLEANS, "?"), *product(COMPARISONS, "Bb")]


@pytest.mark.parametrize(("ufunc", "dtype"), CASES, ids=lambda x: getattr(x, "__name__", str(x)))
def test_an_op_that_plans_take_to_be_in_a_loop_is_there_and_equals_numpy(ufunc, dtype):
    xs = operands(np.dtype(dtype), ufunc.nin)
    node = sp.trace(lambda *xs: ufunc(*xs), *xs).outputs[0].node
    assert dtype == "e" or by_element(node) == bool(instructions_for(node, {}))
    with sp.Job(lambda s, b: (s, np.where(b[1], ufunc(*b[0]), False)), ()) as job:
        found = job.step(([*xs], np.ones(xs[0].shape, bool)))
    with np.errstate(all="ignore"):
        wanted = ufunc(*xs)
    np.testing.assert_array_equal(found, wanted, strict=True)
    if ufunc not in (np.maximum, np.minimum):  # NumPy's own choice between 0 and -0 varies
        assert np.array_equal(*(np.signbit(x[wanted == 0]) for x in (found, wanted)))


def assert_loop_equals_numpy(function, xs):
    wanted = function(*xs)
    found = np.empty_like(wanted)
    loop_of(function, [x.dtype for x in xs], xs.shape[-1], {})(len(found), *xs, found)
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("dtype", "bBiqQ")
def test_integer_arithmetic_wraps_as_numpys_does(dtype):
    for ufunc in {*ON_BOOLEANS, np.subtract, np.negative, np.square, np.abs} - {*LOGIC}:
        assert_loop_equals_numpy(ufunc, operands(np.dtype(dtype), ufunc.nin))


@pytest.mark.parametrize("new", "bBhIiqQ")
def test_a_cast_to_integers_equals_numpys(new):
    for old in {*"?bBiIqQ"} - {new}:
        assert_loop_equals_numpy(lambda x: x.astype(new), operands(np.dtype(old), 1))
    low, high = (max(min(end, 2.0**62), -(2.0**62)) * 0.99 for end in (np.iinfo(new).min, np.iinfo(new).max))
    for old in "fd":
        assert_loop_equals_numpy(lambda x: x.astype(new), np.linspace(low, high, 270, dtype=old).reshape(1, 10, 27))


@pytest.mark.parametrize("new", "BIQ")
def test_a_negative_float_wraps_round_as_an_unsigned_integer(new):
    with np.errstate(invalid="ignore"):
        for old, first in product("fd", [-300, np.iinfo(new).max * 0.75]):
            assert_loop_equals_numpy(lambda x: x.astype(new), np.linspace(first, 9, 270, dtype=old).reshape(1, 10, 27))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("power", [4, 1.5, -0.5, -1, -1.5, -2])
def test_a_common_power_is_right_to_a_few_bits_and_at_the_edges(power, dtype):
    (x,), limits = operands(np.dtype(dtype), 1), np.finfo(dtype)
    x[x == -np.inf] = -7
    assert not any(node.op == "Pow" for node in sp.trace(lambda x: x ** dtype(power), x).nodes)
    with sp.Job(lambda s, x: (s, x**power), ()) as job, np.errstate(all="ignore"):
        wanted = np.power(x.astype(np.float64), np.full(x.shape, power)).astype(dtype)
        np.testing.assert_allclose(job.step(x), wanted, rtol=4 * limits.eps, atol=limits.tiny, strict=True)


def test_an_exponent_with_a_wider_dtype_widens_the_power():
    assert sp.trace(lambda x: x ** np.float64(2), np.ones(3, np.float32)).outputs[0].dtype == np.float64


@pytest.mark.parametrize("shape", [(70, 9001), (2**24 + 3, 1)])
def test_a_large_mask_is_counted_exactly(shape):
    def counts(x):
        mask = x > 0
        return mask.sum(), mask.sum(0), np.count_nonzero(x[:99], 1), mask[:99].sum(1, where=x[:99] < 9, initial=2**40)

    x = np.random.default_rng(0).integers(shape[1] == 1, 11, shape, np.uint8)
    with sp.Job(lambda s, x: (s, counts(x)), (), devices=sp.Cluster.inline(2), strategy=sp.Strategy(2)) as job:
        for found, wanted in zip(job.step(x), counts(x), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
