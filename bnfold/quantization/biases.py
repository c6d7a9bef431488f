"""Corrects each layer's bias for the mean error that rounding its weights causes on the data."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.inputs.data import Sample
from bnfold.model.dtypes import Array
from bnfold.model.proto import ModelProto, NodeProto, ValueInfoProto, attribute
from bnfold.quantization.float_weights import QuantizedWeight
from bnfold.quantization.trials import in_threads
from bnfold.runtime.limits import loop_seconds
from bnfold.runtime.sessions import Session, options_for_many_runs


def layers_with_bias(flow: Dataflow) -> list[Step]:
    """The layers that have a constant bias, or can be given one."""
    return [
        step
        for step in flow.steps
        if step.op in ("Conv", "ConvTranspose", "Gemm")
        and all(name in flow.stored for name in step.proto.input[1:] if name)
        and attribute(step.proto, "beta", 1.0) == 1
    ]


def bias_of(flow: Dataflow, layer: Step) -> Array:
    tensor = flow.model.tensor(flow.stored[layer.proto.input[2]]) if any(layer.proto.input[2:]) else None
    return tensor.array() if tensor else np.zeros((), np.float32)


def mean_errors(
    flow: Dataflow, layers: Sequence[Step], quantized: Dataflow, samples: Sequence[Sample], custom_ops: Sequence[Path]
) -> dict[str, Array]:
    """For each layer, by its name: what its weights' rounding errors add to each channel of its output, on average.

    Beside each layer of the float model runs a copy whose weights are those errors.
    """
    model, by_name = flow.model.filled(flow.model.proto), {step.proto.name: step for step in quantized.steps}
    probes = {}
    for layer in layers:
        dequantize, weights = quantized.static.get(by_name[layer.proto.name].reads[1]), layer.proto.input[1]
        stored, exact = (
            dequantize and QuantizedWeight.of(quantized, dequantize),
            flow.model.tensor(flow.stored[weights]),
        )
        if stored and exact:
            probes[layer.proto.name] = _add_probe(model, layer.proto, stored.values_and_steps()[0] - exact.array())
    if not probes:
        return {}
    # onnxruntime would run the nodes behind the last of the layers too.
    unused = {step.proto.name for step in flow.steps[flow.steps.index(layers[-1]) :]}
    for at in reversed([at for at, node in enumerate(model.graph.node) if node.name in unused]):
        del model.graph.node[at]
    del model.graph.output[:]
    model.graph.output.extend(ValueInfoProto(name=name) for name in probes.values())
    session, seconds = Session(model, options_for_many_runs(custom_ops, True)), loop_seconds(model.ByteSize())
    results = list(in_threads(lambda sample: session.run([*probes.values()], sample.feeds, seconds), samples))
    rows = {layer: np.concatenate([each[name] for each in results]) for layer, name in probes.items()}
    return {layer: np.nan_to_num(each.mean(0).reshape(-1)) for layer, each in rows.items() if each.size}


def corrected(flow: Dataflow, errors: Mapping[str, Array]) -> ModelProto:
    """The model, with a bias of its own for each layer of `errors`."""
    model, layers = flow.model.filled(flow.model.proto), {step.proto.name: step for step in flow.steps}
    replaced, added = set(), []
    for node in (node for node in model.graph.node if node.name in errors):
        old = node.input[2] if any(node.input[2:]) else ""
        is_own = old and len(flow.consumers[old]) == 1
        node.input[2:] = [old if is_own else f"{node.output[0]}_corrected_bias"]
        values = bias_of(flow, layers[node.name]) - errors[node.name]
        added.append(numpy_helper.from_array(values.astype(np.float32), node.input[2]))
        replaced.add(node.input[2])
    for at in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[at].name in replaced:
            del model.graph.initializer[at]
    model.graph.initializer.extend(added)
    return model


def _add_probe(model: ModelProto, layer: NodeProto, weight_errors: Array) -> str:
    """Returns the name of a tensor with a row of channel means for each sample."""
    weights, errors, means = (f"{layer.output[0]}_rounding_{word}" for word in ("weights", "errors", "means"))
    model.graph.initializer.append(numpy_helper.from_array(weight_errors, weights))
    model.graph.node.add(op_type=layer.op_type, input=[layer.input[0], weights], output=[errors]).attribute.extend(
        layer.attribute
    )
    model.graph.node.add(
        op_type="Identity" if layer.op_type == "Gemm" else "GlobalAveragePool", input=[errors], output=[means]
    )
    return means
