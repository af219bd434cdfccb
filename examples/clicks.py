"""Predict clicks from multi-hot bags of ids, with row-wise Adagrad on the tables and Adam on the layers above.

The file has a label of 0 or 1 in each row. Columns with fractions, and those named by --dense, are numbers; any
other holds ids, one or several as `a|b|c`. With no file, the data is made up.
"""

import argparse
import sys

import numpy as np

import sparcel as sp
from sparcel.data import hash_ids, read_table

BUCKETS, WIDTH, HIDDEN = 50_000, 16, 64


def predict(p, batch):
    """The logit of a click."""
    bags = [sp.nn.bag(table, bag, "mean") for table, bag in zip(p["tables"], batch["bags"], strict=True)]
    x = np.concatenate([batch["dense"], *bags], axis=1)
    return sp.nn.relu(x @ p["hidden"]["w"] + p["hidden"]["b"]) @ p["out"]["w"] + p["out"]["b"]


def loss(p, batch):
    return np.mean(sp.nn.sigmoid_binary_cross_entropy(predict(p, batch), batch["label"]))


def model(dense, bags):
    inputs = dense + bags * WIDTH
    params = {
        "tables": [sp.init.normal((BUCKETS, WIDTH), 0.01) for _ in range(bags)],
        "hidden": {"w": sp.init.normal((inputs, HIDDEN), inputs**-0.5), "b": sp.init.zeros(HIDDEN)},
        "out": {"w": sp.init.normal(HIDDEN, HIDDEN**-0.5), "b": sp.init.zeros(())},
    }
    return loss, params, sp.optim.ByPath({"tables/*": sp.optim.RowwiseAdagrad(0.05), "*": sp.optim.Adam(0.003)})


def made_up(examples=60_000):
    """Each id has a hidden effect on the odds of a click."""
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(examples, 4)).astype(np.float32)
    logits, bags = dense[:, 0] * dense[:, 1] - 1, []
    for ids, longest in (1000, 1), (500, 4), (2000, 8):
        lengths = rng.integers(longest, size=examples, endpoint=True)
        values = rng.zipf(1.3, lengths.sum()) % ids
        sums = np.bincount(np.repeat(np.arange(examples), lengths), rng.normal(0, 2, ids)[values], examples)
        logits = logits + sums / np.maximum(lengths, 1)
        bags.append(sp.Ragged(values, np.append(0, np.cumsum(lengths))))
    return {"dense": dense, "bags": bags, "label": (rng.logistic(size=examples) < logits).astype(np.float32)}


def workload(batch_size=4096):
    """A loss, its parameters, an optimiser and a batch."""
    return *model(dense=4, bags=3), made_up(batch_size)


def read(path, label=None, dense=()):
    table = read_table(path)
    label = label or next((name for name in table if name.lower() in ("label", "click", "clicked")), next(iter(table)))
    if not {label, *dense} <= set(table) or set(table[label]) != {0, 1}:
        raise sp.FormatError(f"the label, {label!r}, must hold 0s and 1s, and every column named be in {list(table)}")
    labels = table.pop(label)
    numbers, bags = [np.zeros((len(labels), 0))], []
    for name, column in table.items():
        if column.dtype.kind in "if" and (name in dense or (np.nan_to_num(column) % 1).any()):
            numbers.append(np.arcsinh(np.nan_to_num(column)))  # tames long tails, as a logarithm would
        else:
            lists = [str(cell).split("|") if cell != "" else [] for cell in column]
            bags.append(hash_ids(sp.Ragged.from_lists(lists), BUCKETS))
    if not bags:
        raise sp.FormatError(f"{path} has no column of ids")
    return {"dense": np.column_stack(numbers).astype(np.float32), "bags": bags, "label": labels.astype(np.float32)}


def train(data, devices, epochs=2):
    """The area under the ROC curve, on a fifth of the rows that is held out."""
    order = np.random.default_rng(0).permutation(len(data["label"]))
    seen, held_out = (
        {"dense": data["dense"][part], "bags": [bag[part] for bag in data["bags"]], "label": data["label"][part]}
        for part in np.split(order, [len(order) * 4 // 5])
    )
    with sp.Trainer(*model(data["dense"].shape[1], len(data["bags"])), devices=devices) as trainer:
        trainer.fit(seen, batch_size=512, epochs=epochs, validation=held_out)
        print(trainer.plan)
        logits = trainer.predict(predict, held_out, batch_size=4096)
    clicked, others = logits[held_out["label"] == 1], np.sort(logits[held_out["label"] == 0])
    return np.mean([np.searchsorted(others, clicked, side) for side in ("left", "right")]) / len(others)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clicks_file", nargs="?")
    parser.add_argument("--label", metavar="COLUMN", help="by default `label`, `click` or the first column")
    parser.add_argument("--dense", nargs="*", default=(), metavar="COLUMN")
    parser.add_argument("--devices", type=int, default=2)
    args = parser.parse_args()
    try:
        data = read(args.clicks_file, args.label, args.dense) if args.clicks_file else made_up()
        print(f"held-out AUC: {train(data, args.devices):.3f}")
    except sp.SparcelError as error:
        sys.exit(f"{parser.format_usage()}error: {error}")
