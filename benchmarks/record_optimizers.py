"""Record what PyTorch, FBGEMM and TensorFlow do over a few steps, for tests/api/test_optim.py.

Run it with a Python that has torch, fbgemm-gpu-cpu and tensorflow. It does not import Sparcel.
A sparse run applies the peer's dense formula and keeps only the touched rows of the table and of its slots.
"""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(5, 4)).round(2)
IDS = [[0, 3, 3], [1, 1, 1], [4, 0, 3], [3, 1, 0], [0, 0, 4]]  # row 2 is never touched
ROWS = RNG.normal(size=(len(IDS), 3, 4)).round(2)


def gradient(step):
    dense = np.zeros_like(TABLE)
    np.add.at(dense, IDS[step], ROWS[step])
    return dense


def untouched(step):
    return np.setdiff1d(np.arange(len(TABLE)), IDS[step])


def by_torch(kind, lazy, schedule=None, **settings):
    table = torch.tensor(TABLE, requires_grad=True)
    optimizer = kind([table], **settings)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule or (lambda step: 1))
    for step in range(len(IDS)):
        before = {key: slot.clone() for key, slot in {**optimizer.state[table], "table": table.data}.items()}
        table.grad = torch.tensor(gradient(step))
        optimizer.step()
        scheduler.step()
        for key, slot in {**optimizer.state[table], "table": table.data}.items():
            if lazy and slot.ndim:
                slot[untouched(step)] = before.get(key, torch.zeros_like(slot))[untouched(step)]
    return table.tolist()


def by_tensorflow(lazy, lr, lr_power=-0.5, initial=0.1, l1=0.0, l2=0.0):
    table, squares, linear = map(tf.Variable, (TABLE, np.full_like(TABLE, initial), np.zeros_like(TABLE)))
    given = {"var": table.handle, "accum": squares.handle, "linear": linear.handle}
    given |= {
        key: tf.constant(x, tf.float64) for key, x in {"lr": lr, "l1": l1, "l2": l2, "lr_power": lr_power}.items()
    }
    for step in range(len(IDS)):
        touched = np.unique(IDS[step])
        if lazy:
            tf.raw_ops.ResourceSparseApplyFtrl(**given, grad=gradient(step)[touched], indices=touched)
        else:
            tf.raw_ops.ResourceApplyFtrl(**given, grad=gradient(step))
    return table.numpy().tolist()


def by_fbgemm(lr):
    """In float32. An untouched row has no gradient and does not move, so the dense result is the same."""
    bags = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*TABLE.shape, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=lr,
        stochastic_rounding=False,
    )
    bags.split_embedding_weights()[0].copy_(torch.tensor(TABLE))
    for ids, rows in zip(IDS, ROWS, strict=True):
        bags(torch.tensor(ids), torch.arange(len(ids) + 1)).backward(torch.tensor(rows, dtype=torch.float32))
    return bags.split_embedding_weights()[0].tolist()


def results(lazy):
    optim = torch.optim
    return {
        "sgd": by_torch(optim.SGD, lazy, lr=0.1),
        "momentum": by_torch(optim.SGD, lazy, lr=0.1, momentum=0.9),
        "adagrad": by_torch(optim.Adagrad, lazy, lr=0.1, initial_accumulator_value=0.1),
        "adam": by_torch(optim.AdamW, lazy, lr=0.1, weight_decay=0),
        "adamw": by_torch(optim.AdamW, lazy, lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2),
        "scheduled": by_torch(optim.AdamW, lazy, lambda step: 1 / (1 + step), lr=0.1, weight_decay=0.2),
        "ftrl": by_tensorflow(lazy, 0.1),
        "ftrl_regularised": by_tensorflow(lazy, 0.5, lr_power=-0.3, initial=0.2, l1=0.6, l2=0.1),
        "rowwise": by_fbgemm(0.1),
    }


if __name__ == "__main__":
    record = {
        "versions": {"torch": torch.__version__, "tensorflow": tf.__version__, "fbgemm": version("fbgemm-gpu-cpu")},
        "table": TABLE.tolist(),
        "ids": IDS,
        "rows": ROWS.tolist(),
        "dense": results(lazy=False),
        "sparse": results(lazy=True),
    }
    path = Path(__file__).parents[1] / "tests" / "api" / "peer_optimizers.json"
    path.write_text(json.dumps(record) + "\n")
    print(f"wrote {path}")
