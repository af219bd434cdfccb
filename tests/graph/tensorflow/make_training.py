"""Writes training.npz: MetaGraphDefs, 20 batches, and TensorFlow's variables after them. It needs TensorFlow."""

from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

STEPS, BATCH, ROWS = 20, 7, 12
OPTIMISERS = {
    "sgd": lambda: tf.train.GradientDescentOptimizer(0.1),
    "adagrad": lambda: tf.train.AdagradOptimizer(0.2),
    "momentum": lambda: tf.train.MomentumOptimizer(0.05, 0.9),
    "nesterov": lambda: tf.train.MomentumOptimizer(0.05, 0.8, use_nesterov=True),
    "ftrl": lambda: tf.train.FtrlOptimizer(0.3, l1_regularization_strength=0.01, l2_regularization_strength=0.1),
    "shrinking_ftrl": lambda: tf.train.FtrlOptimizer(0.3, -0.4, l2_shrinkage_regularization_strength=0.1),
    "adam": lambda: tf.train.AdamOptimizer(0.02),
    "rmsprop": lambda: tf.train.RMSPropOptimizer(0.02, momentum=0.5),
    "adadelta": lambda: tf.train.AdadeltaOptimizer(1.0, epsilon=1e-3),
}


def variable(name, *shape):
    return tf.get_variable(name, initializer=np.random.default_rng(len(name)).normal(0, 0.5, shape).astype(np.float32))


def rows_and_loss(ids, targets):
    """A lookup, a conditional on the whole batch between it and the loss, and dense weights."""
    rows, w = tf.reduce_mean(tf.nn.embedding_lookup(variable("table", ROWS, 3), ids), 1), variable("w", 3, 1)
    hidden = tf.cond(tf.reduce_mean(targets) > 0, lambda: tf.tanh(rows @ w), lambda: tf.sin(rows) @ w * 2)
    return rows, tf.reduce_mean(tf.square(hidden[:, 0] - targets))


def recommender(ids, targets, optimiser):
    _, loss = rows_and_loss(ids, targets)
    return optimiser().minimize(loss, tf.train.get_or_create_global_step())


def guarded(ids, targets):
    """The update itself is in a branch."""
    table, skipped = variable("table", ROWS, 3), variable("skipped")
    loss = tf.reduce_mean(tf.square(tf.reduce_sum(tf.gather(table, ids), [1, 2]) - targets))
    optimiser = tf.train.AdagradOptimizer(0.1)
    pairs = optimiser.compute_gradients(loss, [table])

    def after(op):
        with tf.control_dependencies([op]):
            return tf.constant(True)

    return tf.cond(
        targets[0] > 0, lambda: after(optimiser.apply_gradients(pairs)), lambda: after(skipped.assign_add(1))
    )


def phased(ids, targets):
    """The step says how many rows are looked up, if any. The branches' gradients differ in size."""
    table, step = variable("table", ROWS, 3), tf.train.get_or_create_global_step()
    rows = tf.cond(
        tf.equal(step % 3, 0),
        lambda: tf.gather(table, ids[:, 0]),
        lambda: tf.cond(step < 9, lambda: tf.reduce_sum(tf.gather(table, ids), 1), lambda: tf.ones([BATCH, 3])),
    )
    loss = tf.reduce_mean(tf.square(tf.reduce_sum(rows * variable("w", 3), 1) - targets))
    return tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss, step)


def decayed(ids, targets):
    """A table that a branch looks up is penalised whole, so its sparse gradient needs its shape."""
    table, x = variable("table", ROWS, 3), tf.tile(targets[:, None], [1, 3])
    rows = tf.cond(
        targets[0] > 0, lambda: tf.cond(targets[1] > 0, lambda: tf.gather(table, ids[:, 0]), lambda: x), lambda: -x
    )
    return tf.train.AdagradOptimizer(0.1).minimize(tf.reduce_mean(tf.square(rows - x)) + tf.nn.l2_loss(table) / 50)


def switched(ids, targets):
    """The predicate is itself a variable, and the gradient needs the axes that its branches name."""
    w, on = variable("w", 3), tf.get_variable("on", initializer=True, trainable=False)
    x = targets[:, None] * w
    y = tf.cond(on, lambda: tf.reduce_prod(x, 1), lambda: tf.cumsum(x, 1)[:, -1])
    with tf.control_dependencies([tf.train.AdagradOptimizer(0.1).minimize(tf.reduce_mean(tf.square(y - 1)))]):
        return on.assign(targets[0] > 0)


def penalised(ids, targets):
    """A gradient through a conditional is part of the loss."""
    rows, loss = rows_and_loss(ids, targets)
    return tf.train.GradientDescentOptimizer(0.05).minimize(loss + tf.reduce_sum(tf.square(tf.gradients(loss, rows))))


