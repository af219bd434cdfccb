"""What common changes to a model cost: its step on 2 Ray actors, against the unchanged one's in the same round."""

import logging
import statistics
from contextlib import ExitStack

import numpy as np
import workloads
from contender import for_sparcel
from overheads import ROUNDS, seconds

import sparcel as sp
from sparcel.graph.tree import map_leaves


def clipped(name):
    loss, params, batches = getattr(workloads, name)()
    optimizer, batches = for_sparcel(name, batches)
    return batches, optimizer, (loss, params, None), (loss, params, 1.0)


def in_float16():
    def loss(p, b):
        user, item = (p[name][b[name]].astype(np.float32) for name in ("user", "item"))
        return np.mean(((user * item).sum(-1) - b["rating"]) ** 2)

    _, params, batches = workloads.ratings()
    halves = {name: table.astype(np.float16) for name, table in params.items()}
    return batches, sp.optim.Adagrad(0.05), (loss, params, None), (loss, halves, None)


def all_in_float16():
    def halved(tree):
        return map_leaves(lambda x: x.astype(np.float16) if x.dtype.kind == "f" else x, tree)

    loss, params, batches = workloads.clicks()
    return (
        batches,
        sp.optim.Adagrad(0.05),
        (loss, params, None),
        (lambda p, b: loss(p, halved(b)), halved(params), None),
    )


def largest_of_each_bag():
    def loss(p, b):
        pooled = [sp.nn.bag(table, bag, "max") for table, bag in zip(p["tables"], b["bags"], strict=True)]
        return workloads.network_loss(p, np.concatenate(pooled, axis=1), b["clicked"])

    by_mean, params, batches = workloads.bags()
    optimizer, batches = for_sparcel("bags", batches)
    return batches, optimizer, (by_mean, params, None), (loss, params, None)


def weighted_bags():
    def loss(p, b):
        triples = zip(p["tables"], b["bags"], b["weights"], strict=True)
        pooled = [sp.nn.bag(table, bag, "sum", weights=weights) for table, bag, weights in triples]
        return workloads.network_loss(p, np.concatenate(pooled, axis=1), b["clicked"])

    by_mean, params, batches = workloads.bags()
    (optimizer, batches), rng = for_sparcel("bags", batches), np.random.default_rng(0)
    batches = [{**b, "weights": [rng.random(len(bag.values), np.float32) for bag in b["bags"]]} for b in batches]
    return batches, optimizer, (by_mean, params, None), (loss, params, None)


def scanned(batch=512, history=50, items=200_000, width=64):
    def loss_by(scan):
        def loss(p, ids):
            def cell(state, x):
                kept = sp.nn.sigmoid(x @ p["w"][0] + state @ p["w"][1])
                return kept * state + (1 - kept) * np.tanh(x @ p["w"][2] + state @ p["w"][3]), None

            events = p["items"][ids].swapaxes(0, 1)
            return np.mean((scan(cell, np.zeros_like(events[0]), events)[0] - 0.5) ** 2)

        return loss

    def unrolled(cell, state, events):
        for event in events:
            state, _ = cell(state, event)
        return state, None

    rng = np.random.default_rng(0)
    params = {"items": sp.init.normal((items, width), 0.1), "w": [sp.init.normal((width, width), 0.1)] * 4}
    batches = [workloads.skewed_ids(rng, items, (batch, history)) for _ in range(4)]
    return batches, sp.optim.Adagrad(0.05), (loss_by(unrolled), params, None), (loss_by(sp.scan), params, None)


def by_one_lookup(user, items, ids):
    return (user[:, None] * items[ids]).sum(-1)


def by_slices(user, items, ids):
    rows = items[ids]
    return np.column_stack([(user * rows[:, 0]).sum(-1), (user[:, None] * rows[:, 1:]).sum(-1)])


def by_a_join(user, items, ids):
    return (user[:, None] * np.concatenate([items[ids[:, :1]], items[ids[:, 1:]]], axis=1)).sum(-1)


def with_negatives(scores, batch=2048, rows=200_000, width=64, negatives=8):
    def loss_by(scores):
        return lambda p, ids: -sp.nn.log_softmax(scores(p["users"][ids[:, 0]], p["items"], ids[:, 1:]))[:, 0].mean()

    rng, params = np.random.default_rng(0), dict.fromkeys(("users", "items"), sp.init.normal((rows, width), 0.1))
    batches = [workloads.skewed_ids(rng, rows, (batch, 2 + negatives)) for _ in range(workloads.BATCHES)]
    return batches, sp.optim.Adagrad(0.05), (loss_by(by_one_lookup), params, None), (loss_by(scores), params, None)


def tower_twice(batch=2048, rows=200_000, width=32, history=10):
    def tower(p, ids):
        return np.maximum(p["items"][ids[:, 2:]].mean(1) @ p["w"][0], 0) @ p["w"][1]

    def ranked(p, ids, *users):
        liked, other = ((user * p["items"][ids[:, k]]).sum(-1) for k, user in enumerate(users))
        return -sp.nn.log_sigmoid(liked - other).mean()

    def once(p, ids):
        return ranked(p, ids, *[tower(p, ids)] * 2)

    def twice(p, ids):
        return ranked(p, ids, tower(p, ids), tower(p, ids))

    rng, layers = np.random.default_rng(0), [sp.init.normal(shape, 0.1) for shape in ((width, 128), (128, width))]
    params = {"items": sp.init.normal((rows, width), 0.1), "w": layers}
    batches = [workloads.skewed_ids(rng, rows, (batch, 2 + history)) for _ in range(workloads.BATCHES)]
    return batches, sp.optim.Adagrad(0.05), (once, params, None), (twice, params, None)


VARIATIONS = {
    "ratings with clip_norm": lambda: clipped("ratings"),
    "clicks with clip_norm": lambda: clipped("clicks"),
    "bags with clip_norm": lambda: clipped("bags"),
    "ratings with float16 tables": in_float16,
    "clicks with all in float16": all_in_float16,
    "bags by their maximum, against their mean": largest_of_each_bag,
    "bags by a weighted sum, against their mean": weighted_bags,
    "a recurrent cell by sp.scan, against a Python loop": scanned,
    "a positive and its negatives as slices of one lookup": lambda: with_negatives(by_slices),
    "a positive and its negatives as two lookups that are joined": lambda: with_negatives(by_a_join),
    "a tower that is called for each of two scores, against once": tower_twice,
}


def compare(cluster, batches, optimizer, *models):
    """Each model is a loss, its parameters and a `clip_norm`."""
    with ExitStack() as stack:
        trainers = [
            stack.enter_context(sp.Trainer(loss, params, optimizer, clip_norm=limit, devices=cluster))
            for loss, params, limit in models
        ]
        rounds = [[seconds(lambda t=t: list(t.run(batches))) for t in trainers] for _ in range(1 + ROUNDS)]
    return statistics.median(changed / plain for plain, changed in rounds[1:])


if __name__ == "__main__":
    logging.getLogger("sparcel").setLevel(logging.WARNING)
    with sp.Cluster.local(2, threads=1) as two:
        for title, variation in VARIATIONS.items():
            print(f"{title}: {compare(two, *variation()):.2f} times as long", flush=True)
