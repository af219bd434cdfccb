import gzip
import subprocess
import sys

import clicks
import knowledge_graph
import numpy as np
import pandas as pd
import pytest
import recommender
import recurrent
import two_tower

import sparcel as sp


def test_the_recommender_beats_the_mean_on_public_ratings(data, actors):
    ratings = recommender.read(data / "movietweetings" / "ratings.dat.gz")
    rmse = recommender.train(ratings, actors)
    assert rmse <= 1.61  # the mean rating gives 1.88
    assert rmse == pytest.approx(recommender.train(ratings, sp.Cluster.inline(1)), abs=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "1::0104257::4.5::99\n2::104257::3::99\n1::104257::1::99\n",
        "userId,movieId,rating,timestamp\r\n1,0104257,4.5,99\r\n2,104257,3,99\r\n3,5,,99\r\n1,104257,1,99\r\n",
        "My ratings\n\nScore;Film;User ID\n4,5;Heat;ann\n3;Up;bob\n1;Up;ann\n",
    ],
)
def test_the_recommender_reads_files_as_people_save_them(tmp_path, text):
    (tmp_path / "ratings").write_bytes(gzip.compress(text.encode()))
    found = {name: column.tolist() for name, column in recommender.read(tmp_path / "ratings").items()}
    assert found == {"user": [0, 1, 0], "item": [0, 1, 1], "rating": [4.5, 3, 1]}


def test_a_bad_file_gives_a_message_and_no_traceback(tmp_path):
    (tmp_path / "ratings").write_text("1,1,5\n1,2,4\n2,1,3\n2,2,good\n")
    done = subprocess.run([sys.executable, recommender.__file__, tmp_path / "ratings"], capture_output=True, text=True)
    assert done.returncode == 1 and "line 4: 'good'" in done.stderr and "Traceback" not in done.stderr


def as_frame(data):
    """The made-up data as a user would have it."""
    if "bags" not in data:
        return pd.DataFrame(data).map("id{}".format)
    bags = {f"bag{k}": ["|".join(map(str, bag[j])) for j in range(len(bag))] for k, bag in enumerate(data["bags"])}
    return pd.DataFrame(data["dense"]).add_prefix("x").assign(**bags, Clicked=data["label"])


# Guessing scores 0.5, 0.01, 0.01 and 0.5.
@pytest.mark.parametrize(
    ("example", "size", "least"),
    [(clicks, 20_000, 0.75), (two_tower, 40_000, 0.4), (knowledge_graph, 16_000, 0.7), (recurrent, 6000, 0.9)],
)
def test_an_example_learns_from_a_file(example, size, least, tmp_path):
    as_frame(example.made_up(size)).to_csv(tmp_path / "data.csv", index=False)
    assert example.train(example.read(tmp_path / "data.csv"), sp.Cluster.inline(2)) > least


@pytest.mark.parametrize("example", [clicks, two_tower, knowledge_graph])
def test_an_example_plans_with_no_fallback_and_gives_the_loss_of_one_device(example):
    loss, params, optimizer, batch = example.workload(64)
    losses = []
    for devices in 1, 3:
        strategy = sp.Strategy(replicas=devices)
        with sp.Trainer(loss, params, optimizer, devices=sp.Cluster.inline(devices), strategy=strategy) as trainer:
            losses.append(list(trainer.run([batch] * 2)))
            assert "note:" not in str(trainer.plan)
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_the_recurrent_example_skips_a_step_whose_gradient_is_not_finite():
    pairs = recurrent.examples(recurrent.made_up(400))
    with sp.Job(recurrent.step, recurrent.first_state(201), devices=sp.Cluster.inline(2)) as job:
        params, slots = job.state
        job.step(pairs)
        params["target"][pairs["next"][:1]] = np.full((1, recurrent.WIDTH), np.nan)
        before = np.asarray(params["item"])
        assert np.isnan(job.step(pairs)) and int(slots["step"]) == 1
        assert np.array_equal(params["item"], before)