def zeros(ids, targets):
    """Ops that have a rule of their own for 0, where some examples have it."""
    rows, kept = tf.gather(variable("table", ROWS, 3), ids[:, 0]), tf.cast(ids[:, 1:] > 5, tf.float32)
    some, flat = tf.sigmoid(rows) * kept, rows - tf.stop_gradient(rows)
    guarded = tf.math.divide_no_nan(rows, some) + tf.math.xdivy(kept, some) + tf.math.multiply_no_nan(rows, flat)
    logs = tf.math.xlogy(kept, some) + tf.math.xlog1py(kept, some - 1) + tf.math.xlogy(flat, 3.0)
    roots = tf.where_v2(kept > 0, tf.sqrt(some) + tf.rsqrt(some) + tf.reciprocal(some) / 4, 0.0)
    kinks = tf.nn.relu(flat) + tf.nn.relu6(flat) + tf.nn.relu6(flat + 6) / 2 + tf.nn.elu(flat) + tf.nn.selu(flat)
    ties = tf.maximum(flat, 0.0) + tf.minimum(0.0, flat) / 2 + tf.fake_quant_with_min_max_args(rows, -0.5, 0.5)
    loss = tf.reduce_mean((guarded + logs + roots + kinks + ties) * targets[:, None], name="loss")
    return tf.train.GradientDescentOptimizer(0.05).minimize(loss)


def partly_frozen(ids, targets):
    """Only some variables are trainable."""
    words = tf.Variable(np.sin(np.arange(ROWS * 3, dtype=np.float32)).reshape(-1, 3), trainable=False, name="words")
    rows = tf.gather(words, ids[:, 0]) * tf.gather(variable("table", ROWS, 3), ids[:, 1])
    return tf.train.GradientDescentOptimizer(0.05).minimize(tf.reduce_mean(rows * targets[:, None], name="loss"))


def assignments(ids, targets):
    """Scatters, a write in a loop, a read after a write, and a variable that starts from another."""
    ops, rows = [], tf.stack([targets, 1 + targets / 9], 1)
    for how in ("update", "add", "sub", "mul", "div", "min", "max"):
        ops.append(getattr(tf, f"scatter_{how}")(variable(f"by_{how}", ROWS, 2), ids[:, 0], tf.exp(rows / 9)))
    ops.append(tf.scatter_nd_add(variable("by_nd", ROWS, ROWS), ids, targets))
    ops.append(variable("sliced", 3, 9)[1, 2:].assign(targets))
    total = variable("total")
    copy = tf.get_variable(
        "copy",
        initializer=tf.cond(tf.is_variable_initialized(total), total.read_value, lambda: total.initial_value) * 2,
    )

    def step(k):
        with tf.control_dependencies([total.assign_add(targets[k])]):
            return k + 1

    with tf.control_dependencies([tf.while_loop(lambda k: k < ids[0, 0] % 4, step, [0], parallel_iterations=1)]):
        return tf.group(copy.assign_add(total.read_value()), *ops)


def trained(model, batches):
    with tf.Graph().as_default():
        ids, targets = tf.placeholder(tf.int32, [None, 2], "ids"), tf.placeholder(tf.float32, [None], "targets")
        with tf.control_dependencies([model(ids, targets)]):
            train = tf.no_op("train")
        tf.summary.scalar("mean", tf.reduce_mean(targets))
        meta = tf.train.Saver().export_meta_graph(strip_default_attrs=True)
        meta.meta_info_def.ClearField("stripped_op_list")
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for batch in zip(*batches.values(), strict=True):
                session.run(train, dict(zip((ids, targets), batch, strict=True)))
            values = session.run({v.op.name: v for v in tf.global_variables()})
    return {"meta": np.frombuffer(meta.SerializeToString(), np.uint8), **values}


if __name__ == "__main__":
    tf.disable_eager_execution()
    rng = np.random.default_rng(0)
    batches = {"ids": rng.integers(0, ROWS, (STEPS, BATCH, 2)), "targets": rng.normal(size=(STEPS, BATCH))}
    models = {name: lambda *batch, o=o: recommender(*batch, o) for name, o in OPTIMISERS.items()}
    stored = dict(batches)
    for version in (1, 2):  # references with Switch and Merge; then resources with If and While
        (tf.disable_resource_variables if version == 1 else tf.enable_resource_variables)()
        (tf.disable_control_flow_v2 if version == 1 else tf.enable_control_flow_v2)()
        others = [guarded, phased, decayed, switched, assignments]
        others += [penalised, zeros, partly_frozen] if version == 2 else []
        for name, model in (models | {other.__name__: other for other in others}).items():
            stored |= {f"{name}_v{version}/{key}": value for key, value in trained(model, batches).items()}
    np.savez_compressed(Path(__file__).with_name("training.npz"), **stored)
