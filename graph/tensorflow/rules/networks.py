"""Layers, normalisations and losses."""

from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.dispatch.table import in_float32
from sparcel.graph.tensorflow.rules.arithmetic import sigmoid
from sparcel.graph.tensorflow.rules.shapes import channels_last, in_format, pad
from sparcel.graph.tensorflow.rules.sizes import one
from sparcel.graph.tensorflow.rules.table import positions, pulled_back, rule, rules
from sparcel.graph.tracer import bind
from sparcel.graph.types import Array


def _shifted(x: Array) -> Array:
    return x - bind("StopGradient", x.max(-1, keepdims=True, initial=-np.inf))


@rule("LogSoftmax")
@in_float32
def _log_softmax(x: Array) -> Array:
    shifted = _shifted(x)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@rule("Softmax")
@in_float32
def _softmax(x: Array) -> Array:
    weights = np.exp(_shifted(x))
    return weights / weights.sum(-1, keepdims=True)


@rule("SoftmaxCrossEntropyWithLogits", "loss backprop")
def _cross_entropy(logits: Array, labels: Array) -> list[Array]:
    return [-(labels * _log_softmax(logits)).sum(-1), _softmax(logits) - labels]


@rule("SparseSoftmaxCrossEntropyWithLogits", "loss backprop")
def _sparse_cross_entropy(logits: Array, labels: Array) -> list[Array]:
    ids = positions(labels, logits.shape[1])
    chosen = (ids[:, None] == np.arange(logits.shape[1])).astype(logits.dtype)
    return [-bind("Gather", _log_softmax(logits), ids, batch=1), _softmax(logits) - chosen]


def _but_last(x: Array) -> tuple[int, ...]:
    return tuple(range(x.ndim - 1))


rules(
    {
        "BiasAdd BiasAddV1": lambda x, bias, *, data_format="NHWC": in_format(
            channels_last(x, data_format) + bias, data_format
        ),
        "BiasAddGrad": lambda g, *, data_format="NHWC": bind("Sum", channels_last(g, data_format), axes=_but_last(g)),
    }
)


@rule(
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
)
def _batch_norm(
    x: Array, scale: Array, offset: Array, mean: Array, variance: Array, *,
    epsilon: float = 1e-4, exponential_avg_factor: float = 1, data_format: str = "NHWC", is_training: bool = True,
) -> list[Array]:  # fmt: skip
    wide, running = channels_last(x, data_format).astype(scale.dtype), [mean, variance]
    if is_training:
        mean, variance, count = wide.mean(_but_last(x)), wide.var(_but_last(x)), wide.size // wide.shape[-1]
        seen, share = [mean, variance * (count / max(count - 1, 1))], exponential_avg_factor
        running = (
            seen if share == 1 else [(1 - share) * old + share * new for old, new in zip(running, seen, strict=True)]
        )
    y = (wide - mean) * (scale / np.sqrt(variance + epsilon)) + offset
    return [in_format(y.astype(x.dtype), data_format), *running, mean, variance, np.zeros((), scale.dtype)]


@rule(
    "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3",
    "x_backprop scale_backprop offset_backprop reserve_space_4 reserve_space_5",
)
def _batch_norm_gradient(
    g: Array, x: Array, scale: Array, mean: Array, variance: Array, *_: Array,
    epsilon: float = 1e-4, data_format: str = "NHWC", is_training: bool = True,
) -> list[Array]:  # fmt: skip
    axes, inverse = _but_last(x), 1 / np.sqrt(variance + epsilon)
    g, unit = channels_last(g, data_format).astype(scale.dtype), (channels_last(x, data_format) - mean) * inverse
    inner = g - g.mean(axes) - unit * (g * unit).mean(axes) if is_training else g
    by_x = in_format((inner * (scale * inverse)).astype(x.dtype), data_format)
    return [by_x, (g * unit).sum(axes), g.sum(axes), *[np.zeros(0, scale.dtype)] * 2]


@rule("BatchNormWithGlobalNormalization")
def _global_norm(
    x: Array, mean: Array, variance: Array, offset: Array, scale: Array, *,
    variance_epsilon: float, scale_after_normalization: bool,
) -> Array:  # fmt: skip
    return (x - mean) / np.sqrt(variance + variance_epsilon) * (scale if scale_after_normalization else 1) + offset


@rule("LRN")
def _local_response(x: Array, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5) -> Array:
    depth, radius = x.shape[-1], min(depth_radius, x.shape[-1])
    squares = pad(x * x, np.array([(0, 0)] * 3 + [(radius, radius)]))
    return x / (bias + alpha * sum(squares[..., k : k + depth] for k in range(2 * radius + 1))) ** beta


@rule("LRNGrad", attrs="depth_radius bias alpha beta")
def _local_response_gradient(g: Array, x: Array, y: Array, **attrs: Any) -> Array:
    return pulled_back(partial(_local_response, **attrs), x, g)


def _lstm_cell(
    x: Array, cell: Array, hidden: Array, weights: Array, *peepholes_and_bias: Array,
    forget_bias: float = 1, cell_clip: float = 3, use_peephole: bool = False, gates: str = "icfo",
) -> list[Array]:  # fmt: skip
    *peepholes, bias = peepholes_and_bias
    z = dict(zip(gates, np.split(np.concatenate([x, hidden], 1) @ weights + bias, 4, 1), strict=True))
    into_input, into_forget, into_output = peepholes if use_peephole else (0, 0, 0)
    opened, kept, new = (
        sigmoid(z["i"] + cell * into_input),
        sigmoid(z["f"] + forget_bias + cell * into_forget),
        np.tanh(z["c"]),
    )
    cell = new * opened + cell * kept
    cell = np.clip(cell, -cell_clip, cell_clip) if cell_clip > 0 else cell
    shown = sigmoid(z["o"] + cell * into_output)
    return [opened, cell, kept, shown, new, np.tanh(cell), np.tanh(cell) * shown]


def _lstm(
    steps: Array, xs: Array, cell: Array, hidden: Array, *weights: Array,
    forget_bias: float = 1, cell_clip: float = 3, use_peephole: bool = False, gates: str = "icfo",
) -> list[Any]:  # fmt: skip
    options: dict[str, Any] = {"forget_bias": forget_bias, "cell_clip": cell_clip, "use_peephole": use_peephole}
    rounds, blank = [], [np.zeros_like(cell)] * 7
    for x in xs[: one(steps)]:
        rounds.append(_lstm_cell(x, cell, hidden, *weights, gates=gates, **options))
        cell, hidden = rounds[-1][1], rounds[-1][6]
    return [np.stack(parts) for parts in zip(*rounds, *[blank] * (len(xs) - len(rounds)), strict=True)]


rule("LSTMBlockCell", "i cs f o ci co h")(_lstm_cell)
rule("BlockLSTM", "i cs f o ci co h")(_lstm)
rule("BlockLSTMV2", "i cs f o ci co h")(
    lambda *xs, cell_clip=0, use_peephole=False: _lstm(
        *xs, forget_bias=0, cell_clip=cell_clip, use_peephole=use_peephole, gates="ifco"
    )
)


@rule("GRUBlockCell", "r u c h")
def _gru_cell(
    x: Array, hidden: Array, to_gates: Array, to_new: Array, gate_bias: Array, new_bias: Array
) -> list[Array]:
    reset, kept = np.split(sigmoid(np.concatenate([x, hidden], 1) @ to_gates + gate_bias), 2, 1)
    new = np.tanh(np.concatenate([x, hidden * reset], 1) @ to_new + new_bias)
    return [reset, kept, new, kept * hidden + (1 - kept) * new]
