"""Embed a knowledge graph with TransE, in which head + relation is near tail, against sampled negatives.

The file has a head, a relation and a tail in each row: as its first three columns, or under a header. With no file,
the data is made up.
"""

import argparse
import sys

import numpy as np

import sparcel as sp
from sparcel.data import Vocabulary, read_table

WIDTH, NEGATIVES, K = 32, 32, 10
COLUMNS = "head|subject|source", "relation|predicate|type", "tail|object|target"


def expected_tail(p, batch):
    return p["entity"][batch["head"]] + p["relation"][batch["relation"]]


def loss(p, batch):
    """The true tail is to be nearer than some entities drawn at random."""
    drawn = sp.random.integers(0, len(p["entity"]), (len(batch["tail"]), NEGATIVES))
    tails = p["entity"][np.concatenate([batch["tail"][:, None], drawn], axis=1)]
    scores = -np.square(expected_tail(p, batch)[:, None] - tails).sum(-1)
    return -np.mean(sp.nn.log_softmax(scores)[:, 0])


def nearest(p, batch):
    """The K likeliest tails among all entities."""
    scores = 2 * expected_tail(p, batch) @ p["entity"].T - np.square(p["entity"]).sum(-1)
    return sp.nn.top_k(scores, min(K, len(p["entity"])))[1]


def model(entities, relations):
    params = {"entity": sp.init.normal((entities, WIDTH), 0.1), "relation": sp.init.normal((relations, WIDTH), 0.1)}
    return loss, params, sp.optim.Adam(0.03)


def made_up(triples=16_000, side=6, relations=32):
    """The entities are the cells of a grid in four dimensions, and each relation is a move in it."""
    rng, grid = np.random.default_rng(0), (side,) * 4
    moves = rng.integers(-1, 1, (relations, 4), endpoint=True)
    head, relation = np.divmod(rng.choice(side**4 * relations, 2 * triples, replace=False), relations)
    to = np.stack(np.unravel_index(head, grid), axis=1) + moves[relation]
    kept = np.flatnonzero(((to >= 0) & (to < side)).all(axis=1))[:triples]  # the moves that stay inside
    return {"head": head[kept], "relation": relation[kept], "tail": np.ravel_multi_index(to[kept].T, grid)}


def workload(batch_size=1024):
    """A loss, its parameters, an optimiser and a batch."""
    return *model(20**4, 32), made_up(batch_size, side=20)


def read(path, columns=COLUMNS):
    heads, relations, tails = read_table(path, dict.fromkeys(columns, str)).values()
    if len(heads) < 2 or any("" in column for column in (heads, relations, tails)):
        raise sp.FormatError(f"{path} needs two rows or more, each with a head, a relation and a tail")
    entities = Vocabulary()
    return {"head": entities.add(heads), "relation": Vocabulary().add(relations), "tail": entities.add(tails)}


def train(data, devices, epochs=8):
    """The share of held-out triples whose tail is among the K nearest."""
    order = np.random.default_rng(0).permutation(len(data["head"]))
    seen, held_out = ({name: data[name][part] for name in data} for part in np.split(order, [len(order) * 9 // 10]))
    entities = max(data["head"].max(), data["tail"].max()) + 1
    with sp.Trainer(*model(entities, data["relation"].max() + 1), devices=devices) as trainer:
        trainer.fit(seen, batch_size=512, epochs=epochs)
        print(trainer.plan)
        found = trainer.predict(nearest, held_out, batch_size=256)
    return (found == held_out["tail"][:, None]).any(axis=1).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triples_file", nargs="?")
    parser.add_argument("--columns", nargs=3, default=COLUMNS, metavar=("HEAD", "RELATION", "TAIL"))
    parser.add_argument("--devices", type=int, default=2)
    args = parser.parse_args()
    try:
        data = read(args.triples_file, args.columns) if args.triples_file else made_up()
        print(f"held-out hits at {K}: {train(data, args.devices):.3f}")
    except sp.SparcelError as error:
        sys.exit(f"{parser.format_usage()}error: {error}")
