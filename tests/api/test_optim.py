import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plans import every_plan, fetched, on, ops_in

import sparcel as sp
from sparcel.optim import SGD, Adagrad, Adam, ByPath, Ftrl, RowwiseAdagrad, Rule, clip_by_global_norm

PEERS = json.loads((Path(__file__).parent / "peer_optimizers.json").read_text())  # benchmarks/record_optimizers.py
TABLE, IDS, ROWS = (np.array(PEERS[key]) for key in ("table", "ids", "rows"))
BATCHES = [{"ids": ids, "rows": rows} for ids, rows in zip(IDS, ROWS, strict=True)]
OPTIMIZERS = {
    "sgd": SGD(0.1),
    "momentum": SGD(0.1, momentum=0.9),
    "adagrad": Adagrad(0.1),
    "adam": Adam(0.1),
    "adamw": Adam(0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2),
    "scheduled": Adam(lambda step: 0.1 / (1 + step), weight_decay=0.2),
    "ftrl": Ftrl(0.1),
    "ftrl_regularised": Ftrl(0.5, lr_power=-0.3, initial=0.2, l1=0.6, l2=0.1),
    "rowwise": RowwiseAdagrad(0.1),
}


def looked_up(table, batch):
    return (table[batch["ids"]] * batch["rows"]).sum()


def multiplied(table, batch):
    return (sp.nn.one_hot(batch["ids"], len(table)) @ table * batch["rows"]).sum()


def assert_like_peer(table, kind, name):
    assert_allclose(table, PEERS[kind][name], atol=1e-6 if name == "rowwise" else 1e-12, rtol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("kind", "loss"), [("dense", multiplied), ("sparse", looked_up)])
def test_each_optimiser_matches_its_peer_on_plain_arrays(name, kind, loss):
    table, slots = TABLE, OPTIMIZERS[name].init(TABLE)
    for batch in BATCHES:
        table, slots = OPTIMIZERS[name].update(table, sp.grad(loss)(table, batch), slots)
    assert_like_peer(table, kind, name)
    assert_array_equal(TABLE, PEERS["table"])


@every_plan
def test_each_optimiser_matches_its_peer_on_devices(plan):
    def loss(p, batch):
        return sum(multiplied(p["dense"][name], batch) + looked_up(p["sparse"][name], batch) for name in OPTIMIZERS)

    params = {kind: dict.fromkeys(OPTIMIZERS, TABLE) for kind in ("dense", "sparse")}
    with sp.Trainer(loss, params, ByPath({f"*/{name}": x for name, x in OPTIMIZERS.items()}), **on(plan)) as trainer:
        list(trainer.run(BATCHES))
        for kind, tables in fetched(trainer.params).items():
            for name, table in tables.items():
                assert_like_peer(table, kind, name)


@every_plan
def test_only_dense_adam_moves_a_row_that_the_step_did_not_touch(plan):
    params, optimizer = dict.fromkeys(["lazy", "dense"], TABLE), ByPath({"lazy": Adam(0.1), "*": Adam(0.1, lazy=False)})
    with sp.Trainer(lambda p, ids: sum(t[ids].sum() for t in p.values()), params, optimizer, **on(plan)) as trainer:
        trainer.step(np.array([0, 0]))
        first = fetched(trainer.params)
        trainer.step(np.array([1, 1]))
        assert_array_equal(trainer.params["lazy"][0], first["lazy"][0])
        assert_allclose(first["dense"][0] - trainer.params["dense"][0], 0.0670058, rtol=1e-5)


@every_plan
def test_the_padding_row_keeps_its_bits_under_every_lazy_optimiser(plan):
    def loss(p, ids):
        return sum(np.sin(sp.nn.lookup(table, ids, padding=0) + 1).mean() for table in p.values())

    names = ["momentum", "adagrad", "adamw", "ftrl", "rowwise"]
    optimizer = ByPath({name: OPTIMIZERS[name] for name in names})
    with sp.Trainer(loss, dict.fromkeys(names, TABLE), optimizer, **on(plan)) as trainer:
        assert trainer.step(np.zeros(4, int)) == pytest.approx(len(names) * np.sin(1))
        for table in fetched(trainer.params).values():
            assert_array_equal(table, TABLE)
        list(trainer.run(np.array([[0, 0, 1, 2], [1, 0, 1, 0], [0, 0, 0, 0]])))
        for table in fetched(trainer.params).values():
            assert_array_equal(table[[0, 3, 4]], TABLE[[0, 3, 4]])
            assert (table[1:3] != TABLE[1:3]).all()


