"""Predict a user's next item with a GRU over their history, and skip any update whose gradient is not finite.

The file has a user and an item in each row, oldest first: as its first two columns, or under a header. With no file,
the data is made up.
"""

import argparse
import sys

import numpy as np

import sparcel as sp
from sparcel.data import Vocabulary, read_table

WIDTH, LONGEST, PADDING = 32, 20, 0
COLUMNS = "user|customer|reviewer|member|session", "item|movie|film|product|book|isbn|asin"
ADAM = sp.optim.Adam(0.02)


def summary(p, history):
    """The loop ends with the batch's longest history, and a shorter one keeps its last hidden state."""

    def read(carried):
        t, hidden = carried
        ids = history[:, t]
        x = sp.nn.lookup(p["item"], ids, padding=PADDING)
        keep, reset = np.split(sp.nn.sigmoid(np.hstack([x, hidden]) @ p["gates"]), 2, axis=1)
        fresh = np.tanh(np.hstack([x, reset * hidden]) @ p["w"])
        return t + 1, np.where((ids == PADDING)[:, None], hidden, keep * hidden + (1 - keep) * fresh)

    longest = (history != PADDING).sum(1).max()
    return sp.while_loop(lambda c: c[0] < longest, read, (0, np.zeros((len(history), WIDTH), np.float32)))[1]


def margins(p, batch):
    """By how much the next item outscores a random one."""
    other = sp.random.integers(1, len(p["item"]), batch["next"].shape)
    return (summary(p, batch["history"]) * (p["target"][batch["next"]] - p["target"][other])).sum(-1)


def step(state, batch):
    loss, grads = sp.value_and_grad(lambda p: -np.mean(sp.nn.log_sigmoid(margins(p, batch))))(state[0])
    finite = np.isfinite(sum((g.values if isinstance(g, sp.SparseRows) else g).sum() for g in grads.values()))
    return sp.cond(finite, lambda: ADAM.update(state[0], grads, state[1]), lambda: state), loss


def first_state(items):
    shapes = {"item": (items, WIDTH), "target": (items, WIDTH), "gates": (2 * WIDTH,) * 2, "w": (2 * WIDTH, WIDTH)}
    params = {name: sp.init.normal(shape, 0.1) for name, shape in shapes.items()}
    return params, ADAM.init(params)


def made_up(size=20_000, items=200):
    """Each user walks through the items in order, from a random one."""
    rng = np.random.default_rng(0)
    user = np.sort(rng.integers(size // 8, size=size))
    return {"user": user, "item": (rng.integers(items, size=size)[user] + np.arange(size)) % items}


def read(path, columns=COLUMNS):
    users, items = read_table(path, dict.fromkeys(columns, str)).values()
    if len(users) - len(set(users)) < 2 or "" in users or "" in items:
        raise sp.FormatError(f"{path} needs a user and an item in each row, and users with several rows")
    return {"user": Vocabulary().add(users), "item": Vocabulary().add(items)}


def examples(data):
    """Each item but a user's first, with those before it. Row 0 is kept for padding."""
    order = np.argsort(data["user"], kind="stable")
    user, item = data["user"][order], data["item"][order] + 1
    now = np.flatnonzero(user[1:] == user[:-1]) + 1
    before = np.maximum(np.searchsorted(user, user[now]), now - LONGEST)[:, None] + np.arange(LONGEST)
    return {"history": np.where(before < now[:, None], item.take(before, mode="clip"), PADDING), "next": item[now]}


def train(data, devices, epochs=3, batch_size=256):
    """How often a held-out next item outscores a random one."""
    rng, pairs = np.random.default_rng(0), examples(data)
    seen, held_out = np.split(rng.permutation(len(pairs["next"])), [len(pairs["next"]) * 9 // 10])

    def batch(rows):
        return {name: column[rows] for name, column in pairs.items()}

    with sp.Job(step, first_state(data["item"].max() + 2), devices=devices) as job:
        for epoch in range(epochs):
            parts = np.split(rng.permutation(seen), range(batch_size, len(seen), batch_size))
            print(f"epoch {epoch + 1}: loss {np.mean(list(job.run(map(batch, parts)))):.3f}")
        print(job.plan)
        return job.apply(lambda state, b: np.mean(margins(state[0], b) > 0), batch(held_out))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events_file", nargs="?")
    parser.add_argument("--columns", nargs=2, default=COLUMNS, metavar=("USER", "ITEM"))
    parser.add_argument("--devices", type=int, default=2)
    args = parser.parse_args()
    try:
        data = read(args.events_file, args.columns) if args.events_file else made_up()
        print(f"held-out AUC: {train(data, args.devices):.3f}")
    except sp.SparcelError as error:
        sys.exit(f"{parser.format_usage()}error: {error}")
