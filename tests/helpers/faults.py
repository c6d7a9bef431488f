"""Plants faults in models."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import bnfold
from tests.helpers.nets import constants, feeds, run
from tests.helpers.pairs import scaled

FAULTS = ("one channel off by 1%", "dropped bias", "wrong epsilon", "clip bound", "swapped channels", "nan")


def planted(original, fault, last):
    """Fuses a model, and plants a fault in its first fold or, with `last`, in its last.

    Returns the model, the faulty node's name and the faulty channels, or None if the fault doesn't apply.
    """
    result = bnfold.fuse(original, verify=False)
    model = result.model
    nodes = {node.name: node for node in model.graph.node}
    folds = [fold for fold in result.folded if fault != "wrong epsilon" or fold.op_type == "BatchNormalization"]
    folds = [fold for fold in folds if fault != "clip bound" or fold.activation == "bounded Relu"]
    if not folds:
        return None
    order = {name: position for position, name in enumerate(nodes)}
    fold = sorted(folds, key=lambda fold: order[fold.into[0]])[-last]
    layer = nodes[fold.into[0]]

    if fault == "wrong epsilon":
        source = onnx.ModelProto.FromString(original.SerializeToString())
        norm = next(node for node in source.graph.node if node.name == fold.node)
        others = [attribute for attribute in norm.attribute if attribute.name != "epsilon"]
        norm.ClearField("attribute")
        norm.attribute.extend([*others, helper.make_attribute("epsilon", 1e-3)])
        return bnfold.fuse(source, verify=False).model, layer.name, None
    if fault == "clip bound":
        clip = next(node for node in nodes.values() if layer.output[0] in node.input)
        clip.input[2] = "seven"
        model.graph.initializer.append(numpy_helper.from_array(np.float32(7), "seven"))
        return model, clip.name, None

    biased = (
        next(node for node in nodes.values() if layer.output[0] in node.input) if layer.op_type == "MatMul" else layer
    )
    name = biased.input[-1] if fault == "dropped bias" else layer.input[1]
    tensor = next(stored for stored in model.graph.initializer if stored.name == name)
    values = numpy_helper.to_array(tensor).copy()
    by_channel = values.T if layer.op_type == "MatMul" else values
    channels = np.random.default_rng(0).choice(len(by_channel), 2, replace=False)
    if fault == "dropped bias":
        values[...], channels = 0, None
    elif fault == "swapped channels":
        by_channel[channels] = by_channel[channels[::-1]]
    else:
        channels = channels[:1]
        by_channel[channels] *= np.nan if fault == "nan" else 1.01
    tensor.CopyFrom(numpy_helper.from_array(values, name))
    return model, layer.name, channels


def largest_difference(model, other):
    values = feeds(model)
    pairs = zip(run(model, values), run(other, values), strict=True)
    return max(np.abs(first - second).max() / np.abs(first).max() for first, second in pairs)


def faulty(model, seed):
    """Returns a copy of the model in which a random slice of one float constant is multiplied by a factor."""
    rng = np.random.default_rng(seed)
    floats = {name: values for name, values in constants(model).items() if values.dtype.kind == "f"}
    settings = {node.input[-1] for node in model.graph.node if node.op_type in ("Resize", "Upsample")}
    if not (names := sorted(floats.keys() - settings)):
        return model
    values = floats[name := names[rng.integers(len(names))]]
    index = (*[slice(None)] * (axis := rng.integers(values.ndim or 1)), rng.integers((values.shape or (1,))[axis]))
    factors = [1.05, 0, -1] + [1.002] * (values.dtype != np.float16)
    return scaled(model, name, index if values.ndim else (), rng.choice(factors))
