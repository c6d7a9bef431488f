"""Runs a model in OpenVINO, on the processor."""

import sys
from typing import Any

from bnfold.model.proto import ModelProto
from bnfold.model.signature import float_inputs
from bnfold.model.stored import Model
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import in_types
from bnfold.runtime.sessions import DoesNotRunError


class OpenVinoRunner:
    def __init__(self, model: Model) -> None:
        self._proto: ModelProto = model.proto
        try:
            # On some processors, the default is to compute the float parts in 16 bits.
            compiled = _openvino().Core().compile_model(str(model.path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        except RuntimeError as error:
            raise DoesNotRunError(_cause(error)) from None
        self._request = compiled.create_infer_request()
        self._inputs = {name for port in compiled.inputs for name in port.names}

    def outputs(self, feeds: Values) -> Values:
        typed = in_types(float_inputs(self._proto), feeds)
        try:
            results = self._request.infer({name: value for name, value in typed.items() if name in self._inputs})
        except RuntimeError as error:
            raise DoesNotRunError(_cause(error)) from None
        return {value.name: results[at] for at, value in enumerate(self._proto.graph.output)}


def _cause(error: RuntimeError) -> str:
    """The last line has it. Those before it are places in OpenVINO's source."""
    return str(error).strip().rpartition("\n")[2].strip("-. ")


def _openvino() -> Any:
    """Importing it sends a usage event, unless its package for telemetry can't be imported."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino
