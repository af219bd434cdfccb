"""Seeded random models in plain NumPy, and the checks that any such model must pass.

A program is a list of steps, each `(h, params, batch) -> h`, which keep the shape (examples, width) and the dtype
of `h` and work for any batch size. So they can be nested in a branch or a loop, or pinned:

    program = draw_program(seed)
    check(replace(program, steps=[my_loop(program.steps[:2]), *program.steps[2:]]))

Inside, a step takes `h` through a few moves, which may give any shape, and folds the result back.
"""

import math
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy import special

import sparcel as sp
from sparcel.graph import evaluate, tree
from sparcel.graph.arguments import take_apart, variable
from sparcel.graph.recorder import Recorder
from sparcel.graph.simplify import simplify
from sparcel.graph.tracing import output_values, tracing
from sparcel.partition.aggregate import aggregate
from sparcel.partition.duplicate import duplicate
from sparcel.partition.regions import close_regions, open_regions
from sparcel.partition.strategy import Candidate

EDGE = 0.137  # a threshold that no structural zero sits on, so rounding never decides a comparison
LARGEST = 400  # a move that grows its value past this many entries ends its step


def pattern(*shape):
    """Fixed weights, all different."""
    return np.cos(1 + 2.3 * np.arange(math.prod(shape))).reshape(shape)


@dataclass
class Context:
    """What a move may use. It makes its choices anew at each call, from the shapes that it is given."""

    pick: random.Random
    h: object
    p: dict
    batch: dict

    def axis(self, x):
        return self.pick.randrange(-x.ndim, x.ndim)

    def axes(self, x):
        return self.pick.choice([None, self.axis(x), 0, tuple(self.pick.sample(range(x.ndim), min(2, x.ndim)))])

    def one_of(self, *choices):
        return self.pick.choice(choices)

    def table(self):
        return self.p[self.one_of("table", "table", "other")]

    def ids(self, size):
        """Traced ids of rank 1 or 2 that are within `size`, half of them from the end."""
        return self.batch[self.one_of("id", "ids")] % (2 * size) - size

    def partner(self, x):
        """Something that broadcasts against `x`."""
        shape = [n if self.pick.random() < 0.6 else 1 for n in x.shape]
        if x.shape[0] == len(self.h) and self.pick.random() < 0.5:
            return np.expand_dims(self.one_of(self.h, self.batch["x"])[:, 0], tuple(range(1, x.ndim)))
        return self.one_of(
            lambda: pattern(*shape),
            lambda: pattern(*shape[1:]) * self.p["scale"],
            lambda: np.cos(x),
            lambda: np.sin(x).mean(self.axis(x), keepdims=True),
            lambda: 0.7,
        )()


MOVES = {}


def move(function):
    MOVES[function.__name__] = function
    return function


# Element by element

ANYWHERE = [np.tanh, np.sin, np.cos, np.arctan, np.arcsinh, np.negative, np.square, special.expit, special.erf]
ANYWHERE += [special.erfc, special.log_expit, sp.nn.gelu, sp.nn.silu, sp.nn.softplus, sp.nn.elu]
BOUNDED = [np.exp, np.exp2, np.expm1, np.tan, np.sinh, np.cosh, np.arcsin, np.arccos, np.arctanh]
POSITIVE = [np.log, np.log2, np.log10, np.log1p, np.sqrt, np.cbrt, np.reciprocal, np.arccosh, lambda x: x**-1.5]
POSITIVE += [special.gammaln]
KINKED = [np.abs, sp.nn.relu, sp.nn.leaky_relu, np.sign, np.floor, np.rint, lambda x: x % 0.61, lambda x: x.clip(0, 1)]
KINKED += [np.ceil, np.trunc, np.signbit, np.nan_to_num, lambda x: np.fmod(x, 0.61), lambda x: np.copysign(x + 5, x)]


@move
def unary(x, c):
    functions, domain = c.one_of(
        (ANYWHERE, lambda: x),
        (BOUNDED, lambda: 0.8 * np.sin(x)),
        (POSITIVE, lambda: 2.1 + np.sin(x)),
        (KINKED, lambda: x - EDGE),
    )
    return c.pick.choice(functions)(domain()).astype(float)


