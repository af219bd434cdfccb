import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scaling

import sparcel as sp
from sparcel.scaling import measuring, scale
from sparcel.scaling.results import Row, Scaling
from sparcel.scaling.workload import workload

WIDTH = 8


def loss(p, batch):
    return np.mean((p["table"][batch["id"]] @ p["w"] - batch["y"]) ** 2)


def trainer(rows=1000, **options):
    params = {"table": sp.init.normal((rows, WIDTH)), "w": np.ones(WIDTH, np.float32)}
    return sp.Trainer(loss, params, sp.optim.Adagrad(0.1), **options)


def examples(count=200):
    rng = np.random.default_rng(0)
    return {"id": rng.integers(1000, size=count), "y": rng.random(count, np.float32)}


def described(tmp_path, text):
    (tmp_path / "cluster.toml").write_text(f"version = 1\n{text}")
    return sp.Cluster.from_file(tmp_path / "cluster.toml")


@pytest.fixture(scope="module")
def result():
    model = trainer(strategy=sp.Strategy(layouts={"table": "rows"}))
    return scale(model, examples(), devices=[8, 1, 2], batch_size=64, cluster=sp.Cluster.inline(2), seconds=0)


def test_rows_are_measured_where_there_are_devices_and_simulated_everywhere(result):
    tried = [("measured", 1), ("measured", 2), ("simulated", 1), ("simulated", 2), ("simulated", 8)]
    assert [(row.mode, row.kind, row.devices) for row in result.rows] == [
        (mode, *each) for mode in ("strong", "weak") for each in tried
    ]
    for row in result.rows:
        one = next(other for other in result.rows if (other.mode, other.kind) == (row.mode, row.kind))
        assert row.batch_size == (64 * row.devices if row.mode == "weak" else 64)
        ideal = one.step_seconds / (row.devices if row.mode == "strong" else 1)
        assert row.efficiency == pytest.approx(ideal / row.step_seconds)
        assert row.examples_per_second == pytest.approx(row.batch_size / row.step_seconds)
        assert row.peak_memory >= 2 * 1000 * WIDTH * 4 // row.devices and row.bottleneck
        assert (row.bytes_sent > 0) == (row.devices > 1)
        assert row.difference is None if row.kind == "simulated" else row.difference < 1e-5


def test_the_table_the_json_and_the_chart_hold_every_row(result, tmp_path):
    assert str(result).count("measured") == 4 and str(result).count("simulated") == 6
    assert json.loads(result.to_json())["rows"] == [asdict(row) for row in result.rows]
    result.to_svg(tmp_path / "chart.svg")
    points = list(ElementTree.parse(tmp_path / "chart.svg").iterfind(".//{*}circle"))
    assert [point.get("class") for point in points] == [row.kind for row in result.rows]
    strong = sorted(zip(result.rows[:5], points, strict=False), key=lambda pair: -pair[0].examples_per_second)
    heights = [float(point.get("cy")) for _, point in strong]
    assert heights == sorted(heights)


def test_the_json_format_is_kept():
    rows = [
        Row("weak", "measured", 2, 64, 0.5, 128.0, 0.9, 10, 20, "updates (40%)", 0.0),
        Row("weak", "simulated", 4, 128, problem="no room"),
    ]
    assert json.loads(Scaling(rows).to_json()) == json.loads(Path(__file__).with_name("scaling-1.json").read_text())
    for some in (rows, rows[1:]):
        ElementTree.fromstring(Scaling(some)._repr_svg_())


def test_it_runs_the_users_own_steps_on_a_copy_of_the_state():
    data = examples(128)
    with trainer() as model:
        model.step(data)
        model.params["table"][[3]] = np.full((1, WIDTH), 9, np.float32)
        found = measuring.measure(workload(model, data, 32), sp.Cluster.inline(2), 2, 0).outputs
        assert model.steps == 1
        halves = [{name: x[part] for name, x in data.items()} for part in (slice(64), slice(64, None))]
        np.testing.assert_allclose(found[:4], list(model.run(halves * 2)), rtol=1e-5)


