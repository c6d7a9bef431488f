"""Adds dynamic per-token scaling to the dense layers whose input has one row for each token.

    x @ W = ((x / m) @ W) * m,  with m the largest magnitude in the row

A few tokens, such as [SEP], have far larger activations than the others. The calibration samples may lack those tokens,
so every dense layer that reads tokens is scaled, whether or not outliers were seen.
"""

from collections.abc import Mapping

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.analysis.operators import DENSE_LAYERS, RESHAPING
from bnfold.graph.dtypes import FLOAT, Array
from bnfold.graph.index import Index
from bnfold.graph.model import Model
from bnfold.graph.proto import NodeProto, TensorProto, attribute, set_attribute
from bnfold.graph.tensors import InMemory
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.method.channels import traced_channels
from bnfold.quantization.method.factors import Place, with_factors
from bnfold.quantization.network import Layer, Network
from bnfold.quantization.plan import Plan

_FIRST_AXES_AS_INPUT = 18
# A share of the model's time that is within the noise of timing.
_UNNOTICED_TIME = 0.03


def scale_tokens(plan: Plan, calibration: Calibration) -> Plan:
    """Add per-row scales to the dense layers that read tokens, and return a plan for the new model."""
    network, readers = plan.network, layers_to_scale(plan)
    peaks = {name: list[float]() for name in readers}
    for found in calibration.observe(network, dict.fromkeys(readers, _row_peaks)):
        for name, batch_peaks in found.items():
            peaks[name] += batch_peaks
    typical = {name: float(np.median(row_peaks)) for name, row_peaks in peaks.items() if row_peaks}
    if not typical:
        return plan
    model = _with_row_scales(network.model, readers, typical)
    return Plan(network.with_model(model), plan.options, balanced=plan.balanced)


def with_cheap_factors(plan: Plan) -> Plan:
    """Add a per-channel Mul (see factors.py) before the per-token scaled layers that can't be balanced without one.

    They are added whatever the goal, if together they cost no noticeable time. A token's scale is set by its largest
    channel, so without balancing a language model can meet a goal on average and still be far worse on some tokens.
    """
    network, readers = plan.network, layers_to_scale(plan)
    if not readers:
        return plan
    channels = traced_channels(network)[1]
    names = [
        name
        for name, layers in readers.items()
        if not (name in channels.tensors and channels.scale_of[channels.tensors[name]].all())
        and all(len(network.readers(layer.weight.name)) == 1 for layer in layers)  # a shared weight can't be rescaled
    ]
    if sum(plan.elementwise_node_cost(names).values()) > _UNNOTICED_TIME:
        return plan
    return with_factors(plan, [Place(name, len(network.shapes[name]) - 1) for name in names])


def layers_to_scale(plan: Plan) -> dict[str, list[Layer]]:
    """The layers that get per-row scales, grouped by their input tensor."""
    network = plan.network
    readers: dict[str, list[Layer]] = {}
    if not plan.options.rules.runs_float_nodes:
        return readers
    for step, layer in network.layers.items():
        is_float_anyway = layer.data not in plan.all_int8.written
        if step in plan.all_int8.bits and is_float_anyway and _reads_tokens(network, layer):
            readers.setdefault(layer.data, []).append(layer)
    return readers


def _reads_tokens(network: Network, layer: Layer) -> bool:
    """Whether a dense layer's input rows are tokens, and not whole samples.

    A 2-D input may also hold tokens, flattened over all samples, as in GPT-2's export.
    """
    if layer.step.op not in DENSE_LAYERS or attribute(layer.step.proto, "transA"):
        return False
    shape = network.shapes[layer.data]
    producer = network.flow.producers.get(layer.data)
    if len(shape) != 2:
        return len(shape) > 2
    if producer and network.positive_factors(producer) is not None:
        producer = network.flow.producers.get(producer.reads[0])
    before = network.shapes.get(producer.reads[0], ()) if producer and producer.op in RESHAPING else ()
    return shape[0] > network.batch.size or (len(before) > 2 and before[-1] == shape[-1])


def _row_peaks(values: Array, _: Batch) -> list[float]:
    """The largest magnitude in each row, skipping rows of zeros, which are padding."""
    peaks = np.abs(values).max(-1)
    return list(peaks[np.isfinite(peaks) & (peaks > 0)])


def _with_row_scales(model: Model, readers: Mapping[str, list[Layer]], typical_peaks: Mapping[str, float]) -> Model:
    """Rewrite each layer as ((x * (1 / m)) @ W) * m + bias, where m = max(row peak, typical peak / 2)."""
    index = Index(model.editable_copy())
    graph = index.root
    for name, typical in typical_peaks.items():
        layers = {graph.producers[layer.step.outputs[0]]: layer.bias for layer in readers[name]}
        parts = "abs", "peaks", "row_scales", "row_factors", "by_row"
        sizes, peaks, scales, factors, scaled = (index.derived(name, part) for part in parts)
        largest = NodeProto(op_type="ReduceMax", input=[sizes], output=[peaks])
        if index.opset < _FIRST_AXES_AS_INPUT:
            set_attribute(largest, "axes", [-1])
        else:
            largest.input.append(graph.add_constant(InMemory(np.array([-1]), TensorProto.INT64), name, "axes"))
        # The scale has a lower limit, so that no row is divided by zero, and a one-sided range stays one-sided.
        least = graph.add_constant(InMemory(np.array(typical / 2), FLOAT), name, "least_scale")
        for node in (
            NodeProto(op_type="Abs", input=[name], output=[sizes]),
            largest,
            NodeProto(op_type="Max", input=[peaks, least], output=[scales]),
            NodeProto(op_type="Reciprocal", input=[scales], output=[factors]),  # a Div takes twice a Mul's time
            NodeProto(op_type="Mul", input=[name, factors], output=[scaled]),
        ):
            graph.insert_before(min(layers), node)
        for layer, bias in layers.items():
            result = layer.output
            graph.set_input(layer, 0, scaled)
            graph.set_input(layer, 2, "")
            graph.set_output(layer, index.derived(result, "by_row"))
            product = graph.append_node(
                layer, "Mul", scales, index.derived(result, "product") if bias else result, "row_scales"
            )
            if bias:
                graph.append_node(product, "Add", bias, result, "bias")
    index.commit()
    return index.model
