"""The target `tensorrt`. Models are checked for it but never run in it, since that needs a GPU.

NVIDIA's builder does the check if it is installed. Otherwise the rules in this file do. They come from the chapter
"Explicit Quantization" of TensorRT's manual.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.targets.target import Target
from bnfold.wording import listed

if TYPE_CHECKING:
    from bnfold.graph.analysis.constants import Constants
    from bnfold.graph.index import Node
    from bnfold.graph.model import Model
    from bnfold.runtime.engine import Values

_QUANTIZED_TYPES = ("int8", "int4", "float8e4m3fn", "float4e2m1")


class TensorRt(Target):
    """NVIDIA's TensorRT: symmetric int8 at the inputs of layers, and float16 for the rest."""

    name = "tensorrt"
    title = "TensorRT"
    activations = ("int8",)
    fallbacks = ("float", "none")
    quantizes = "layer inputs"
    integer_layers = Target.integer_layers | {"ConvTranspose"}
    is_symmetric = True
    has_float_biases = True
    computes_in_float16 = True
    least_opset = 19  # for scales in float16
    has_runner = False

    def load(self, model: Model, custom_ops: Sequence[Path]) -> None:
        return None

    def check(self, model: Model, feeds: Values) -> None:
        if _has_builder():
            from bnfold.targets.tensorrt_builder import build

            build(model, feeds)
        else:
            _check_rules(model)

    def unchecked(self, model: Model) -> list[str]:
        if not _has_builder():
            return []
        from bnfold.graph.analysis.dataflow import Dataflow
        from bnfold.targets.tensorrt_builder import unbuildable_steps

        steps = listed(map(str, unbuildable_steps(Dataflow.of(model))))
        return [f"NVIDIA's builder can't check {steps} here, so the model was built only up to there"] if steps else []

    @property
    def has_own_runtime(self) -> bool:
        return _has_builder()

    @property
    def judged_in(self) -> str:
        checked = "NVIDIA's builder accepts it"
        if not _has_builder():
            checked = "only TensorRT's documented rules were checked (the extra `tensorrt` adds NVIDIA's builder)"
        return f"{super().judged_in}; {checked}, and it was not run in TensorRT, which needs a GPU"


def _has_builder() -> bool:
    return find_spec("tensorrt_rtx_bindings") is not None and find_spec("tensorrt_rtx_libs") is not None


def _check_rules(model: Model) -> None:
    """Raise DoesNotRunError for the first node that breaks one of TensorRT's documented rules."""
    from bnfold.graph.analysis.constants import Constants
    from bnfold.graph.index import Index
    from bnfold.runtime.sessions import DoesNotRunError

    index = Index(model)
    constants = Constants(index)
    for node in index.nodes():
        if fault := _fault(model, constants, node):
            raise DoesNotRunError(f"{node} {fault}")


def _fault(model: Model, constants: Constants, node: Node) -> str | None:
    """The rule that a node breaks, as a phrase that follows the node's name, or None."""
    from bnfold.graph.analysis.operators import QUANTIZERS
    from bnfold.graph.analysis.qdq import quantized_nodes
    from bnfold.graph.dtypes import type_name
    from bnfold.graph.tensors import Tensor

    if node.op.startswith("com.microsoft::"):
        return "is an operator that only onnxruntime has"
    if node.op not in QUANTIZERS:
        if quantized_nodes([node.proto]) and node.proto.domain != "trt":
            return "is an integer operator, and TensorRT takes only QuantizeLinear and DequantizeLinear"
        return None
    quantized = node.input(2) or (node.output if node.op == "QuantizeLinear" else node.input(0))
    if (found := type_name(constants.shapes.elem_type(node.graph, quantized))) not in _QUANTIZED_TYPES:
        return f"has values that are {found}, and not int8, int4, FP8 or FP4"
    if node.input(2) and not _is_zero(model, constants, node):
        return "has a zero point that is not 0"
    scale = constants.get(node.graph, node.input(1))
    has_blocks = node.attribute("block_size", 0) > 0
    if not isinstance(scale, Tensor):
        # With block quantization, the scales may themselves be quantized.
        return None if has_blocks else "has a scale that is not a constant"
    if not (scale.array() > 0).all():
        return "has a scale that is not positive"
    is_constant = node.input(0) in node.graph.scope(node.input(0)).initializers
    is_constant |= isinstance(constants.get(node.graph, node.input(0)), Tensor)
    return _axis_fault(node, is_constant) if scale.size > 1 and not has_blocks else None


def _is_zero(model: Model, constants: Constants, node: Node) -> bool:
    """Whether a node's zero point is a constant 0. A 4-bit or FP8 one is checked as raw bytes, as NumPy lacks those."""
    from bnfold.graph.tensors import Tensor

    name = node.input(2)
    if isinstance(zero_point := constants.get(node.graph, name), Tensor):
        return not zero_point.array().any()
    graph = node.graph.scope(name)
    producer = graph.producers.get(name)
    stored = producer.attribute("value") if producer and producer.op == "Constant" else graph.initializers.get(name)
    if stored is None:
        return False
    chunks = model.payload(stored.raw_data).chunks()
    return not any(stored.int32_data) and not any(chunk.any() for chunk in chunks)


def _axis_fault(node: Node, is_constant: bool) -> str | None:
    """Check the axis of per-channel scales: only weights may have them, and a Conv's only on its output channels."""
    from bnfold.graph.analysis.operators import CONVOLUTIONS

    source = node.graph.producers.get(node.input(0))
    if not (is_constant or (source and source.op == "QuantizeLinear")):
        return "has a scale for each channel of an activation"
    for reader, position in node.graph.uses(node.output):
        if reader.op in CONVOLUTIONS and position == 1 and node.attribute("axis", 1) != (reader.op == "ConvTranspose"):
            return f"has scales along an axis other than the output channels of {reader}"
    return None
