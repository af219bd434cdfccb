"""The reordering and joining of instructions, on made-up ones whose values are numbers."""

import random
from types import SimpleNamespace

import pytest

from sparcel.runtime.instructions import Instruction, batched, ids_first


def instruction(number, reads, op="Add", **traits):
    return Instruction([SimpleNamespace(op=op)], print, reads, [number], True, **traits)


@pytest.mark.parametrize("seed", range(30))
def test_values_are_made_before_they_are_read_and_read_before_they_are_spoilt(seed):
    rng, given, alive = random.Random(seed), [], [-1]
    for number in range(60):
        reads, kind = rng.sample(alive, min(2, len(alive))), rng.choice([None, None, "a", "b", "c"])
        spoils = [value for value in reads if not kind and rng.random() < 0.3]
        op = "Add" if kind else rng.choice(["Add"] * 8 + ["Send", "Recv"])
        ids = rng.choice([None, 9, 30_000]) if op == "Add" else None
        given.append(instruction(number, reads, op, kind=kind, ids=ids, spoils=spoils))
        alive = [*(value for value in alive if value not in spoils), number]
    found, at_hand = list(batched(ids_first(given))), {-1}
    for step in found:
        assert at_hand >= {*step.reads}
        at_hand = at_hand - {*step.spoils} | {*step.makes}
    assert sorted(value for step in found for value in step.makes) == [*range(60)]


def test_like_ones_share_calls_whichever_kind_comes_first():
    given = [instruction(k, [k - 1] * (k % 2 == 0), kind=["look up", "check"][k % 2]) for k in range(7)]
    assert [step.makes for step in batched(given)] == [[0], [1, 3, 5], [2, 4, 6]]
