"""Writes ops.npz: one GraphDef of many small cases, their inputs, and what TensorFlow computes. It needs TensorFlow.

A case's inputs are placeholders with defaults, so that it can run both on fed values and on constants.
"""

from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

v1, raw, nn, math, linalg, image = tf.compat.v1, tf.raw_ops, tf.nn, tf.math, tf.linalg, tf.image
rng = np.random.default_rng(0)
expected, arrays = {}, {}


def f(*shape):
    return rng.normal(size=shape).astype(np.float32)


def positive(*shape):
    return np.asarray(rng.uniform(0.1, 0.9, shape), np.float32)


def i(*values):
    return np.array(values, np.int32)


def case(name, fn, *inputs):
    with tf.name_scope(name) as scope:
        given = [v1.placeholder_with_default(x, np.shape(x), f"in_{k}") for k, x in enumerate(inputs)]
        arrays.update({f"{scope}in_{k}": x for k, x in enumerate(inputs)})
        for k, y in enumerate(tf.nest.flatten(fn(*given))):
            expected[f"{scope}out_{k}"] = tf.identity(y, f"out_{k}")


def with_gradients(name, fn, *inputs):
    def both(*xs):
        y = tf.nest.flatten(fn(*xs))[0]
        weights = tf.sin(tf.cumsum(tf.ones_like(y), -1) + tf.cumsum(tf.ones_like(y))) if y.shape.rank else 2.0
        return y, [tf.convert_to_tensor(g) for g in tf.gradients(y * weights, xs) if g is not None]

    case(name, both, *inputs)


def each(names, *inputs, make=case, **attrs):
    for name in names.split():
        make(name, partial(getattr(raw, name).__wrapped__, **attrs), *inputs)  # which takes inputs by position


def arithmetic():
    signed, divisors, halves = i(7, -7, 7, -7, 0, 6), i(2, 2, -2, -2, 3, 3), np.float32([-2.5, -0.5, 0, 0.5, 1.5, 7])
    each("Sqrt Rsqrt Log Log1p Reciprocal Inv Asin Acos Atanh", positive(5), make=with_gradients)
    each("Abs Neg Square Exp Expm1 Sin Cos Tan Sinh Cosh Tanh Atan Asinh Erf Sigmoid", f(5), make=with_gradients)
    each("Relu Relu6 LeakyRelu Elu Selu Softplus Softsign", 4 * f(9), make=with_gradients)
    each("Floor Ceil Rint Round Sign Erfc ZerosLike OnesLike Snapshot StopGradient L2Loss", halves)
    each("Acosh", 1 + positive(3))
    each("Lgamma Digamma Erfinv Ndtri BesselI0e BesselI1e", positive(3))
    each("Igamma Igammac Zeta", 1 + positive(3), positive(3))
    each("Betainc", positive(3), positive(3), positive(3))
    each("Polygamma", np.float32([1, 2]), positive(2))
    each("IsNan IsInf IsFinite", np.float32([np.nan, np.inf, 1]))
    each("Abs Neg Square Sign Round Invert Relu", signed)
    each("Add AddV2 Sub Mul RealDiv Maximum Minimum SquaredDifference Atan2", f(3, 1), f(4), make=with_gradients)
    each("Pow", positive(3), f(3), make=with_gradients)
    each("Div FloorDiv TruncateDiv FloorMod TruncateMod Mod BitwiseAnd BitwiseOr BitwiseXor", signed, divisors)
    each("Less LessEqual Greater GreaterEqual Equal NotEqual LeftShift RightShift", signed, divisors)
    each("Div FloorDiv FloorMod Mod DivNoNan MulNoNan ApproximateEqual", halves, np.float32([2, -3, 1, 0.5, 4, -2]))
    each("DivNoNan Xdivy Xlogy Xlog1py", np.float32([0, 2, 3]), np.float32([0, 3, 0]))
    each("LogicalAnd LogicalOr", signed > 0, divisors > 0)
    each("LogicalNot", signed > 0)
    each("Select", np.array([True, False]), f(2, 2), f(2, 2), make=with_gradients)
    each("SelectV2", np.array([True, False]), f(2, 2), f(1))
    each("ClipByValue", f(5), np.float32(-0.5), np.float32(0.5))
    each("Bucketize", f(6), boundaries=[-1, 0, 0.5])
    each("FakeQuantWithMinMaxArgs", 3 * f(9), min=-2.2, max=4.0, num_bits=5, narrow_range=True)
    each("FakeQuantWithMinMaxVars", f(9), np.float32(-1), np.float32(0.7))
    each("FakeQuantWithMinMaxVarsPerChannel", f(4, 3), -positive(3), positive(3))
    case("casts", lambda x: [tf.cast(x, t) for t in (tf.int8, tf.int64, tf.bool, tf.float16, tf.float64)], halves)
    case("bitcasts", lambda x: [tf.bitcast(x, t) for t in (tf.int32, tf.uint8, tf.int64)], f(3, 2))
    case("add_n", lambda a, b: [tf.add_n([a, b, a]), math.accumulate_n([a, b]), tf.identity_n([a, b])], f(3), f(3))
    for dtype in ("float16", "float64", "int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64", "bool"):
        case(
            f"const_{dtype}",
            lambda x: [x, tf.constant(np.ones((), x.dtype.name), shape=[2]), tf.fill([2], x[0])],
            i(3, 0).astype(dtype),
        )


