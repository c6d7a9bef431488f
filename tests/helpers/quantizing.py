"""Runs `quantize` in this process, and judges what it wrote with onnxruntime alone."""

import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime

from bnfold.measuring.options import Goals
from bnfold.options import RunOptions
from bnfold.quantization import planner, steps
from bnfold.quantization.method import steps as method
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.result import QuantizeResult
from tests.helpers.int8 import snr_about_zero
from tests.helpers.nets import all_nodes, constants, fed_inputs, run


class Quantized(NamedTuple):
    original: onnx.ModelProto
    model: onnx.ModelProto
    result: QuantizeResult

    def snr_on(self, data, part=..., output=0):
        """Returns the lower `snr_about_zero` of two runs: one without optimizations, and one in a default session."""
        feeds = as_feeds(self.original, data)
        expected = run(self.original, feeds)[output][part]
        runs = run(self.model, feeds), default_session(self.model).run(None, feeds)
        return min(snr_about_zero(expected, actual[output][part]) for actual in runs)

    @property
    def kernels(self):
        """The operators that a default session runs."""
        return kernels_of(self.model)

    @property
    def rounded(self):
        """The tensors that are quantized as the model runs."""
        return {node.input[0] for node in self.model.graph.node if node.op_type == "QuantizeLinear"}

    def stored(self, dtype):
        """Returns the stored weights of that type: the constants with more than one axis longer than 1."""
        return [
            values for values in constants(self.model).values() if values.dtype == dtype and values.squeeze().ndim > 1
        ]

    def nodes(self, op_type):
        return [node for node in all_nodes(self.model.graph) if node.op_type == op_type]

    def weights_of(self, layer, position=1):
        (source,) = (node for node in self.model.graph.node if node.output[0] == layer.input[position])
        return constants(self.model)[source.input[0]]


def as_feeds(model, data):
    return data if isinstance(data, dict) else {fed_inputs(model)[0].name: data}


def default_session(model, optimized_path=""):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.optimized_model_filepath = 4, 1, optimized_path
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def kernels_of(model):
    """Counts the operators of a default session's optimized graph."""
    with tempfile.TemporaryDirectory() as folder:
        default_session(model, f"{folder}/optimized.onnx")
        return Counter(node.op_type for node in onnx.load(f"{folder}/optimized.onnx").graph.node)


def float_layers(model):
    """Returns the operator types of the weighted layers that a default session computes in float."""
    layers = "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"
    return [op_type for op_type in kernels_of(model).elements() if op_type.removeprefix("Fused") in layers]


@contextmanager
def without_steps(functions):
    with ExitStack() as stack:
        for name in (function.__name__ for function in functions):
            results = {"narrow_ranges": lambda plan, *_: (plan, {}), "places_for_factors": lambda *_: ()}
            module = planner if name in results else method
            stack.enter_context(patch.object(module, name, results.get(name, lambda plan, *_: plan)))
        yield


def in_int8(model, data, without=(), min_snr=None, **options):
    """Quantizes a model on `data`, skipping the steps `without`. There is no goal unless one is given."""
    with tempfile.TemporaryDirectory() as name:
        source, inputs, output = (Path(name, file) for file in ("float.onnx", "data.npz", "int8.onnx"))
        onnx.save(model, source)
        np.savez(inputs, **as_feeds(model, data))
        asked = QuantizeOptions(RunOptions(inputs), Goals(min_snr), input_check=False, **options)
        with (
            without_steps(without),
            patch.object(steps, "latency_of", return_value=None),
        ):
            result = steps.quantize_file(lambda *_: None, source, output, asked)
        assert result.ok, result.message
        made = onnx.load(output)
    if all(value.type.tensor_type.HasField("shape") for value in model.graph.output):
        onnx.checker.check_model(made, full_check=True)
    return Quantized(model, made, result)


def classifier(n, batch="batch"):
    x = n.Relu(n.padded_conv(n.input(batch, 3, 8, 8), channels=(3, 8)))
    x = n.Relu(n.Add(x, n.bn(n.padded_conv(x, channels=(8, 8)), 8)))
    x = n.Relu(n.padded_conv(x, channels=(8, 8), group=8))
    return n.Gemm(n.Flatten(n.GlobalAveragePool(x)), n.normal(8, 5), n.normal(5))


def encoder(n, x, width=32):
    """One block of a transformer."""

    def dense(values, before=width, after=width):
        return n.Add(n.MatMul(values, n.normal(before, after, scale=before**-0.5)), n.normal(after, scale=0.1))

    def normalized(values):
        return n.LayerNormalization(values, n.positive(width), n.normal(width, scale=0.1))

    scores = n.Softmax(n.Mul(n.MatMul(dense(x), n.Transpose(dense(x), perm=[0, 2, 1])), width**-0.5))
    x = normalized(n.Add(x, dense(n.MatMul(scores, dense(x)))))
    return normalized(n.Add(x, dense(n.Tanh(dense(x, width, 2 * width)), 2 * width)))
