"""Predict ratings from user and item vectors, and score them on a fifth of the ratings that is held out.

The file has a user, an item and a rating in each row: as its first three columns, or under a header.
"""

import argparse
import sys

import numpy as np

import sparcel as sp
from sparcel.data import Vocabulary, read_table

WIDTH = 16
COLUMNS = "user|uid|customer|reviewer", "item|iid|movie|film|product|book|isbn|asin", "rating|score|stars|overall"


def predict(p, batch):
    user, item = p["user"][batch["user"]], p["item"][batch["item"]]
    return user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(-1)  # the first column is a bias


def loss(p, batch):
    size = (p["user"][batch["user"]] ** 2 + p["item"][batch["item"]] ** 2) @ np.float32([0.05] + [0.4] * WIDTH)
    return np.sum((predict(p, batch) - batch["rating"]) ** 2 + size)


def model(users, items):
    params = {"user": sp.init.normal((users, 1 + WIDTH), 0.02), "item": sp.init.normal((items, 1 + WIDTH), 0.02)}
    return loss, params, sp.optim.Adagrad(0.2, initial=10)


def read(path, columns=COLUMNS, **options):
    users, items, ratings = read_table(path, dict(zip(columns, (str, str, float), strict=True)), **options).values()
    whole = (users != "") & (items != "") & np.isfinite(ratings)
    if not whole.all():
        print(f"left out {np.sum(~whole)} row(s) with a missing value", file=sys.stderr)
    if whole.sum() < 2:
        raise sp.FormatError(f"{path} has too few ratings to train on some and test on others")
    return {
        "user": Vocabulary().add(users[whole]),
        "item": Vocabulary().add(items[whole]),
        "rating": ratings[whole].astype(np.float32),
    }


def train(data, devices, epochs=8):
    """The RMSE on the held-out ratings."""
    order = np.random.default_rng(0).permutation(len(data["rating"]))
    seen, held_out = ({name: data[name][part] for name in data} for part in np.split(order, [len(order) * 4 // 5]))
    mean = seen["rating"].mean()
    seen["rating"] -= mean
    with sp.Trainer(*model(data["user"].max() + 1, data["item"].max() + 1), devices=devices) as trainer:
        trainer.fit(seen, batch_size=2048, epochs=epochs)
        print(trainer.plan)
        errors = mean + trainer.predict(predict, held_out, batch_size=8192) - held_out["rating"]
    return np.sqrt(np.mean(errors**2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file")
    parser.add_argument("--columns", nargs=3, default=COLUMNS, metavar=("USER", "ITEM", "RATING"))
    parser.add_argument("--header", action=argparse.BooleanOptionalAction, help="if the file leaves it in doubt")
    parser.add_argument("--decimal", choices=".,", help="likewise")
    parser.add_argument("--devices", type=int, default=2)
    args = parser.parse_args()
    try:
        ratings = read(args.ratings_file, args.columns, header=args.header, decimal=args.decimal)
        print(f"held-out RMSE: {train(ratings, args.devices):.3f}")
    except sp.SparcelError as error:
        sys.exit(f"{parser.format_usage()}error: {error}")