def reductions():
    each("Sum Prod Max Min Mean EuclideanNorm", f(3, 2, 4), i(0, -1), make=with_gradients)
    each("Sum Prod Max Min Mean", -i(1, 2, 4, 9).reshape(2, 2), np.int32(1), keep_dims=True)
    each("Sum Prod Max Min Mean", f(0, 2), i(0))
    each("Sum Mean", f(3), i())
    each("Any All", f(3, 3) > 0, i(1))
    each("ArgMax ArgMin", np.round(f(4, 5)), np.int32(-1), output_type=tf.int32)
    for exclusive in (False, True):
        each("Cumsum Cumprod CumulativeLogsumexp", f(2, 5), np.int32(1), exclusive=exclusive, reverse=not exclusive)
    each("TopKV2", np.round(f(3, 6)), np.int32(3))
    each("NthElement", f(2, 5), np.int32(1), reverse=True)
    each("InTopKV2", np.round(f(5, 4)), i(0, 1, 2, 3, 9), np.int32(2))
    each("InvertPermutation", i(2, 0, 1))
    each("LowerBound UpperBound", i(1, 3, 3, 7)[None], i(3, 0, 9)[None])
    case("moments", lambda x: [nn.moments(x, [0]), tf.norm(x, 1, 1), tf.reduce_logsumexp(x), tf.sort(x)], f(4, 3))
    case("counts", lambda x: [nn.zero_fraction(x), math.count_nonzero(x), math.is_non_decreasing(x)], np.round(f(6)))


