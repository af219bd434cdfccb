"""Record onnxruntime's answers for the tests: python benchmarks/onnx_answers.py [--peer PYTHON]

The cases are what ONNX's own test data leave out: old opsets, rare attributes, and onnxruntime's own ops.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))

from onnx_cases import ANSWERS, CASES  # noqa: E402

PEER = """
import pathlib, sys, numpy as np, onnxruntime
answers = {}
for model in sorted(pathlib.Path(sys.argv[1]).glob("*.onnx")):
    outputs = onnxruntime.InferenceSession(model).run(None, dict(np.load(model.with_suffix(".npz"))))
    answers |= {f"{model.stem}.{k}": output for k, output in enumerate(outputs)}
np.savez_compressed(sys.argv[2], **answers)
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has onnxruntime")
    with tempfile.TemporaryDirectory() as folder:
        for name, (proto, feeds) in CASES.items():
            Path(folder, f"{name}.onnx").write_bytes(proto.SerializeToString())
            np.savez(Path(folder, f"{name}.npz"), **feeds)
        subprocess.run([parser.parse_args().peer, "-c", PEER, folder, ANSWERS], check=True)
    print(f"{len(CASES)} cases in {ANSWERS}")
