"""Gives each row of a MatMul's input a scale of its own, found at run time, where a few rows would set the range.

    x @ W = ((x / m) @ W) * m,  with m the largest magnitude in the row

In a transformer a row is a token, and a few tokens, such as the separator, are many times as large as the others.
"""

from collections.abc import Mapping

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.dtypes import FLOAT, Array
from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.proto import NodeProto, TensorProto, set_attribute
from bnfold.graph.tensors import InMemory
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.network import Layer
from bnfold.quantization.plan import Plan

# The nodes are added where the largest row is this many times the typical one. The rounding noise falls by its square.
_LEAST_GAIN = 2
_FIRST_AXES_AS_INPUT = 18


def scale_tokens(plan: Plan, calibration: Calibration) -> Plan:
    if not plan.options.rules.runs_float_nodes:
        return plan
    network, readers = plan.network, dict[str, list[Layer]]()
    for step, layer in network.layers.items():
        is_float_anyway = layer.data not in plan.full.written
        if step.op == "MatMul" and step in plan.full.bits and is_float_anyway and len(network.shapes[layer.data]) > 2:
            readers.setdefault(layer.data, []).append(layer)
    seen = {name: np.zeros(3) for name in readers}
    for found in calibration.observe(network, dict.fromkeys(readers, _row_peaks)):
        for name, (count, squares, largest) in found.items():
            seen[name] = np.array([seen[name][0] + count, seen[name][1] + squares, max(seen[name][2], largest)])
    typical = {name: float(np.sqrt(squares / count)) for name, (count, squares, _) in seen.items() if count}
    chosen = {name: peak for name, peak in typical.items() if seen[name][2] > _LEAST_GAIN * peak}
    if not chosen:
        return plan
    return Plan(
        network.with_model(_with_row_scales(network.model, readers, chosen)), plan.options, balanced=plan.balanced
    )


def _row_peaks(values: Array, _: Batch) -> tuple[int, float, float]:
    """Their count, their sum of squares and the largest. A row of zeros is padding."""
    peaks = np.abs(values).max(-1).astype(np.float64)
    peaks = peaks[np.isfinite(peaks) & (peaks > 0)]
    return peaks.size, float(peaks @ peaks), float(peaks.max(initial=0))


def _with_row_scales(model: Model, readers: Mapping[str, list[Layer]], typical_peaks: Mapping[str, float]) -> Model:
    index = Index(model.editable_copy())
    graph = index.root
    for name, typical in typical_peaks.items():
        layers = [graph.producers[layer.step.outputs[0]] for layer in readers[name]]
        sizes, peaks, scales, scaled = (index.derived(name, part) for part in ("abs", "peaks", "row_scales", "by_row"))
        largest = NodeProto(op_type="ReduceMax", input=[sizes], output=[peaks])
        if index.opset < _FIRST_AXES_AS_INPUT:
            set_attribute(largest, "axes", [-1])
        else:
            largest.input.append(graph.add_constant(InMemory(np.array([-1]), TensorProto.INT64), name, "axes"))
        # Small rows share one scale, so that none is divided by zero, and a one-sided range stays one-sided.
        least = graph.add_constant(InMemory(np.array(typical / 2), FLOAT), name, "least_scale")
        for node in (
            NodeProto(op_type="Abs", input=[name], output=[sizes]),
            largest,
            NodeProto(op_type="Max", input=[peaks, least], output=[scales]),
            NodeProto(op_type="Div", input=[name, scales], output=[scaled]),
        ):
            graph.insert_before(min(layers), node)
        for layer in layers:
            result = layer.output
            graph.set_input(layer, 0, scaled)
            graph.set_output(layer, index.derived(result, "by_row"))
            graph.append_node(layer, "Mul", scales, result, "row_scales")
    index.commit()
    return index.model