def shapes():
    x = f(4, 3, 2)
    case("shape", lambda x: [raw.Shape(input=x), raw.Size(input=x), raw.Rank(input=x), raw.ShapeN(input=[x, x[0]])], x)
    case("scalar_shape", lambda x: [raw.Shape(input=x), tf.reshape(x, [1, -1]), tf.squeeze(x[None])], np.float32(2))
    case(
        "empty",
        lambda x: [tf.reshape(x, [-1, 4]), tf.concat([x, x], 1), tf.tile(x, [2, 2]), x @ tf.ones([2, 3])],
        f(0, 2),
    )
    each("Reshape", x, i(2, -1), make=with_gradients)
    each("Transpose", x, i(2, 0, 1), make=with_gradients)
    each("Tile", x, i(2, 1, 3), make=with_gradients)
    each("BroadcastTo", f(3, 1), i(2, 3, 4), make=with_gradients)
    each("ExpandDims", x, np.int32(-1))
    each("ReverseV2", x, i(0, -1))
    each("Roll", x, i(1, -2), i(0, 1))
    each("Slice", x, i(1, 0, 1), i(2, -1, 1), make=with_gradients)
    each("Pad", x, i([1, 0], [0, 0], [2, 1]), make=with_gradients)
    each("PadV2", x, i([0, 0], [1, 2], [0, 1]), np.float32(7))
    for mode in ("REFLECT", "SYMMETRIC"):
        each("MirrorPad", x, i([1, 2], [2, 0], [0, 1]), mode=mode, make=with_gradients)
    each("Fill", i(2, 3), np.float32(4))
    each("Range", np.int32(9), np.int32(1), np.int32(-3))
    each("Range", np.float32(0.1), np.float32(1), np.float32(0.2))
    each("LinSpace", np.float32(1), np.float32(3), np.int32(4))
    each("BroadcastArgs BroadcastGradientArgs", i(2, 1, 1), i(1, 3))
    each("BroadcastGradientArgs", i(2, 1), i(2, 1))
    each("SpaceToDepth DepthToSpace", f(2, 2, 4, 8), block_size=2)
    each("SpaceToBatchND", f(2, 3, 4, 2), i(2, 3), i([1, 0], [1, 1]))
    each("BatchToSpaceND", f(12, 2, 2, 2), i(2, 3), i([1, 0], [1, 1]))
    each("SpaceToBatch BatchToSpace", f(4, 2, 2, 1), i([1, 1], [0, 0]), block_size=2)
    with_gradients("concat", lambda a, b: tf.concat([a, b, a], -2), x, f(4, 1, 2))
    with_gradients("stack", lambda a: tf.stack(tf.unstack(a, axis=1), -1), x)
    case("split", lambda x: [tf.split(x, 2), tf.split(x, [1, -1], 1), tf.ensure_shape(x, [4, None, 2])], x)
    case(
        "grids",
        lambda a, n: [tf.meshgrid(a, a[1:]), tf.sequence_mask(n), tf.eye(n[0], 3), tf.repeat(a, n)],
        f(3),
        i(2, 0, 3),
    )


def indexing():
    x, pairs = f(4, 3, 2), i([3, 1], [0, 2], [3, 1])
    for k, key in enumerate([np.s_[1:, ::-1], np.s_[..., None, -1], np.s_[None, 3:0:-2, 1], np.s_[-9:9, ..., :0]]):
        with_gradients(f"strided_{k}", lambda x, key=key: x[key], x)
    case("strided_by_value", lambda x, k: [x[k], x[:, k], x[k, :, k], x[None, ..., k], x[k:]], x, np.int32(-1))
    with_gradients("gather", tf.gather, x, pairs)
    with_gradients("gather_axis", lambda x, ids: tf.gather(x, ids, axis=1), x, i([2, 0], [1, 1]))
    each("GatherV2", x, i([1], [0], [1], [1]), np.int32(2), batch_dims=1)
    each("GatherNd", x, pairs, make=with_gradients)
    each("ScatterNd", pairs, f(3, 2), i(4, 3, 2))
    each("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax", x, pairs, f(3, 2))
    each("SparseToDense", i([0, 1], [2, 0]), i(3, 2), f(2), np.float32(5))
    each("SparseTensorDenseMatMul", np.int64([[0, 1], [2, 0]]), f(2), np.int64([3, 2]), f(2, 4))
    each("OneHot", i([0, 2], [-1, 1]), np.int32(3), np.float32(5), np.float32(1), axis=1)
    each("ReverseSequence", x, i(3, 0, 2, 1), seq_dim=1, make=with_gradients)
    each("Where", x > 0)
    each("UnravelIndex", i(5, 7), i(3, 3))
    each("Unique UniqueWithCounts", i(4, 1, 4, 9, 1, 1, 0))
    each("ListDiff", i(4, 1, 4, 9), i(1, 2))
    each("DynamicPartition", x, i(2, 0, 2, 2), num_partitions=3)
    case("stitch", lambda a, b, x, y: tf.dynamic_stitch([a, b], [x, y]), i(2, 0), i([1, 2]), f(2, 3), f(1, 2, 3))
    with_gradients("mask", lambda x: tf.boolean_mask(x, x[..., 0] > 0), x)
    case("masked_mean", lambda x: [tf.reduce_mean(y := tf.boolean_mask(x, x > 0)), tf.size(y), tf.tile(y, [2])], x)
    for strategy in ("mod", "div"):
        lookup = lambda a, b, ids, s=strategy: v1.nn.embedding_lookup([a, b], ids, s, max_norm=1.0)  # noqa: E731
        with_gradients(f"lookup_{strategy}", lookup, f(3, 2), f(2, 2), i([4, 0], [3, 3]))
    each("SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd", f(5, 2), i(0, 0, 0, 2, 3))
    each(
        "UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd",
        f(5, 2),
        i(3, 0, -1, 3, 3),
        np.int32(5),
    )
    each("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", f(4, 2), i(3, 0, 3), i(0, 0, 2), make=with_gradients)
    each("Bincount", i(1, 1, 4, 0), np.int32(3), f(4))
    each("DenseBincount", i([1, 1, 4], [0, 2, 2]), np.int32(3), f(0))
    each("HistogramFixedWidth", f(20), np.float32([-1, 1]), np.int32(4))
    case("confusion", math.confusion_matrix, i(1, 2, 2), i(0, 2, 2))


