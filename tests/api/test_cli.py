import json
import os
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest

import sparcel as sp
from sparcel.cli import main, options
from sparcel.cli.arrays import write_arrays

MODELS = """\
import numpy as np
import sparcel as sp
print("a model may print")

def loss(p, batch):
    return np.mean((p["table"][batch["id"]] @ p["w"] - batch["y"]) ** 2)

def model():
    params = {"table": np.ones((500, 4), np.float32), "w": np.ones(4, np.float32)}
    data = {"id": np.arange(64), "y": np.ones(64, np.float32)}
    return sp.Trainer(loss, params, sp.optim.SGD(0.1), strategy=sp.Strategy(layouts={"table": "single"})), data

def forward(x, power=2):
    return {"file": x**power, "sums": [x.sum(0)]}

def broken():
    return 1 / 0

def leaves():
    raise SystemExit(5)

def nothing():
    pass

def bad_data():
    return model()[0], lambda epoch: {}["x"]

def bad_schedule():
    return sp.Trainer(lambda p, x: p @ x, np.ones(2), sp.optim.SGD(lambda step: 1 / step)), np.ones(2)

def imported_data():
    import data_beside
    return model()[0], data_beside.batches

def silent(x):
    pass

def uneven():
    return lambda x: x, lambda epoch: [np.ones(size) for size in (3, 64, 64)]

def noisy():
    import os
    os.system("echo downloading")
    return model()
"""
X = np.arange(24, dtype=np.float32).reshape(8, 3)
ONNX = """<ir_version: 8, opset_import: ["": 17]>
g (float[N, 3] x) => (float[N, 3] y) { doubled = Add(x, x) y = Sqrt(doubled) }"""


