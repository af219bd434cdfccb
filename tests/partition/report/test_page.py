"""The report as a reader meets it, in a real browser."""

import html
import json
import re

import numpy as np
import pytest
from browser import start_browser

import sparcel as sp
from sparcel.graph.ir import add_node
from sparcel.partition import insight
from sparcel.partition.quantities import format_bytes
from sparcel.partition.report import page

MARKUP = "</script><img src=x onerror=\"document.title='taken'\"><!--$style&amp;"


def loss(p, batch):
    rows = sum(table[batch["id"]] for table in p["tables"].values())
    return np.mean((np.tanh(rows @ p["w"]) - batch["y"]) ** 2)


def trained(devices, timeline, table="items"):
    params = {"tables": {table: sp.init.normal((5000, 16))}, "w": sp.init.normal((16,))}
    batch = {"id": np.arange(96) * 7, "y": np.ones(96, np.float32)}
    strategy = sp.Strategy(replicas=devices, layouts={"tables/*": "rows"})
    cluster = sp.Cluster.inline(devices, memory="1GiB")
    with sp.Trainer(loss, params, sp.optim.Adagrad(0.1), devices=cluster, strategy=strategy) as trainer:
        trainer.timeline(batch, timeline)
        return trainer.plan


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    return tmp_path_factory.mktemp("measured") / "step.json"


@pytest.fixture(scope="module")
def plan(timeline):
    return trained(3, timeline)


class Reader:
    def __init__(self, driver, folder):
        self.driver, self.path = driver, folder / "plan.html"

    def open(self, text):
        self.path.write_text(text, "utf-8")
        self.driver.get(self.path.as_uri())

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((found) => found.textContent)"
        return self.driver.execute_script(script, selector)

    def find(self, name):
        self.all("#search")[0].clear()
        self.all("#search")[0].send_keys(name)
        self.all("#details .link")[self.texts("#details .link").index(name)].click()


@pytest.fixture(scope="module")
def driver():
    with start_browser() as started:
        yield started


@pytest.fixture
def reader(driver, tmp_path):
    yield Reader(driver, tmp_path)
    assert driver.get_log("browser") == []  # script errors and refused requests would be here


def test_figures_are_the_plans(reader, plan, tmp_path):
    plan.to_html(tmp_path / "written.html")
    reader.open((tmp_path / "written.html").read_text("utf-8"))
    assert reader.texts("h1") == ["Plan for 3 devices"]
    assert reader.texts("#graph .head b") == ["cpu:0", "cpu:1", "cpu:2"]
    assert reader.texts("#memory td:nth-child(3)") == [format_bytes(size) for size in plan.estimate.memory.values()]
    assert all(text.startswith("1.0 GiB") for text in reader.texts("#memory td:nth-child(4)"))
    traffic, names = insight.traffic(plan), list(plan.subgraphs)
    assert reader.texts("#traffic td") == [format_bytes(traffic[a, b]) if a != b else "" for a in names for b in names]
    assert reader.texts("#variables td")[:3] == ["tables/items", "rows", format_bytes(5000 * 16 * 4)]
    assert set(insight.advice(plan)) <= set(reader.texts("#advice li"))


def test_replicas_are_folded_and_concat_nodes_and_transfers_are_not(reader, plan):
    reader.open(page(plan))
    concats = sorted(node.name for node in plan.graph.nodes if "aggr_concat" in node.name)
    assert len(concats) == 6 and sorted(reader.texts(".box.concat span")) == concats
    assert "replica_2" in reader.texts(".box[aria-expanded=false] span")
    assert reader.all(".box.send") and reader.all("path.transfer")
    before = len(reader.all(".box"))
    reader.all(".box[aria-expanded=false]")[0].click()
    assert len(reader.all(".box")) > before
    reader.all("#fold-all")[0].click()
    assert len(reader.all(".box")) == before


