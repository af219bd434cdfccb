"""Damage stored files in seeded ways. Each must load as valid or raise FormatError, quickly and in little memory.

python benchmarks/damaged_files.py [kind ...] [--count 2000]
"""

import argparse
import io
import random
import resource
import sys
import tempfile
import time
import traceback
import zipfile
import zlib
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import msgpack
import numpy as np

import sparcel as sp
from sparcel.graph import evaluate
from sparcel.graph.codec import pack
from sparcel.graph.registry import OPS
from sparcel.graph.types import fits, size_of
from sparcel.graph.verify import verify

MOST_BYTES, MOST_SECONDS = 256 << 20, 2
ODDITIES = (
    *(
        None,
        True,
        False,
        0,
        1,
        2,
        -1,
        65,
        10**5,
        10**8,
        2**31,
        2**63 - 1,
        2**64 - 1,
        -(2**63),
        0.5,
        1.0,
        np.nan,
        np.inf,
    ),
    *("", "O", "bool", "float16", "../x", "\x1b[2J", b"", b"\xff" * 8, msgpack.ExtType(1, b""), msgpack.Timestamp(0)),
    *([], [None], [[]], [0, 0], [-1, -1], [2**32, 2**32], [1] * 70, {}, {"dtype": "int8"}, {"graph": {}}),
)


