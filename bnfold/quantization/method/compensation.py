"""Rounds each layer's weights with GPTQ's error compensation, and corrects its bias for the remaining mean error."""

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
# GPTQ's block size: the errors of this many columns are propagated in one matrix product. It affects only speed.
_COLUMNS_AT_ONCE = 64


def fit_layers(plan: Plan, moments: dict[Layer, Moments], calibration: Calibration) -> Plan:
    """Fit every layer's integer weights and bias to the statistics of its inputs.

    A weight with several readers stays rounded to nearest, since fitting it to one input could harm another.
    """
    network, limits = plan.network, weight_limits(plan)
    readers = Counter(weight for weights in network.stored_weights.values() for weight in weights)

    def fitted(layer: Layer) -> tuple[Layer, QuantizedWeight, Array | None]:
        input_moments = moments.pop(layer)
        weight = plan.weights[layer.weight]
        values = network.array(layer.weight.name)
        takes_bias = layer.step.op != "MatMul"
        if readers[layer.weight] == 1:
            steps = input_moments.in_blocks(_by_group(values / weight.spread_scales, layer, input_moments))
            covariance = _damped_covariance(input_moments, takes_bias, float(plan.grid(layer.data, 8).scale))
            integers = _compensated(steps, covariance, limits[layer.weight])
            weight = weight._replace(integers=_as_stored(integers, layer, input_moments, values.shape))
        return layer, weight, _corrected_bias(plan, layer, weight, input_moments) if takes_bias else None

    weights = dict(plan.weights)
    biases: dict[Step, Array] = {}
    count = len(moments)
    for done, (layer, weight, bias) in enumerate(in_threads(fitted, list(moments)), 1):
        calibration.progress(f"layer {done} of {count}", done / count)
        weights[layer.weight] = weight
        if bias is not None:
            biases[layer.step] = bias
    return replace(plan, weights=weights, biases=biases)


def _corrected_bias(plan: Plan, layer: Layer, weight: QuantizedWeight, moments: Moments) -> Array:
    """The bias that gives the quantized layer the same mean output as the float layer."""
    errors = _by_group(plan.network.array(layer.weight.name) - weight.values, layer, moments)
    error = np.einsum("gdo,gd->go", errors, np.float32(moments.sum / moments.count)).ravel() * moments.unit
    return np.asarray(error + (plan.network.array(layer.bias) if layer.bias else 0), np.float32)


def _by_group(weights: Array, layer: Layer, moments: Moments) -> Array:
    """Reshape a layer's weights to [groups, inputs per output, outputs per group]."""
    return weights[None] if layer.weight.axis else weights.reshape(moments.groups, -1, moments.depth).swapaxes(1, 2)


def _as_stored(blocks: Array, layer: Layer, moments: Moments, shape: tuple[int, ...]) -> Array:
    """Undo `_by_group` and `Moments.in_blocks`, giving int8 weights in the layer's own shape."""
    integers = blocks.reshape(moments.groups, -1, blocks.shape[2])[:, : moments.depth].astype(np.int8)
    return (integers if layer.weight.axis else integers.swapaxes(1, 2)).reshape(shape)


def _damped_covariance(moments: Moments, is_centred: bool, input_step: float) -> Array:
    """The covariance of a layer's inputs (GPTQ's Hessian), with damping added to its diagonal.

    With `is_centred`, the mean is subtracted, because bias correction will remove the error that the mean causes. The
    fewer input vectors were sampled, the noisier the estimate, so the larger the damping.
    """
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
    """Round weights with GPTQ. `steps` holds them in units of their scale, as [blocks, width, outputs].

    With covariance = L @ L.T, the rounding errors e of one output cost |L.T @ e|^2. Row k of L.T @ e depends only on
    e[k] and later errors, so rounding from last to first can minimize each row in turn. The inputs with the largest
    variance are put last, so that they are rounded first.
    """
    order = np.einsum("gii->gi", covariance).argsort(1)
    blocks = np.arange(len(steps))[:, None]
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
