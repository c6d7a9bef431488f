"""Measures how sensitive verification is: the errors of correct folds in each type, and the smallest fault caught.

python benchmarks/accuracy.py [--every-layer] MODEL.onnx ...
"""

import argparse

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

import bnfold

# The reference evaluator, which runs a float64 Conv, is too slow for larger models.
SMALL_BYTES = 10**6
FAULTS = [factor * 10.0**power for power in range(-2, -15, -1) for factor in (5, 2, 1)]
# A channel whose weights are smaller than this fraction of its bias is dead: its output is the same for any input.
LIVE = 1e-10


def retyped(path, elem_type):
    """Loads a float32 model, and converts all its floats to another element type."""
    model = onnx.version_converter.convert_version(onnx.load(path), 22)
    model.ir_version = 10
    constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    for tensor in (*model.graph.initializer, *constants):
        if tensor.data_type == TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(elem_type))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in model.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT:
            node.attribute[0].i = elem_type
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = elem_type
    del model.graph.value_info[:]
    return model


def forms(path):
    """Yields a model in each float type that it can be run in, with the type's name."""
    yield "float32", onnx.load(path)
    yield "float16", convert_float_to_float16(onnx.load(path), keep_io_types=True)
    if onnx.load(path).ByteSize() < SMALL_BYTES:
        yield "float64", retyped(path, TensorProto.DOUBLE)
        yield "bfloat16", retyped(path, TensorProto.BFLOAT16)


def folded_convs(result):
    names = {name for fold in result.folded for name in fold.into}
    return [node for node in result.model.graph.node if node.name in names and node.op_type == "Conv"]


def is_caught(original, fused, conv, fault):
    """Whether `verify` finds and locates a relative error of `fault` in the Conv's smallest live channel."""
    stored = {tensor.name: tensor for tensor in fused.graph.initializer}
    tensor = stored[conv.input[1]]
    right = tensor.raw_data
    weights = numpy_helper.to_array(tensor)
    wide = weights.astype(np.float64)
    bias = numpy_helper.to_array(stored[conv.input[2]]).astype(np.float64)
    norms = np.linalg.norm(wide.reshape(len(wide), -1), axis=1)
    # Subnormal numbers have too few digits to hold a small fault.
    smallest = np.finfo(np.float16).smallest_normal * wide[0].size ** 0.5 * (weights.dtype == np.float16)
    channel = np.where(norms > np.maximum(LIVE * np.abs(bias), smallest), norms, np.inf).argmin()
    wide[channel] *= 1 + fault
    tensor.raw_data = wide.astype(weights.dtype).tobytes()
    found = bnfold.verify(original, fused).first_difference
    tensor.raw_data = right
    return found is not None and (found.node, found.channel) == (conv.name, channel)


def smallest_caught(original, fused, conv):
    """Finds the smallest of FAULTS that is caught in a Conv, by bisection."""
    low, high = -1, len(FAULTS)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_caught(original, fused, conv, FAULTS[middle]) else (low, middle)
    return FAULTS[low] if low >= 0 else np.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--every-layer", action="store_true", help="only plant 0.1%% in each folded Conv in turn")
    arguments = parser.parse_args()
    if arguments.every_layer:
        for path in arguments.models:
            result = bnfold.fuse(onnx.load(path), verify=False)
            caught = [is_caught(path, result.model, conv, 1e-3) for conv in folded_convs(result)]
            print(f"{path}: caught and located in {sum(caught)} of {len(caught)} layers")
        return
    print("| Model | Type | Error at a change | At the outputs | Smallest fault caught |\n|---|---|--:|--:|--:|")
    for path in arguments.models:
        for name, model in forms(path):
            result = bnfold.fuse(model)
            parts = (result.verification.changes, result.verification.outputs)
            figures = [max((found.error for found in part), default=0) for part in parts]
            convs = folded_convs(result)
            figures.append(max(smallest_caught(model, result.model, conv) for conv in (convs[0], convs[-1])))
            print(f"| {path} | {name} | {' | '.join(f'{figure:.1e}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