def test_real_actors_equal_one_device(actors):
    rows = scale(
        trainer(), examples(), devices=[2], cluster=actors, modes="strong", seconds=0, strategy=sp.Strategy(2)
    ).rows
    assert rows[0].kind == "measured" and rows[0].bytes_sent and rows[0].difference < 1e-5


@pytest.mark.parametrize(
    ("found", "expected", "wanted"),
    [([1.0, 4.0], [1.0, 5.0], 0.2), ([np.nan, 0], [np.nan, 0], 0), ([np.nan], [1.0], 2), ([1], [1, 1], 2), ([], [], 0)],
)
def test_difference(found, expected, wanted):
    assert measuring.difference([np.array(found)], [np.array(expected)]) == pytest.approx(wanted)


@pytest.mark.parametrize("count", [2, 8, 24])
@pytest.mark.parametrize("case", scaling.CASES)
def test_what_a_device_sends_stays_bounded_as_devices_are_added(case, count):
    """benchmarks/scaling.py goes on to 256 devices."""
    assert 0.45 * case.bound < scaling.bytes_sent(case, count) <= case.bound + scaling.LOSS_BYTES * count


def test_counts_without_a_plan_say_why_and_the_first_that_fits_is_the_baseline(tmp_path):
    cluster = described(tmp_path, '[[hosts]]\ndevices = 2\nmemory = "2GiB"')
    result = scale(trainer(rows=10**8), examples(), devices=[1, 2, 4, 8], cluster=cluster, modes="strong", measure=0)
    assert [bool(row.problem) for row in result.rows] == [True, True, False, False]
    assert result.rows[2].efficiency == 1 and "no plan: " in str(result) and "GiB" in result.rows[0].problem
    table, explanation = str(result).split("\n\n")
    assert len(table.splitlines()) == 2 + len(result.rows) and explanation.endswith(result.rows[1].problem)


def test_a_model_too_large_for_this_machine_is_not_run():
    [measured, simulated] = scale(trainer(rows=10**13), examples(), devices=[1], modes="weak").rows
    assert "this machine" in measured.problem and simulated.problem is None


def test_threads_and_devices_gain_nothing_from_cores_that_do_not_exist(tmp_path):
    model = sp.Trainer(lambda p, x: np.sum((x @ p) ** 2), sp.init.zeros((512, 512)), sp.optim.SGD(0.1))

    def row(devices, host):
        options = {"modes": "strong", "measure": 0, "strategy": sp.Strategy(replicas=devices)}
        cluster = described(tmp_path, f"[[hosts]]\n{host}")
        return scale(model, np.ones((4096, 512), np.float32), devices=[devices], cluster=cluster, **options).rows[0]

    assert row(1, "cores = 1\nthreads = 8").step_seconds == row(1, "cores = 1").step_seconds
    assert "8 devices share 2 cores" in row(9, "[[hosts]]\ndevices = 8\ncores = 2").bottleneck


def test_a_slow_network_is_named_as_the_bottleneck(tmp_path):
    options = {"devices": [2], "modes": "strong", "measure": 0, "strategy": sp.Strategy(replicas=2)}
    model = sp.Trainer(lambda p, x: np.sum((x @ p) ** 2), sp.init.zeros((2048, 2048)), sp.optim.SGD(0.1))
    data = np.ones((2048, 2048), np.float32)
    [fast] = scale(model, data, cluster=described(tmp_path, "[[hosts]]\ndevices = 2"), **options).rows
    [slow] = scale(
        model, data, cluster=described(tmp_path, "[between_hosts]\nbandwidth = 1e6\n[[hosts]]"), **options
    ).rows
    assert fast.bottleneck.startswith("Contract at test_scaling.py:") and slow.bottleneck.startswith("transfers")
    assert slow.step_seconds > 2048 * 2048 * 4 / 1e6 > 10 * fast.step_seconds