def flipped(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        data[rng.randrange(len(data))] ^= rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
    return bytes(data)


def spliced(data, rng):
    """A run of bytes is dropped or repeated."""
    cut = rng.randrange(len(data))
    return data[:cut] + data[max(0, cut + rng.choice([-1, 1]) * rng.randint(1, 40)) :]


def truncated(data, rng):
    return data[: rng.randrange(len(data))]


def restructured(data, rng):
    """Still msgpack, but with parts replaced, dropped, repeated or nested. Each role is as likely to be hit."""
    root, roles = [msgpack.unpackb(data)], defaultdict(list)
    waiting = [(root, 0, "")]
    for parent, key, role in waiting:
        roles[role].append((parent, key))
        if isinstance(part := parent[key], dict):
            waiting += [(part, name, name if len(part) < 24 else role) for name in part]
        elif isinstance(part, list):
            waiting += [(part, k, f"{role}/{k if len(part) < 8 else ''}") for k in range(len(part))]
    for _ in range(rng.choice([1, 1, 1, 2])):
        peers = rng.choice(list(roles.values()))
        (parent, key), (other, other_key) = rng.choice(peers), rng.choice(peers)
        with suppress(LookupError):  # the change before took it away
            _change(parent, key, other[other_key], rng)
    return pack(root[0] if root else None)


def _change(parent, key, peer, rng):
    old, draw = parent[key], rng.random()
    if draw < 0.1:
        del parent[key]
    elif draw < 0.15 and isinstance(parent, list):
        parent.insert(key, old)
    elif draw < 0.2:
        for _ in range(rng.choice([1, 200])):
            parent[key] = [parent[key]]
    elif draw < 0.45:
        parent[key] = msgpack.unpackb(pack(peer))
    elif draw < 0.65 and type(old) is int and abs(old) < 2**62:
        parent[key] = old + rng.choice([-1, 1])
    elif draw < 0.65 and isinstance(old, str) and old in OPS:
        parent[key] = rng.choice(sorted(OPS))
    else:
        parent[key] = msgpack.unpackb(pack(rng.choice(ODDITIES)))


def damaged_document(data, rng):
    if rng.random() < 0.1:
        return rng.choice([flipped, spliced, truncated, restructured])(data, rng)
    envelope = msgpack.unpackb(data)
    body = rng.choice([flipped, spliced, *[restructured] * 6])(b"".join(envelope["body"]), rng)
    return pack(envelope | {"crc32": zlib.crc32(body), "body": [body]})


def damaged_checkpoint(data, rng):
    if rng.random() < 0.1:
        return rng.choice([flipped, spliced, truncated])(data, rng)
    if rng.random() < 0.3:
        data = rng.choice([flipped, spliced])(data, rng)
    else:  # a second manifest, which hides the first
        with zipfile.ZipFile(file := io.BytesIO(data), "a") as archive:
            manifest = rng.choice([flipped, *[restructured] * 6])(archive.read("manifest.msgpack"), rng)
            archive.filelist.remove(archive.NameToInfo.pop("manifest.msgpack"))
            archive.writestr(zipfile.ZipInfo("manifest.msgpack"), manifest)
        data = file.getvalue()
    return data[:-8] + b"%08x" % zlib.crc32(data[:-8] + b"0" * 8)


def damaged_protobuf(data, rng):
    return rng.choice([truncated, truncated, flipped, spliced])(data, rng)


PARAMS = {"table": sp.init.normal((6, 2)), "w": np.ones((2, 2), np.float32)}
BATCH = {"ids": np.array([2, 0, 2, 5]), "x": np.ones((4, 2), np.float32)}


def loss(params, batch):
    h = np.concatenate([params["table"][batch["ids"]] @ params["w"], batch["x"].cumsum(1)], 1)[:, 1:]
    total = np.where([True, False, True], sp.nn.dropout(h, 0.5), 0).max(1).mean()
    return sp.cond(total > 0, lambda: total * total, lambda: -total)


def step(params, batch):
    optimizer = sp.optim.SGD(0.5)
    return optimizer.update(params, sp.grad(loss)(params, batch), optimizer.init(params))[0]


def saved(save, path):
    save(path)
    return path.read_bytes()


def trained():
    strategy = sp.Strategy(2, layouts={"table": "rows"})
    trainer = sp.Trainer(loss, PARAMS, sp.optim.Adagrad(0.1), devices=sp.Cluster.inline(2), strategy=strategy)
    trainer.fit(BATCH, batch_size=4)
    return trainer


def graphs(path):
    looping = sp.trace(lambda xs: sp.scan(lambda h, x: (np.tanh(h + x), h), 0.0, xs), np.ones(3))
    return [saved(graph.save, path) for graph in (*[sp.trace(step, PARAMS, BATCH)] * 3, looping)]


def plans(path):
    plan = sp.plan(sp.trace(step, PARAMS, BATCH), 2, sp.Strategy(2, layouts={"*table": "rows"}))
    return [saved(plan.save, path)]


def checkpoints(path):
    with trained() as trainer:
        trainer.save(path.with_name("checkpoints"))
    return [file.read_bytes() for file in path.with_name("checkpoints").glob("*.npz")]


def onnx_models(path):
    import onnx.parser

    text = """<ir_version: 8, opset_import: ["": 17]> g (int64[n] ids, bool c) => (float[n, 2] y)
        <float[3, 2] table = {1, 2, 3, 4, 5, 6}> {
        rows = Gather <axis = 0> (table, ids)
        y = If (c) <then_branch = a () => (float[n, 2] p) { p = Softmax (rows) },
                    else_branch = b () => (float[n, 2] q) { k = Constant <value_float = 2.0> () q = Mul (rows, k) }>
    }"""
    return [onnx.parser.parse_model(text).SerializeToString()]


def tensorflow_graphs(path):
    from google.protobuf import text_format
    from tensorboard.compat.proto import graph_pb2, meta_graph_pb2

    typed = "attr { key: 'dtype' value { type: DT_FLOAT } }"
    shape = "{ dim { size: 2 } dim { size: 2 } }"
    text = f"""node {{ name: 'x' op: 'Placeholder' {typed} attr {{ key: 'shape' value {{ shape {shape} }} }} }}
        node {{ name: 'w' op: 'VariableV2' {typed} attr {{ key: 'shape' value {{ shape {shape} }} }} }}
        node {{ name: 'first' op: 'Const' {typed} attr {{ key: 'value' value {{
            tensor {{ dtype: DT_FLOAT tensor_shape {shape} float_val: [1, 2, 3] }} }} }} }}
        node {{ name: 'w/Assign' op: 'Assign' input: ['w', 'first'] }}
        node {{ name: 'y' op: 'MatMul' input: ['x', 'w'] device: '/cpu:0' }}
        node {{ name: 'p' op: 'Placeholder' attr {{ key: 'dtype' value {{ type: DT_BOOL }} }} }}
        node {{ name: 'if' op: 'Switch' input: ['y', 'p'] }}
        node {{ name: 'then' op: 'Relu' input: ['if:1', '^x'] }}
        node {{ name: 'out' op: 'Merge' input: ['if', 'then'] }}"""
    graph = text_format.Parse(text, graph_pb2.GraphDef())
    return [text.encode(), graph.SerializeToString(), meta_graph_pb2.MetaGraphDef(graph_def=graph).SerializeToString()]


def use_imported(graph, path):
    verify(graph)
    graph.save(path)
    assert str(graph) and path.read_bytes() == saved(sp.load(path).save, path)


def use_graph(graph, path):
    """It runs to values of the stated types, or says why not. Loops may be endless now, and arrays huge."""
    use_imported(graph, path)
    if all(
        node.op != "While" and all((size_of(x.shape or ()) or 0) < 1000 for x in node.outputs) for node in graph.nodes
    ):
        feeds = {x.name: np.zeros([n or 0 for n in x.shape or ()], x.dtype) for x in graph.inputs}
        with suppress(sp.SparcelError):
            for array, value in zip(evaluate(graph, feeds), graph.outputs, strict=True):
                assert fits(array.shape, value.shape) and array.dtype == value.dtype


def use_plan(plan, path):
    for graph in (plan.graph, *plan.subgraphs.values()):
        verify(graph)
    for name in (*plan.layouts, plan.graph.nodes[len(plan.graph.nodes) // 2].name):
        assert plan.explain(name)
    plan.to_html(path)


def use_arrays(arrays, path):
    for array in arrays.values():
        assert len(array.tobytes()) <= path.stat().st_size


# How to make whole files, damage one, load it, and use what was loaded.
KINDS = {
    "graph": (graphs, damaged_document, sp.load, use_graph),
    "plan": (plans, damaged_document, sp.load, use_plan),
    "checkpoint": (checkpoints, damaged_checkpoint, sp.read_checkpoint, use_arrays),
    "onnx": (onnx_models, damaged_protobuf, sp.load, use_imported),
    "tensorflow": (tensorflow_graphs, damaged_protobuf, sp.load, use_imported),
}


@contextmanager
def memory_capped():
    """Within this, taking MOST_BYTES more is a MemoryError."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + MOST_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def sweep(kind, seeds, folder):
    """How many files were valid and refused, what went wrong with the rest, and the longest load in CPU seconds."""
    make, damage, load, use = KINDS[kind]
    path, counts, failures, longest = Path(folder, "file"), Counter(), defaultdict(list), 0.0
    wholes = make(path)
    for whole in wholes:
        path.write_bytes(whole)
        use(load(path), path)
    for seed in seeds:
        rng = random.Random(seed)
        path.write_bytes(damage(rng.choice(wholes), rng))
        began, loaded = time.process_time(), None
        try:
            with memory_capped():
                with suppress(sp.FormatError):
                    loaded = load(path)
                longest = max(longest, time.process_time() - began)
                if loaded is not None:
                    use(loaded, path)
            counts["refused" if loaded is None else "valid"] += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            failures[f"{Path(place.filename).name}:{place.lineno}"].append(f"seed {seed}: {error!r:.200}")
    return counts, dict(failures), longest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--count", type=int, default=2000, help="files of each kind")
    options, passed = parser.parse_args(), True
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as folder:
            counts, failures, longest = sweep(kind, range(options.count), folder)
        wrong = options.count - counts.total()
        print(f"{kind}: {counts['valid']} valid, {counts['refused']} refused, {wrong} wrong; at most {longest:.2f} s")
        for place, errors in failures.items():
            print(f"  {len(errors)} at {place}, as with {errors[0]}")
        passed &= not failures and longest <= MOST_SECONDS
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
