"""ONNX's own test data: a model and its expected outputs for each op, and whole networks."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx_models import loaded

import sparcel as sp
from sparcel.graph import evaluate
from sparcel.graph.onnx.table import LOWERINGS
from sparcel.graph.onnx.tensors import CODES

BUNDLED = Path(onnx.__file__).parent / "backend" / "test" / "data"
MANUAL = Path(__file__).parents[3] / "docs" / "importing.md"

# These hold the draws of NumPy's generator, so only their types can be compared.
RANDOM = re.compile(r"test_bernoulli|test_training_dropout(?!_zero)")
# The first spell out log(1 + tiny) as separate nodes and expect tiny, which the sum has rounded away.
# The others expect the rounding error of a float32 FFT where the answer is 0.
ROUNDED = re.compile(r"test_logsoftmax_small_log_probability.*_expanded|test_dft_inverse(_opset19)?$")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


@pytest.fixture(scope="module")
def listed():
    """The ops that the manual lists as supported."""
    section = MANUAL.read_text().partition("## Supported ONNX ops")[2].partition("\n## ")[0]
    return {name for line in section.splitlines() if line.startswith("|") for name in re.findall(r"`(\w+)`", line)}


def array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def stored(path):
    return array(onnx.load_tensor(path))


def check(case, graph, run):
    for inputs, expected in case.data_sets:
        outputs = run({value.name: array(x) for value, x in zip(graph.inputs, inputs, strict=True)})
        for output, wanted in zip(outputs, map(array, expected), strict=True):
            assert (output.shape, output.dtype) == (wanted.shape, wanted.dtype), case.name
            atol = 2 * np.finfo(wanted.dtype).eps if ROUNDED.match(case.name) else case.atol
            if wanted.dtype.kind != "f":
                assert RANDOM.match(case.name) or np.array_equal(output, wanted), case.name
            elif not RANDOM.match(case.name):
                np.testing.assert_allclose(output, wanted, case.rtol, atol, err_msg=case.name)


def is_listed(graph, listed):
    ends = [*graph.input, *graph.output]
    casts = [a.i or a.t.data_type for node in graph.node for a in node.attribute if a.name == "to" or a.HasField("t")]
    types = {*(info.type.tensor_type.elem_type for info in ends), *casts}
    return types <= set(CODES.values()) and all(node.op_type in listed for node in graph.node)


def test_every_case_passes_or_is_refused_for_what_is_not_listed(cases, listed, tmp_path):
    passed, refused = 0, []
    for case in cases:
        try:
            graph = loaded(case.model, tmp_path)
        except sp.FormatError as error:
            assert "does not support" in str(error), case.name
            refused.append(case)
            continue
        check(case, graph, lambda feeds, graph=graph: evaluate(graph, feeds))
        passed += 1
    recent = [case for case in refused if case.model.opset_import[0].version >= 9]
    assert [case.name for case in recent if is_listed(case.model.graph, listed)] == []
    assert passed >= max(900, 0.8 * len(cases))
    print(f"{passed} of {len(cases)} cases pass")


def test_the_manual_lists_every_op_of_the_table(listed):
    assert {kind.rpartition(".")[2] for kind in LOWERINGS} - listed == {"Call"}


@pytest.mark.parametrize("devices", [2, 3])
def test_a_sample_runs_split_over_devices(cases, devices, tmp_path):
    split = 0
    with sp.Cluster.inline(devices) as cluster:
        for case in cases[devices::23]:
            try:
                graph = loaded(case.model, tmp_path)
            except sp.FormatError:
                continue
            with sp.Session(graph, devices=cluster, strategy=sp.Strategy(replicas=devices)) as session:
                check(case, graph, session.run)
                split += any(node.name.startswith("replica_1/") for node in session.plan.graph.nodes)
    assert split >= 40


@pytest.mark.parametrize("name", ["resnet50", "shufflenet", "inception_v1"])
def test_a_bundled_network_gives_its_expected_output(name):
    graph = sp.load(BUNDLED / "light" / f"light_{name}.onnx")
    (image,) = graph.inputs
    pixels = np.linspace(0, 1, np.prod(image.shape), endpoint=False, dtype=np.float32).reshape(image.shape)
    with sp.Session(graph, devices=sp.Cluster.inline(2)) as session:
        (output,) = session.run({image.name: pixels})
    np.testing.assert_allclose(output, stored(BUNDLED / "light" / f"light_{name}_output_0.pb"), rtol=1e-3, strict=True)


@pytest.mark.parametrize("number", range(1, 9))
def test_sequences_inside_a_model(number):
    folder = BUNDLED / "simple" / f"test_sequence_model{number}"
    graph, data = sp.load(folder / "model.onnx"), folder / "test_data_set_0"
    outputs = evaluate(graph, {value.name: stored(data / f"input_{k}.pb") for k, value in enumerate(graph.inputs)})
    for k, output in enumerate(outputs):
        np.testing.assert_array_equal(output, stored(data / f"output_{k}.pb"))
