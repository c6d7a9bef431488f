"""Faults in units that ordinary inputs leave at zero. Plain onnxruntime says whether a fault can reach the output."""

import numpy as np
import pytest

from tests.helpers.nets import build, constants, run
from tests.helpers.pairs import copied, fused, optimized, scaled, verified, with_old_names, without_any_name

REWRITES = {
    "the same names": copied,
    "no names": without_any_name,
    "fused, with no names": lambda model: without_any_name(fused(model)),
    "fused, with the old names": lambda model: with_old_names(model, fused(model)),
    "by onnxruntime": lambda model: without_any_name(optimized(model)),
    "equalized, with no names": lambda model: without_any_name(fused(model, equalize=True)),
}


def network(n):
    """Most weights and biases are negative, so most units are rarely on."""
    is_dense, width = n.rng.random() < 0.6, int(n.rng.integers(5, 17))
    x = n.input("batch", width, *[] if is_dense else [3, 3])
    for _ in range(n.rng.integers(2, 5)):
        weights = (n.normal(width, width) - n.rng.uniform(0, 0.9, (width, 1)).astype(np.float32)) / width**0.5 * 2
        bias = n.normal(width, scale=0.5) - 0.3
        x = n.Gemm(x, weights, bias, transB=1) if is_dense else n.Conv(x, weights[..., None, None], bias)
        x = n.bn(x, width) if n.rng.random() < 0.5 else x
        x = n.Relu(x) if n.rng.random() < 0.7 else n.Clip(x, 0.0, 6.0)
    return n.Gemm(x, n.normal(3, width), transB=1) if is_dense else n.Conv(x, n.normal(3, width, 1, 1))


def planted_faults(rewrite, seed):
    """The original, and second models with a wrong unit that shows on some of many inputs, each with its layer."""
    model, rng = build(network, seed=seed), np.random.default_rng(seed)
    right = REWRITES[rewrite](model)
    sizes = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    feeds = {"x1": 3 * rng.standard_normal((2000, *sizes), np.float32)}
    layers = [node for node in right.graph.node if node.op_type.endswith(("Conv", "Gemm"))]
    (expected,) = run(model, feeds)
    for layer in layers[:-1]:
        name = layer.input[rng.choice([1, 1, 2])]
        wrong = scaled(right, name, rng.integers(len(constants(right)[name])), rng.choice([2, 1.02, 0.5, -1]))
        if np.abs(run(wrong, feeds)[0] - expected).max() > 1e-3 * np.abs(expected).max():
            yield model, wrong, layer.name


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_fault_in_any_unit_that_can_reach_the_output_is_found_and_located(rewrite):
    faults = [fault for seed in range(10) for fault in planted_faults(rewrite, seed)]
    for model, wrong, layer in faults:
        result = verified(model, wrong)
        assert result.status == "mismatch", (layer, result.message)
        # A wrong positive scale in an equalized model is only wrong together with the next layer.
        assert result.first_difference.node == layer or "equalized" in rewrite, (layer, result.message)
    assert len(faults) > 15


@pytest.mark.parametrize("rewrite", REWRITES)
def test_the_same_networks_pass_without_a_fault(rewrite):
    for seed in range(10):
        result = verified(model := build(network, seed=seed), REWRITES[rewrite](model))
        assert result.ok, (seed, result.message)
