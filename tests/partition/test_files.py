"""Plans and cluster descriptions as files."""

import re
from pathlib import Path

import pytest
from planning import planned, tables

import sparcel as sp
from sparcel.graph.codec import read_document, write_document
from sparcel.partition.description import read_description, write_description
from sparcel.partition.devices import Host, Link

HERE = Path(__file__).parent


def test_a_saved_plan_says_all_that_it_did(tmp_path):
    plan = planned(tables(), 3, memory="1GiB")
    plan.save(tmp_path / "plan")
    loaded = sp.load(tmp_path / "plan")
    assert (loaded.placement, loaded.layouts, loaded.estimate) == (plan.placement, plan.layouts, plan.estimate)
    assert [*map(str, [loaded, loaded.graph, *loaded.subgraphs.values()])] == [
        *map(str, [plan, plan.graph, *plan.subgraphs.values()])
    ]
    for name in ("tables/0", plan.graph.outputs[0].name):
        assert loaded.explain(name) == plan.explain(name)


def test_a_plan_of_version_1_still_loads():
    plan = sp.load(HERE / "plan-1.sparcel")
    assert plan.layouts == {"params": "rows"} and list(plan.subgraphs) == ["cpu:0", "cpu:1"]
    assert "'params' has the layout 'rows' on cpu:0, cpu:1" in plan.explain("params")


def test_a_plan_with_any_part_missing_or_of_another_type_is_refused(tmp_path):
    body = read_document(HERE / "plan-1.sparcel", {"plan": dict})
    for key in body:
        for changed in ({name: body[name] for name in body if name != key}, body | {key: -1}):
            write_document(tmp_path / "plan", "plan", changed)
            with pytest.raises(sp.FormatError, match="not a valid Sparcel file"):
                sp.load(tmp_path / "plan")


def test_a_description_of_version_1_is_read_and_written_back(tmp_path):
    hardware = read_description(HERE / "cluster-1.toml")
    assert [(d.name, d.host, d.memory, d.threads) for d in sp.Cluster.from_file(HERE / "cluster-1.toml").devices] == [
        ("cpu:0", "big", 8 << 30, 2),
        ("cpu:1", "big", 8 << 30, 2),
        ("cpu:2", "host-1", None, 1),
    ]
    assert hardware.hosts == {"big": Host(cores=4, flops=1e11), "host-1": Host()}
    assert hardware.between_hosts == Link(0.005, 1.25e8, 3e-5)
    write_description(hardware, tmp_path / "copy.toml")
    assert read_description(tmp_path / "copy.toml") == hardware


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[hosts]]", "must start with `version = 1`"),
        ("version = 2", "upgrade Sparcel"),
        ("version = 1", "at least one [[hosts]]"),
        ("version = 1\nhosts = [1]", "must be a table"),
        ("version = 1\n[[hosts]]\nflop = 1", "unknown key 'flop'"),
        ("version = 1\n[[hosts]]\nflops = nan", "flops must be a number above 0"),
        ("version = 1\n[[hosts]]\ndevices = 1.5", "devices must be a whole number"),
        ("version = 1\n[[hosts]]\ndevices = 1000000000000", "more than 4096 devices"),
        ("version = 1\n[[hosts]]\nmemory = 'lots'", "'lots'"),
        ("version = ", "not a valid cluster description"),
        pytest.param("version = " + "[" * 5000, "not a valid cluster description", id="deep"),
    ],
)
def test_a_bad_description_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "cluster.toml").write_text(text)
    with pytest.raises(sp.FormatError, match=re.escape(cause)):
        sp.Cluster.from_file(tmp_path / "cluster.toml")
