"""Zeros for values that are on their way to underflow, and change no sum that they are part of.

Subnormal numbers slow some processors a hundredfold, and a decaying slot would stay among them for good. Small arrays
are left alone: there these ops would cost more than they save.
"""

import math

import numpy as np

from sparcel.graph.alignment import is_large
from sparcel.graph.tracer import dims
from sparcel.graph.types import FULL_FLOATS, Array, Type


def flushed(x: Array, most: float = math.inf) -> Array:
    """A slot with zeros for what is negligible and less than `most`. A sparse update's rows do not decay."""
    if None in dims(x) or not _is_worth_it(x):
        return x
    return np.where(np.abs(x) < min(most, _negligible(x)), 0, x)


def without_subnormals(x: Array) -> Array:
    return flushed(x, float(np.finfo(x.dtype).smallest_normal)) if _is_worth_it(x) else x


def exp_beside_one(x: Array) -> Array:
    """`exp(x)` for terms of which the largest is 1, with zeros for the negligible ones."""
    if _is_worth_it(x):  # by a sum, so that the gradient needs no choice
        x = x + np.where(x < math.log(_negligible(x)), -np.inf, x.dtype.type(0))
    return np.exp(x)


def _negligible(x: Array) -> float:
    """About 1e-31 in float32. That leaves room to multiply by a rate, or to divide by a batch's size."""
    return float(np.finfo(x.dtype).smallest_normal / np.finfo(x.dtype).eps)


def _is_worth_it(x: Array) -> bool:
    return x.dtype in FULL_FLOATS and is_large(Type(dims(x), x.dtype))
