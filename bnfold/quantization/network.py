"""The prepared float model, with the facts about its layers and tensors that quantization needs."""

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

# A Gather table counts as an embedding only if it has this many rows and columns. With fewer columns it holds
# coordinates or similar, and with fewer rows it is too small to matter.
_SHORTEST_EMBEDDING = 8
# Limits the weights in one stage. Loading a stage copies them several times in each thread, and the heap does not
# shrink again.
_STAGE_WEIGHT_BYTES = 1 << 23


class Weight(NamedTuple):
    """An initializer, and the axis of its per-channel scales. It is quantized once, however many layers read it."""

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
    """A float model with its layers, activations and tensor shapes, which it learns from one run on `batch`.

    A `Step` is any node of the graph, and a `Layer` is one that multiplies an activation by stored weights.
    `uncalibrated` maps the outputs of the nodes that can't be calibrated, and so stay in float, to the reason.
    """

    def __init__(
        self,
        model: Model,
        batch: Batch,
        keep_float: Sequence[str],
        custom_ops: Sequence[Path],
        uncalibrated: Mapping[str, str] | None = None,
    ) -> None:
        self.model = model
        self.flow = Dataflow.with_output_steps(model)
        self.facts = ModelFacts(model)
        self.batch = batch
        self.custom_ops = custom_ops
        self._keep_float = keep_float
        self.uncalibrated = uncalibrated or {}
        self.shapes = {name: tuple(tensor.dims) for name, tensor in self.flow.stored.items()}
        # Sizes and indices must stay exact, so they don't count as activations even if they are floats.
        exact = self.facts.shape_tensors | self.facts.exact_tensors
        self.activations = set[str]()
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
        """The batch and token axes of each computed tensor, which let calibration ignore padding tokens.

        Attention masks are left out, since their values at the padding tokens must be calibrated too.
        """
        return TensorAxes(
            self.runner("few"), self.batch, self.shapes.keys() - self.flow.stored.keys() - self.facts.masks
        )

    def runner(self, runs: Runs = "in threads") -> StagedRunner:
        engine = Engine(self.custom_ops, loop_seconds(self.model.file_bytes), runs=runs)
        return StagedRunner(
            engine, self.flow, Precision(), "the prepared float model", most_weight_bytes=_STAGE_WEIGHT_BYTES
        )

    def is_kept_float(self, node: NodeProto) -> bool:
        """Whether a node stays in float because --keep-float names it, or because it can't be calibrated."""
        is_named = any(matches(glob, label(node)) for glob in self._keep_float)
        return is_named or any(name in self.uncalibrated for name in node.output)

    def array(self, name: str) -> Array:
        """The values of a constant tensor."""
        tensor = self.facts.constant(self.flow, name)
        assert tensor
        return tensor.array()

    def is_float_constant(self, name: str) -> bool:
        tensor = self.flow.is_constant(name) and self.facts.constant(self.flow, name)
        return bool(tensor and tensor.elem_type == FLOAT)

    def readers(self, name: str) -> list[Step]:
        """The steps that read a tensor's values, and not just its shape."""
        return [step for step in dict.fromkeys(self.flow.consumers.get(name, ())) if step.op not in READS_SHAPE_ONLY]

    def clamp_bounds(self, step: Step) -> tuple[float, float] | None:
        """The bounds of a Relu, or of a Clip with constant bounds. None for any other step."""
        bounds = [*step.proto.input[1:], "", ""][:2]
        if step.op == "Clip" and all(self.is_float_constant(name) for name in bounds if name):
            low, high = (
                self.array(name).item() if name else absent for name, absent in zip(bounds, (-inf, inf), strict=True)
            )
            return low, high
        return (0, inf) if step.op == "Relu" else None

    def positive_factors(self, step: Step) -> Array | None:
        """For a Mul by a positive constant that keeps the shape of its first input, the constant. Otherwise None."""
        if step.op != "Mul" or not self.is_float_constant(step.proto.input[1]):
            return None
        factors = self.array(step.proto.input[1])
        keeps_shape = self.shapes.get(step.reads[0]) == self.shapes.get(step.outputs[0])
        return factors if keeps_shape and (factors > 0).all() else None

    def row_scaling(self, name: str) -> tuple[str, str] | None:
        """Recognize a tensor computed as x * (1 / m), with m the per-row scale of token_scales.py. Returns x and m."""
        steps: list[Step] = []
        source = name
        for op, position in (("Mul", 1), ("Reciprocal", 0), ("Max", 0), ("ReduceMax", 0), ("Abs", 0)):
            if not (step := self.flow.producers.get(source)) or step.op != op:
                return None
            steps.append(step)
            source = step.proto.input[position]
        scales = steps[2].outputs[0]
        is_same_tensor = source == steps[0].proto.input[0]
        return (source, scales) if is_same_tensor and self.shapes[scales] == (*self.shapes[source][:-1], 1) else None

    def weights_of(self, node: NodeProto) -> dict[int, Weight]:
        """A node's quantizable weights, keyed by input position."""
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
        """The tensors that carry an attention mask to its Softmax."""
        return masked_tensors(self.flow)

    @cached_property
    def stored_weights(self) -> dict[Step, list[Weight]]:
        """The quantizable weights of each step that has any, including those in its subgraphs."""
        found = {
            step: [weight for node in self.nodes_within(step.proto) for weight in self.weights_of(node).values()]
            for step in self.flow.steps
        }
        return {step: weights for step, weights in found.items() if weights}

    def nodes_within(self, node: NodeProto) -> Iterator[NodeProto]:
        """Yield a node and the nodes of its subgraphs, except for those that are kept in float."""
        if not self.is_kept_float(node):
            yield node
            yield from (
                inner for graph in subgraphs(node) for inner in nested_nodes(graph) if not self.is_kept_float(inner)
            )

    def _layer(self, step: Step) -> Layer | None:
        """The step as a `Layer`, or None if it is not one that can be quantized."""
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
    """The axis of a node's constant input that holds output channels or embedding rows. None if it is not a weight."""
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
    """Each node's share of the model's multiply-adds."""
    work = {step: count for step in network.flow.steps if (count := multiply_adds(network, step))}
    total = sum(work.values())
    return {step: count / total for step, count in work.items()}


def multiply_adds(network: Network, step: Step) -> int:
    """Count a node's multiply-adds. Shapes inside a subgraph are unknown, so there it counts one per weight element."""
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
    """Count an Einsum's multiply-adds. It is 0 unless the two inputs share an axis that is summed over."""
    terms = attribute(step.proto, "equation", "").replace(" ", "").partition("->")[0]
    sizes: dict[str, int] = {}
    for term, name in zip(terms.split(","), step.proto.input, strict=True):
        before, _, after = term.partition("...")
        shape = shapes[name]
        sizes |= dict(zip(before, shape, strict=False)) | dict(zip(after[::-1], shape[::-1], strict=False))
    result = attribute(step.proto, "equation", "").partition("->")[2]
    summed = [size for label, size in sizes.items() if terms.count(label) > 1 and label not in result]
    return prod(shapes[step.outputs[0]]) * prod(summed) if summed else 0
