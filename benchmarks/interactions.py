"""Workloads whose looked-up rows meet each other before the network does. They train as `clicks` does.

Each interaction is written once, for an `xp` that has each system's own version of a few functions.
"""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
from workloads import BATCHES, CLICK_TABLES, network, network_loss, skewed_ids


def _pairs(xp, rows, width):
    fields = _fields(xp, rows, width)
    count = int(fields.shape[1])
    products = xp.reshape(xp.einsum("bid,bjd->bij", fields, fields), (-1, count * count))
    return [xp.take(products, np.flatnonzero(np.tri(count, k=-1)), 1)]


def _factors(xp, rows, width):
    fields = _fields(xp, rows, width)
    total = xp.sum(fields, 1)
    return [total * total - xp.sum(fields * fields, 1)]


def _attention(xp, rows, width):
    history, item = rows
    weights = xp.softmax(xp.einsum("bkd,bd->bk", history, item) * width**-0.5, -1)
    return [xp.einsum("bk,bkd->bd", weights, history) * item, item]


def _recurrent(xp, rows, width):
    history, item = rows
    state = item[:, : width // 2]
    for event in xp.unstack(history, axis=1):
        kept = xp.sigmoid(event[:, : width // 2] + state)
        state = kept * state + (1 - kept) * xp.tanh(event[:, width // 2 :])
    return [state]


def _classes(xp, rows, width):
    history, item = rows
    return [xp.sum(history, 1), item]


def _fields(xp, rows, width):
    """FBGEMM gives all tables' rows in one array."""
    return xp.stack(rows, 1) if len(rows) > 1 else xp.reshape(rows[0], (len(rows[0]), -1, width))


INTERACTIONS = {f.__name__[1:]: f for f in (_pairs, _factors, _attention, _recurrent, _classes)}


def pairs(batch=2048, tables=CLICK_TABLES, width=16, hidden=(64,)):
    """The dot product of each pair of fields, as in DLRM."""
    return _workload(_pairs, batch, tables, width, [len(tables) * (len(tables) - 1) // 2, *hidden])


def factors(batch=2048, tables=CLICK_TABLES, width=16, hidden=(64,)):
    """The sum of those pairs' products by element, as in a neural factorisation machine."""
    return _workload(_factors, batch, tables, width, [width, *hidden])


def attention(batch=1024, items=200_000, width=32, history=50, hidden=(64,)):
    """An item attends to the user's last items."""
    return _workload(_attention, batch, [items, items], width, [2 * width, *hidden], history)


def recurrent(batch=512, items=200_000, width=64, history=50, hidden=(64,)):
    """A gated cell goes over the user's last items, in a Python loop."""
    return _workload(_recurrent, batch, [items, items], width, [width // 2, *hidden], history)


def classes(batch=256, items=20_000, width=32, history=10, hidden=(64,)):
    """The user's last items predict the next one, by a softmax over all of them."""
    return _workload(_classes, batch, [items, items], width, [2 * width, *hidden], history, items)


def _workload(interaction, batch, tables, width, layers, history=None, outputs=1):
    rng, sizes = np.random.default_rng(0), [layers[0] + 13, *layers[1:], outputs]
    params = {
        "tables": [rng.standard_normal((rows, width), np.float32) * 0.2 for rows in tables],
        "w": [rng.standard_normal((m, n), np.float32) / np.float32(m**0.5) for m, n in pairwise(sizes)],
        "b": [np.zeros(n, np.float32) for n in sizes[1:]],
    }

    def ids():
        if history:
            return {"user": skewed_ids(rng, tables[0], (batch, history)), "item": skewed_ids(rng, tables[1], batch)}
        return {"ids": np.stack([skewed_ids(rng, rows, batch) for rows in tables], axis=1)}

    def others():
        clicked = skewed_ids(rng, outputs, batch) if outputs > 1 else (rng.random(batch) < 0.25).astype(np.float32)
        return {"numbers": rng.standard_normal((batch, 13), np.float32), "clicked": clicked}

    def loss(p, b):
        import sparcel as sp  # the peers read this file too

        xp = SimpleNamespace(**vars(np), sigmoid=sp.nn.sigmoid, softmax=sp.nn.softmax)
        columns = [b["user"], b["item"]] if history else [b["ids"][:, k] for k in range(len(tables))]
        rows = [table[column] for table, column in zip(p["tables"], columns, strict=True)]
        h = np.concatenate([*interaction(xp, rows, width), b["numbers"]], axis=1)
        if outputs > 1:
            return sp.nn.softmax_cross_entropy_with_integer_labels(network(p, h), b["clicked"]).mean()
        return network_loss(p, h, b["clicked"])

    return loss, params, [ids() | others() for _ in range(BATCHES)]