@move
def binary(x, c):
    y = c.partner(x)
    function = c.one_of(np.add, np.subtract, np.multiply, np.multiply, np.maximum, np.minimum, np.logaddexp, None)
    if function:
        return function(x, y + EDGE) if c.pick.random() < 0.5 else function(y + EDGE, x)
    return c.one_of(np.divide, np.hypot, np.arctan2, np.power)(2 + np.sin(x), 2 + np.sin(y))


@move
def select(x, c):
    chosen = c.one_of(np.logical_and, np.logical_or, np.logical_xor)(x > EDGE, c.partner(x) <= 2 * EDGE)
    return c.one_of(lambda: np.where(chosen, x, c.partner(x)), lambda: x * chosen, lambda: x + chosen.sum(0))()


@move
def integers(x, c):
    m, n = (np.floor(np.sin(y) * 4 + EDGE).astype(int) + 5 for y in (x, c.partner(x)))
    function = c.one_of(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift, np.gcd, np.lcm)
    return x * (~function(m, n) % 3) + np.logical_not(np.isinf(x) | (m >= n))


# Reductions, along the batch as often as not


@move
def reduction(x, c):
    function = c.one_of(np.sum, np.mean, np.max, np.min, np.var, sp.nn.logsumexp, np.ptp, None)
    options = {"axis": c.axes(x), "keepdims": c.pick.random() < 0.5}
    return function(x, **options) if function else np.prod(1 + np.sin(x) / max(8, x.size / 200), **options)


@move
def normalise(x, c):
    axis = c.one_of(0, c.axis(x))
    return c.one_of(
        lambda: sp.nn.standardize(x, axis, epsilon=0.1),
        lambda: sp.nn.softmax(x, axis),
        lambda: sp.nn.log_softmax(x, axis),
        lambda: x / np.linalg.norm(x + 3 * EDGE, axis=axis, keepdims=True).clip(0.5),
        lambda: x - x.max(axis, keepdims=True),
    )()


@move
def running(x, c):
    axis = c.axis(x)
    return c.one_of(
        lambda: np.cumsum(x, axis) / x.shape[axis],
        lambda: np.cumprod(np.cos(x), axis),
        lambda: np.maximum.accumulate(x, axis),
        lambda: np.diff(x, axis=axis),
    )()


@move
def order(x, c):
    axis = c.axis(x)
    return c.one_of(
        lambda: np.sort(x, axis),
        lambda: np.median(x, axis),
        lambda: np.interp(x, [-EDGE, EDGE, 5 * EDGE], c.p["scale"] * pattern(3)),
        lambda: sp.nn.top_k(x, c.pick.randint(1, x.shape[-1]))[0],
        lambda: np.take_along_axis(x, c.one_of(np.argmax, np.argmin)(x, axis, keepdims=True), axis),
    )()


# Shapes


@move
def reshape(x, c):
    factor = c.pick.choice([n for n in range(1, 9) if x.size % n == 0])
    return c.one_of(
        lambda: x.reshape(factor, -1),
        lambda: x.reshape(-1, factor),
        lambda: x.reshape(-1, x.shape[-1]),
        lambda: x.reshape(len(x), -1),
        lambda: np.expand_dims(x, c.axis(x)),
        x.ravel,
        x.squeeze,
    )()


@move
def transpose(x, c):
    return x.transpose(c.pick.sample(range(x.ndim), x.ndim)) if c.pick.random() < 0.5 else x.T


@move
def join(x, c):
    axis, y = c.axis(x), np.broadcast_to(c.partner(x), x.shape)
    return c.one_of(
        lambda: np.concatenate([x, y], axis),
        lambda: np.stack([y, x], c.one_of(axis, -1)),
        lambda: np.array_split(x, 2, axis)[0],
        lambda: np.tile(x, c.one_of(2, (2, 1))),
        lambda: np.repeat(x, c.one_of(2, np.arange(x.shape[axis]) % 3), axis),
        lambda: np.roll(x, c.pick.randint(-3, 3), c.one_of(axis, None)),
        lambda: np.pad(x, [c.one_of((0, 0), (1, 2)) for _ in x.shape], c.one_of("constant", "edge", "wrap")),
        lambda: np.flip(x, axis),
    )()


@move
def matrix(x, c):
    x = x.reshape(len(x), -1)
    return c.one_of(np.tril, np.triu, np.diagonal, np.trace, lambda x: np.diag(x[:2000, 0]))(x)  # it is square


