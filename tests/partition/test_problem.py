import json
import math
import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from placement import as_problem, score
from task_graphs import SHAPES, Reference, generated, planted

from sparcel import PlacementError
from sparcel.partition import Problem, solve
from sparcel.partition.solver import compiling

INF = math.inf
OBJECTIVES = ["latency", "throughput"]


def tangled(seed, count, devices=3):
    """Every feature at once, with the tasks in no order. It may have no solution."""
    rng = np.random.default_rng(seed)
    name = rng.permutation(count).tolist()
    times = rng.uniform(1, 10, (count, devices))
    times[rng.random(times.shape) < 0.15] = INF
    times[np.isinf(times).all(1)] = 1
    tensors = [
        (name[task], [name[k] for k in rng.integers(task + 1, count, rng.integers(4))], rng.integers(6))
        for task in rng.integers(0, count - 1, count)
    ]
    memory = rng.integers(0, 10, count)
    return Problem(
        times,
        tensors,
        bandwidth=rng.uniform(0.5, 3, (devices, devices)),
        latency=rng.uniform(0, 2, (devices, devices)),
        overhead=rng.uniform(0, 1, devices),
        memory=memory,
        capacity=np.ceil(memory.sum() * rng.dirichlet([9] * devices) * rng.uniform(1, 1.6)),
        groups=rng.integers(0, count, (count // 4, 2)).tolist(),
    )


def solved(problem, objective, **options):
    """A solution, once an independent scorer has found it valid and of the cost that it claims."""
    solution, reference = solve(problem, objective, **options), Reference(problem)
    assert reference.allows(solution.device)
    last = reference.last_finish(solution.device, solution.start)
    assert solution.cost == pytest.approx(last if objective == "latency" else reference.busiest(solution.device))
    assert 0 <= solution.bound <= solution.cost
    return solution


@pytest.mark.parametrize("seed", range(40))
def test_throughput_is_optimal_or_refused_only_when_nothing_fits(seed):
    problem = tangled(seed, 7)
    reference = Reference(problem)
    costs = [reference.busiest(device) for device in product(range(3), repeat=7) if reference.allows(device)]
    if costs:
        assert solved(problem, "throughput").cost == pytest.approx(min(costs))
        assert solved(problem, "throughput", effort=0).bound <= min(costs) + 1e-9
    else:
        with pytest.raises(PlacementError, match=r"memory|no device"):
            solve(problem, "throughput")


@pytest.mark.parametrize("seed", range(20))
def test_latency_is_optimal_on_small_problems(seed):
    problem = replace(tangled(seed, 6), overhead=0)
    optimum = Reference(problem).optimum()
    if optimum < INF:
        assert solved(problem, "latency").cost == pytest.approx(optimum)
        assert solved(problem, "latency", effort=0).bound <= optimum + 1e-9
    else:
        with pytest.raises(PlacementError, match=r"memory|no device"):
            solve(problem)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("seed", range(6))
def test_search_keeps_every_constraint_and_improves_on_construction(seed, objective):
    problem = tangled(seed, 60, devices=5)
    assert solved(problem, objective, effort=0.02).cost < solved(problem, objective, effort=0).cost


@pytest.mark.parametrize("shape", SHAPES)
def test_construction_alone_is_never_worse_than_heft(shape):
    rng = np.random.default_rng(0)
    for equal, dearness in product([True, False], [0.1, 1, 10]):
        problem = generated(shape, 50, int(rng.integers(2, 9)), equal, dearness, rng)
        assert solved(problem, "latency", effort=0).cost <= Reference(problem).heft() + 1e-9


def test_a_planted_schedule_without_idle_time_is_nearly_found():
    problem, optimum = planted(50, 4, 1, np.random.default_rng(0))
    solution = solved(problem, "latency", effort=0.2)
    assert solution.bound == optimum
    assert solution.cost <= 1.02 * optimum


def test_overhead_is_paid_once_by_the_sender_and_once_by_each_receiver():
    times = [[1, INF, INF], [INF, 1, INF], [INF, 1, INF], [INF, INF, 1]]
    problem = Problem(times, [(0, [1, 2, 3], 10)], overhead=[1, 2, 0.5], latency=3, bandwidth=5)
    assert solved(problem, "throughput").cost == 2 + 20
    assert sorted(solved(problem, "latency").start) == [0, 1 + 10 + 5 + 5, 1 + 10 + 5 + 20, 1 + 10 + 5 + 21]


@pytest.mark.parametrize("effort", [0, 0.01])
def test_a_chain_too_large_for_one_device_is_cut_at_its_thinnest(effort):
    tensors = [(task, [task + 1], 1 if task in (11, 19) else 100) for task in range(29)]
    problem = Problem(np.ones((30, 3)), tensors, bandwidth=1, memory=np.ones(30), capacity=14)
    assert solved(problem, "latency", effort=effort).cost == 32


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_memory_that_only_an_exact_packing_fits(objective):
    memory = [44, 24, 24, 22, 21, 17, 8, 8, 6, 6]
    solved(Problem(np.ones((10, 3)), [], memory=memory, capacity=[61, 61, 58]), objective, effort=0)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_degenerate_problems(objective):
    assert solve(Problem(np.zeros((0, 2)), []), objective).cost == 0
    assert solved(Problem([[3, 2]], [(0, [], 1)], groups=[[], [0]]), objective).device.tolist() == [1]
    assert solved(Problem([[1], [2]], [(1, [0, 0], 5)], latency=9, overhead=1), objective).start.tolist() == [2, 0]
    assert solved(Problem(np.zeros((4, 2)), [(3, [0, 1], 1)], overhead=1), objective).cost == 0
    assert solved(Problem(np.ones((2, 2)), [(0, [1], 1)], bandwidth=[[0, 1], [1, 0]]), objective).cost <= 2
    assert solve(Problem([[1], [1]], [], memory=[0.1, 0.2], capacity=0.3), objective).cost == 2


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_tasks_that_take_no_time(objective):
    for seed in range(8):
        problem = replace(tangled(seed, 30), overhead=0, capacity=None, groups=())
        problem.times[np.random.default_rng(seed).random(30) < 0.5] = 0
        solved(problem, objective, effort=0.02)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_deep_and_wide_graph(objective):
    count = 20_000
    tensors = [(task, [task - 1], 1) for task in range(1, count // 2)] + [(0, range(count // 2, count), 1)]
    solution = solved(Problem(np.ones((count, 4)), tensors, bandwidth=1, overhead=1), objective, effort=0.01)
    assert solution.cost <= 1.01 * (count / 4 if objective == "throughput" else count / 2 + count / 8)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_compiled_and_interpreted_loops_give_the_same_bits(objective, monkeypatch):
    problem, solutions = tangled(1, 30, devices=4), []
    for most in (-1, INF):
        monkeypatch.setattr(compiling, "MOST_INTERPRETED_STEPS", most)
        solution = solve(problem, objective, seed=5, effort=0.005)
        solutions.append((solution.device.tolist(), solution.start.tolist(), solution.cost, solution.bound))
    assert solutions[0] == solutions[1]


def test_a_small_problem_at_no_effort_loads_no_numba():
    script = """
import sys, numpy as np
from sparcel.partition import Problem, solve
problem = Problem(np.ones((500, 4)), [(k // 2, [k], 1) for k in range(1, 500)], bandwidth=1, overhead=1)
spread = [solve(problem, objective, effort=0).cost < 500 for objective in ("latency", "throughput")]
print(*spread, "numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "True", "False"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"times": [1, 2, 3]}, r"tasks x devices.*\(3,\)"),
        ({"times": np.ones((3, 0))}, "a device or more"),
        ({"times": [[1, 2], [3]]}, "times must be an array of numbers"),
        ({"times": [[1, 1], [1, math.nan], [1, 1]]}, r"times\[1, 1\] is nan"),
        ({"times": -np.ones((3, 2))}, r"times\[0, 0\] is -1"),
        ({"times": [[1, 1], [INF, INF], [1, 1]]}, "task 1 can run on no device"),
        ({"times": [[1, INF], [1, 1], [INF, 1]], "groups": [[0, 1], [1, 2]]}, "tasks 0, 1, 2 can run on no device"),
        ({"tensors": None}, "tensors must be a sequence"),
        ({"tensors": [(0, 1, 5)]}, r"tensors\[0\] must be \(producer, \[consumers\], size\)"),
        ({"tensors": [(0, [1.5], 5)]}, r"tensors\[0\] must list tasks by their numbers"),
        ({"tensors": [(0, [1], 5), (0, [-1], 5)]}, r"tensors\[1\] names task -1"),
        ({"tensors": [(0, [1], INF)]}, r"size of tensors\[0\] is inf"),
        ({"tensors": [(1, [1], 0)]}, "cycle.*1 -> 1"),
        ({"tensors": [(0, [1], 0), (1, [2], 0), (2, [0], 0)]}, "cycle.*0 -> 1 -> 2 -> 0"),
        ({"bandwidth": 0}, "bandwidth is 0"),
        ({"latency": [1, 2]}, r"latency must be a number or have shape \(2, 2\)"),
        ({"overhead": [1, math.nan]}, r"overhead\[1\] is nan"),
        ({"memory": [1, 2]}, r"memory must be a number or have shape \(3,\)"),
        ({"groups": [[0, 3]]}, r"groups\[0\] names task 3"),
        ({"groups": [0, 1]}, r"groups\[0\] must list tasks"),
        ({"memory": [1, 5000, 1], "capacity": [3, 4000]}, "task 1 needs 5,000 of memory.*4,000"),
        ({"memory": 3, "capacity": 4}, "need 9 of memory.*8 in all"),
        ({"memory": 3, "capacity": 5}, r"no way to fit.*6 on device \d, which has 5"),
        ({"times": [[1, INF]] * 3, "memory": 2, "capacity": 5}, "only on device 0 need 6 of memory, but it has 5"),
    ],
)
def test_a_bad_problem_is_refused_with_the_reason(changes, message):
    with pytest.raises(PlacementError, match=message):
        solve(replace(Problem(np.ones((3, 2)), []), **changes))


@pytest.mark.parametrize("option", [{"objective": "speed"}, {"seed": -1}, {"effort": math.nan}, {"effort": "high"}])
def test_a_bad_option_is_refused(option):
    with pytest.raises(PlacementError, match=next(iter(option))):
        solve(Problem([[1]], []), **option)


def test_public_graphs_beat_their_best_contiguous_splits(data):
    ratios = []
    for name, contiguous in json.loads((data / "placement/best_contiguous.json").read_text()).items():
        graph = json.loads((data / "placement" / name).read_text())
        ratios.append(score(graph, solve(as_problem(graph), "throughput", effort=0.1).device) / contiguous)
    assert max(ratios) <= 1.001
    assert math.prod(ratios) ** (1 / 16) <= 0.938