@pytest.fixture
def sparcel(tmp_path, monkeypatch, capfd):
    """Runs a command line among some files, and gives its exit code, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.delitem(sys.modules, "data_beside", raising=False)
    Path("models.py").write_text(MODELS)
    Path("data_beside.py").write_text("def batches(epoch):\n    yield 1 / epoch\n")
    Path("typo.py").write_text("def model(:\n")
    Path("cluster.toml").write_text('version = 1\n[[hosts]]\nname = "a"\ndevices = 2\n[[hosts]]\nname = "b"\n')
    np.savez("in.npz", x=X)
    np.savez("other.npz", x=X.T)
    np.savez("objects.npz", x=np.array([{}]))
    sp.trace(lambda x: np.sin(x).sum(0), X).save("sin.graph")
    onnx.save(onnx.parser.parse_model(ONNX), "model.onnx")

    def run(line):
        with pytest.raises(SystemExit) as exit_:
            main(shlex.split(line))
        return exit_.value.code, *capfd.readouterr()

    return run


def test_plan_prints_the_plan_that_python_gives(sparcel):
    code, out, _ = sparcel("plan sin.graph --devices 2 --replicas 2")
    assert (code, out) == (0, f"{sp.plan(sp.load('sin.graph'), sp.Cluster.inline(2), sp.Strategy(replicas=2))}\n")


def test_plan_as_json_for_a_described_cluster(sparcel):
    code, out, err = sparcel("plan models.py --cluster cluster.toml --json --replicas 3 --layout w=mirrored")
    plan = json.loads(out)
    assert code == 0 and "a model may print" in err
    assert list(plan) == [
        "sparcel",
        "version",
        "devices",
        "replicas",
        "layouts",
        "estimate",
        "traffic",
        "notes",
        "advice",
        "placement",
    ]
    assert plan["devices"][2] == {"name": "cpu:2", "host": "b", "memory": None} and plan["version"] == 1
    assert plan["layouts"] == {"table": "single", "w": "mirrored"} and plan["replicas"] == 3
    assert plan["estimate"]["bytes_sent"] == sum(link["bytes"] for link in plan["traffic"]) > 0
    assert set(plan["placement"].values()) == set(plan["estimate"]["memory"]) == {"cpu:0", "cpu:1", "cpu:2"}


def test_a_saved_plan_and_its_report(sparcel):
    _, first, _ = sparcel("plan models.py --devices 2 --layout table=rows --save p.plan --html p.html")
    assert "rows" in first and sparcel("plan p.plan")[:2] == (0, first)
    assert 'p[\\"table\\"][batch' in Path("p.html").read_text()


@pytest.mark.parametrize("line", ["run p.plan --out out.npz", "scale p.plan"])
def test_a_saved_plan_cannot_run(sparcel, line):
    sparcel("plan sin.graph --devices 2 --save p.plan")
    code, _, err = sparcel(line)
    assert code == 1 and "is a saved plan" in err


@pytest.mark.parametrize(
    "line",
    [
        "plan models.py --devices 2 --save models.py",
        "plan models.py:model --devices 2 --html link.svg",
        "plan sin.graph --devices 2 --save sin.graph",
        "plan models.py --cluster cluster.toml --save cluster.toml",
        "plan models.py --devices 2 --html new --save folder/../new",
        "plan models.py --devices 2 --html in.npz --timeline in.npz",
        "plan p.plan --html p.plan",
        "run models.py --out models.py",
        "scale models.py --devices 1 --measure 0 --chart link.svg",
    ],
)
def test_an_output_may_not_replace_another_of_the_commands_files(sparcel, line):
    def files():
        return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}

    sparcel("plan sin.graph --devices 2 --save p.plan")
    Path("link.svg").hardlink_to("models.py")
    Path("folder").mkdir()
    before = files()
    code, _, err = sparcel(line)
    assert code == 2 and "same file" in " ".join(err.replace("│", "").split())
    assert files() == before and "a model may print" not in err


def test_outputs_that_lose_nothing_may_share_a_name(sparcel):
    _, first, _ = sparcel("plan sin.graph --devices 2 --save p.plan")
    assert sparcel("plan p.plan --save p.plan")[:2] == sparcel("plan p.plan")[:2] == (0, first)
    os.mkfifo("pipe")
    assert not options.same_file(Path("pipe"), Path("pipe"))


def test_a_pipe_is_written_to_and_not_replaced(sparcel):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert sparcel("plan sin.graph --devices 2 --save pipe")[0] == 0
        Path("p.plan").write_bytes(reader.read())
    assert Path("pipe").is_fifo() and len(sp.load("p.plan").subgraphs) == 2


def test_what_a_models_subprocess_prints_stays_out_of_the_json(sparcel):
    _, out, err = sparcel("plan models.py:noisy --devices 1 --json")
    assert json.loads(out)["replicas"] == 1 and "downloading" in err


def test_run_tells_of_a_model_without_outputs(sparcel):
    code, _, err = sparcel("run models.py:silent --inputs in.npz --out out.npz")
    assert code == 0 and "no outputs, so 'out.npz' holds no arrays" in err


def test_open_sizes_are_given_or_assumed_aloud(sparcel):
    def memory(flags):
        code, out, err = sparcel(f"plan model.onnx --devices 1 --json {flags}")
        assert code == 0
        return json.loads(out)["estimate"]["memory"]["cpu:0"], err

    (small, said), (large, silent) = memory(""), memory("--shape x=100000,3")
    assert "assuming --shape x=32,3" in said and not silent and large - small > 100_000 * 3 * 4
    assert memory("--batch-size 100000")[0] == large


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("model.onnx --inputs in.npz --devices 3 --inline --replicas 3", {"y": np.sqrt(2 * X)}),
        ("model.onnx --inputs in.npz --fetch doubled", {"doubled": 2 * X}),
        ("models.py:forward --inputs in.npz --devices 2 --inline", {"file": X**2, "sums/0": X.sum(0)}),
        ("models.py", {"output": 9}),
        ("models.py:uneven", {"output": np.ones(3)}),
    ],
)
def test_run(sparcel, arguments, expected):
    assert sparcel(f"run {arguments} --out result")[0] == 0
    with np.load("result") as found:
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-6)


def test_run_takes_tensorflows_names_and_tells_of_spare_arrays(sparcel):
    write_arrays(Path("in.npz"), {"x:0": X.astype(np.float64), "labels": X})
    code, _, err = sparcel("run sin.graph --inputs in.npz --out out.npz")
    assert code == 0 and "ignoring ['labels']" in err
    with np.load("out.npz") as found:
        np.testing.assert_allclose(*found.values(), np.sin(X).sum(0), atol=1e-6)


def test_run_tells_of_arrays_that_a_function_does_not_take(sparcel):
    write_arrays(Path("in.npz"), {"x": X, "Power": np.array(3)})
    code, _, err = sparcel("run models.py:forward --inputs in.npz --out out.npz")
    assert code == 0 and "ignoring ['Power']" in err


def test_scale(sparcel):
    line = "scale models.py --devices 1,4 --batch-size 16 --cluster cluster.toml --measure 0 --mode weak"
    code, out, _ = sparcel(f"{line} --json --chart chart.svg")
    assert code == 0 and [(row["devices"], row["batch_size"]) for row in json.loads(out)["rows"]] == [(1, 16), (4, 64)]
    assert Path("chart.svg").read_text().count("<circle") == 2 and sparcel(line)[1].count("simulated") == 2


def test_calibrate_writes_what_plan_reads(sparcel, monkeypatch):
    monkeypatch.setattr("sparcel.calibration.calibrate", lambda cluster, progress: cluster._hardware)
    assert sparcel("calibrate --devices 5 --inline --out five.toml")[0] == 0
    assert len(json.loads(sparcel("plan sin.graph --cluster five.toml --json")[1])["devices"]) == 5


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("plan sin.graph", 2, "--devices N or --cluster FILE"),
        ("plan sin.graph --devices 0", 2, "--devices"),
        ("plan sin.graph --devices 2 --cluster cluster.toml", 2, "either"),
        ("plan sin.graph --devices 2 --memory lots", 2, "--memory"),
        ("plan sin.graph --devices 2 --batch-size 5", 2, "fixed"),
        ("plan sin.graph --devices 2 --html no/p.html", 2, "no folder"),
        ("plan model.onnx --devices 2 --shape x", 2, "NAME=8,128"),
        ("plan models.py --devices 2 --layout table=columns", 2, "columns"),
        ("scale models.py --devices 1,two", 2, "whole numbers"),
        ("scale models.py --chart c.png", 2, ".svg"),
        ("plan missing.onnx --devices 2", 1, "missing.onnx"),
        ("plan in.npz --devices 2", 1, "not a Sparcel, ONNX or TensorFlow"),
        ("plan sin.graph --cluster models.py", 1, "not a valid cluster description"),
        ("plan missing.py --devices 2", 1, "no file 'missing.py'"),
        ("plan typo.py --devices 2", 1, "SyntaxError"),
        ("plan models.py:modle --devices 2", 1, "'forward'"),
        ("plan models.py:broken --devices 2", 1, "division by zero (at models.py:17)"),
        ("plan models.py:bad_data --devices 2", 1, "KeyError: 'x' (at models.py:26)"),
        ("run models.py:bad_schedule --out out.npz", 1, "division by zero (at models.py:29)"),
        ("scale models.py:imported_data", 1, "division by zero (at data_beside.py:2)"),
        ("plan models.py:leaves --devices 2", 1, "SystemExit"),
        ("plan models.py:nothing --devices 2", 1, "nothing() must return"),
        ("plan models.py:forward --devices 2", 1, "--inputs"),
        ("plan '\x1b[2J.onnx' --devices 2", 1, r"\x1b[2J"),
        ("run sin.graph --out out.npz", 1, "'x'"),
        ("run sin.graph --inputs other.npz --out out.npz", 1, "float32[3, 8]"),
        ("run sin.graph --inputs missing.npz --out out.npz", 1, "'missing.npz': No such file"),
        ("run sin.graph --inputs models.py --out out.npz", 1, "not an .npz file"),
        ("run sin.graph --inputs objects.npz --out out.npz", 1, "more than arrays of numbers"),
        ("run sin.graph --inputs in.npz --fetch z --out out.npz", 1, "'z'"),
        ("scale sin.graph", 1, "--inputs"),
        ("plan models.py --devices 2 --memory 1kB", 3, "needs"),
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code(sparcel, line, code, message):
    found, out, err = sparcel(line)
    assert (found, out) == (code, "") and message in " ".join(err.replace("│", "").split())
    assert "\x1b[2J" not in err and not Path("out.npz").exists()


def test_the_traceback_can_be_asked_for(sparcel, monkeypatch):
    monkeypatch.setenv("SPARCEL_TRACEBACK", "1")
    with pytest.raises(sp.TraceError):
        sparcel("plan models.py:broken --devices 2")


@pytest.mark.parametrize("command", ["", "plan", "run", "scale", "calibrate", "demo"])
def test_help(sparcel, command):
    code, out, _ = sparcel(f"{command} --help")
    assert code == 0 and f"sparcel {command}" in out


def test_the_installed_command_starts_without_the_heavy_libraries():
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("sparcel"), "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imports = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout == f"sparcel {version('sparcel')}\n"
    assert "numpy" in imports and not imports & {"ray", "numba", "onnx", "pyarrow"}
