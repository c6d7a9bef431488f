"""--sensitivity, against models that were quantized with one tensor left out."""

import ml_dtypes
import numpy as np
import pytest

import bnfold
from tests.helpers.int8 import detector, features, normal, output_of, quantized, snr
from tests.helpers.nets import build
from tests.helpers.pairs import fused, input_of, scaled

X = normal(32, 3, 8, 8)


def test_the_nodes_that_it_names_repair_the_detector():
    model = build(detector)
    result = bnfold.compare(model, quantized(model, X), inputs=X, sensitivity=True)
    first, trial = result.sensitivity[0], result.float_trials[1]
    assert (first.tensor, first.node, first.kind) == (
        model.graph.output[0].name,
        model.graph.node[-1].name,
        "activation",
    )
    assert first.share > 0.99 and sum(entry.share for entry in result.sensitivity) == pytest.approx(1)
    repaired = output_of(quantized(model, X, nodes_to_exclude=list(trial.nodes)), X)
    assert trial.snr_db == pytest.approx(snr(output_of(model, X)[:, 4:], repaired[:, 4:]), abs=0.5)
    assert trial.snr_db > 25 > 10 > result.float_trials[0].snr_db


def with_an_outlier():
    """One huge weight that reads a dead channel sets the scale of the last layer's weights, and changes nothing."""

    def make(n):
        x = n.Mul(features(n), np.float32([0] + [1] * 7).reshape(8, 1, 1))
        return n.bn(n.conv(x, channels=(8, 4)))

    model = build(make)
    return scaled(model, input_of(model, "Conv", nth=2), (0, 0), 300)


def test_a_weight_is_named_as_the_original_names_it_though_a_fold_changed_it():
    model = with_an_outlier()
    result = bnfold.compare(model, quantized(fused(model), X), inputs=X, sensitivity=True)
    first = result.sensitivity[0]
    assert (first.tensor, first.kind, first.share > 0.9) == (input_of(model, "Conv", nth=2), "weight", True)
    assert not any("estimates" in warning for warning in result.warnings)


def test_weights_that_stay_float_in_the_file_are_found_too():
    model = fused(with_an_outlier())
    other = quantized(model, X, extra_options={"AddQDQPairToWeight": True})
    first = bnfold.compare(model, other, inputs=X, sensitivity=True).sensitivity[0]
    assert (first.tensor, first.kind) == (input_of(model, "Conv", nth=2), "weight")


def test_it_says_when_rounding_is_not_the_cause():
    model = build(lambda n: n.Add(n.conv(features(n), channels=(8, 4)), n.normal(4, 1, 1)))
    other = quantized(scaled(model, input_of(model, "Add"), ..., 3), X, op_types_to_quantize=["Conv"])
    assert any(
        "not the main cause" in warning for warning in bnfold.compare(model, other, inputs=X, sensitivity=True).warnings
    )


def test_a_model_without_roundings_is_refused():
    with pytest.raises(bnfold.InputError, match="quantize it in QDQ form"):
        bnfold.compare(build(detector), build(detector), sensitivity=True)


def test_it_reports_progress_and_prints_the_nodes(command, save):
    model, steps = build(detector), []
    paths = save(model), save(quantized(model, X), "int8.onnx")
    bnfold.compare(*paths, inputs=X, sensitivity=True, progress=steps.append)
    assert any("round 1, trial 2 of" in step for step in steps)
    assert f"exclude the nodes `{model.graph.node[-1].name}`" in command("compare", *paths, "--sensitivity").out


WEIGHTS, ROWS = normal(16, 8, seed=1), normal(64, 16, seed=2)


def with_one_output(make, opset=21):
    def named(n):
        make(n, n.input("batch", 16))
        n.nodes[-1].output[0] = "y"
        return "y"

    return build(named, opset=opset, ir=10)


def fine(n, x):
    return n.DequantizeLinear(n.QuantizeLinear(x, 0.001, np.int16(0)), 0.001, np.int16(0))


