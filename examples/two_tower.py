"""Retrieve items for users: two towers, trained with in-batch negatives, then a top-k search over every item.

The file has a user and an item in each row: as its first two columns, or under a header. With no file, the data is
made up.
"""

import argparse
import sys

import numpy as np

import sparcel as sp
from sparcel.data import Vocabulary, read_table

WIDTH, K = 32, 10
COLUMNS = "user|customer|reviewer|member|query", "item|movie|film|product|book|isbn|asin|document"


def user_tower(p, users):
    x = p["user"][users]
    return x + np.tanh(x @ p["w"] + p["b"])


def loss(p, batch):
    """Each user is to pick their own item out of all those in the batch."""
    users, items = user_tower(p, batch["user"]), p["item"][batch["item"]]
    # A popular item is a negative more often, and would be marked down for it.
    logits, own = users @ items.T - batch["log_share"], (users * items).sum(-1) - batch["log_share"]
    return np.mean(sp.nn.logsumexp(logits, axis=1) - own)


def retrieve(p, users):
    """Each shard of the item table finds its own best K, so the table is never gathered."""
    return sp.nn.top_k(user_tower(p, users) @ p["item"].T, min(K, len(p["item"])))[1]


def model(users, items):
    params = {
        "user": sp.init.normal((users, WIDTH), 0.05),
        "item": sp.init.normal((items, WIDTH), 0.05),
        "w": sp.init.normal((WIDTH, WIDTH), 0.05),
        "b": sp.init.zeros(WIDTH),
    }
    return loss, params, sp.optim.Adam(0.01)


def made_up(pairs=40_000, users=2000, items=1000, tastes=50):
    """A user mostly picks items of one taste."""
    rng = np.random.default_rng(0)
    user = rng.integers(users, size=pairs)
    liked = user % tastes + tastes * rng.integers(items // tastes, size=pairs)
    return {"user": user, "item": np.where(rng.random(pairs) < 0.9, liked, rng.integers(items, size=pairs))}


def with_shares(pairs):
    return pairs | {"log_share": np.log(np.bincount(pairs["item"])[pairs["item"]] / len(pairs["item"]), dtype="f4")}


def workload(batch_size=1024):
    """A loss, its parameters, an optimiser and a batch."""
    return *model(200_000, 100_000), with_shares(made_up(batch_size, 200_000, 100_000))


def read(path, columns=COLUMNS):
    users, items = read_table(path, dict.fromkeys(columns, str)).values()
    if len(users) < 2 or "" in users or "" in items:
        raise sp.FormatError(f"{path} needs two rows or more, each with a user and an item")
    return {"user": Vocabulary().add(users), "item": Vocabulary().add(items)}


def train(data, devices, epochs=4):
    """The share of held-out pairs whose item is among the K retrieved for its user."""
    order = np.random.default_rng(0).permutation(len(data["user"]))
    seen, held_out = ({name: data[name][part] for name in data} for part in np.split(order, [len(order) * 9 // 10]))
    with sp.Trainer(*model(data["user"].max() + 1, data["item"].max() + 1), devices=devices) as trainer:
        trainer.fit(with_shares(seen), batch_size=512, epochs=epochs)
        print(trainer.plan)
        found = trainer.predict(retrieve, held_out["user"], batch_size=256)
    return (found == held_out["item"][:, None]).any(axis=1).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs_file", nargs="?")
    parser.add_argument("--columns", nargs=2, default=COLUMNS, metavar=("USER", "ITEM"))
    parser.add_argument("--devices", type=int, default=2)
    args = parser.parse_args()
    try:
        data = read(args.pairs_file, args.columns) if args.pairs_file else made_up()
        print(f"held-out recall at {K}: {train(data, args.devices):.3f}")
    except sp.SparcelError as error:
        sys.exit(f"{parser.format_usage()}error: {error}")