def test_a_node_shows_its_reason_and_the_users_line(reader, plan):
    reader.open(page(plan))
    node = next(node for node in plan.subgraphs["cpu:1"].nodes if node.op == "Tanh")
    reader.find(node.name)
    [details] = reader.texts("#details")
    assert "Tanh on cpu:1" in details and insight.reason(plan, node.name) in details
    assert reader.all("#details p[title]")[0].get_attribute("title") == node.source
    assert 'np.tanh(rows @ p["w"])' in details
    assert reader.all(".box.chosen")[0].get_attribute("title") == node.name


def test_a_transfer_leads_to_its_other_end(reader, plan):
    reader.open(page(plan))
    receive = next(node for node in plan.subgraphs["cpu:0"].nodes if node.op == "Recv")
    reader.find(receive.name)
    reader.all("#details .link")[0].click()
    assert f"Send on cpu:{receive.attrs['peer']}" in reader.texts("#details")[0]


def test_the_measured_timeline_lies_beside_the_estimate(reader, plan, timeline, tmp_path):
    from selenium.webdriver import ActionChains

    reader.open(page(plan))
    alone = reader.all("#timeline")[0].size["height"]
    events = json.loads(timeline.read_text())["traceEvents"]
    slow = next(event for event in events if event["tid"] == 2 and event.get("cat") == "kernel")
    slow |= {"ts": 0, "dur": 2e9}
    (tmp_path / "slow.json").write_text(json.dumps({"traceEvents": events}))  # the rest of the file is optional
    reader.open(page(plan, tmp_path / "slow.json"))
    [canvas] = reader.all("#timeline")
    assert canvas.size["height"] > alone and "2000 smeasured step" in reader.texts("#figures div")
    assert any("times the estimate" in line for line in reader.texts("#advice li"))
    last_lane = ActionChains(reader.driver, duration=0).move_to_element_with_offset(
        canvas, 0, canvas.size["height"] // 2 - 12
    )
    last_lane.click().perform()
    assert reader.texts("#details h3") == [slow["name"]] and "Measured time2000 s" in reader.texts("#details")[0]
    assert not reader.all("#whole-step")[0].is_displayed()
    ActionChains(reader.driver, duration=0).drag_and_drop_by_offset(canvas, 100, 0).perform()
    assert reader.all("#whole-step")[0].is_displayed()


def test_names_stay_text_in_the_page_and_in_a_notebook(reader, tmp_path):
    plan = trained(2, tmp_path / "step.json", table=MARKUP)
    reader.open(page(plan, tmp_path / "step.json"))
    assert f"tables/{MARKUP}" in reader.texts("#variables td")
    reader.find(next(node.name for node in plan.graph.nodes if MARKUP in node.name))
    assert MARKUP in reader.texts("#details h3")[0]
    assert not reader.all("img") and reader.driver.title == "Plan for 2 devices"
    reader.open(f"<!doctype html><title>notebook</title>{plan._repr_html_()}")
    assert reader.driver.title == "notebook" and not reader.all("img")
    reader.driver.switch_to.frame(0)
    assert f"tables/{MARKUP}" in reader.texts("#variables td")


def test_ten_thousand_nodes_draw_few_boxes_and_any_can_be_reached(reader):
    def chain(x):
        for _ in range(2500):
            x = np.cos(np.sin(x))
        return x

    plan = sp.plan(sp.trace(chain, np.ones((64, 8), np.float32)), 2, sp.Strategy(replicas=2))
    assert len(plan.graph.nodes) > 10_000
    text = page(plan)
    reader.open(text)
    name = plan.subgraphs["cpu:1"].nodes[3333].name
    reader.find(name)
    assert reader.all(".box.chosen")[0].get_attribute("title") == name
    assert reader.texts(".box span").count("replica_1") == 1  # the folds within it go by their ops
    assert len(text) < 2_000_000 and len(reader.all("*")) < 1000


def test_many_devices_are_grouped_and_chosen_from(reader):
    plan = sp.plan(sp.trace(lambda x: np.sin(x).sum(), np.ones((240, 8))), 24, sp.Strategy(replicas=24))
    reader.open(page(plan))
    assert len(reader.all("#graph select")) == 8 and len(reader.texts("#memory td:first-child")) == 24
    assert "cpu:21-23" in reader.texts("#traffic th")
    reader.find(next(node.name for node in plan.subgraphs["cpu:20"].nodes if node.op == "Sin"))
    assert "cpu:20" in reader.texts("#graph option:checked")
    reader.open(page(plan, room=1))
    assert reader.texts("#graph .head b") == ["cpu:0"] and "1 device" in reader.texts("#graph-hint")[0]


