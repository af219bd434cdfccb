"""Training graphs whose sizes vary with the ids, against TensorFlow's losses; see make_sparse.py."""

from pathlib import Path

import numpy as np
import pytest

import sparcel as sp

STORED = np.load(Path(__file__).with_name("sparse.npz"))
MODELS = [key.removesuffix("/meta") for key in STORED if key.endswith("/meta")]


def loaded(model, folder):
    (folder / "model").write_bytes(STORED[f"{model}/meta"].tobytes())
    return sp.load(folder / "model")


def batch(graph, step):
    return {value.name: STORED[f"{step}/{value.name}"] for value in graph.inputs}


def check_training(model, graph, session):
    plans = []
    for step, wanted in enumerate(STORED[f"{model}/losses"]):
        np.testing.assert_allclose(session.run(batch(graph, step), ["loss", "train"])[0], wanted, 1e-4)
        plans.append(session.plan)
    assert all(plan is plans[-1] for plan in plans[8 * (model == "ragged") :])  # lengths do not show what they count


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("model", MODELS)
def test_one_plan_serves_all_ids(model, devices, tmp_path):
    graph = loaded(model, tmp_path)
    with sp.Session(graph, devices=sp.Cluster.inline(devices), strategy=sp.Strategy(replicas=devices)) as session:
        check_training(model, graph, session)


def test_on_actors_and_after_a_bad_step(actors, tmp_path):
    graph = loaded("safe", tmp_path)
    with sp.Session(graph, devices=actors) as session:
        check_training("safe", graph, session)
        plan, feeds = session.plan, batch(graph, 0)
        before = session.run({}, ["table"])
        with pytest.raises(sp.StepError, match="out of range"):
            session.run(feeds | {"values": feeds["values"] + 40}, ["loss", "train"])
        np.testing.assert_array_equal(session.run({}, ["table"]), before)
        session.run(feeds, ["loss", "train"])
        assert session.plan is plan
