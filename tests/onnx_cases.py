"""One-node models whose answers onnxruntime gave. After a change, run benchmarks/onnx_answers.py."""

import math
from pathlib import Path

import numpy as np
from onnx_models import one_node

ANSWERS = Path(__file__).parent / "graph" / "onnx" / "onnxruntime_answers.npz"
CASES = {}


def floats(*shape):
    """Scattered over [-1, 1), and the same in every version of NumPy."""
    steps = np.arange(1, math.prod(shape) + 1) + sum(shape)
    return (steps**2 * 0.6180339887 % 2 - 1).astype(np.float32).reshape(shape)


def octets(*shape):
    return (floats(*shape) * 128 + 128).astype(np.uint8)


def case(name, opset, node, **arrays):
    """Arrays whose names start with x are fed, and the others are stored in the model."""
    arrays = {key: np.asarray(x, np.float32 if isinstance(x, float) else None) for key, x in arrays.items()}
    feeds = {key: x for key, x in arrays.items() if key.startswith("x")}
    CASES[name] = one_node(node, opset, feeds, {key: x for key, x in arrays.items() if key not in feeds}), feeds


image, cube, f32, i32 = floats(3, 4, 7, 6), floats(3, 4, 8), np.float32, np.int32

case("softmax_11", 11, "y = Softmax (x)", x=cube)
case("log_softmax_9", 9, "y = LogSoftmax <axis = 2> (x)", x=image)
case("hardmax_11", 11, "y = Hardmax <axis = 1> (x)", x=cube)
case("clip_9", 9, "y = Clip <min = -0.25> (x)", x=cube)
case("pad_9", 9, "y = Pad <pads = [0, 1, -2, 0, 0, 3], value = 1.5> (x)", x=cube)
case("pad_reflect_9", 9, 'y = Pad <pads = [0, 0, 2, 0, 1, 3], mode = "reflect"> (x)', x=cube)
case("slice_9", 9, "y = Slice <starts = [1, -3], ends = [99, -1], axes = [1, 2]> (x)", x=cube)
case("slice_back", 13, "y = Slice (x, a, b, c, d)", x=cube, a=[-99, 99], b=[-(2**63), -(2**63)], c=[1, 2], d=[-1, -3])
case("split_9", 9, "y, z = Split <axis = 2, split = [3, 5]> (x)", x=cube)
case("unsqueeze_9", 9, "y = Unsqueeze <axes = [1, 4]> (x)", x=cube)
case("reduce_9", 9, "y = ReduceSum <axes = [2, 1], keepdims = 0> (x)", x=cube)
case("top_k_9", 9, "y, z = TopK <k = 2, axis = 1> (x)", x=cube)
case("dropout_9", 9, "y = Dropout <ratio = 0.5> (x)", x=cube)
case("integer_division", 13, "y = Div (x, d)", x=(cube * 50).astype(np.int64), d=[-7, 3] * 4)
case("integer_mean", 13, "y = ReduceMean <axes = [2]> (x)", x=(cube * 50).astype(i32))
case("prelu_9", 9, "y = PRelu (x, s)", x=image, s=floats(4, 1, 1))
case("lrn", 9, "y = LRN <size = 3, alpha = 0.5> (x)", x=image)
case(
    "batch_norm_9",
    9,
    "y = BatchNormalization (x, s, b, m, v)",
    x=image,
    s=cube[0, 0, :4],
    b=floats(4),
    m=cube[1, 0, :4],
    v=floats(4) + 2,
)
case("upsample_7", 7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (x)', x=image[:, :1])
case("upsample_9", 9, "y = Upsample (x, s)", x=image[:, :1], s=f32([1, 1, 1.7, 3]))
case("resize_down_10", 10, "y = Resize (x, s)", x=image, s=f32([1, 1, 0.6, 0.7]))
case("resize_linear_10", 10, 'y = Resize <mode = "linear"> (x, s)', x=image, s=f32([1, 1, 0.6, 1.7]))
for _mode in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
    for _filter in ("nearest", "linear", "cubic"):
        _node = f'y = Resize <mode = "{_filter}", coordinate_transformation_mode = "{_mode}"> (x, e, e, s)'
        case(f"resize_{_filter}_{_mode}", 11, _node, x=image[:, :1], e=f32([]), s=[3, 1, 12, 4])

case(
    "conv_groups",
    11,
    "y = Conv <group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]> (x, w, b)",
    x=image,
    w=floats(6, 2, 3, 2),
    b=floats(6),
)
case(
    "conv_depthwise",
    11,
    'y = Conv <group = 4, strides = [2, 2], auto_pad = "SAME_LOWER"> (x, w)',
    x=image,
    w=floats(4, 1, 2, 3),
)
case("conv_wide", 11, "y = Conv <strides = [7], pads = [3, 3]> (x, w)", x=floats(3, 2, 60), w=floats(4, 2, 20))
case("conv_3d", 11, "y = Conv (x, w)", x=floats(2, 2, 3, 4, 3), w=floats(3, 2, 2, 3, 1))
case(
    "conv_transpose",
    11,
    "y = ConvTranspose <group = 2, strides = [2, 3], pads = [1, 0, 0, 2], output_padding = [1, 1]> (x, w, b)",
    x=image[:, :, :3, :3],
    w=floats(4, 2, 3, 2),
    b=floats(4),
)
case(
    "conv_transpose_same",
    11,
    'y = ConvTranspose <strides = [2], auto_pad = "SAME_UPPER"> (x, w)',
    x=cube,
    w=floats(4, 2, 3),
)
case(
    "max_pool",
    12,
    "y, z = MaxPool <kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 1, 0], ceil_mode = 1> (x)",
    x=image,
)
case("max_pool_wide", 12, "y = MaxPool <kernel_shape = [20], strides = [9]> (x)", x=floats(3, 2, 60))
for _count in (0, 1):
    _window = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1"
    _node = f"y = AveragePool <{_window}, count_include_pad = {_count}> (x)"
    case(f"average_pool_{_count}", 11, _node, x=image)
for _mode in ("zeros", "border", "reflection"):
    for _filter in ("bilinear", "nearest", "bicubic"):
        _node = f'y = GridSample <mode = "{_filter}", padding_mode = "{_mode}"> (x, xg)'
        case(f"grid_{_filter}_{_mode}", 16, _node, x=image[:, :2], xg=floats(3, 3, 4, 2) * 1.6)
_boxes = {"x": image, "xb": f32([[0, 1, 4, 6], [2, 2, 3, 9], [1.5, 0.2, 1.7, 3]]), "xi": [2, 0, 1]}
case("roi_align_10", 10, "y = RoiAlign <output_height = 2, output_width = 3> (x, xb, xi)", **_boxes)
case(
    "roi_align_16",
    16,
    "y = RoiAlign <output_height = 2, sampling_ratio = 2, spatial_scale = 0.5> (x, xb, xi)",
    **_boxes,
)

for _steps in (4, 11):  # unrolled, and as a loop
    for _kind, _gates, _outputs in (("RNN", 1, "y, h"), ("GRU", 3, "y, h"), ("LSTM", 4, "y, h, c")):
        _weights = {"w": floats(2, 2 * _gates, 5), "r": floats(2, 2 * _gates, 2), "b": floats(2, 4 * _gates)}
        _node = f'{_outputs} = {_kind} <hidden_size = 2, direction = "bidirectional", clip = 0.9> (x, w, r, b, xn, xh)'
        case(
            f"{_kind}_{_steps}",
            14,
            _node,
            x=floats(_steps, 3, 5),
            xn=i32([_steps, 1, 3]),
            xh=floats(2, 3, 2),
            **_weights,
        )
_weights = {"x": floats(11, 3, 5), "w": floats(1, 6, 5), "r": floats(1, 6, 2), "b": floats(1, 12)}
case(
    "gru_linear",
    9,
    'y = GRU <hidden_size = 2, linear_before_reset = 1, direction = "reverse"> (x, w, r, b)',
    **_weights,
)
case(
    "gru_activations",
    9,
    'y = GRU <hidden_size = 2, activations = ["HardSigmoid", "LeakyRelu"], '
    "activation_alpha = [0.3, 0.1], activation_beta = [0.4]> (x, w, r, b)",
    **_weights,
)

_norm = {"x": cube, "xs": cube[::-1] ** 2, "s": floats(8), "b": cube[0, 1]}
case("skip_norm", 17, 'y, "", "", z = com.microsoft.SkipLayerNormalization <epsilon = 0.01> (x, xs, s, b, s)', **_norm)
case(
    "skip_rms_norm",
    17,
    'y, "", "", z = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.01> (x, xs, s)',
    **_norm,
)
case("simplified_norm", 17, "y = SimplifiedLayerNormalization <axis = -1, epsilon = 0.01> (x, s)", **_norm)
for _kind, _inputs in (("Gelu", "x"), ("BiasGelu", "x, b"), ("FastGelu", "x, b"), ("QuickGelu", "x")):
    case(_kind, 17, f"y = com.microsoft.{_kind} ({_inputs})", x=cube, b=floats(8))
case(
    "fused_matmul",
    17,
    "y = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1, transBatchA = 1> (x, xb)",
    x=cube,
    xb=floats(4, 5, 8),
)
_ids, _mask = (octets(3, 4) % 5).astype(i32), i32([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
case(
    "embed_norm",
    17,
    "y, z = com.microsoft.EmbedLayerNormalization (x, xm, w, p, t, s, s, xm)",
    x=_ids,
    xm=_mask,
    w=floats(5, 8),
    p=floats(6, 8),
    t=floats(2, 8),
    s=floats(8),
)
_weights = {"x": cube, "w": floats(8, 24), "b": floats(24)}
case(
    "attention_lengths", 17, "y = com.microsoft.Attention <num_heads = 2> (x, w, b, xm)", xm=i32([4, 2, 1]), **_weights
)
case(
    "attention_causal",
    17,
    "y = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, w, b, xm)",
    xm=_mask,
    **_weights,
)
_weights = {"x": floats(3, 40), "w": octets(5, 3, 8), "s": floats(15)}
case("four_bits", 17, "y = com.microsoft.MatMulNBits <K = 40, N = 5, bits = 4, block_size = 16> (x, w, s)", **_weights)
case(
    "four_bits_zero",
    17,
    "y = com.microsoft.MatMulNBits <K = 40, N = 5, bits = 4, block_size = 16> (x, w, s, z)",
    z=octets(10),
    **_weights,
)

_q = {"s": 0.0213, "z": np.uint8(120), "t": 0.0371, "u": np.uint8(99)}
case(
    "dynamic_matmul",
    17,
    "y = com.microsoft.DynamicQuantizeMatMul (x, w, s, z, b)",
    x=cube,
    w=octets(8, 5),
    b=floats(5),
    **_q,
)
case(
    "matmul_to_float",
    17,
    "y = com.microsoft.MatMulIntegerToFloat (x, w, s, t, z, u)",
    x=octets(3, 8),
    w=octets(8, 5),
    **_q,
)
case(
    "quantized_gemm",
    17,
    "y = com.microsoft.QGemm <transB = 1> (x, s, z, w, s, u, c, t, u)",
    x=octets(3, 8),
    w=octets(5, 8),
    c=i32([9, -900, 3, 0, 70]),
    **_q,
)
case(
    "quantized_conv",
    17,
    "y = QLinearConv <pads = [1, 1]> (x, s, z, w, ws, wz, t, u, c)",
    x=octets(3, 2, 9),
    w=octets(4, 2, 3),
    ws=floats(4) / 200 + 0.01,
    wz=np.uint8([128] * 4),
    c=i32([9, -900, 3, 0]),
    **_q,
)
case(
    "quantized_concat", 17, "y = com.microsoft.QLinearConcat <axis = 1> (t, u, x, s, z, x, t, u)", x=octets(3, 8), **_q
)
for _kind in ("Add", "Mul"):
    case(
        f"quantized_{_kind}",
        17,
        f"y = com.microsoft.QLinear{_kind} (x, s, z, w, t, u, t, z)",
        x=octets(3, 8),
        w=octets(8),
        **_q,
    )
for _kind in (
    "AveragePool <kernel_shape = [2, 2]>",
    "GlobalAveragePool <channels_last = 1>",
    "LeakyRelu <alpha = 0.1>",
    "Sigmoid",
):
    case(
        f"quantized_{_kind.split()[0]}",
        17,
        f"y = com.microsoft.QLinear{_kind} (x, s, z, t, u)",
        x=octets(3, 2, 4, 3),
        **_q,
    )