@pytest.mark.parametrize(("size", "is_alike"), [(64, True), (8, False)])
def test_a_timeline_of_another_batch_size_is_pointed_out_and_not_compared(reader, tmp_path, size, is_alike):
    path = tmp_path / "step.json"
    with sp.Job(lambda state, x: (state, np.tanh(x).sum()), {}) as job:
        job.timeline(np.ones((64, 4)), path)
        job.step(np.ones((size, 4)))
    trace = json.loads(path.read_text())
    next(event for event in trace["traceEvents"] if event.get("cat") == "kernel")["dur"] = 2e9
    path.write_text(json.dumps(trace))
    reader.open(page(job.plan, path))
    advice = " ".join(reader.texts("#advice li"))
    assert ("times the estimate" in advice) == is_alike
    assert ("was float64[64, 4], and here is float64[8, 4]" in advice) != is_alike


def test_a_loops_body_is_drawn_and_measured(reader, tmp_path):
    def step(state, x):
        def body(carried):
            return carried[0] + 1, sp.cond(carried[0] > 1, np.cosh, lambda y: y, carried[1]) / carried[1].sum()

        return state, sp.while_loop(lambda carried: carried[0] < 3, body, (0, x))[1]

    with sp.Job(step, {}, devices=sp.Cluster.inline(2), strategy=sp.Strategy(replicas=2)) as job:
        job.timeline(np.ones((8, 4)), tmp_path / "step.json")
        reader.open(page(job.plan, tmp_path / "step.json"))
    reader.all("#search")[0].send_keys("cosh")
    assert len(reader.all("#details .link")) == 2
    reader.all("#details .link")[1].click()
    assert "Cosh on cpu:1" in reader.texts("#details")[0] and reader.all("path.transfer")
    assert any("np.cosh" in line for line in reader.texts("#lines code"))


def test_a_plan_that_does_nothing_on_one_device(reader):
    reader.open(page(sp.plan(sp.trace(lambda x: x, np.ones(3)), 2, sp.Strategy(replicas=1))))
    assert reader.texts("#traffic") == ["No data passes between devices."]


def test_the_page_names_nothing_to_fetch(plan):
    for text in (page(plan), html.unescape(plan._repr_html_())):
        assert "default-src 'none'" in text and not re.search(r"\b(src|href)=|url\(|@import", text)


def test_a_file_that_a_graph_names_is_not_quoted(tmp_path):
    (tmp_path / "private.py").write_text("password = 'swordfish'\n")
    graph = sp.Graph()
    x = add_node(graph, "Input", attrs={"shape": (4,), "dtype": np.dtype("float32")}).outputs
    graph.outputs = list(add_node(graph, "Sin", x, source=f"{tmp_path / 'private.py'}:1").outputs)
    text = page(sp.plan(graph, 1))
    assert "private.py:1" in text and "swordfish" not in text


def test_another_plans_timeline_is_refused(plan, timeline):
    with pytest.raises(sp.FormatError, match="measured on another plan"):
        page(sp.plan(sp.trace(lambda x: -x, np.ones(3)), 3), timeline)


@pytest.mark.parametrize("text", ["", "[]", '{"traceEvents": [1]}', '{"traceEvents": [{"ph": "X", "cat": ""}]}'])
def test_a_file_that_is_no_timeline_is_refused(plan, tmp_path, text):
    (tmp_path / "step.json").write_text(text)
    with pytest.raises(sp.FormatError, match="not a file that"):
        page(plan, tmp_path / "step.json")


def test_a_binary_file_is_not_quoted(plan, tmp_path):
    (tmp_path / "step.json").write_bytes(b"\x93swordfish" * 1000)
    with pytest.raises(sp.FormatError, match="not a file that") as caught:
        page(plan, tmp_path / "step.json")
    assert "swordfish" not in str(caught.value)
