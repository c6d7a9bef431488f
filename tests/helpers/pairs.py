"""Makes second models as other tools would, and verifies pairs without the cost of a child process."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

import bnfold
from bnfold.options import RunOptions
from bnfold.verification.options import VerifyOptions
from bnfold.verification.steps import verify_files
from tests.helpers.nets import constants


def verified(original, other, tolerance=None, own_output=False, **run):
    options = VerifyOptions(RunOptions(**run), tolerance, own_output)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("original.onnx", "other.onnx")]
        for model, path in zip((original, other), paths, strict=True):
            path.write_bytes(model.SerializeToString())
        return verify_files(lambda *_: None, paths, options, use_runtime=True)


def copied(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def fused(model, **options):
    return bnfold.fuse(model, verify=False, **options).model


def renamed(model, names):
    model = copied(model)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return model


def anonymous(model):
    """Renames every inner tensor, so that none can be matched to the original's by name."""
    outputs = {value.name for value in model.graph.output}
    return renamed(model, {name: f"other/{name}" for node in model.graph.node for name in set(node.output) - outputs})


def without_any_name(model):
    """Renames every inner tensor and every node."""
    model = anonymous(model)
    for node in model.graph.node:
        node.name = f"other/{node.name}"
    return model


def with_old_names(original, model):
    """Gives each layer that absorbed a normalization its old output name, as onnxsim does."""
    before = {node.name: node.output[0] for node in original.graph.node}
    taken = {value.name for value in model.graph.output}
    made = {name for node in model.graph.node for name in node.output}
    nodes = [node for node in model.graph.node if node.name in before and node.output[0] not in taken]
    return renamed(model, {node.output[0]: before[node.name] for node in nodes if before[node.name] not in made})


def in_float16(model):
    return convert_float_to_float16(copied(model), keep_io_types=True)


def optimized(model):
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath, options.log_severity_level = str(Path(folder, "model.onnx")), 4
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def scaled(model, name, index, factor):
    """Returns a copy of the model in which a part of one constant is multiplied by `factor`."""
    model, values = copied(model), constants(model)[name]
    wide = values.astype(np.float64)
    wide[index] *= factor
    tensor = next(stored for stored in model.graph.initializer if stored.name == name)
    tensor.CopyFrom(numpy_helper.from_array(wide.astype(values.dtype), name))
    return model


def input_of(model, op_type, position=1, nth=0):
    return [node for node in model.graph.node if node.op_type == op_type][nth].input[position]
