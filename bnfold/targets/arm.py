"""The target `arm`: onnxruntime on Arm, with its CPU and XNNPACK providers.

The quantized file and its measured accuracy are the same on any host. The host may be x86, whose integer kernels can
saturate with full-range int8 weights, so accuracy is measured with optimizations off. An optimized session is used only
to see which kernels are chosen.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.targets.onnxruntime import profiled_kernels
from bnfold.targets.target import Kernel, Target, is_arm_host
from bnfold.wording import counted, listed, quoted

if TYPE_CHECKING:
    from bnfold.graph.analysis.constants import Constants
    from bnfold.graph.index import Node
    from bnfold.graph.model import Model
    from bnfold.runtime.engine import Values
    from bnfold.runtime.runners import Runner

# This session setting is on by default on Arm. With it, onnxruntime on x86 chooses the same kernels as on Arm.
_KEEP_INT8 = "session.qdqisint8allowed"


class Arm(Target):
    """onnxruntime on Arm: int8 activations, and weights that use the full int8 range."""

    name = "arm"
    title = "onnxruntime on Arm"
    activations = ("int8",)
    fallbacks = ("float", "none")
    quantizes = "between layers"
    dequantizes_at_run_time = True
    needs_kernel_forms = True
    has_runner = False
    caveat = ", which gives the values of Arm's kernels on any host"

    @property
    def reports_kernels(self) -> bool:
        return True

    @property
    def is_timed(self) -> bool:
        return is_arm_host()

    def load(self, model: Model, custom_ops: Sequence[Path]) -> None:
        """Check that an optimized session loads the model. It isn't returned, since its results may be wrong on x86."""
        from bnfold.runtime.runners import FileRunner

        def configure(options: Any) -> None:
            options.add_session_config_entry(_KEEP_INT8, "1")

        FileRunner(model, custom_ops, optimize=True, configure=configure)

    def load_to_time(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        from bnfold.runtime.runners import FileRunner

        return FileRunner(model, custom_ops, optimize=True)

    def kernels(self, model: Model, custom_ops: Sequence[Path], feeds: Values, runs: int) -> list[Kernel]:
        return profiled_kernels(model, custom_ops, feeds, runs, [_KEEP_INT8])

    def warnings(self, model: Model) -> Iterator[str]:
        """Warn about quantized Convs that XNNPACK rejects. They still run, on the CPU provider."""
        from bnfold.graph.analysis.constants import Constants
        from bnfold.graph.index import Index

        index = Index(model)
        convs = defaultdict[str, list[str]](list)
        constants = Constants(index)
        for node in index.nodes():
            if node.op in ("Conv", "QLinearConv") and (fault := _xnnpack_fault(constants, node)):
                convs[fault].append(node.label)
        for fault, names in convs.items():
            yield f"XNNPACK leaves {counted(len(names), 'Conv')} to the CPU provider ({listed(quoted(names))}): {fault}"


def _xnnpack_fault(constants: Constants, conv: Node) -> str | None:
    """Why XNNPACK rejects a quantized Conv, or None if it accepts it or the Conv is in float.

    The conditions are those in onnxruntime's providers/xnnpack/nn/conv_base.cc.
    """
    from bnfold.graph.proto import TensorProto
    from bnfold.graph.tensors import Tensor

    graph, shapes = conv.graph, constants.shapes
    if conv.op == "QLinearConv":
        data, weights, scales = conv.input(0), conv.input(3), conv.input(4)
    else:
        first, second = (graph.scope(name).producers.get(name) for name in conv.inputs[:2])
        if not (first and second and first.op == second.op == "DequantizeLinear"):
            return None
        data, weights, scales = first.input(0), second.input(0), second.input(1)
        if not any(reader.op in ("Clip", "QuantizeLinear", "Relu") for reader, _ in graph.uses(conv.output)):
            return "it needs a quantized result; quantize with --target arm"
    types = {shapes.elem_type(graph, name) for name in (data, weights)}
    has_one_scale = isinstance(scale := constants.get(graph, scales), Tensor) and scale.size == 1
    if types != {TensorProto.INT8} and not (types == {TensorProto.UINT8} and has_one_scale):
        return "it needs int8 activations and weights, or uint8 for both with one scale; quantize with --target arm"
    if len(shapes.shape(graph, weights) or ()) != 4:
        return "it takes only 2-D convolutions"
    if any(shapes.dim(graph, conv.input(0), axis) is None for axis in (1, 2, 3)):
        return "it needs a known height and width; fix them in the export, or when the model is loaded"
    if conv.attribute("auto_pad") == "SAME_LOWER":
        return "it takes no SAME_LOWER padding; export the model with explicit pads"
    return None
