"""A prepared float model, with what quantizing needs to know of its layers and tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnfold.data.axes import TensorAxes
from bnfold.data.batch import Batch
from bnfold.fusion.rewriting.view import matches
from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.facts import ModelFacts
from bnfold.graph.analysis.operators import CONVOLUTIONS, LINEAR, READS_SHAPE_ONLY, RECURRENT
from bnfold.graph.dtypes import FLOAT, Array
from bnfold.graph.model import Model
from bnfold.graph.precision import Precision
from bnfold.graph.proto import NodeProto, attribute, label, nested_nodes, subgraphs
from bnfold.quantization.npu.attention_masks import masked_tensors
from bnfold.runtime.engine import Engine, Runs
from bnfold.runtime.limits import loop_seconds
from bnfold.runtime.runners import StagedRunner

# A table with shorter rows holds coordinates or the like, and one with fewer rows takes no room.
_SHORTEST_EMBEDDING = 8
# Loading a stage copies its weights several times over, in each thread, and the heap keeps that room.
_STAGE_WEIGHT_BYTES = 1 << 23


class Weight(NamedTuple):
    """A stored tensor, and the axis whose indices each get a scale. Layers that share it share its integers."""

    name: str
    axis: int


@dataclass(frozen=True, eq=False)
class Layer:
    """A Conv, ConvTranspose, Gemm or MatMul of the outermost graph that multiplies an activation by stored weights."""

    step: Step
    data: str
    weight: Weight
    bias: str | None
    is_depthwise: bool


class Network:
    def __init__(
        self,
        model: Model,
        batch: Batch,
        keep_float: Sequence[str],
        custom_ops: Sequence[Path],
        uncalibrated: Mapping[str, str] | None = None,
    ) -> None:
        """It runs the model once, on `batch`, to learn each tensor's type and shape.

        `uncalibrated` has the nodes whose ranges the samples don't show, by their outputs, each with the reason.
        """
        self.model, self.flow, self.facts = model, Dataflow.with_output_steps(model), ModelFacts(model)
        self.batch, self._keep_float, self.custom_ops = batch, keep_float, custom_ops
        self.uncalibrated = uncalibrated or {}
        self.shapes = {name: tuple(tensor.dims) for name, tensor in self.flow.stored.items()}
        # Sizes and indices are no activations, whatever their type.
        self.activations, exact = set[str](), self.facts.shape_tensors | self.facts.exact_tensors
        self.not_finite = set[str]()
        for name, value in self.runner("few").each_array(batch.feeds):
            self.shapes[name] = value.shape
            if value.dtype == np.float32 and name not in exact:
                (self.activations if np.isfinite(value).all() else self.not_finite).add(name)
        self.kept_float = {step for step in self.flow.steps if self.is_kept_float(step.proto)}
        self.layers = {step: layer for step in self.flow.steps if (layer := self._layer(step))}

    def with_model(self, model: Model) -> "Network":
        return Network(model, self.batch, self._keep_float, self.custom_ops, self.uncalibrated)

    def with_uncalibrated(self, reasons: Mapping[str, str]) -> "Network":
        return Network(self.model, self.batch, self._keep_float, self.custom_ops, reasons)

    @cached_property
    def axes(self) -> TensorAxes:
        """A mask's values at the padding are data, so a mask gets no token axis."""
        return TensorAxes(
            self.runner("few"), self.batch, self.shapes.keys() - self.flow.stored.keys() - self.facts.masks
        )

    def runner(self, runs: Runs = "in threads") -> StagedRunner:
        engine = Engine(self.custom_ops, loop_seconds(self.model.file_bytes), runs=runs)
        return StagedRunner(
            engine, self.flow, Precision(), "the prepared float model", most_weight_bytes=_STAGE_WEIGHT_BYTES
        )

    def is_kept_float(self, node: NodeProto) -> bool:
        is_named = any(matches(glob, label(node)) for glob in self._keep_float)
        return is_named or any(name in self.uncalibrated for name in node.output)

    def array(self, name: str) -> Array:
        tensor = self.facts.constant(self.flow, name)
        assert tensor
        return tensor.array()

    def is_float_constant(self, name: str) -> bool:
        tensor = self.flow.is_constant(name) and self.facts.constant(self.flow, name)
        return bool(tensor and tensor.elem_type == FLOAT)

    def readers(self, name: str) -> list[Step]:
        """The steps that read a tensor's values."""
        return [step for step in dict.fromkeys(self.flow.consumers.get(name, ())) if step.op not in READS_SHAPE_ONLY]

    def clamp_bounds(self, step: Step) -> tuple[float, float] | None:
        """Of a Relu, or of a Clip with constant bounds."""
        bounds = [*step.proto.input[1:], "", ""][:2]
        if step.op == "Clip" and all(self.is_float_constant(name) for name in bounds if name):
            low, high = (
                self.array(name).item() if name else absent for name, absent in zip(bounds, (-inf, inf), strict=True)
            )
            return low, high
        return (0, inf) if step.op == "Relu" else None

    def positive_factors(self, step: Step) -> Array | None:
        """Of a Mul by a constant, if that keeps the shape of its first input."""
        if step.op != "Mul" or not self.is_float_constant(step.proto.input[1]):
            return None
        factors = self.array(step.proto.input[1])
        keeps_shape = self.shapes.get(step.reads[0]) == self.shapes.get(step.outputs[0])
        return factors if keeps_shape and (factors > 0).all() else None

    def row_scaling(self, name: str) -> tuple[str, str] | None:
        """x and m, if the tensor is x * (1 / m), where m is at least the largest magnitude in each row of x."""
        steps, source = list[Step](), name
        for op, position in (("Mul", 1), ("Reciprocal", 0), ("Max", 0), ("ReduceMax", 0), ("Abs", 0)):
            if not (step := self.flow.producers.get(source)) or step.op != op:
                return None
            steps.append(step)
            source = step.proto.input[position]
        scales, is_same_tensor = steps[2].outputs[0], source == steps[0].proto.input[0]
        return (source, scales) if is_same_tensor and self.shapes[scales] == (*self.shapes[source][:-1], 1) else None

    def weights_of(self, node: NodeProto) -> dict[int, Weight]:
        """By the position of their input."""
        found = {}
        for position, name in enumerate(node.input):
            tensor = self.flow.stored.get(name)
            is_matrix = (
                tensor is not None and tensor.data_type == FLOAT and len(tensor.dims) > 1 and 0 not in tensor.dims
            )
            if is_matrix and not node.domain and (axis := _channel_axis(node, position, self.shapes[name])) is not None:
                found[position] = Weight(name, axis)
        return found

    @cached_property
    def masked(self) -> set[str]:
        return masked_tensors(self.flow)

    @cached_property
    def stored_weights(self) -> dict[Step, list[Weight]]:
        """Of each step that has any, with those of its subgraphs."""
        found = {
            step: [weight for node in self.nodes_within(step.proto) for weight in self.weights_of(node).values()]
            for step in self.flow.steps
        }
        return {step: weights for step, weights in found.items() if weights}

    def nodes_within(self, node: NodeProto) -> Iterator[NodeProto]:
        """The node and those of its subgraphs, less those that --keep-float names."""
        if not self.is_kept_float(node):
            yield node
            yield from (
                inner for graph in subgraphs(node) for inner in nested_nodes(graph) if not self.is_kept_float(inner)
            )

    def _layer(self, step: Step) -> Layer | None:
        data, _, bias = (*step.proto.input, "")[:3] if step.op in LINEAR else ("", "", "")
        weight = self.weights_of(step.proto).get(1) if data in self.activations else None
        if (
            weight is None
            or step.outputs[0] not in self.activations
            or (step.op == "MatMul" and len(self.shapes[weight.name]) > 2)
        ):
            return None
        if bias and not (self.is_float_constant(bias) and self.array(bias).ndim == 1):
            return None
        shape = self.shapes[weight.name]
        is_depthwise = step.op == "Conv" and shape[1] == 1 and 1 < attribute(step.proto, "group", 1) == shape[0]
        return Layer(step, data, weight, bias or None, is_depthwise)


