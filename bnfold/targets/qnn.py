"""The target `qnn`: Qualcomm's NPU. A model is compiled for it, and run in the compiler's emulator."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.targets.target import InputCopy, Package, RewriteName, Target
from bnfold.wording import counted, listed

if TYPE_CHECKING:
    from bnfold.graph.analysis.dataflow import Step
    from bnfold.graph.model import Model
    from bnfold.runtime.engine import Values
    from bnfold.runtime.runners import Runner


class Qnn(Target):
    name = "qnn"
    title = "Qualcomm's NPU emulator"
    activations = ("uint8",)
    fallbacks = ("int16", "none")
    quantizes = "everything"
    integer_layers = Target.integer_layers | {"ConvTranspose"}
    integer_widths = (8, 16)
    needs_fixed_shapes = True
    narrowest_range = 1e-4
    least_opset = 21  # for Gelu
    package = Package("onnxruntime_qnn", frozenset({("linux", "x86_64")}))
    emulated_samples = 4
    caveat = f", and on {emulated_samples} of the samples in {title}, with no fallback to the CPU"

    def rewrites(self, has_16_bits: bool) -> set[RewriteName]:
        # The NPU has no Erf, and it quantizes normalizations and attention masks too.
        names: set[RewriteName] = {"Gelu", "normalizations as Convs", "mild masks"}
        if has_16_bits:
            names.add("constants on the right")  # onnxruntime-qnn 2.9 leaves W @ x to the CPU
            names.add("wider kernels")  # 2.7 crashes on a depthwise 1 x 1 Conv with many channels
        return names

    def input_copy(self, step: Step, name: str, bits: int, is_constant: bool, is_shared: bool) -> InputCopy | None:
        if step.op == "InstanceNormalization" and name == step.proto.input[2]:
            return InputCopy(32)
        if step.op == "MatMul" and is_constant:
            return InputCopy(8)  # the NPU multiplies by no 16-bit constant
        if step.op == "Sigmoid" and is_shared and bits == 16:
            # The compiler merges a 16-bit x * Sigmoid(x) into the Conv before it, and then computes wrong values.
            # Any other scale keeps it from merging them.
            return InputCopy(16, scale_factor=2)
        return None

    def load(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        from bnfold.graph.proto import text
        from bnfold.graph.signature import declared, fed_inputs
        from bnfold.runtime.sessions import DoesNotRunError, brief
        from bnfold.targets.runners import CompiledRunner

        for value in fed_inputs(model.proto):
            if (shape := declared(value)[1]) is None or not all(isinstance(size, int) for size in shape):
                cause = f"the input `{text(value.name)}` has a dynamic one"
                raise DoesNotRunError(f"the NPU needs fixed shapes, and {cause}")
        try:
            session = _session(model, "session.disable_cpu_ep_fallback")
        except Exception as error:  # onnxruntime's errors have no common base
            raise DoesNotRunError(_nodes_left_to_the_cpu(model) or brief(error)) from None

        def run(feeds: Values) -> Any:
            try:
                return session.run([value.name for value in model.proto.graph.output], feeds)
            except Exception as error:  # onnxruntime's errors have no common base
                raise DoesNotRunError(brief(error)) from None

        return CompiledRunner(model, run)


def _nodes_left_to_the_cpu(model: Model) -> str:
    """Names the nodes that the NPU refuses, which onnxruntime's own error doesn't."""
    try:
        parts = _session(model, "session.record_ep_graph_assignment_info").get_provider_graph_assignment_info()
    except Exception:  # onnxruntime's errors have no common base
        return ""
    nodes = [node for part in parts if part.ep_name == "CPUExecutionProvider" for node in part.get_nodes()]
    nodes = [node for node in nodes if not node.op_type.endswith("uantizeLinear")] or nodes
    named = listed(
        dict.fromkeys(f"the {node.op_type} `{node.name}`" if node.name else f"a {node.op_type}" for node in nodes)
    )
    return f"the NPU leaves {counted(len(nodes), 'node')} to the CPU: {named}" if nodes else ""


def _session(model: Model, setting: str) -> Any:
    import onnxruntime

    devices, backend = _npu()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry(setting, "1")
    options.add_provider_for_devices(devices, {"backend_path": backend, "offload_graph_io_quantization": "0"})
    return onnxruntime.InferenceSession(str(model.path), options, enable_fallback=False)


@cache
def _npu() -> tuple[list[Any], str]:
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME], qnn.get_qnn_htp_path()
