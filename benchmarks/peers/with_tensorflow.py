"""A TensorFlow graph in a session, with its fused sparse Adagrad kernel, and a lazy Adam made of scatters."""

import sys
from types import SimpleNamespace

import numpy as np
import tensorflow.compat.v1 as tf
from contender import chosen_workload, serve
from interactions import INTERACTIONS

tf.disable_v2_behavior()
XP = SimpleNamespace(einsum=tf.einsum, reshape=tf.reshape, softmax=tf.nn.softmax, stack=tf.stack, sum=tf.reduce_sum)
XP.sigmoid, XP.tanh, XP.unstack = tf.sigmoid, tf.tanh, tf.unstack
XP.take = lambda x, ids, axis: tf.gather(x, ids, axis=axis)


def leaves(batch):
    found = {name: leaf for name, leaf in batch.items() if name != "bags"}
    for k, (ids, offsets) in enumerate(batch.get("bags", ())):
        found |= {("ids", k): ids, ("examples", k): np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))}
    return found


def model(p, b):
    if "rating" in b:
        score = tf.reduce_sum(tf.gather(p["user"], b["user"]) * tf.gather(p["item"], b["item"]), -1)
        return tf.reduce_mean(tf.square(score - b["rating"]))
    if "numbers" in b:
        columns = [b["user"], b["item"]] if "user" in b else [b["ids"][:, k] for k in range(len(p["tables"]))]
        rows = list(map(tf.gather, p["tables"], columns))
        rows = INTERACTIONS[name](XP, rows, int(rows[0].shape[-1])) if name in INTERACTIONS else rows
        rows.append(b["numbers"])
    else:
        rows = []
        for k, table in enumerate(p["tables"]):
            distinct, places = tf.unique(b["ids", k])
            rows.append(
                tf.sparse.segment_mean(
                    tf.gather(table, distinct), places, b["examples", k], num_segments=tf.size(b["clicked"])
                )
            )
    h = tf.concat(rows, 1)
    for w, bias in zip(p["w"][:-1], p["b"][:-1], strict=True):
        h = tf.nn.relu(tf.nn.bias_add(h @ w, bias))
    if p["w"][-1].shape[1] > 1:
        logits = tf.nn.bias_add(h @ p["w"][-1], p["b"][-1])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=b["clicked"], logits=logits))
    logit = (h @ p["w"][-1] + p["b"][-1])[:, 0]
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=b["clicked"], logits=logit))


class LazyAdam(tf.train.AdamOptimizer):
    def _apply_sparse_duplicate_indices(self, grad, table):
        first, second = self._get_beta_accumulators()
        ids, g, m, v = grad.indices, grad.values, self.get_slot(table, "m"), self.get_slot(table, "v")
        mean, squares = 0.9 * tf.gather(m, ids) + 0.1 * g, 0.999 * tf.gather(v, ids) + 0.001 * g * g
        change = self._lr / (1 - first) * mean / (tf.sqrt(squares / (1 - second)) + 1e-8)
        return tf.group(
            tf.scatter_update(m, ids, mean), tf.scatter_update(v, ids, squares), tf.scatter_sub(table, ids, change)
        )


name, _, params, batches = chosen_workload()
firsts = {}


def variable(value):
    first = tf.placeholder(tf.float32, value.shape)  # as a constant, a table would make the graph too large
    firsts[first] = value
    return tf.Variable(first)


batches = [leaves(batch) for batch in batches]
inputs = {key: tf.placeholder(leaf.dtype, (None, *leaf.shape[1:])) for key, leaf in batches[0].items()}
loss = model(tf.nest.map_structure(variable, params), inputs)
train = (LazyAdam(0.01) if name == "bags" else tf.train.AdagradOptimizer(0.05, 0.1)).minimize(loss)
threads = int(sys.argv[3])
with tf.Session(
    config=tf.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads)
) as session:
    session.run(tf.global_variables_initializer(), firsts)
    step = session.make_callable([loss, train], list(inputs.values()))
    serve(lambda batches: [step(*batch.values()) for batch in batches][-1][0], batches)
