"""Builds small models, and judges a fused one with onnxruntime alone."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import bnfold

ROOT = Path(__file__).parents[2]
SAMPLES = sorted(path for path in (ROOT / "sample_models").glob("*.onnx") if ".fused" not in path.name)
BN = "BatchNormalization"


def elem_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Net:
    """A model builder: `net.Relu(x)` adds a node. An array given as an input becomes an initializer."""

    def __init__(self, dtype=np.float32, opset=17, ir=8, seed=0, prefix=""):
        self.dtype, self.opset, self.ir, self.prefix = dtype, opset, ir, prefix
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers, self.functions = [], [], [], []
        self.count = 0

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def add(*inputs, outputs=1, name=None, **attributes):
            inputs = [source if isinstance(source, str) else self.const(source) for source in inputs]
            names = [self.name(op_type.lower()) for _ in range(outputs)]
            self.nodes.append(helper.make_node(op_type, inputs, names, name=name or f"{names[0]}_node", **attributes))
            return names[0] if outputs == 1 else names

        return add

    def name(self, stem):
        self.count += 1
        return f"{self.prefix}{stem}{self.count}"

    def input(self, *shape, dtype=None):
        self.inputs.append(helper.make_tensor_value_info(self.name("x"), elem_type(dtype or self.dtype), shape))
        return self.inputs[-1].name

    def const(self, values):
        if not isinstance(values, np.ndarray | np.generic):
            values = np.array(values)
            values = values.astype(self.dtype) if values.dtype.kind == "f" else values
        self.initializers.append(numpy_helper.from_array(np.asarray(values), self.name("c")))
        return self.initializers[-1].name

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale).astype(self.dtype)

    def positive(self, *shape):
        return np.asarray(self.rng.uniform(0.5, 1.5, shape)).astype(self.dtype)

    def conv(self, x=None, channels=(4, 4), kernel=(1, 1), bias=True, **attributes):
        x = x or self.input(2, channels[0], *[4] * len(kernel))
        shape = (channels[1], channels[0] // attributes.get("group", 1), *kernel)
        weights = self.normal(*shape, scale=np.prod(shape[1:]) ** -0.5)
        return self.Conv(x, weights, *[self.normal(channels[1])] * bias, **attributes)

    def padded_conv(self, x=None, **attributes):
        return self.conv(x, kernel=(3, 3), pads=[1] * 4, **attributes)

    def bn(self, x, channels=4, gamma=None, beta=None, mean=None, var=None, **attributes):
        shape = np.atleast_1d(channels)
        defaults = (self.positive(*shape), self.normal(*shape), self.normal(*shape, scale=0.5), self.positive(*shape))

        def parameter(given, default):
            if given is None:
                return default
            return given if isinstance(given, str) else np.broadcast_to(given, shape).astype(self.dtype)

        parameters = map(parameter, (gamma, beta, mean, var), defaults)
        return self.BatchNormalization(x, *parameters, **attributes)

    def decomposed(self, x, shape=(4, 1, 1), scale=None):
        """Adds a normalization as a Mul and an Add, as Keras exports it."""
        factors = self.positive(*shape) if scale is None else np.reshape(scale, shape).astype(self.dtype)
        return self.Add(self.Mul(x, factors), self.normal(*shape))

    def opaque(self, *shape):
        """A tensor that no normalization can fold into."""
        return self.Tanh(self.input(*(shape or (2, 4, 4, 4))))

    def branch(self):
        """Returns a builder for a subgraph, whose names don't clash with this one's."""
        return Net(self.dtype, self.opset, self.ir, self.rng.integers(1000), self.name("sub") + "/")

    def graph(self, *outputs):
        values = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, self.name("graph"), self.inputs, values, self.initializers)

    def model(self, *outputs, list_initializers=False, value_info=False):
        graph = self.graph(*outputs)
        if list_initializers or self.ir < 4:
            graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in self.initializers)
        domains = {node.domain for node in self.nodes} | {function.domain for function in self.functions}
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(name, 1) for name in sorted(domains - {""})),
        ]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.ir, functions=self.functions)
        model = onnx.shape_inference.infer_shapes(model)
        for value in model.graph.output:
            if not value.type.WhichOneof("value"):
                value.type.tensor_type.elem_type = elem_type(self.dtype)
        if not value_info:
            del model.graph.value_info[:]
        return model


def build(make, **options):
    """The model whose outputs `make(net)` returns."""
    net = Net(**options)
    outputs = make(net)
    return net.model(*([outputs] if isinstance(outputs, str) else outputs))


def all_nodes(body):
    for node in body.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def operators(model):
    return Counter(node.op_type for body in (model.graph, *model.functions) for node in all_nodes(body))


def constants(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def fed_inputs(model):
    return [value for value in model.graph.input if value.name not in constants(model)]


def feeds(model, seed=0):
    """Returns random values for a model's inputs. Dynamic sizes become 8."""
    rng, values = np.random.default_rng(seed), {}
    for value in fed_inputs(model):
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [dim.dim_value if dim.dim_value > 0 else 8 for dim in value.type.tensor_type.shape.dim]
        values[value.name] = np.asarray(
            np.full(shape, seed % 2) if dtype == np.bool_ else rng.standard_normal(shape), dtype
        )
    return values


