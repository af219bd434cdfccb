"""The compiled program at sizes where its own kernels and fused loops run, against plain NumPy."""

from unittest.mock import Mock

import numpy as np
import pytest
from allocations import allocations

import sparcel as sp
from sparcel.graph.chains import Chain, chained
from sparcel.graph.simplify import simplify
from sparcel.runtime.program import Program
from sparcel.runtime.updates import CompiledRule

RNG = np.random.default_rng(0)
X, ROW, COLUMN = (RNG.normal(size=shape).astype(np.float32) for shape in ((40, 30, 17), (17,), (40, 1, 1)))
X[0, 0, 0] = np.nan

CHAINS = {
    "a bias and an activation": lambda x, row, column: np.maximum(x + row, 0),
    "a boolean result": lambda x, row, column: (x * column > row, np.where(x < 0, x, column)),
    "a sum along the row": lambda x, row, column: (x * x[::-1]).sum(-1),
    "strided operands": lambda x, row, column: x[:, ::-1, ::-1] / (abs(x.swapaxes(0, 1).reshape(x.shape)) + 1),
    "a sum used again": lambda x, row, column: x - (x * row).sum(-1, keepdims=True) * 2,
    "a sum of a broadcast": lambda x, row, column: (np.broadcast_to(column, x.shape).sum(-1, keepdims=True) + x) * 2,
    "a sum across rows": lambda x, row, column: (x.sum(1), (x * x).sum((0, 1)), (x + column).mean(0)),
    "extremes of a row": lambda x, row, column: ((x - 9).max(-1), (x + 9).min(-1, keepdims=True) * row),
    "extremes across rows": lambda x, row, column: ((x - 9).max(1), (x + 9).min((0, 1)), (x * column).max(0)),
    "products": lambda x, row, column: ((x * row).prod(-1), (x / 9 + 1).prod(1), (x / 99 + 1).prod((0, 1))),
    "a test for finite values": lambda x, row, column: np.where(np.isfinite(1e38 * x * 2), x, column),
    "a total used again": lambda x, row, column: (x[1:] - (x[1:] * 2).sum((0, 1)) / 99) * row,
    "a total of a broadcast": lambda x, row, column: np.broadcast_to(column, x.shape).sum(1) + 1,
    "a product with a vector": lambda x, row, column: ((x + 1) @ row, np.maximum(x, 0) @ row[:, None] * column),
    "a lone choice": lambda x, row, column: np.where(np.tanh(row) > 0, x, column),
    "loops that differ in one thing": lambda x, row, column: tuple(
        np.sort(y) for y in (abs(x - row) * x, abs(row - x) - x, x - abs(x - row), abs(x - row) - x, abs(x - row) - row)
    ),
    "masks from integers": lambda x, row, column: tuple(
        x * compare(np.arange(-8, 9, dtype=dtype), (column * 4).astype(dtype))
        for compare in (np.less, np.greater_equal, np.equal)
        for dtype in (np.int8, np.int64)
    ),
    "a cast": lambda x, row, column: np.sqrt(abs(x)).astype(np.float64) - column,
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_fused_chain_equals_numpy(name):
    graph = sp.trace(CHAINS[name], X, ROW, COLUMN)
    assert any(isinstance(item, Chain) for item in chained(simplify(graph).nodes))
    with sp.Session(graph) as session:
        found = session.run({"x": X, "row": ROW, "column": COLUMN})
    with np.errstate(over="ignore"):
        wanted = CHAINS[name](X, ROW, COLUMN)
    for ours, numpys in zip(found, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
        assert ours.dtype == numpys.dtype
        np.testing.assert_allclose(ours, numpys, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_work_on_row_sums_stays_in_the_loop_and_equals_numpy(seed):
    shape = [(130, 130), (26, 26, 26), (1, 4096, 8), (2100, 1, 9), (900, 21)][seed % 5]  # equal sizes hide a wrong axis
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=size) for size in (shape, shape[:-1], shape[-2:-1], shape[-1:])]

    def chain(x, each, last, row):
        pick, found = np.random.default_rng(seed).choice, []
        for _ in range(6):
            narrow = pick(BINARY[:3])((x * row).sum(-1), [each, last, 0.5][pick(3)]) / shape[-1]
            found += [narrow.mean(), np.tanh(narrow), narrow > each][: pick(4)]
            across = [narrow[..., None], np.tanh(narrow)[..., None], narrow if shape[-2] == shape[-1] else row]
            x = pick(BINARY[:3])(x, across[pick(3)])
        return x, *found

    graph = sp.trace(chain, *arrays)
    loops = [item for item in chained(simplify(graph).nodes) if isinstance(item, Chain)]
    assert any(node.op == "Div" and not loop.is_wide(node.outputs[0]) for loop in loops for node in loop.nodes)
    with sp.Session(graph) as session:
        found = session.run({value.name: array for value, array in zip(graph.inputs, arrays, strict=True)})
    for ours, numpys in zip(found, chain(*arrays), strict=True):
        np.testing.assert_allclose(ours, numpys, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("seed", range(40))
def test_any_broadcast_and_reduction_of_rows_of_any_width_equals_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.permutation([9, 10, [12, 100][seed // 20], 1][: 3 + seed % 2]), [2, 3, 4, 7, 17][seed % 5])
    shape += (1,) * (seed % 3)
    arrays = [rng.normal(size=np.where(rng.random(len(shape)) < share, shape, 1)) for share in (1, 0.7, 0.5, 0.3)]
    axes = [tuple(np.flatnonzero(rng.random(len(shape)) < 0.4).tolist()) for _ in range(3)]

    def chain(x, a, b, c):
        y = np.tanh(x * a) - b
        z = np.where(c > 0, y, x) / (1 + abs(y).max(axes[0], keepdims=True))
        return y.sum(axes[1]), z, (z * c).min(axes[2]), (1 + z / 999).prod(axes[0])

    graph = sp.trace(chain, *arrays)
    assert any(isinstance(item, Chain) for item in chained(simplify(graph).nodes))
    with sp.Session(graph) as session:
        found = session.run(dict(zip("xabc", arrays, strict=True)))
    for ours, numpys in zip(found, chain(*arrays), strict=True):
        np.testing.assert_allclose(ours, numpys, atol=1e-10, strict=True)


@pytest.mark.parametrize(
    ("function", "shapes", "loops"),
    [
        (lambda x, y: np.tanh(x * y), [(600, 30, 4), ()], [(72_000,)]),
        (lambda x, y: np.tanh(x * y), [(60, 30, 4), ()], [(60, 120)]),  # so that one loop serves every small batch
        (lambda x, y: np.tanh(x * y), [(600, 30, 4), (600, 1, 1)], [(600, 120)]),
        (lambda x, y: np.tanh(x * y), [(600, 30, 4), (30, 4)], [(600, 120)]),
        (lambda x, y: np.tanh(x * y), [(600, 30, 4), (30, 1)], [(600, 30, 4)]),
        (lambda x, y: np.tanh(x * y), [(600, 30, 2), (30, 1)], [(600, 30, 2), (36_000,)]),
        (lambda x, y: (((x - y) ** 2).sum(), (x - y) * 2), [(9000, 4), ()], [(36_000,)]),
        (lambda x, y: ((x.T - y) ** 2).sum(-1), [(4, 9000), (4,)], []),
    ],
)
def test_short_rows_are_joined_as_far_as_no_op_tells_them_apart(function, shapes, loops):
    arrays = [RNG.normal(size=shape) for shape in shapes]
    graph = simplify(sp.trace(function, *arrays))
    assert [item.shape for item in chained(graph.nodes) if isinstance(item, Chain)] == loops
    wanted = function(*arrays)
    for ours, numpys in zip(
        Program(graph, Mock())(*arrays), wanted if type(wanted) is tuple else [wanted], strict=True
    ):
        np.testing.assert_allclose(ours, numpys)


def test_an_operand_that_repeats_takes_no_memory_for_each_row():
    x, y = RNG.normal(size=(2, 1000, 50, 2)).astype(np.float32)
    program = Program(simplify(sp.trace(lambda x, y: (x[:, None] * y[:, :, None]).sum(1), x, y)), Mock())
    with allocations() as seen:
        (found,) = program(x, y)
    np.testing.assert_allclose(found, x * y.sum(1, keepdims=True), atol=1e-4)
    assert seen.peak < 2 * x.nbytes


@pytest.mark.parametrize("seed", range(60))
def test_a_random_product_of_looked_up_rows_and_its_gradient_equal_numpy(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("bkdu", [(26, 26, 26, 1), (70, 9, 35, 1), (2100, 1, 8, 1)][seed % 3], strict=True))

    def labels(among):
        some = [label for label in among if rng.random() < 0.6]
        return "".join(rng.permutation(some) if rng.random() < 0.2 else some)

    other = labels("bukd")
    spec = f"bkd,{other}->{labels('bukd' if 'u' in other else 'bkd')}"
    table, ids = rng.normal(size=(50, sizes["d"])), rng.integers(50, size=(sizes["b"], sizes["k"]))
    y = rng.normal(size=[sizes[label] for label in other])
    weights = rng.normal(size=np.einsum(spec, table[ids], y).shape)

    def step(s, ids):
        gradients = sp.grad(lambda s: (np.einsum(spec, s[0][ids], s[1]) * weights).sum())(s)
        return s, (np.einsum(spec, s[0][ids], s[1]), gradients[0] + np.zeros(table.shape), gradients[1])

    with sp.Job(step, (table, y)) as job:
        product, by_table, by_y = job.step(ids)
    np.testing.assert_allclose(product, np.einsum(spec, table[ids], y), atol=1e-9)
    # The sum is linear in each operand, so its value at any other one is that one's product with the gradient.
    new_table, new_y = rng.normal(size=table.shape), rng.normal(size=y.shape)
    assert (by_table * new_table).sum() == pytest.approx((np.einsum(spec, new_table[ids], y) * weights).sum())
    assert (by_y * new_y).sum() == pytest.approx((np.einsum(spec, table[ids], new_y) * weights).sum())


@pytest.mark.parametrize(
    ("spec", "looped"),
    [("bkd,bd->bk", True), ("bkd,bk->bd", True), ("bk,bd->bkd", True), ("bkd,bdk->bk", False), ("bkd,de->bke", False)],
)
def test_a_product_is_a_loop_if_one_array_has_all_its_axes(spec, looped):
    arrays = [RNG.normal(size=(26,) * len(labels)) for labels in spec.split("->")[0].split(",")]
    graph = simplify(sp.trace(lambda a, b: np.einsum(spec, a, b), *arrays))
    assert any(isinstance(item, Chain) for item in chained(graph.nodes)) == looped


@pytest.mark.parametrize(("order", "looped"), [((1, 0, 2), True), ((2, 1, 0), False)])
def test_a_lone_op_is_left_to_numpy_if_a_loop_would_copy_its_operand(order, looped):
    graph = simplify(sp.trace(lambda x: x.transpose(order).sum(-1), X))
    assert any(isinstance(item, Chain) for item in chained(graph.nodes)) == looped


@pytest.mark.parametrize(
    ("function", "looped"),
    [
        (lambda x, v: v @ x, False),
        (lambda x, v: np.vecdot(x, x, axis=0), True),
        (lambda x, v: (x.T * 2).sum(0), False),
        (lambda x, v: np.tanh(x.T).sum(0), True),
    ],
)
def test_a_sum_across_rows_is_left_to_numpy_only_where_that_is_quick(function, looped):
    graph = simplify(sp.trace(function, np.ones((99, 99)), np.ones(99)))
    assert any(isinstance(item, Chain) for item in chained(graph.nodes)) == looped


def test_an_array_can_be_both_sides_of_an_outer_product():
    x = RNG.normal(size=(40, 40))
    with sp.Job(lambda s, x: (s, np.einsum("bi,bj->bij", x, x) * 2), ()) as job:
        np.testing.assert_allclose(job.step(x), x[:, :, None] * x[:, None] * 2)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("width", [2, 8, 19])
def test_a_long_sum_across_rows_does_not_drift(width, masked):
    with sp.Job(lambda s, x: (s, ((x[x[:, 0] > 0] if masked else x) * 2).sum(0)), ()) as job:
        total = job.step(np.full((500_000, width), 0.1, np.float32))
    np.testing.assert_allclose(total, np.full(width, 100_000, np.float32), rtol=2e-6, strict=True)


def test_the_gradient_of_a_bias_is_summed_in_its_loop_however_large_the_batch():
    def compute(x, g):
        return np.where(x > 0, g, 0).sum(0)

    x, g = RNG.normal(size=(2, 20_000, 20)).astype(np.float32)
    with sp.Job(lambda s, b: (s, compute(*b)), ()) as job:
        np.testing.assert_allclose(job.step((x, g)), compute(x, g.astype(float)), rtol=1e-6)
        (loop,) = [item for item in chained(job.plan.subgraphs["cpu:0"].nodes) if isinstance(item, Chain)]
    assert [node.op for node in loop.nodes] == ["Greater", "Where", "Sum"]


REUSES = {
    "each result over the last": lambda x: (np.exp(np.tanh(x @ x) * 2 + 1) - x,),
    "an operand that is also an output": lambda x: ((y := x @ x), np.tanh(y), y * 2 + 1),
    "an operand with a view": lambda x: ((y := np.sin(x)).T, np.tanh(y), (z := np.cos(x))[1:], z * 2 + 1),
    "an operand with rows looked up": lambda x: (np.tanh(y := np.sin(x)) + y[np.arange(130)[::-1]] * 2,),
    "two results, one operand": lambda x: ((y := np.sin(x)) * 2 + 1, y * 3 - y.sum(-1, keepdims=True)),
    "an operand that is not contiguous": lambda x: (np.tanh(x.T) * 2 + x, np.exp(np.sin(x.T)) + x),
}


@pytest.mark.parametrize("name", REUSES)
def test_writing_over_an_operand_changes_nothing_that_is_still_needed(name):
    x = RNG.normal(size=(130, 130))
    with sp.Job(lambda x, batch: (x, REUSES[name](x)), x) as job:
        for _ in range(2):
            for ours, numpys in zip(job.step(()), REUSES[name](x), strict=True):
                np.testing.assert_allclose(ours, numpys, rtol=1e-9, atol=1e-9)


def test_a_hot_ids_sum_does_not_drift():
    weights = np.full(1_000_000, 0.1, np.float32)
    with sp.Trainer(lambda t, b: t[b[0]] @ b[1], np.zeros(3, np.float32), sp.optim.SGD(1)) as trainer:
        trainer.step((np.ones(len(weights), int), weights))
        assert trainer.params[1] == pytest.approx(-weights.sum(dtype=np.float64), rel=2e-6)


def test_updates_read_the_state_as_it_was_before_the_step():
    optimizer = sp.optim.SGD(1)

    def step(s, ids):
        def moved(table, rows):  # the gradient's rows lie in a table that the same step writes
            return optimizer.update(table, sp.SparseRows(ids, rows, table.shape), optimizer.init(table))[0]

        return {"a": moved(s["a"], s["b"][ids]), "b": moved(s["b"], s["a"][ids]), "c": s["d"].T, "d": s["c"][::-1]}, s[
            "c"
        ]

    old, ids = {name: RNG.normal(size=(3, 3)) for name in "abcd"}, np.array([2, 0, 1])
    with sp.Job(step, old) as job:
        np.testing.assert_array_equal(job.step(ids), old["c"])
        wanted = {"a": old["a"] - old["b"], "b": old["b"] - old["a"], "c": old["d"].T, "d": old["c"][::-1]}
        for name, value in wanted.items():
            np.testing.assert_array_equal(job.state[name], value)


def test_a_slot_keeps_a_value_of_the_state_as_it_was_before_the_step():
    stamping = sp.optim.Rule(lambda p: np.full(len(p), -1), lambda rows, grad, last, step: (rows - grad, step))

    def step(s, ids):
        table, slots = stamping.update(s[0], sp.grad(lambda t: t[ids].sum())(s[0]), s[1])
        return (table, slots), table[ids]

    table = np.ones((4, 2))
    with sp.Job(step, (table, stamping.init(table))) as job:
        list(job.run(np.arange(3)[:, None]))
        np.testing.assert_array_equal(job.state[1]["slots"][""], [0, 1, 2, -1])


@pytest.mark.parametrize("updates", [1, 2])
def test_looked_up_rows_can_be_updated_and_looked_up_as_a_table(updates):
    optimizer = sp.optim.SGD(1)

    def step(table, ids):
        rows = table[ids]
        for k in range(updates):
            grad = sp.SparseRows(ids[:1] * 0 + k, np.ones((1, 4)), rows.shape)
            rows, _ = optimizer.update(rows, grad, optimizer.init(np.zeros(rows.shape)))
        return table, rows[ids % 3]

    table, ids = RNG.normal(size=(10, 4)), np.array([7, 2, 9])
    with sp.Job(step, table) as job:
        np.testing.assert_array_equal(job.step(ids), (table[ids] - (np.arange(3) < updates)[:, None])[ids % 3])


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.bool_])
def test_any_dtype_can_be_looked_up(dtype):
    table, ids = (RNG.random((9, 2, 3)) * 2).astype(dtype), np.array([[8, 0], [3, 3], [-1, 4]])
    strategy = sp.Strategy(2, layouts={"*": "rows"})
    with sp.Job(lambda t, ids: (t, t[ids]), table, devices=sp.Cluster.inline(2), strategy=strategy) as job:
        np.testing.assert_array_equal(job.step(ids), table[ids])


UNARY = [np.negative, np.square, np.abs, np.sign, lambda x: np.sqrt(abs(x)), lambda x: x.astype(np.float64)]
BINARY = [np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum]
RELATIONS = [np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal]


@pytest.mark.parametrize("seed", range(24))
def test_a_random_chain_has_numpys_bits(seed):
    rng = np.random.default_rng(seed)
    width = [8, 15, 16, 33, 64, 131][seed % 6]
    shapes = [(2100, width), (2100, width), (width,), (2100, 1)]
    special = [0, -0.0, 1, -1, np.inf, np.nan, *rng.normal(size=30)]
    arrays = [rng.choice(special, shape).astype(np.float32) for shape in shapes]
    arrays.append(rng.integers(-3, 3, shapes[0]).astype([np.int8, np.uint8, np.int64, np.bool_][seed % 4]))

    def chain(a, b, row, column, whole):
        pick, x = np.random.default_rng(seed).choice, a + whole.astype(np.float32)
        for _ in range(4):
            x, other = pick(UNARY)(x), [b, row, column][pick(3)]
            chosen = (pick(RELATIONS)(x, other) & ~whole.astype(bool)) | (a > 1)
            x = np.where(chosen, x, pick(BINARY)(x, other))
        return x, chosen

    graph = sp.trace(chain, *arrays)
    assert any(isinstance(item, Chain) for item in chained(simplify(graph).nodes))
    with sp.Session(graph) as session, np.errstate(all="ignore"):
        found = session.run({value.name: array for value, array in zip(graph.inputs, arrays, strict=True)})
        for ours, numpys in zip(found, chain(*arrays), strict=True):
            np.testing.assert_array_equal(ours, numpys, strict=True)


@pytest.mark.parametrize("width", [1, 3, 16, 21])
def test_a_users_rule_is_one_loop_and_equals_numpy(width):
    def update(rows, grad, slots, step):
        norm = slots + np.log1p((grad * grad).sum(1)) + np.exp(-(np.tanh(grad) ** 2)).max(1)
        return rows - np.tanh(grad) * (1 + norm[:, None]) ** -0.3, norm

    table, ids = RNG.normal(size=(50, width)).astype(np.float32), RNG.zipf(1.5, 3000) % 40
    weights, rule = RNG.normal(size=(3000, width)).astype(np.float32) / 9, sp.optim.Rule(lambda p: p[:, 0] * 0, update)
    with sp.Trainer(lambda t, b: (t[b[0]] * b[1]).sum(), table, rule) as trainer:
        trainer.step((ids, weights))
        assert [
            bool(CompiledRule(n.attrs["rule"]).loop) for n in trainer.plan.graph.nodes if n.op == "SparseApply"
        ] == [True]
        gradient = np.zeros(table.shape)
        np.add.at(gradient, ids, weights)
        np.testing.assert_allclose(trainer.params, update(table, gradient, 0, 0)[0], atol=1e-5)


def test_a_rule_with_a_matrix_product_equals_numpy():
    table, ids = RNG.normal(size=(9, 4, 4)), np.array([7, 2])
    rule = sp.optim.Rule(lambda p: (), lambda rows, grad, slots, step: (rows - rows @ grad, slots))
    with sp.Trainer(lambda t, ids: (t[ids] ** 2).sum() / 2, table, rule) as trainer:
        trainer.step(ids)
        np.testing.assert_allclose(trainer.params[ids], table[ids] - table[ids] @ table[ids])


def many_tables(p, b):
    rows = [table[ids] for table, ids in zip(p, b, strict=True)]
    return (sum(x.reshape(len(x), -1).sum(-1) for x in rows) ** 2).mean() + (rows[0] * rows[1]).sum()


def many_ids(rng, tables):
    """Some count from the end, and the last table has two for each example."""
    return [rng.integers(-len(t), len(t), (30, 2) if t is tables[-1] else 30) for t in tables]


TABLES = [RNG.normal(size=shape) for shape in [(9, 4), (50, 4), (3, 4), (20, 6), (20, 4), (7, 6), (40, 4)]]


@pytest.mark.parametrize("layout", ["single", "mirrored", "rows"])
@pytest.mark.parametrize("devices", [1, 3])
def test_like_tables_share_their_kernel_calls_and_equal_numpy(layout, devices):
    rates = [0.1, 0.1, 0.1, 0.1, 0.3, 0.1, 0.1]
    optimizer = sp.optim.ByPath({str(k): sp.optim.SGD(rate) for k, rate in enumerate(rates)})
    options = {"devices": sp.Cluster.inline(devices), "strategy": sp.Strategy(devices, layouts={"*": layout})}
    wanted, rng = TABLES, np.random.default_rng(1)
    with sp.Trainer(many_tables, TABLES, optimizer, **options) as trainer:
        for batch in many_ids(rng, TABLES), many_ids(rng, TABLES):
            assert trainer.step(batch) == pytest.approx(many_tables(wanted, batch))
            gradients = sp.grad(many_tables)(wanted, batch)
            wanted = [table - rate * np.asarray(g) for table, rate, g in zip(wanted, rates, gradients, strict=True)]
        for ours, numpys in zip(trainer.params, wanted, strict=True):
            np.testing.assert_allclose(ours, numpys, atol=1e-12)
        programs = [Program(graph, Mock()) for graph in trainer.plan.subgraphs.values()]
    shared = {step.nodes[0].op for program in programs for step in program.instructions if len(step.nodes) > 1}
    assert {"CheckIds", "SparseApply"} < shared


@pytest.mark.parametrize(("layout", "early_merges"), [("single", [0, 1]), ("mirrored", [1, 1])])
@pytest.mark.parametrize("shape", [(30,), (30, 2)])
def test_a_gradient_is_merged_early_only_if_it_is_sent(shape, layout, early_merges):
    table, ids = TABLES[0], RNG.integers(9, size=shape)
    options = {"devices": sp.Cluster.inline(2), "strategy": sp.Strategy(2, layouts={"*": layout})}
    with sp.Trainer(lambda table, ids: np.sum(table[ids] ** 2), table, sp.optim.SGD(0.1), **options) as trainer:
        trainer.step(ids)
        counts = np.bincount(ids.ravel(), minlength=9)[:, None]
        np.testing.assert_allclose(trainer.params, table - 0.2 * counts * table, atol=1e-12)
        programs = [Program(graph, Mock()) for graph in trainer.plan.subgraphs.values()]
    assert sorted(sum(step.nodes[0].op == "Deal" for step in p.instructions) for p in programs) == early_merges


def test_a_bad_id_is_put_down_to_its_own_lookup_among_many():
    def step(tables, ids):
        first = tables[0][ids[0]]
        second = tables[1][ids[1]]
        return tables, first + second + tables[2][ids[2]]

    line = step.__code__.co_firstlineno + 2
    with sp.Job(step, TABLES[:3]) as job, pytest.raises(sp.StepError, match=f"50 is out of range.*:{line}"):
        job.step([np.array([1, k]) for k in (8, 50, 2)])


@pytest.mark.parametrize("examples", [7, 2048], ids=["few", "enough to be hashed in place"])
def test_lookups_share_a_call_though_other_work_stands_between_them(examples):
    def model(tables, ids):
        return [np.cumsum(table[(ids[:, k] * 31 + k) % len(table)], 0) for k, table in enumerate(tables)]

    ids = RNG.integers(99, size=(examples, 3))
    with sp.Job(lambda tables, ids: (tables, model(tables, ids)), TABLES[:3]) as job:
        np.testing.assert_array_equal(job.step(ids), model(TABLES[:3], ids))
        steps = Program(job.plan.subgraphs["cpu:0"], Mock()).instructions
    assert [len(step.nodes) for step in steps if step.nodes[0].op == "CheckIds"] == [3]


def test_ids_are_not_overwritten_before_earlier_work_has_read_them():
    def model(ids):
        doubled = ids * 2
        return doubled > 4, doubled + 1

    ids = np.arange(5000)
    with sp.Job(lambda state, ids: (state, model(ids)), 0.0) as job:
        np.testing.assert_array_equal(job.step(ids), model(ids))


def test_a_lookup_that_needs_another_of_its_kind_runs_after_it():
    links, ids = [RNG.permutation(20) for _ in range(3)], RNG.integers(20, size=(2, 9))

    def follow(t, ids):
        return t[0][t[1][t[2][ids[0]]]], t[1][ids[1]], t[2][t[0][ids[1]]]

    with sp.Job(lambda t, ids: (t, follow(t, ids)), links) as job:
        np.testing.assert_array_equal(job.step(ids), follow(links, ids))


def test_an_array_that_is_only_summed_is_not_written_out():
    x = RNG.normal(size=(30, 200, 100))
    with sp.Job(lambda x, _: (x, (((x - 1) ** 2).mean(), abs(x).sum((0, 2)))), x) as job:
        job.step(())
        with allocations() as allocated:
            mean, sums = job.step(())
    np.testing.assert_allclose(mean, ((x - 1) ** 2).mean())
    np.testing.assert_allclose(sums, abs(x).sum((0, 2)))
    assert allocated.peak < x.nbytes / 10