@every_plan
def test_clipping_merges_repeated_ids_first_and_stays_sparse(plan):
    def step(table, batch):
        clipped = clip_by_global_norm(sp.grad(looked_up)(table, batch), 1)
        assert isinstance(clipped, sp.SparseRows)
        return table, (clipped.indices, clipped.values)

    with sp.Job(step, np.zeros(5), **on(plan)) as job:
        indices, values = job.step({"ids": np.array([2, 2]), "rows": np.array([3.0, 4.0])})
    assert (indices.tolist(), values.tolist()) == ([2], [1])


@every_plan
def test_the_clipped_norm_spans_dense_and_sparse_but_not_frozen_parameters(plan):
    def loss(p, b):
        return looked_up(p["table"], b) + 24 * p["w"].sum() + 100 * p["frozen"].sum()

    params = {"table": np.zeros(5), "w": np.zeros(1), "frozen": np.ones(1)}
    with sp.Trainer(loss, params, ByPath({"frozen": None, "*": SGD(1)}), clip_norm=5, **on(plan)) as trainer:
        trainer.step({"ids": np.array([2, 2]), "rows": np.array([3.0, 4.0])})
        assert_allclose(np.concatenate(list(fetched(trainer.params).values())), [0, 0, -1.4, 0, 0, -4.8, 1])
        assert "Scatter" not in ops_in(trainer.plan)


@every_plan
@pytest.mark.parametrize(
    ("count", "each", "limit"), [(12_000, 100, 5), (2, 6000, 0.001)], ids=["large sum", "small scale"]
)
def test_a_large_float16_gradient_is_clipped(count, each, limit, plan):
    def loss(table, ids):
        return (table[ids].astype(np.float32) @ np.float32([3, 4])).sum() * each

    with sp.Trainer(loss, np.zeros((5, 2), np.float16), SGD(1), clip_norm=limit, **on(plan)) as trainer:
        trainer.step(np.full(count, 3))
        assert_allclose(trainer.params[[3, 4]], [[-0.6 * limit, -0.8 * limit], [0, 0]], 2e-3)
        assert "Scatter" not in ops_in(trainer.plan) and "MergeRows cannot" not in str(trainer.plan)


def test_clipping_leaves_small_gradients_and_other_dtypes_alone():
    grads = {"a": np.full(4, 300, np.float16), "count": np.arange(2)}
    assert_array_equal(clip_by_global_norm(grads, np.inf)["a"], grads["a"], strict=True)
    assert_array_equal(clip_by_global_norm(grads, 300)["a"], grads["a"] / 2, strict=True)
    assert_array_equal(clip_by_global_norm(grads, 1)["count"], grads["count"], strict=True)


@every_plan
def test_a_users_rule_gets_merged_rows_its_own_slots_and_the_global_step(plan):
    def update(rows, grad, slots, step):
        peak = np.maximum(slots["peak"], np.abs(grad).max(1))
        rows = rows - grad / peak[:, None] / np.sqrt(step + 1) + 0.1 * (slots["first"] - rows)
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1), {**slots, "peak": peak}

    wanted, peak = TABLE.copy(), np.zeros(5)
    for step, (ids, rows) in enumerate(zip(IDS, ROWS, strict=True)):
        k = np.unique(ids)
        wanted[k], slots = update(wanted[k], (k[:, None] == ids) @ rows, {"peak": peak[k], "first": TABLE[k]}, step)
        peak[k] = slots["peak"]
    rule = Rule(lambda param: {"peak": np.zeros(len(param)), "first": param.copy()}, update)
    with sp.Trainer(looked_up, TABLE, rule, **on(plan)) as trainer:
        list(trainer.run(BATCHES))
        assert_allclose(np.asarray(trainer.params), wanted)


def test_a_rule_knows_that_its_arguments_have_equally_many_rows():
    def update(rows, grad, total, step):
        np.add(total, grad.reshape(-1, 2, 2).reshape(rows.shape), out=total)
        rows -= np.broadcast_to(np.average(grad, 1, 1 + total**2, keepdims=True), rows.shape)
        return rows, total

    k = np.unique(IDS[0])
    wanted, _ = update(TABLE[k], (k[:, None] == IDS[0]) @ ROWS[0], np.zeros((len(k), 4)), 0)
    with sp.Trainer(looked_up, TABLE, Rule(np.zeros_like, update)) as trainer:
        trainer.step(BATCHES[0])
        assert_allclose(trainer.params[k], wanted)


