"""Writes sparse.npz: training graphs whose sizes vary with the ids, and TensorFlow's losses. It needs TensorFlow."""

from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

STEPS, BATCH, LONGEST, ROWS = 16, 24, 9, 40


def table(parts=None):
    first = tf.constant_initializer(0.1) if parts else np.random.default_rng(0).normal(size=(ROWS, 3)).astype("f")
    shape, partitioner = ((ROWS, 3), tf.fixed_size_partitioner(parts)) if parts else (None, None)
    return tf.get_variable("table", shape, initializer=first, partitioner=partitioner)


def fed(name="values", dtype=tf.int64):
    indices, shape = (tf.get_default_graph().get_tensor_by_name(f"{part}:0") for part in ("indices", "shape"))
    return tf.SparseTensor(indices, tf.placeholder(dtype, [None], name), shape)


def padded():
    return tf.placeholder(tf.int64, [None, LONGEST], "padded")


def unpadded():
    where = tf.where((ids := padded()) >= 0)
    return tf.SparseTensor(where, tf.gather_nd(ids, where), tf.shape(ids, out_type=tf.int64))


def ragged():
    values, lengths = (tf.placeholder(tf.int64, [None], name) for name in ("values", "lengths"))
    return tf.reduce_sum(tf.nn.embedding_lookup(table(), tf.RaggedTensor.from_row_lengths(values, lengths)), 1)


def if_many():
    """With Switch and Merge, the gradient is several conditionals, which hand shapes on."""
    ids, rows = fed(), table()
    tf.disable_control_flow_v2()
    found = tf.cond(tf.size(ids.values) > 105, lambda: lookup(rows, ids, None), lambda: tf.ones([BATCH, 3]))
    tf.enable_control_flow_v2()
    return found


lookup, safe = tf.nn.embedding_lookup_sparse, tf.nn.safe_embedding_lookup_sparse
MODELS = {
    "unpadded": lambda: lookup(table(), unpadded(), None, combiner="mean"),
    "fed": lambda: lookup(table(), fed(), None, combiner="sqrtn", allow_fast_lookup=True),
    "weighted": lambda: lookup(table(), fed(), fed("weights", tf.float32), combiner="sum", max_norm=1.5),
    "safe": lambda: safe(table(), fed(), fed("weights", tf.float32)),
    "partitioned": lambda: tf.reduce_mean(tf.nn.embedding_lookup(table(3), tf.abs(padded())), 1),
    "safe_partitioned": lambda: safe(table(2), unpadded(), default_id=1),
    "ragged": ragged,
    "if_many": if_many,
}


def batch(rng):
    """The last example has ids, since the plain lookup ends with the last that has."""
    lengths = np.append(rng.integers(0, LONGEST + 1, BATCH - 1), 1)
    ids = np.where(np.arange(LONGEST) < lengths[:, None], rng.integers(0, ROWS, (BATCH, LONGEST)), -1)
    indices, shape = np.argwhere(ids >= 0), np.array([BATCH, LONGEST + rng.integers(9)])
    sparse = {"indices": indices, "values": ids[ids >= 0], "shape": shape, "weights": rng.random(len(indices), "f")}
    return sparse | {"padded": ids, "lengths": lengths, "targets": rng.normal(size=BATCH).astype("f")}


def trained(model, batches):
    with tf.Graph().as_default() as graph:
        tf.placeholder(tf.int64, [None, 2], "indices")
        tf.placeholder(tf.int64, [2], "shape")
        targets, bias = tf.placeholder(tf.float32, [None], "targets"), tf.Variable([0.1, 0.2, 0.3])
        features = tf.concat([tf.tanh(model() + bias), tf.sin(targets)[:, None]], 1)
        scores = features @ tf.Variable([[1.0], [-1.0], [0.5], [0.2]])
        loss = tf.identity(tf.losses.mean_squared_error(targets, scores[:, 0], weights=tf.nn.relu(targets)), "loss")
        train = tf.train.AdagradOptimizer(0.3).minimize(loss, name="train")
        meta = tf.train.export_meta_graph(strip_default_attrs=True)
        meta.meta_info_def.ClearField("stripped_op_list")
        inputs = [op for op in graph.get_operations() if op.type == "Placeholder"]
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            losses = [session.run([loss, train], {op.outputs[0]: b[op.name] for op in inputs})[0] for b in batches]
    return {"meta": np.frombuffer(meta.SerializeToString(), np.uint8), "losses": losses}


if __name__ == "__main__":
    tf.disable_eager_execution()
    rng = np.random.default_rng(0)
    batches = [batch(rng) for _ in range(STEPS)]
    stored = {f"{k}/{name}": x for k, each in enumerate(batches) for name, x in each.items()}
    for name, model in MODELS.items():
        stored |= {f"{name}/{key}": value for key, value in trained(model, batches).items()}
    np.savez_compressed(Path(__file__).with_name("sparse.npz"), **stored)
