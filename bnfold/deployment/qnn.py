"""Compiles a model for Qualcomm's NPU, and runs it in the emulator that comes with the compiler."""

from functools import cache
from typing import Any

import onnxruntime

from bnfold.graph.model import Model
from bnfold.graph.proto import text
from bnfold.graph.signature import declared, fed_inputs, float_inputs
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import Runner, in_types
from bnfold.runtime.sessions import DoesNotRunError, brief
from bnfold.wording import counted, listed


def qnn_runner(model: Model) -> Runner:
    for value in fed_inputs(model.proto):
        if (shape := declared(value)[1]) is None or not all(isinstance(size, int) for size in shape):
            raise DoesNotRunError(f"the NPU needs fixed shapes, and the input `{text(value.name)}` has a dynamic one")
    try:
        return _QnnRunner(model, _session(model, "session.disable_cpu_ep_fallback"))
    except Exception as error:  # onnxruntime's errors have no common base
        raise DoesNotRunError(_nodes_left_to_the_cpu(model) or brief(error)) from None


class _QnnRunner:
    def __init__(self, model: Model, session: Any) -> None:
        self._session, self._float_inputs = session, float_inputs(model.proto)
        self._outputs = [value.name for value in model.proto.graph.output]

    def outputs(self, feeds: Values) -> Values:
        try:
            results = self._session.run(self._outputs, in_types(self._float_inputs, feeds))
        except Exception as error:  # onnxruntime's errors have no common base
            raise DoesNotRunError(brief(error)) from None
        return dict(zip(self._outputs, results, strict=True))


def _nodes_left_to_the_cpu(model: Model) -> str:
    """onnxruntime's own refusal doesn't name them."""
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
    devices, backend = _npu()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry(setting, "1")
    options.add_provider_for_devices(devices, {"backend_path": backend, "offload_graph_io_quantization": "0"})
    return onnxruntime.InferenceSession(str(model.path), options, enable_fallback=False)


@cache
def _npu() -> tuple[list[Any], str]:
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME], qnn.get_qnn_htp_path()
