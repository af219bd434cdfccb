"""The tables and batches of `bags`, as TensorFlow's users write them. It saves the graph and its feeds for Sparcel.

The command line is: a way to look up, a folder, and the sizes of any hidden layers.
"""

import pickle
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
import workloads
from contender import serve

tf.disable_v2_behavior()
way, folder, *hidden = sys.argv[1:]
_, params, batches = workloads.bags()
feeds, rng = [{} for _ in batches], np.random.default_rng(0)


def fed(arrays, rows=None):
    x = tf.placeholder(arrays[0].dtype, (rows, *arrays[0].shape[1:]))
    for feed, array in zip(feeds, arrays, strict=True):
        feed[x.op.name] = array
    return x


def variable(*shape):
    """From ops that give both systems the same values."""
    return tf.Variable(tf.reshape(tf.sin(tf.cast(tf.range(np.prod(shape)) % 1009, tf.float32)) * 0.05, shape))


def indices_of(offsets):
    examples = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return np.stack([examples, np.arange(offsets[-1]) - offsets[examples]], 1)


def pooled(table, bags):
    # The plain lookup would leave out a last example that has no ids, so that one gets another.
    ids, offsets = zip(*((np.append(ids, 0), np.append(at[:-1], at[-1] + 1)) for ids, at in bags), strict=True)
    if way == "ragged":
        return tf.reduce_sum(
            tf.gather(table, tf.RaggedTensor.from_row_splits(fed(ids), fed(offsets), validate=False)), 1
        )
    indices = fed([*map(indices_of, offsets)])
    shape = fed([np.array([len(at) - 1, max(np.diff(at))]) for at in offsets], 2)
    weights = None
    if way == "weighted":
        weights = tf.SparseTensor(indices, fed([rng.random(len(x), np.float32) for x in ids]), shape)
    lookup = tf.nn.safe_embedding_lookup_sparse if way == "safe" else tf.nn.embedding_lookup_sparse
    return lookup(table, tf.SparseTensor(indices, fed(ids), shape), weights, combiner="mean")


rows = [pooled(variable(*table.shape), [b["bags"][k] for b in batches]) for k, table in enumerate(params["tables"])]
h = tf.concat([*rows, fed([rng.standard_normal((len(b["clicked"]), 13), np.float32) for b in batches])], 1)
for m, n in pairwise([int(h.shape[1]), *map(int, hidden)]):
    h = tf.nn.relu(h @ variable(m, n) + variable(n))
logits = (h @ variable(int(h.shape[1]), 1))[:, 0]
loss = tf.reduce_mean(
    tf.nn.sigmoid_cross_entropy_with_logits(labels=fed([b["clicked"] for b in batches]), logits=logits)
)
train = (tf.train.AdamOptimizer() if way == "adam" else tf.train.AdagradOptimizer(0.05, 0.1)).minimize(loss)
tf.train.export_meta_graph(f"{folder}/graph")
Path(folder, "steps").write_bytes(pickle.dumps(([loss.name, train.name], feeds)))
with tf.Session(config=tf.ConfigProto(intra_op_parallelism_threads=2, inter_op_parallelism_threads=2)) as session:
    session.run(tf.global_variables_initializer())
    step = session.make_callable([loss, train], [f"{name}:0" for name in feeds[0]])
    serve(lambda feeds: [step(*feed.values()) for feed in feeds][-1][0], feeds)
