"""Fits each layer's integers and its bias to the inputs that it gets."""

from collections import Counter
from dataclasses import replace

import numpy as np

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.dtypes import Array
from bnfold.quantization.calibration import Calibration, in_threads
from bnfold.quantization.method.layer_inputs import Moments
from bnfold.quantization.method.weights import weight_limits
from bnfold.quantization.network import Layer
from bnfold.quantization.plan import Plan, QuantizedWeight

# GPTQ's own damping, as a share of the mean variance.
_DAMPING = 0.01
# Their errors reach the later columns in one matrix product. It changes only the speed.
_COLUMNS_AT_ONCE = 64


def fit_layers(plan: Plan, moments: dict[Layer, Moments], calibration: Calibration) -> Plan:
    """A weight that several nodes read keeps its nearest integers, since what suits one input may harm another."""
    network, limits = plan.network, weight_limits(plan)
    readers = Counter(weight for weights in network.stored_weights.values() for weight in weights)

    def fitted(layer: Layer) -> tuple[Layer, QuantizedWeight, Array | None]:
        own, weight, values = moments.pop(layer), plan.weights[layer.weight], network.array(layer.weight.name)
        takes_bias = layer.step.op != "MatMul"
        if readers[layer.weight] == 1:
            steps = own.in_blocks(_by_group(values / weight.spread_scales, layer, own))
            covariance = _damped_covariance(own, takes_bias, float(plan.grid(layer.data, 8).scale))
            integers = _compensated(steps, covariance, limits[layer.weight])
            weight = weight._replace(integers=_as_stored(integers, layer, own, values.shape))
        return layer, weight, _corrected_bias(plan, layer, weight, own) if takes_bias else None

    weights, biases, count = dict(plan.weights), dict[Step, Array](), len(moments)
    for done, (layer, weight, bias) in enumerate(in_threads(fitted, list(moments)), 1):
        calibration.progress(f"layer {done} of {count}", done / count)
        weights[layer.weight] = weight
        biases |= {} if bias is None else {layer.step: bias}
    return replace(plan, weights=weights, biases=biases)


def _corrected_bias(plan: Plan, layer: Layer, weight: QuantizedWeight, moments: Moments) -> Array:
    """With it, the layer's mean result is that of the float layer."""
    errors = _by_group(plan.network.array(layer.weight.name) - weight.values, layer, moments)
    error = np.einsum("gdo,gd->go", errors, np.float32(moments.sum / moments.count)).ravel() * moments.unit
    return np.asarray(error + (plan.network.array(layer.bias) if layer.bias else 0), np.float32)


def _by_group(weights: Array, layer: Layer, moments: Moments) -> Array:
    """[groups, depth, outputs of a group]"""
    return weights[None] if layer.weight.axis else weights.reshape(moments.groups, -1, moments.depth).swapaxes(1, 2)


def _as_stored(blocks: Array, layer: Layer, moments: Moments, shape: tuple[int, ...]) -> Array:
    integers = blocks.reshape(moments.groups, -1, blocks.shape[2])[:, : moments.depth].astype(np.int8)
    return (integers if layer.weight.axis else integers.swapaxes(1, 2)).reshape(shape)


def _damped_covariance(moments: Moments, is_centred: bool, input_step: float) -> Array:
    """A bias takes the error that the inputs' mean causes. With few rows, most covariances are chance."""
    covariance = moments.products.astype(np.float64) / moments.count
    if is_centred:
        mean = moments.in_blocks(moments.sum[..., None] / moments.count)
        covariance -= mean * mean.swapaxes(1, 2)
    variances = np.einsum("gii->gi", covariance)
    typical = variances.mean(1, keepdims=True)
    # Rounding adds a variance of step^2 / 12 to each input. The sums were in float32, so their own error counts too.
    rounding = (input_step / (moments.unit or input_step)) ** 2 / 12
    floor = rounding + np.finfo(np.float32).eps * np.einsum("gii->g", moments.products)[:, None] / moments.count**0.5
    variances += _DAMPING * typical + moments.width / moments.count * (typical + variances) / 2 + floor
    return covariance


def _compensated(steps: Array, covariance: Array, limit: int) -> Array:
    """GPTQ. `steps` is [blocks, width, outputs].

    With covariance = L @ L.T, one output's errors e cost |L.T @ e|^2. Row k of that has only e[k] and the later errors,
    so rounding from the last to the first makes each row as small as it can be. The strongest inputs are put last.
    """
    order, blocks = np.einsum("gii->gi", covariance).argsort(1), np.arange(len(steps))[:, None]
    factor = np.linalg.cholesky(covariance[blocks[..., None], order[:, :, None], order[:, None]])
    feedback = (factor.swapaxes(1, 2) / np.einsum("gii->gi", factor)[..., None]).astype(np.float32, order="C")
    exact = steps[blocks, order]
    errors = np.zeros_like(exact)
    for stop in range(exact.shape[1], 0, -_COLUMNS_AT_ONCE):
        start = max(0, stop - _COLUMNS_AT_ONCE)
        wanted = exact[:, start:stop] + feedback[:, start:stop, stop:] @ errors[:, stop:]
        for k in reversed(range(start, stop)):
            value = wanted[:, k - start] + (feedback[:, k, None, k + 1 : stop] @ errors[:, k + 1 : stop])[:, 0]
            errors[:, k] = exact[:, k] - np.rint(value).clip(-limit, limit)
    integers = np.empty_like(exact)
    integers[blocks, order] = np.rint(exact - errors)
    return np.asarray(integers)