def run(model, values, names=None):
    """Runs a model in onnxruntime without optimizations. `names` may include inner tensors."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    declared = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names or () if name not in declared)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(names, values)


def assert_close(actual, expected, tolerance, what=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0), err_msg=what)


def assert_well_formed(graph, outer=frozenset()):
    """Asserts that each name is defined once and before it is read, and that no annotation names a missing tensor."""
    visible = outer | {value.name for value in (*graph.input, *graph.initializer)}
    for node in graph.node:
        assert set(node.input) - {""} <= visible, f"{node.name} reads what nothing defines"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                assert_well_formed(attribute.g, visible)
        assert visible.isdisjoint(node.output), f"{node.name} defines a name again"
        visible |= set(node.output) - {""}
        specs = [spec for device in node.device_configurations for spec in device.sharding_spec]
        assert {spec.tensor_name for spec in specs} <= {*node.input, *node.output}
    assert {value.name for value in (*graph.output, *graph.value_info)} <= visible
    for annotation in graph.quantization_annotation:
        assert {annotation.tensor_name, *(entry.value for entry in annotation.quant_parameter_tensor_names)} <= visible


def assert_equivalent(original, fused, tolerance=2e-5):
    """Asserts the guarantees of a fold.

    The model stays valid, keeps its interface and gains no unused constant, and every name that remains keeps its
    value.
    """
    try:
        onnx.checker.check_model(original, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        pass
    else:
        onnx.checker.check_model(fused, full_check=True)
    assert_well_formed(fused.graph)
    assert fed_inputs(fused) == fed_inputs(original)
    assert fused.graph.output == original.graph.output
    unread = [
        constants(model).keys() - {i for node in all_nodes(model.graph) for i in node.input}
        for model in (original, fused)
    ]
    assert unread[1] <= unread[0]
    before, after = constants(original), constants(fused)
    assert all(np.array_equal(before[name], after[name], equal_nan=True) for name in before.keys() & after.keys())
    made = [{name for node in model.graph.node for name in node.output if name} for model in (original, fused)]
    names = sorted(made[0] & made[1] | {value.name for value in original.graph.output})
    for seed in (0, 1):
        values = feeds(original, seed)
        for name, expected, actual in zip(names, run(original, values, names), run(fused, values, names), strict=True):
            assert_close(actual, expected, tolerance, name)


def fold(model, tolerance=2e-5, **options):
    """Fuses a model, asserts the guarantees of a fold, and returns the result."""
    result = bnfold.fuse(model, verify=False, **options)
    assert_equivalent(model, result.model, tolerance)
    again = bnfold.fuse(result.model, verify=False, **options)
    assert not again.folded
    assert again.model == result.model
    assert sum(kept.op_type == BN for kept in result.kept) >= operators(result.model)[BN]
    for kept in result.kept:
        marked = {near.node for near in kept.neighbours if near.is_obstacle or near.side == "itself"}
        assert set(re.findall(r"the [\w.:]*[A-Z]\w* `(.*?)`", kept.reason)) <= marked, kept
    assert again.before.normalizations == result.after.normalizations
    if "leftover" not in options:
        assert len(result.kept) >= result.after.normalizations
        assert result.after.nodes <= result.before.nodes
    return result
