"""The target `qnn`: Qualcomm's NPU. A model is compiled for it, and run in the compiler's emulator."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.errors import UsageError
from bnfold.targets.target import InputCopy, Package, RewriteName, Target
from bnfold.wording import counted, listed

if TYPE_CHECKING:
    from bnfold.graph.analysis.dataflow import Step
    from bnfold.graph.model import Model
    from bnfold.runtime.engine import Values
    from bnfold.runtime.runners import Runner

_NORMALIZATIONS = ("InstanceNormalization", "LayerNormalization")
# The emulator fails on these operators with a memory error that names no node.
_RECURRENT = ("GRU", "LSTM")
# Matches onnxruntime's error for a node that was converted to NHWC for the NPU, and then rejected by it.
_REFUSED_AFTER_LAYOUT = re.compile(r"Node '(.*?)(?:_token_\d+)?' OpType:(\w+) with domain:com\.ms\.internal\.nhwc")


class Qnn(Target):
    """Qualcomm's NPU, through onnxruntime's QNN provider. Every tensor is quantized, and all shapes are fixed."""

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

    def __init__(self, chip: int | None = None) -> None:
        self._chip = chip
        which = f" for chip {chip}" if chip else ""
        self.caveat = f", and on {self.emulated_samples} of the samples in {self.title}{which}"
        self.caveat += ", with no fallback to the CPU"

    def for_chip(self, chip: int) -> Target:
        return Qnn(chip)

    def require_installed(self) -> None:
        super().require_installed()
        if self._chip and self.supports_this_platform and not _supports_chip(self._chip):
            advice = "give the chip's `soc_model`, such as 57 for SM8650, or upgrade onnxruntime-qnn"
            raise UsageError(f"Qualcomm's compiler doesn't know --chip {self._chip}; {advice}")

    def rewrites(self, has_16_bits: bool) -> set[RewriteName]:
        # The NPU has no Erf, and it quantizes normalizations and attention masks too.
        names: set[RewriteName] = {"Gelu", "normalizations as Convs", "mild masks"}
        if has_16_bits:
            names.add("constants on the right")  # onnxruntime-qnn 2.9 leaves W @ x to the CPU
            names.add("wider kernels")  # version 2.7 crashes on a depthwise 1 x 1 Conv with many channels
        return names

    def input_copy(self, step: Step, name: str, bits: int, is_constant: bool, is_shared: bool) -> InputCopy | None:
        if step.op in _NORMALIZATIONS and is_constant and name in step.proto.input[2:]:
            return InputCopy(32)  # with a narrower bias, the emulator gives wrong values, and some chips refuse it
        if step.op == "LayerNormalization" and is_constant and name == step.proto.input[1]:
            return InputCopy(8)  # the same holds for a 16-bit scale
        if step.op == "MatMul" and is_constant:
            return InputCopy(8)  # the NPU can't multiply by a 16-bit constant
        if step.op == "Sigmoid" and is_shared and bits == 16:
            # The compiler fuses a 16-bit x * Sigmoid(x) into the Conv before it, and then computes wrong values
            # (onnxruntime-qnn 2.7). Giving the Sigmoid's input a different scale prevents that fusion.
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
            session = _session(str(model.path), self._chip, "session.disable_cpu_ep_fallback")
        except Exception as error:  # onnxruntime's errors have no common base
            raise DoesNotRunError(
                _nodes_left_to_the_cpu(model, self._chip) or _recurrent_nodes(model) or brief(error)
            ) from None

        def run(feeds: Values) -> Any:
            try:
                return session.run([value.name for value in model.proto.graph.output], feeds)
            except Exception as error:  # onnxruntime's errors have no common base
                raise DoesNotRunError(brief(error)) from None

        return CompiledRunner(model, run)


def _nodes_left_to_the_cpu(model: Model, chip: int | None) -> str:
    """A message that names the nodes that the NPU rejects, or "" if none is found.

    It is needed because onnxruntime's own error doesn't name them.
    """
    try:
        session = _session(str(model.path), chip, "session.record_ep_graph_assignment_info")
        parts = [
            part for part in session.get_provider_graph_assignment_info() if part.ep_name == "CPUExecutionProvider"
        ]
        nodes = [(node.name, node.op_type) for part in parts for node in part.get_nodes()]
    except Exception as error:  # onnxruntime's errors have no common base
        nodes = _REFUSED_AFTER_LAYOUT.findall(str(error))
    nodes = [(name, op) for name, op in nodes if not op.endswith("uantizeLinear")] or nodes
    named = listed(f"the {op} `{name}`" if name else f"a {op}" for name, op in nodes)
    return f"the NPU leaves {counted(len(nodes), 'node')} to the CPU: {named}" if nodes else ""


def _recurrent_nodes(model: Model) -> str:
    """A message that names the model's recurrent nodes, or "" if it has none."""
    from bnfold.graph.proto import all_nodes, label

    nodes = [node for node in all_nodes(model.proto) if node.op_type in _RECURRENT]
    named = listed(f"the {node.op_type} `{label(node)}`" for node in nodes)
    advice = "must be unrolled into MatMuls, or run on the CPU as a model of its own"
    return f"it compiles no recurrent layer, so {named} {advice}" if nodes else ""


def _supports_chip(chip: int) -> bool:
    """Whether the compiler supports a chip, tested by compiling a tiny model.

    For an unknown chip, the compiler leaves every node to the CPU without giving a reason.
    """
    import numpy as np
    from onnx import numpy_helper, parser

    if chip > np.iinfo(np.int32).max:  # onnxruntime ignores such a number
        return False
    nodes = "a = DequantizeLinear(x, scale, zero) b = Add(a, a) y = QuantizeLinear(b, scale, zero)"
    probe = parser.parse_model(f'<ir_version: 7, opset_import: ["": 13]> g (uint8[4] x) => (uint8[4] y) {{{nodes}}}')
    for name, value in (("scale", np.ones((), np.float32)), ("zero", np.zeros((), np.uint8))):
        probe.graph.initializer.append(numpy_helper.from_array(value, name))
    try:
        _session(probe.SerializeToString(), chip, "session.disable_cpu_ep_fallback")
    except Exception:  # onnxruntime's errors have no common base
        return False
    return True


def _session(model: str | bytes, chip: int | None, setting: str) -> Any:
    """Create a session on the QNN provider, with the session setting named by `setting` turned on."""
    import onnxruntime

    devices, backend = _npu()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry(setting, "1")
    settings = {"backend_path": backend, "offload_graph_io_quantization": "0", "soc_model": str(chip or 0)}
    options.add_provider_for_devices(devices, settings)
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


@cache
def _npu() -> tuple[list[Any], str]:
    """Register the QNN provider, and return its devices and the path of its NPU backend."""
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME], qnn.get_qnn_htp_path()