def matrices():
    square, wide = f(2, 3, 3) + 3 * np.eye(3, dtype=np.float32), f(2, 3, 4)
    each("MatMul", f(3, 2), f(4, 3), transpose_a=True, transpose_b=True, make=with_gradients)
    each("BatchMatMulV2", wide, f(1, 3, 2), adj_x=True, make=with_gradients)
    case(
        "einsum",
        lambda a, b: [tf.einsum("...ij,bik->bkj", a[0], b), tf.tensordot(a, b, [[0, 1], [0, 1]])],
        wide,
        square,
    )
    each("Cross", f(2, 3), f(2, 3))
    each("Diag MatrixDiag MatrixDiagPart", f(2, 3))
    each("DiagPart", f(2, 3, 2, 3))
    each("MatrixBandPart", wide, np.int32(1), np.int32(-1))
    for k, align in ((0, "RIGHT_LEFT"), (-1, "RIGHT_LEFT"), ((-2, 1), "RIGHT_LEFT"), ((-1, 2), "LEFT_RIGHT")):

        def bands(x, k=k, align=align):
            part = linalg.diag_part(x, k=k, padding_value=9, align=align)
            made = [linalg.diag(part, k=k, align=align), linalg.diag(part, k=k, num_rows=3, num_cols=4, align=align)]
            return part, made, linalg.set_diag(x, -part, k=k, align=align)

        case("bands", bands, wide)
    each("MatrixInverse MatrixDeterminant LogMatrixDeterminant", square)
    each("Lu", f(2, 4, 4))
    each("MatrixSolve MatrixTriangularSolve", square, wide, adjoint=True)
    case(
        "factors",
        lambda a: [linalg.cholesky(b := a @ linalg.adjoint(a)), linalg.eigvalsh(b), linalg.svd(a, compute_uv=False)],
        square,
    )
    each("MatrixSolveLs", wide, f(2, 3, 1), np.float64(0.5))