def coarse_input(n, x, between=lambda n, integers: integers, zero=np.int8(0)):  # noqa: B008
    return fine(n, n.MatMul(n.DequantizeLinear(between(n, n.QuantizeLinear(x, 0.5, zero)), 0.5, zero), WEIGHTS))


def coarse_weights(n, x, dtype, step, transposed=False):
    steps = WEIGHTS.T / step if transposed else WEIGHTS / step
    weights = n.DequantizeLinear((steps if "float" in dtype.__name__ else np.rint(steps)).astype(dtype), step)
    return fine(n, n.MatMul(x, n.Transpose(weights) if transposed else weights))


FORMS = {
    "the input": coarse_input,
    "a Clip on the integers": lambda n, x: coarse_input(n, x, lambda n, q: n.Clip(q, np.int8(-4), np.int8(3))),
    "float8 activations": lambda n, x: coarse_input(n, x, zero=np.zeros((), ml_dtypes.float8_e4m3fn)),
    "int4 activations": lambda n, x: coarse_input(n, x, zero=np.zeros((), ml_dtypes.int4)),
    "float8 weights": lambda n, x: coarse_weights(n, x, ml_dtypes.float8_e4m3fn, 0.01),
    "int4 weights": lambda n, x: coarse_weights(n, x, ml_dtypes.int4, 0.5),
    "transposed weights": lambda n, x: coarse_weights(n, x, np.int8, 0.5, transposed=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_rounding_is_measured(form):
    model, other = with_one_output(lambda n, x: n.MatMul(x, WEIGHTS)), with_one_output(FORMS[form])
    result = bnfold.compare(model, other, inputs=ROWS, sensitivity=True)
    first = result.sensitivity[0]
    assert first.tensor == (input_of(model, "MatMul") if "weights" in form else "x1") and first.share > 0.99
    assert result.float_trials[0].snr_db == pytest.approx(snr(ROWS @ WEIGHTS, output_of(other, ROWS)), abs=0.1)
    assert result.float_trials[1].snr_db > 70 and not result.not_measured
    assert not any("estimates" in warning for warning in result.warnings)


@pytest.mark.parametrize(("off_the_grid", "blamed"), [(0, "activation"), (1, "weight")])
def test_weights_that_were_adjusted_are_blamed_only_for_the_noise_that_they_cause(off_the_grid, blamed):
    """The input has each column twice, so what the integers add to one row and take off its twin cancels."""
    rows, integers = np.tile(ROWS[:, :8], 2), np.rint(2 * WEIGHTS)
    weights = np.float32(integers / 2 + off_the_grid * (WEIGHTS - integers / 2))
    adjusted = np.int8(integers + np.repeat([[2], [-2]], 8, 0))

    def int8(n, x):
        rounded = n.DequantizeLinear(n.QuantizeLinear(x, 0.05, np.int8(0)), 0.05, np.int8(0))
        return n.MatMul(rounded, n.DequantizeLinear(adjusted, 0.5))

    model = with_one_output(lambda n, x: n.MatMul(x, weights))
    result = bnfold.compare(model, with_one_output(int8), inputs=rows, sensitivity=True)
    assert (result.sensitivity[0].kind, result.sensitivity[0].share > 0.95) == (blamed, True)
    with_stored_weights = snr(rows @ weights, rows @ (adjusted / 2))
    assert min(result.float_trials[-1].snr_db, 100) == pytest.approx(min(with_stored_weights, 100), abs=0.1)
    assert any("shares are estimates" in warning for warning in result.warnings)


def test_what_it_cannot_measure_is_named():
    def packed(n, x):
        sizes = {"K": 16, "N": 8, "bits": 4, "block_size": 16}
        integers = np.full((8, 1, 8), 0x79, np.uint8)
        return fine(n, n.MatMulNBits(x, integers, n.positive(8), domain="com.microsoft", name="packed", **sizes))

    model = with_one_output(lambda n, x: n.MatMul(x, WEIGHTS))
    result = bnfold.compare(model, with_one_output(packed), inputs=ROWS, sensitivity=True)
    assert result.not_measured == ("packed",) and any(
        "MatMulNBits `packed` was not" in warning for warning in result.warnings
    )