# Indexing and writing


def _basic_key(x, c):
    def entry(size):
        return c.one_of(*[slice(None)] * 3, slice(1, None), slice(None, None, -2), slice(-2), c.pick.randrange(size))

    return tuple(map(entry, x.shape))


@move
def index(x, c):
    axis = c.axis(x)
    return c.one_of(
        lambda: x[_basic_key(x, c)],
        lambda: x[..., None, ::-1],
        lambda: np.take(x, c.ids(x.shape[axis]), axis),
        lambda: np.take(x, [0, -1, 0], axis),
        lambda: x[np.arange(len(x)) % 2 == 0],
        lambda: x.reshape(len(x), -1)[c.batch["id"] % len(x), c.batch["id"] % (x.size // len(x))],
    )()


@move
def write(x, c):
    y, key = x.copy(), _basic_key(x, c)
    kind = c.pick.randrange(8)
    if kind == 0:
        y[key] = np.sin(x[key])
    elif kind == 1:
        y[key] += np.cos(x[key])
    elif kind == 2:
        y[x > EDGE] = 0.3
    elif kind == 3:
        y *= c.partner(x)
    elif kind == 4:
        y[x > EDGE] *= 2
    elif kind == 5:
        y = y.reshape(len(x), -1)
        y[np.arange(len(x)), np.arange(len(x)) % y.shape[1]] -= 1
    else:
        ids = c.batch["id"] % len(x)
        rows = np.expand_dims(c.h[:, 0], tuple(range(1, x.ndim)))
        c.one_of(np.add.at, np.maximum.at, np.minimum.at, operator.setitem, operator.setitem)(y, ids, rows)
    return y


# Products

FACTORISATIONS = [np.linalg.inv, np.linalg.cholesky, np.linalg.det, np.linalg.eigvalsh, np.linalg.svdvals]
FACTORISATIONS += [lambda a: np.square(np.linalg.qr(a).R)]


@move
def product(x, c):
    rows, weights = x.reshape(len(x), -1), pattern(x.shape[-1], len(c.p["w"]))
    few = x if rows.shape[1] <= 2000 else rows[:, :2000]  # its product with itself is square
    return c.one_of(
        lambda: x @ weights @ c.p["w"],
        lambda: np.einsum("...i,ij,j->...j", x, weights, c.p["bias"]),
        lambda: np.tensordot(few, np.sin(few), (0, 0)) / len(x),
        lambda: np.einsum("ij,ij->i", rows, np.cos(rows)),
        lambda: np.outer(rows[:, 0], c.p["bias"]),
        lambda: rows[:, :, None] @ rows[:, None, :2],
        lambda: c.pick.choice(FACTORISATIONS)(
            np.eye(rows[:, :2].shape[1]) + np.sin(rows[:, :2, None]) * np.sin(rows[:, None, :2])
        ),
    )()


# What a model does with its batch and its tables. These start a step, so `x` is (examples, width).

OPENINGS = {}


def opening(function):
    OPENINGS[function.__name__] = function
    return function


@opening
def dense(x, c):
    return x @ c.p["w"] + c.p["bias"]


@opening
def lookup(x, c):
    table = c.table()
    ids = c.ids(len(table))
    rows = c.one_of(
        lambda: table[ids],
        lambda: table[ids, ::-1],
        lambda: np.take(table, ids, 0),
        lambda: sp.nn.lookup(table, ids, padding=0),
        lambda: c.p["column"][c.ids(len(c.p["column"]))].reshape(len(x), -1)[:, :1],
        lambda: table[c.batch["x"].argmax(1) % len(table)],
        lambda: table[[0, -1]].sum(0),
        lambda: table[ids, c.batch["id"].reshape(-1, *[1] * (ids.ndim - 1)) % x.shape[1]].reshape(len(x), -1)[:, :1],
        lambda: table[len(table) // 3 :][ids % (len(table) - len(table) // 3)],
    )()
    return rows * (x[:, None] if rows.ndim == 3 else x)


@opening
def bag(x, c):
    table, ragged = c.p["table"], c.batch["bag"]
    if c.pick.random() < 0.2:
        return x * np.sin(table[ragged.values]).sum(0)
    return x + sp.nn.bag(table, ragged, c.one_of("sum", "mean"), c.one_of(None, c.batch["weights"]))


@opening
def tied(x, c):
    table = c.table()
    table = table[c.one_of(0, 0, c.pick.randrange(len(table))) :]
    logits = x @ table.T
    return c.one_of(
        lambda: logits,
        lambda: sp.nn.softmax(logits) @ table,
        lambda: sp.nn.softmax_cross_entropy_with_integer_labels(logits, c.batch["id"] % len(table)),
        lambda: logits[np.arange(len(x)), c.batch["id"] % len(table)],
        lambda: table[sp.nn.top_k(logits, min(2, len(table)))[1]],
    )()


@opening
def siamese(x, c):
    other = c.one_of(lambda: c.batch["x"], lambda: pattern(*x.shape), lambda: c.p["other"][c.batch["id"] % 1])()
    both = c.one_of(lambda: np.concatenate([x, other]), lambda: np.stack([other, x, x]).reshape(-1, x.shape[1]))()
    both = np.sin(both @ c.p["w"])
    return c.one_of(both, both, both[len(x) :], both[: len(x)] * both[-len(x) :], both.reshape(-1, *x.shape))


@opening
def whole_table(x, c):
    return c.one_of(c.table(), c.p["w"], c.p["column"])


@opening
def masked(x, c):
    keep = c.batch["keep"]
    return c.one_of(
        lambda: x * keep[:, None] / np.maximum(keep.sum(), 1),
        lambda: np.sin(x[keep]).sum(0),
        lambda: (x[keep] * np.cos(x)[keep]).sum(0) + np.sin(c.batch["x"][keep, 0] * c.p["scale"]).sum(),
        lambda: np.sin(x[keep].cumsum(0)).sum() + np.sin(np.concatenate([x[keep], x]).mean(0)),
        lambda: np.sin(x[keep] @ x[~keep].T).sum() + np.sin(x[keep][:, None] - x).sum(0),
        lambda: np.sin(np.repeat(x, c.batch["bag"].lengths, 0) * c.p["table"][c.batch["bag"].values]).sum(0),
        lambda: (x[keep] @ c.p["w"]).sum() + x[x > EDGE].sum(),
        lambda: np.max(x, 0, where=keep[:, None], initial=-3.0),
        lambda: np.average(x, 0, keep + 0.5),
        lambda: c.table()[(c.batch["id"] % 2 - 1)[keep]].sum(0),
    )()


@opening
def in_batch(x, c):
    table = c.table()
    scores = x @ table[c.batch["id"] % len(table)].T
    return c.one_of(
        lambda: scores,
        lambda: np.diag(sp.nn.log_softmax(scores, c.one_of(0, 1))),
        lambda: sp.nn.softmax_cross_entropy_with_integer_labels(scores, np.arange(len(x))),
        lambda: sp.nn.softmax(scores) @ x,
        lambda: x[np.argsort(c.batch["x"][:, 0])],
        lambda: np.bincount(c.batch["id"] % 3, x[:, 0], 3),
        lambda: table[np.unique(c.batch["id"] % len(table))].sum(0),
        lambda: x * np.searchsorted(np.sort(c.batch["id"]), c.batch["ids"][:, :1]) / len(x),
    )()


def noise(x, c):
    """Plain NumPy cannot say what these draws should be, so only plans are compared on them."""
    return c.one_of(
        lambda: sp.nn.dropout(x, 0.3),
        lambda: x + sp.random.normal(x.shape, dtype=x.dtype),
        lambda: x * c.p["table"][sp.random.integers(0, len(c.p["table"]), len(x))],
        lambda: x * sp.random.uniform(x.shape[1:]),
    )()


@dataclass(frozen=True)
class Step:
    seed: int
    moves: tuple

    def __call__(self, h, params, batch):
        x, context = h, Context(random.Random(self.seed), h, params, batch)
        for function in self.moves:
            x = np.atleast_1d(function(x, context))
            if not 0 < x.size <= max(LARGEST, 4 * h.size) or x.ndim > 4:
                break
        x = np.arcsinh(x)
        if x.size and len(x) == len(h):
            width = x.size // len(h)
            return np.sin(h + x.reshape(len(h), -1) @ (pattern(width, h.shape[1]) / width))
        return np.sin(h + (x * pattern(*x.shape)).sum() / max(1, x.size) * pattern(h.shape[1]))

    def __repr__(self):
        return f"Step({self.seed}: {', '.join(function.__name__ for function in self.moves)})"


def draw_step(pick, noisy=False):
    first = noise if noisy else pick.choice([*OPENINGS.values(), lookup])
    return Step(pick.randrange(2**30), (first, *pick.choices(list(MOVES.values()), k=pick.choice([0, 1, 2, 2, 3]))))


@dataclass(frozen=True)
class Program:
    seed: int
    params: dict
    batches: list
    steps: list[Callable]
    noisy: bool = False

    def loss(self, params, batch):
        """The loss, and the last `h`."""
        h = reduce(lambda h, step: step(h, params, batch), self.steps, batch["x"] * params["scale"])
        return (np.mean if self.seed % 2 else np.sum)(h * batch["x"][:, ::-1]), h


def draw_batch(rng, examples, width, rows):
    lengths = rng.integers(0, rng.integers(1, 5), examples)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return {
        "x": rng.normal(size=(examples, width)),
        "id": rng.integers(0, 50, examples),
        "ids": rng.integers(0, 50, (examples, 2)).astype(np.int32),
        "keep": rng.random(examples) < rng.random(),
        "bag": sp.Ragged(rng.integers(-rows, rows, offsets[-1]), offsets),
        "weights": sp.Ragged(rng.normal(size=offsets[-1]), offsets),
    }


def draw_program(seed, steps=None, large=False):
    """Sizes are small and often equal, so that an axis that only looks like the batch's is met too.

    A `large` program has arrays of the size at which devices compile loops for them.
    """
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    width, rows, examples = pick.randint(1, 4), pick.randint(1, 9), pick.randint(1, 9)
    if large:
        width, rows, examples = 128 + width, 30 * rows, 400 + examples
    shapes = {"table": (rows, width), "other": (pick.randint(1, 9), width), "column": (pick.randint(1, 9),)}
    shapes |= {"w": (width, width), "bias": (width,), "scale": ()}
    params = {name: np.asarray(rng.normal(size=shape)) for name, shape in shapes.items()}
    sizes = pick.choice([[examples]] * 6 + [[examples] * 2, [examples, pick.randint(1, 9)]])
    noisy = pick.random() < 0.05
    drawn = [draw_step(pick, noisy and k == 0) for k in range(steps or pick.choice([1, 1, 2, 2, 3]))]
    return Program(seed, params, [draw_batch(rng, size, width, rows) for size in sizes], drawn, noisy)


def trimmed(program):
    """Without the parameters that it never reads, which cost as much to plan as those that it does."""
    read = set()

    class Noting(dict):
        def __getitem__(self, name):
            read.add(name)
            return super().__getitem__(name)

    for batch in program.batches:
        program.loss(Noting(program.params), batch)
    return replace(program, params={name: value for name, value in program.params.items() if name in read})


def draw_plan(program):
    """A device count and a strategy. There may be more pieces than examples, and more shards than rows."""
    pick = random.Random(f"plan {program.seed}")
    devices = pick.choice([1, 2, 2, 2, 3, 3, 4])
    layouts = {
        f"params/{name}": pick.choice(["single", "mirrored", *["rows"] * min(2, value.ndim)])
        for name, value in program.params.items()
        if program.seed % 20  # the rest are left to the planner
    }
    replicas = pick.choice([devices, pick.randint(1, devices)])
    return devices, sp.Strategy(replicas, pick.choice([1, 1, 1, 2, 3]), layouts)


def training_step(program):
    """`step(state, batch)` and its first state. Rates are small and `eps` large, so rounding is not amplified."""
    pick = random.Random(f"optimizer {program.seed}")
    optimizer = pick.choice(
        [
            *[sp.optim.SGD(0.1)] * 4,
            sp.optim.SGD(0.1, momentum=0.9),
            sp.optim.Adagrad(0.1),
            sp.optim.RowwiseAdagrad(0.1, initial=0.1),
            sp.optim.ByPath({"scale": sp.optim.SGD(0.1), "*": sp.optim.Adam(0.1, eps=0.1, weight_decay=0.1)}),
        ]
    )
    clip = pick.random() < 0.2

    def step(state, batch):
        outputs, grads = sp.value_and_grad(program.loss, has_aux=True)(state["params"], batch)
        return apply(state, grads), outputs

    def apply(state, grads):
        grads = sp.optim.clip_by_global_norm(grads, 0.5) if clip else grads
        return dict(zip(state, optimizer.update(state["params"], grads, state["slots"]), strict=True))

    return step, apply, {"params": program.params, "slots": optimizer.init(program.params)}


def assert_close(found, wanted, tolerance=1e-8):
    found, wanted = tree.flatten(found), tree.flatten(wanted)
    assert found.keys() == wanted.keys()
    for path in wanted:
        a, b = np.asarray(found[path]), np.asarray(wanted[path])
        close = a.shape == b.shape and a.dtype == b.dtype and (abs(a - b) <= tolerance * (1 + abs(b))).all()
        assert close, f"{path or 'the value'} is\n{a!r}\nand should be\n{b!r}"


def assert_gradient(function, params, grads, seed=0):
    """Along one random direction. Shorter steps are tried, as a large sort has kinks that lie close together."""
    rng, leaves = np.random.default_rng(seed), tree.flatten(params)
    direction = {path: rng.normal(size=np.shape(leaf)) for path, leaf in leaves.items()}
    slope = sum((np.asarray(grad) * direction[path]).sum() for path, grad in tree.flatten(grads).items())

    def along(distance):
        return function(tree.map_paths(lambda path, leaf: leaf + distance * direction[path], params))

    for size in (1e-6, 1e-8, 1e-9, 1e-10):
        estimate = (along(size) - along(-size)) / (2 * size)
        if abs(estimate - slope) <= 1e-5 * (1 + abs(slope)):
            return
    raise AssertionError(f"the gradient gives the slope {slope}, and finite differences {estimate}")


def on_plain_arrays(program):
    """Each step's outputs and the last state, with values checked by NumPy and gradients by finite differences."""
    (_, apply, state), outputs = training_step(program), []
    for batch in program.batches:
        found, grads = sp.value_and_grad(program.loss, has_aux=True)(state["params"], batch)
        outputs.append(program.loss(state["params"], batch))
        assert_close(found, outputs[-1])
        assert_gradient(lambda p, batch=batch: program.loss(p, batch)[0], state["params"], grads, program.seed)
        state = apply(state, grads)
    return outputs, state


def on_devices(program, devices, strategy=None):
    step, _, state = training_step(program)
    with sp.Cluster.inline(devices) as cluster, sp.Job(step, state, devices=cluster, strategy=strategy) as job:
        return [job.step(batch) for batch in program.batches], tree.map_leaves(np.asarray, job.state)


def check(program):
    """Values equal NumPy's, gradients equal finite differences, and training on a random plan equals one device."""
    wanted = on_devices(program, 1) if program.noisy else on_plain_arrays(program)
    assert_close(on_devices(program, *draw_plan(program)), wanted)


def check_passes(program):
    """The same for one gradient, with the duplicated graph run by the interpreter, which is several times as quick.

    Gives the one-device graph, its feeds and its results.
    """
    (devices, strategy), given = draw_plan(program), program.batches[0]
    batch, values = take_apart(given, "batch").sharing(), tree.flatten(program.params, "params")
    with tracing(Recorder()) as recorder:
        params = tree.map_paths(variable, program.params, "params")
        results = sp.value_and_grad(program.loss, has_aux=True)(params, batch.stand_ins())
        recorder.graph.outputs = output_values(results)
    graph, feeds = recorder.graph, batch.feeds | values
    wanted = evaluate(graph, feeds)
    if not program.noisy:
        assert_close(wanted[:2], program.loss(program.params, given))
        grads = dict(zip(program.params, wanted[2:], strict=True))
        assert_gradient(lambda p: program.loss(p, given)[0], program.params, grads, program.seed)
    layouts = dict.fromkeys(values, "mirrored") | strategy.layouts
    candidate = Candidate(devices, strategy.replicas, strategy.replicas * strategy.microbatches, layouts)
    duplicated = aggregate(duplicate(simplify(open_regions(graph)), candidate))
    assert_close(evaluate(close_regions(duplicated.graph), feeds), wanted)
    return graph, feeds, wanted
