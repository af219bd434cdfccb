import numpy as np
from onnx_models import loaded, model

import sparcel as sp

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def gradients(proto, folder):
    fn, params = sp.as_function(loaded(proto, folder))
    return sp.grad(lambda params: fn(params, {"x": X})[0].sum())(params)


def test_statistics_that_are_stored_as_copies_of_weights_stay_fixed(tmp_path, caplog):
    text = """g (float[3, 2] x) => (float[3, 2] y) {
        mean = Identity (bias)
        variance = Identity (scale)
        y = BatchNormalization <epsilon = 0.0> (x, scale, bias, mean, variance)
    }"""
    found = gradients(model(text, scale=np.float32([4, 4]), bias=np.float32([1, 1])), tmp_path)
    np.testing.assert_equal(found, {"scale": ((X - 1) / 2).sum(0), "bias": [3, 3]})
    assert not caplog.text


def test_a_number_from_the_models_code_takes_no_gradient(tmp_path):
    text = "g (float[3, 2] x) => (float[3, 2] y) { a = Mul (x, val_7) b = Mul (a, val_8) y = Add (b, bias) }"
    found = gradients(model(text, val_7=np.float32([2]), val_8=np.float32([1, 1]), bias=np.float32([0])), tmp_path)
    np.testing.assert_equal(found, {"val_7": [0], "val_8": 2 * X.sum(0), "bias": [6]})


def test_weights_that_the_exporter_tied_are_pointed_out(tmp_path, caplog):
    text = "g (float[3, 2] x) => (float[3, 2] y) { second = Identity (first) y = Sum (x, first, second) }"
    np.testing.assert_equal(gradients(model(text, first=np.float32([0, 0])), tmp_path), {"first": [6, 6]})
    assert "'second' is 'first'" in caplog.text
