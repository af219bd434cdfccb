"""Feeds that TensorFlow refuses when it runs, since the graph left their shapes open."""

import numpy as np
import pytest
from tensorflow_graphs import loaded, node, placeholder

import sparcel as sp


def run(folder, op, attrs, *feeds):
    named = {f"x{k}": x for k, x in enumerate(feeds)}
    inputs = [placeholder(name, "DT_FLOAT" if x.dtype.kind == "f" else "DT_INT64") for name, x in named.items()]
    with sp.Session(loaded(folder, *inputs, node("y", op, *named, **{"T": "type: DT_FLOAT", **attrs}))) as session:
        return session.run(named, ["y"])[0].tolist()


X, PAIR, AXIS = np.float32([1, 2, 3]), np.float32([1, 2]), np.array(0)


@pytest.mark.parametrize(
    ("op", "attrs", "good", "answer", "bad", "message"),
    [
        ("Unpack", {"num": "i: 2"}, [PAIR], 1, [X], "does not have 2 entries"),
        ("AddN", {}, [X, X], [2, 4, 6], [X, X[:1]], "one shape"),
        (
            "SplitV",
            {"num_split": "i: 2"},
            [X, np.array([3, -1]), AXIS],
            [1, 2, 3],
            [X, np.array([4, -1]), AXIS],
            "add up",
        ),
        (
            "MirrorPad",
            {"mode": 's: "REFLECT"'},
            [X, np.array([[2, 0]])],
            [3, 2, 1, 2, 3],
            [X, np.array([[3, 0]])],
            "too small",
        ),
        (
            "MirrorPad",
            {"mode": 's: "SYMMETRIC"'},
            [PAIR, np.array([[0, 2]])],
            [1, 2, 2, 1],
            [PAIR, np.array([[0, 3]])],
            "too small",
        ),
    ],
)
def test_a_shape_that_does_not_fit_is_named(op, attrs, good, answer, bad, message, tmp_path):
    assert run(tmp_path, op, attrs, *good) == answer
    with pytest.raises(sp.SparcelError, match=message):
        run(tmp_path, op, attrs, *bad)