def test_ragged_batches_grow_with_their_weights():
    def total(batch):
        return sp.nn.bag(np.arange(10.0)[:, None], batch["bags"], weights=batch["weights"]).sum() * batch["factor"]

    batch = {
        "bags": sp.Ragged([1, 2, 3], [0, 1, 3]),
        "weights": np.array([1.0, 10, 100]),
        "y": np.ones(2),
        "factor": 2.0,
    }
    assert measuring.measure(workload(total, batch), sp.Cluster.inline(2), 3, 0).outputs[0] == 3 * 2 * 321


def bagged(count):
    """A trainer, and data whose bags grow longer from one example to the next."""
    params = {"table": sp.init.normal((5000, WIDTH))}
    strategy = sp.Strategy(layouts={"table": "rows"})
    model = sp.Trainer(
        lambda p, b: np.mean(sp.nn.bag(p["table"], b) ** 2), params, sp.optim.SGD(0.1), strategy=strategy
    )
    return model, sp.Ragged.from_lists([np.arange(k) for k in range(count)])


def test_a_weak_row_of_raggeds_equals_a_simulation_of_that_batch_size():
    options = {"devices": [4], "cluster": sp.Cluster.inline(2), "measure": 0}
    [weak] = scale(*bagged(256), batch_size=64, modes="weak", **options).rows
    [direct] = scale(*bagged(256), batch_size=256, modes="strong", **options).rows
    assert weak.bytes_sent and weak == replace(direct, mode="weak")


def test_raggeds_that_outgrow_this_machine_are_not_run(monkeypatch):
    options = {"devices": [2], "cluster": sp.Cluster.inline(2), "seconds": 0}
    [direct] = scale(*bagged(512), batch_size=512, modes="strong", measure=0, **options).rows
    sizes, sysconf = {"SC_PAGE_SIZE": 1, "SC_PHYS_PAGES": direct.peak_memory}, os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: sizes.get(name) or sysconf(name))
    assert "this machine" in scale(*bagged(512), batch_size=256, modes="weak", **options).rows[0].problem


@pytest.mark.parametrize(("sizes", "used"), [((3, 64, 64, 64), 3), ((64, 3, 3), 1), ((64, 64, 100), 2)])
def test_batches_of_the_shapes_that_hold_most_examples_are_used(sizes, used):
    work = workload(trainer(), lambda epoch: map(examples, sizes))
    assert work.examples == 64 and len(work.requests()) == used


def test_a_copy_goes_on_from_the_models_step():
    with sp.Job(lambda state, x: (state, x + sp.random.uniform(())), {}) as job:
        job.step(np.zeros(2))
        found = measuring.measure(workload(job, np.zeros(2)), sp.Cluster.inline(1), 1, 0).outputs
        np.testing.assert_array_equal(found[0], job.step(np.zeros(2)))


def test_a_graph_for_one_batch_size_scales_strongly_only():
    x = np.ones((8, 3))
    rows = scale(sp.trace(lambda x: np.sin(x), x), {"x": x}, devices=[2], measure=0).rows
    assert rows[0].problem is None and "float64[16, 3]" in rows[1].problem


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"devices": 4}, "list of counts"),
        ({"devices": [0]}, "list of counts"),
        ({"modes": ["fast"]}, "'strong', 'weak'"),
        ({"cluster": "cluster.toml"}, "from_file"),
        ({"measure": -1}, "measure is a number"),
        ({"seconds": None}, "seconds a duration"),
        ({"seconds": "1"}, "seconds a duration"),
        ({"modes": None}, "'strong', 'weak' or both, not None"),
        ({"batch_size": 500}, "only 200 examples"),
        ({"model": 3}, "not 'int'"),
        ({"data": {"y": np.ones(3)}}, "no key 'id'"),
        ({"data": {"id": np.array([1000]), "y": np.ones(1)}, "cluster": sp.Cluster.inline(1)}, "1000"),
        ({"strategy": {"replicas": 2}}, "takes an sp.Strategy, not a dict"),
        ({"strategy": sp.Strategy(layouts={"tabel": "rows"})}, "matches no variable"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(sp.SparcelError, match=message):
        scale(**{"model": trainer(), "data": examples(), "devices": [1]} | changes)