def _channel_axis(node: NodeProto, position: int, shape: tuple[int, ...]) -> int | None:
    """Where the outputs' channels, or a table's rows, lie in a node's constant. None if that is no weight."""
    if node.op_type in CONVOLUTIONS and position == 1:
        return int(node.op_type == "ConvTranspose")
    if node.op_type == "Gemm" and position < 2:
        return int(bool(attribute(node, ("transA", "transB")[position])) != bool(position))
    if node.op_type in ("Einsum", "MatMul"):
        return len(shape) - 2 + min(position, 1)
    if node.op_type in RECURRENT and position in (1, 2):
        return 1
    is_lookup = node.op_type == "Gather" and position == 0 and len(shape) == 2 and attribute(node, "axis", 0) == 0
    return 0 if is_lookup and min(shape) >= _SHORTEST_EMBEDDING else None


def shares_of_work(network: Network) -> dict[Step, float]:
    """Each step's share of the multiply-adds. In a subgraph, whose sizes are unknown, each weight counts once."""
    work = {step: count for step in network.flow.steps if (count := multiply_adds(network, step))}
    total = sum(work.values())
    return {step: count / total for step, count in work.items()}


def multiply_adds(network: Network, step: Step) -> int:
    weights = sum(prod(network.shapes[weight.name]) for weight in network.stored_weights.get(step, ()))
    if step.op == "Einsum" and len(step.proto.input) == 2 and network.shapes.keys() >= {*step.reads, *step.outputs}:
        return _einsum_multiply_adds(step, network.shapes)
    if step.op not in LINEAR | RECURRENT or not network.shapes.keys() >= {*step.proto.input[:2]}:
        return 0 if step.op == "Gather" else weights
    data, kernel = (network.shapes[name] for name in step.proto.input[:2])
    if step.op in RECURRENT:
        return prod(data[:2]) * (prod(kernel) + prod(network.shapes.get(step.proto.input[2], ())))
    if step.op == "ConvTranspose":
        return prod(data) * prod(kernel[1:])
    depth = prod(kernel[1:]) if step.op == "Conv" else data[0 if attribute(step.proto, "transA") else -1]
    return prod(network.shapes.get(step.outputs[0], (0,))) * depth


def _einsum_multiply_adds(step: Step, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """Without an axis that both inputs sum over, it is no matrix product, and counts as none."""
    terms, sizes = attribute(step.proto, "equation", "").replace(" ", "").partition("->")[0], dict[str, int]()
    for term, name in zip(terms.split(","), step.proto.input, strict=True):
        before, _, after = term.partition("...")
        shape = shapes[name]
        sizes |= dict(zip(before, shape, strict=False)) | dict(zip(after[::-1], shape[::-1], strict=False))
    result = attribute(step.proto, "equation", "").partition("->")[2]
    summed = [size for label, size in sizes.items() if terms.count(label) > 1 and label not in result]
    return prod(shapes[step.outputs[0]]) * prod(summed) if summed else 0