@pytest.mark.parametrize(
    ("init", "update", "message"),
    [
        (lambda p: (), lambda rows, g, slots, step: (sp.cond(step > 0, lambda: g, lambda: rows), slots), "np.where"),
        (lambda p: (), lambda rows, g, slots, step: (rows - g / g.max(), slots), "each row by itself.*test_optim.py"),
        (lambda p: (), lambda rows, g, slots, step: rows - g, "must return a pair"),
        (lambda p: (), lambda rows, g, slots, step: (g.sum(1), slots), r"shape \(rows,\) in place of \(rows, 4\)"),
        (lambda p: (), lambda rows, g, slots, step: (rows, {"new": g}), "given the slots"),
        (lambda p: np.zeros(2), lambda rows, g, slots, step: (rows, slots), "needs a row for each"),
    ],
)
def test_a_faulty_rule_is_refused(init, update, message):
    with sp.Trainer(looked_up, TABLE, Rule(init, update), **on((1, "single", 1))) as trainer:
        with pytest.raises(sp.TraceError, match=message):
            trainer.step(BATCHES[0])
        assert trainer.steps == 0


def test_a_schedule_is_plain_python_on_the_step_and_keeps_float32():
    asked = []

    def rate(step):
        asked.append(step)
        return 1.0 if step < 2 else 0.25

    optimizer = ByPath({"sgd": SGD(rate), "adam": Adam(rate, weight_decay=0.1)})
    params, options = dict.fromkeys(["sgd", "adam"], np.zeros(2, np.float32)), on((2, "rows", 1))
    with sp.Trainer(lambda p, i: (p["sgd"][i] + p["adam"][i]).sum(), params, optimizer, clip_norm=9, **options) as t:
        list(t.run([np.array([0, 1])] * 4))
        assert_array_equal(t.params["sgd"], np.float32([-2.5, -2.5]), strict=True)
        assert "float64" not in str(t.plan)
    assert set(map(type, asked)) == {int} and set(asked) >= {0, 1, 2, 3}


def test_the_slots_of_a_large_table_take_no_memory_in_the_caller():
    for optimizer in OPTIMIZERS.values():
        slots = optimizer.init(sp.init.normal((10**10, 64)))["slots"][""]
        assert all(slot.shape[0] == 10**10 and not isinstance(slot, np.ndarray) for slot in slots.values())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(-1), "lr is a number"),
        (lambda: SGD("0.1"), "lr is a number"),
        (lambda: SGD(0.1, momentum=np.nan), "momentum"),
        (lambda: Adagrad(0.1, initial=-1), "initial"),
        (lambda: Adam(0.1, 0.9), "betas"),
        (lambda: Adam(0.1, (0.9, 1)), "betas"),
        (lambda: Ftrl(0.1, lr_power=0.5), "lr_power"),
        (lambda: Rule(None, None), "two functions"),
        (lambda: ByPath({"*": SGD}), "optimisers or None"),
        (lambda: ByPath({"tabel": SGD(1), "*": None}).init({"table": TABLE}), "'tabel' matches no parameter"),
        (lambda: ByPath({"a": SGD(1)}).init({"a": TABLE, "b": TABLE}), "no pattern matches the parameter 'b'"),
        (lambda: SGD(1).update({"a": TABLE}, {"b": TABLE}, SGD(1).init({"a": TABLE})), "differ in these paths"),
        (lambda: SGD(1).update(TABLE, TABLE[0], SGD(1).init(TABLE)), "does not fit"),
        (lambda: clip_by_global_norm(TABLE, 0), "above 0"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(sp.TraceError, match=message):
        make()


@pytest.mark.parametrize("plan", [(1, "single", 1), (2, "rows", 1)])
def test_ftrl_rests_while_its_rate_is_0(plan):
    def trained(rate, batches):
        with sp.Trainer(looked_up, TABLE, Ftrl(rate), **on(plan)) as trainer:
            list(trainer.run(batches))
            return np.asarray(trainer.params)

    assert_array_equal(trained(0, BATCHES), TABLE)
    assert_allclose(trained(lambda step: 0.1 * (step % 2), [BATCHES[0]] * 5), trained(0.1, [BATCHES[0]] * 2))


def test_what_would_not_be_frozen_or_trained_gets_a_warning(caplog):
    ByPath({"a": None, "b": SGD(1), "*": None}).init({"a": 0.0, "b": 0.0})
    assert not caplog.records
    sp.Trainer(looked_up, {"table": TABLE, "bias": 0}, ByPath({"*": SGD(1), "table": None})).close()
    assert "['bias'] are integers" in caplog.text and "'table' does nothing" in caplog.text


@pytest.mark.parametrize("norm", [np.float32(0), np.int64(-1), abs])
def test_a_norm_to_clip_to_is_a_number_above_0(norm):
    with pytest.raises(sp.TraceError, match="above 0"):
        clip_by_global_norm(np.ones(2), norm)
