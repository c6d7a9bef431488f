"""Rounds the weights to the nearest integers.

A channel's scale comes from its largest weight. Searching for a better scale gains nothing.
"""

from dataclasses import replace

import numpy as np

from bnfold.errors import InputError
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import text
from bnfold.quantization.network import Weight
from bnfold.quantization.plan import SMALLEST_SCALE, Plan, QuantizedWeight

_INT8_LIMIT = 127


def round_weights(plan: Plan) -> Plan:
    """Round every quantized weight of a plan to nearest."""
    limits = {weight: _INT8_LIMIT for weights in plan.weight_only.values() for weight in weights}
    limits |= weight_limits(plan)
    weights = {weight: rounded_to_nearest(plan, weight, limit) for weight, limit in limits.items()}
    return replace(plan, weights=weights)


def weight_limits(plan: Plan) -> dict[Weight, int]:
    """The largest integer allowed in each layer's weight.

    Depthwise kernels accumulate in 32 bits on any processor, so they can always use the full int8 range.
    """
    layers = [layer for step, layer in plan.network.layers.items() if step in plan.all_int8.bits]
    dense = {layer.weight: plan.options.rules.weight_limit for layer in layers if not layer.is_depthwise}
    return {layer.weight: _INT8_LIMIT for layer in layers} | dense


def rounded_to_nearest(plan: Plan, weight: Weight, limit: int) -> QuantizedWeight:
    """Quantize a weight symmetrically, with scales that map its largest magnitudes to `limit`."""
    values = plan.network.array(weight.name)
    others = tuple(axis for axis in range(values.ndim) if axis != weight.axis)
    peaks: Array = np.maximum(values.max(others), -values.min(others))
    if not np.isfinite(peaks).all():
        raise InputError(f"the weight `{text(weight.name)}` holds NaN or infinity; fix the training or the export")
    if plan.options.per_tensor:
        peaks = peaks.max(keepdims=True)
    return QuantizedWeight.nearest(
        values, np.maximum(peaks / np.float32(limit), np.float32(SMALLEST_SCALE)), weight.axis, limit
    )
