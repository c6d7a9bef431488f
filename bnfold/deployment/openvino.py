"""Runs a model in OpenVINO, on the processor."""

import sys
from typing import Any

from bnfold.graph.model import Model
from bnfold.graph.signature import float_inputs
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import in_types
from bnfold.runtime.sessions import DoesNotRunError


class OpenVinoRunner:
    def __init__(self, model: Model) -> None:
        self._float_inputs = float_inputs(model.proto)
        self._outputs = [value.name for value in model.proto.graph.output]
        try:
            # On some processors, the default is to compute the float parts in 16 bits.
            compiled = _openvino().Core().compile_model(str(model.path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        except RuntimeError as error:
            raise DoesNotRunError(_cause(error)) from None
        self._request = compiled.create_infer_request()
        self._inputs = {name for port in compiled.inputs for name in port.names}

    def outputs(self, feeds: Values) -> Values:
        typed = in_types(self._float_inputs, feeds)
        try:
            results = self._request.infer({name: value for name, value in typed.items() if name in self._inputs})
        except RuntimeError as error:
            raise DoesNotRunError(_cause(error)) from None
        return {name: results[at] for at, name in enumerate(self._outputs)}


def _cause(error: RuntimeError) -> str:
    """The last line has it. Those before it are places in OpenVINO's source."""
    return str(error).strip().rpartition("\n")[2].strip("-. ")


def _openvino() -> Any:
    """Importing it sends a usage event, unless its package for telemetry can't be imported."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino
