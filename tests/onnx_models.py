"""Small ONNX models, written in ONNX's text form."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import sparcel as sp


def model(text, opset=17, **weights):
    """`text` is a graph, and then perhaps functions of the domain `local`."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    proto = onnx.parser.parse_model(header + text)
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return proto


def loaded(proto, folder, shapes=None):
    (folder / "model").write_bytes(proto.SerializeToString())
    return sp.load(folder / "model", shapes)


def one_node(node, opset, feeds, weights):
    """A model of the node `y, ... = Op <attributes> (inputs)`."""
    proto = model(f"g () => () {{ {node} }}", opset, **weights)
    for name, x in feeds.items():
        proto.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in proto.graph.node[-1].output if name)
    return proto


def encoder(rows=50, width=8):
    """One attention layer, with the shape arithmetic that exporters write for open batch and sequence sizes."""
    rng = np.random.default_rng(0)
    sizes = {"words": (rows, width), "places": (16, width), "qkv": (width, 3 * width), "scale": (width,)}
    text = """encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask)
        => (float[batch, length, ?] hidden) {
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        heads = Constant <value_ints = [2, -1]> ()
        middle = Constant <value_ints = [1, 2]> ()
        low = Constant <value_float = -10000.0> ()
        shape = Shape (input_ids)
        length = Gather (shape, one)
        used = Slice (places, zero, length)
        vectors = Gather (words, input_ids)
        x = Add (vectors, used)
        all = MatMul (x, qkv)
        q, k, v = Split <axis = 2> (all)
        by_head = Concat <axis = 0> (shape, heads)
        q4 = Reshape (q, by_head)
        k4 = Reshape (k, by_head)
        v4 = Reshape (v, by_head)
        scores = Einsum <equation = "bqhd,bkhd->bhqk"> (q4, k4)
        mask = Cast <to = 9> (attention_mask)
        mask4 = Unsqueeze (mask, middle)
        masked = Where (mask4, scores, low)
        weights = Softmax (masked)
        mixed = Einsum <equation = "bhqk,bkhd->bqhd"> (weights, v4)
        whole = Shape (x)
        joined = Reshape (mixed, whole)
        summed = Add (joined, x)
        hidden = LayerNormalization (summed, scale)
    }"""
    return model(text, **{name: rng.standard_normal(shape, np.float32) for name, shape in sizes.items()})


def tokens(batch=6, length=5, rows=50):
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return {"input_ids": rng.integers(0, rows, (batch, length)), "attention_mask": mask.astype(np.int64)}
