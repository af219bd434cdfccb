import numpy as np
import pyarrow as pa
import pytest

import sparcel as sp
from sparcel.graph import evaluate

LISTS = [[1, 2], [], [3], None, [4, 5, 6]]


def lists_in(ragged):
    return [ragged[k].tolist() for k in range(len(ragged))]


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view])
def test_from_arrow_sliced_and_chunked(kind):
    array = pa.array(LISTS, kind(pa.int32()))
    assert lists_in(sp.Ragged.from_arrow(array[2:])) == [[3], [], [4, 5, 6]]
    assert lists_in(sp.Ragged.from_arrow(pa.chunked_array([array[4:], array[:2]]))) == [[4, 5, 6], [1, 2], []]
    assert sp.Ragged.from_arrow(array).values.dtype == np.int32


def test_from_lists_and_taking_examples():
    ragged = sp.Ragged.from_lists(LISTS)
    assert ragged.offsets.tolist() == [0, 2, 2, 3, 3, 6]
    assert lists_in(ragged[np.array([-1, 1, 0, 0])]) == [[4, 5, 6], [], [1, 2], [1, 2]]


@pytest.mark.parametrize("lists", [[], [[], []], [np.array([]), np.array([1])], [[], range(2)]])
def test_empty_lists_leave_ids_as_integers(lists):
    assert sp.Ragged.from_lists(lists).values.dtype == np.int64


def test_what_is_not_lists_is_refused():
    for lists in [1, 2], ["ab"], [[1, [2]]]:
        with pytest.raises(sp.StepError):
            sp.Ragged.from_lists(lists)
    for array in pa.array([1]), pa.array([[1, None]]):
        with pytest.raises(sp.StepError):
            sp.Ragged.from_arrow(array)


@pytest.mark.parametrize(
    "use", [lambda table, r: table[r], lambda _, r: np.sum(r), lambda t, r: sp.cond(t.sum() > 0, lambda: r, lambda: r)]
)
def test_a_traced_ragged_that_is_used_as_an_array_names_the_way_out(use):
    with pytest.raises(sp.TraceError, match=r"sp\.nn\.bag.*\.values"):
        sp.trace(use, np.ones((9, 2)), sp.Ragged.from_lists(LISTS))


def test_a_graph_that_was_traced_on_equal_lengths_refuses_others():
    bags = sp.Ragged.from_lists([[1], [2]])
    graph = sp.trace(lambda t, b: sp.nn.bag(t, b[0]) - sp.nn.bag(t, b[1]), np.arange(3.0), (bags, bags))
    feeds = {"t": np.arange(3.0), "b/0": [1, 2], "b/0/lengths": [1, 1], "b/1": [0, 0], "b/1/lengths": [1, 1]}
    assert evaluate(graph, feeds)[0].tolist() == [1, 2]
    with pytest.raises(sp.StepError, match="equal in the trace"):
        evaluate(graph, feeds | {"b/1/lengths": [2, 0]})
    with pytest.raises(sp.StepError, match="lengths apart"):
        evaluate(graph, feeds | {"b/1": sp.Ragged.from_lists([[1, 2], []])})