def networks():
    x, labels = f(4, 5), np.int64([0, 4, 2, 2])
    each("Softmax LogSoftmax", x, make=with_gradients)
    each("SoftmaxCrossEntropyWithLogits", x, positive(4, 5))
    with_gradients("sparse_entropy", lambda x, y: nn.sparse_softmax_cross_entropy_with_logits(y, x), x, labels)
    each("BiasAdd", f(2, 3, 3), f(3), data_format="NCHW", make=with_gradients)
    each("LRN", f(2, 2, 2, 5), depth_radius=1, bias=2.0, alpha=0.3, beta=0.75, make=with_gradients)
    for training in (False, True):
        statistics = [f(2, 2, 3, 3), f(3), f(3), f(3), positive(3)]

        def norm(*xs, training=training):
            named = dict(zip(("x", "scale", "offset", "mean", "variance"), xs, strict=True))
            return raw.FusedBatchNormV3(**named, is_training=training, exponential_avg_factor=0.3)[: 1 + 2 * training]

        case("batch_norm", norm, *statistics)
        with_gradients("batch_norm_gradient", norm, *statistics)
    for loss in ("huber_loss", "log_loss", "hinge_loss", "sigmoid_cross_entropy", "mean_pairwise_squared_error"):
        case(loss, getattr(v1.losses, loss), np.round(positive(3, 2)), positive(3, 2), positive(3, 1))
    state = [f(2, 3), f(2, 3), f(5, 12), f(3), f(3), f(3), f(12)]
    each("LSTMBlockCell", f(2, 2), *state, use_peephole=True, cell_clip=0.5)
    each("BlockLSTM BlockLSTMV2", np.int64(3), f(3, 2, 2), *state)
    each("GRUBlockCell", f(2, 2), f(2, 3), f(5, 6), f(5, 3), f(6), f(3))
    for draw in (tf.random.stateless_uniform, tf.random.stateless_normal):
        case("stateless", partial(draw, [3, 3]), i(7, -2))
    case("truncated", partial(tf.random.stateless_truncated_normal, [50, 7]), i(7, -2))
    each("ComputeAccidentalHits", np.int64([[1], [5], [2]]), np.int64([2, 7, 1]), num_true=1)


def convolutions():
    x, volume = f(2, 5, 4, 2), f(2, 3, 4, 3, 2)
    for padding in ("SAME", "VALID"):
        each(
            "Conv2D DepthwiseConv2dNative", x, f(2, 3, 2, 2), strides=[1, 2, 2, 1], padding=padding, make=with_gradients
        )
        each(
            "MaxPool AvgPool",
            np.round(x),
            ksize=[1, 3, 2, 1],
            strides=[1, 2, 1, 1],
            padding=padding,
            make=with_gradients,
        )
        each("ExtractImagePatches", x, ksizes=[1, 2, 2, 1], strides=[1, 2, 1, 1], rates=[1, 1, 2, 1], padding=padding)
        each("Dilation2D", x, f(2, 2, 2), strides=[1, 1, 2, 1], rates=[1, 2, 1, 1], padding=padding)
    each(
        "Conv2D",
        x,
        f(2, 2, 2, 1),
        strides=[1] * 4,
        dilations=[1, 2, 1, 1],
        padding="EXPLICIT",
        explicit_paddings=[0, 0, 1, 2, 0, 1, 0, 0],
    )
    each("Conv3D", volume, f(2, 2, 2, 2, 2), strides=[1, 1, 2, 1, 1], padding="SAME", make=with_gradients)
    each(
        "MaxPool3D AvgPool3D",
        volume,
        ksize=[1, 2, 2, 2, 1],
        strides=[1, 2, 1, 2, 1],
        padding="SAME",
        make=with_gradients,
    )
    each("MaxPoolV2", x, i(1, 2, 2, 1), i(1, 2, 2, 1), padding="SAME")
    each("MaxPoolWithArgmax", x, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="SAME")
    case("atrous", lambda x, w: nn.atrous_conv2d(x, w, 2, "SAME"), x, f(2, 2, 2, 1))
    case("conv1d", lambda x, w: nn.conv1d(x, w, 2, "SAME"), x[0], f(3, 2, 3))
    case("transposed", lambda x, w: nn.conv2d_transpose(x, w, [2, 10, 7, 1], 2, "SAME"), x, f(3, 3, 1, 2))


def images():
    x = positive(2, 3, 5, 3)
    for flags in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        each("ResizeNearestNeighbor ResizeBilinear", x, i(7, 2), make=with_gradients, **flags)
        each("ResizeBicubic", x, i(4, 3), **flags)
    each("ResizeArea", x, i(4, 2))
    for method in ("bilinear", "nearest"):
        each("CropAndResize", x, np.float32([[0.1, 0.2, 0.8, 1.3], [0.9, 0, 0.2, 1]]), i(1, 0), i(2, 3), method=method)
    boxes = positive(12, 4), positive(12), np.int32(9), np.float32(0.1)
    each("NonMaxSuppressionV2", *boxes)
    each("NonMaxSuppressionV3", *boxes, np.float32(0.4))
    each("NonMaxSuppressionV4", *boxes, np.float32(0.4), pad_to_max_output_size=True)
    each("RGBToHSV HSVToRGB", x)
    each("AdjustHue AdjustSaturation AdjustContrastv2", x, np.float32(0.7))


def control_flow():
    def recurrent(xs, w):
        return tf.scan(lambda state, x: tf.tanh(state @ w + x), xs, tf.zeros_like(xs[0]))

    def nested(x, p, q):
        return tf.cond(
            p, lambda: tf.cond(q, lambda: tf.exp(x) * x, lambda: tf.sin(x)) * x, lambda: tf.reduce_sum(x) + x
        )

    def collatz(n):
        step = lambda n, k: (tf.cond(tf.equal(n % 2, 0), lambda: n // 2, lambda: 3 * n + 1), k + 1)  # noqa: E731
        return tf.while_loop(lambda n, k: n > 1, step, (n, 0))

    def growing(x, n):
        step = lambda k, y: (k + 1, tf.concat([y, y[-1:] * 2], 0))  # noqa: E731
        return tf.while_loop(
            lambda k, y: k < n, step, (0, x), shape_invariants=(tf.TensorShape([]), tf.TensorShape([None]))
        )

    def collected(x, n):
        first = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        return tf.while_loop(lambda k, _: k < n, lambda k, ys: (k + 1, ys.write(k, x * x[k])), (0, first))[1].stack()

    def array(x):
        pieces = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [1, 3])
        rows = tf.TensorArray(tf.float32, 4, clear_after_read=False).scatter([3, 1, 0, 2], x)
        return pieces.concat(), rows.gather([1, 3]), rows.read(2), rows.size()

    def asserted(x):
        with tf.control_dependencies([v1.assert_less(x, 9.0), v1.assert_rank(x, 1)]):
            return tf.debugging.check_numerics(x + 1, "x")

    for p in (np.True_, np.False_):
        for q in (np.True_, np.False_):
            with_gradients("nested", nested, f(3), p, q)
        case("other_shapes", lambda p, x: tf.cond(p, lambda: x[0], lambda: tf.tile(x, [2])), p, f(3))
        case("loop_in_cond", lambda p, n: tf.cond(p, lambda: collatz(n)[1], lambda: n), p, np.int32(6))
    for k in (0, 1, 5):
        case("switch_case", lambda k, x: tf.switch_case(k, [lambda: x, lambda: -x, lambda: x * x]), np.int32(k), f(2))
        case("growing", growing, f(2), np.int32(k))
    case("collatz", collatz, np.int32(27))
    case("recurrent", recurrent, f(5, 4, 3), f(3, 3))
    case("maps", lambda x: tf.map_fn(lambda row: tf.map_fn(lambda v: v * row[0], row), x), f(3, 2))
    case("fold", lambda x: tf.foldr(lambda a, b: a * 2 + b, x), f(4, 2))
    case("collected", collected, f(3), np.int32(3))
    case("array", array, f(4, 2))
    case("asserted", asserted, f(3))
    case("call", tf.function(lambda x: nn.top_k(tf.split(x, 2)[1], 2)[::-1], autograph=False), f(4, 3))
    if v1.control_flow_v2_enabled():
        with_gradients("recurrent_gradient", recurrent, f(3, 2, 2), f(2, 2))


def sparse_tensors():
    indices, shape = np.int64([[3, 1], [0, 2], [3, 0], [1, 1]]), np.int64([6, 4])
    each("SparseReshape", indices, shape, np.int64([2, -1, 3]))
    each("SparseReshape", indices[:0], np.int64([0, 4]), np.int64([-1, 2]))
    each("SparseReshape", indices, np.int64([4, 2]), np.int64([4, -1]))
    for count in (4, 0):
        each("SparseFillEmptyRows", indices[:count], f(count), shape, np.float32(7))
    each("SparseFillEmptyRowsGrad", np.int64([3, 0, 4]), f(6))
    for how in ("a-b", "b-a", "intersection", "union"):
        each("DenseToDenseSetOperation", i([4, 1, 4], [2, 2, 2]), i([1, 7], [2, 2]), set_operation=how)
    for how in ("Sum", "Mean", "SqrtN"):
        each(f"SparseSegment{how}GradV2", f(4, 2), i(5, 0, 5, 2), i(0, 0, 2, 3), np.int32(7))


def dynamic_sizes():
    """Each case has as many rows as a mask keeps, and they may broadcast where it keeps one."""
    uses = {
        "times": lambda x, rows: rows * tf.boolean_mask(x, x[:, 1] < 9),
        "products": lambda x, rows: rows[:, None] @ x[:, :, None] * tf.ones([1, 2, 3]),
        "einsum": lambda x, rows: tf.einsum("...i,...j->...ij", rows, x),
        "fill": lambda x, rows: tf.fill([2, tf.shape(rows)[0]], x[0, 0]) + tf.transpose(rows),
        "square": lambda x, rows: tf.fill(tf.fill([2], tf.shape(rows)[0]), x[0, 0]),
        "tile": lambda x, rows: tf.tile(x, [tf.shape(rows)[0], 2]) * tf.tile(x[:1, :1], [1, 4]),
        "broadcast": lambda x, rows: tf.broadcast_to(x[0], tf.shape(rows)),
        "range": lambda x, rows: tf.gather(x, tf.range(1, tf.shape(rows)[0] + 1) - 1),
        "slice": lambda x, rows: tf.slice(x, [tf.shape(rows)[0] // 2, 1], [tf.shape(rows)[0] // 2, -1]),
        "concat": lambda x, rows: tf.concat([tf.concat([rows, x, rows], 0)] * 2, 1),
        "reshape": lambda x, rows: tf.reshape(rows, [tf.shape(rows)[0], 2, -1]),
        "resized": lambda x, rows: tf.reshape(
            tf.tile(rows, [1, 2]), tf.tensor_scatter_nd_update(tf.shape(rows), [[1]], [4])
        ),
        "means": lambda x, rows: tf.reduce_mean(rows, 1) + tf.reduce_sum(rows) + tf.reduce_max(rows, 1) + rows[:, 0],
    }
    for kept in ([1, 0, 0], [1, 1, 1], [0, 1, 1], [0, 0, 0]):
        for name, use in uses.items():
            if name not in ("times", "products", "einsum") or sum(kept) % 2:
                masked = lambda x, mask, use=use: use(x, tf.boolean_mask(x, mask))  # noqa: E731
                make = case if name == "einsum" else with_gradients  # that gradient needs the sizes as numbers
                make(f"dynamic_{name}", masked, f(3, 2), np.array(kept, bool))


if __name__ == "__main__":
    with tf.Graph().as_default() as graph:
        for group in (arithmetic, reductions, shapes, indexing, matrices, networks, convolutions, images):
            group()
        for version, switch in (("v1", v1.disable_control_flow_v2), ("v2", v1.enable_control_flow_v2)):
            switch()
            with tf.name_scope(version):
                control_flow()
        sparse_tensors()
        dynamic_sizes()
        for shape in ((3, 3), (2, 4, 2), (2, 4)):
            for full in (False, True):
                case("qr", partial(linalg.qr, full_matrices=full), f(*shape))
        definition = graph.as_graph_def()
        config = v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with v1.Session(config=config) as session:
            arrays.update(session.run(expected))
    path = Path(__file__).with_name("ops.npz")
    np.savez_compressed(path, graph=np.frombuffer(definition.SerializeToString(), np.uint8), **arrays)
