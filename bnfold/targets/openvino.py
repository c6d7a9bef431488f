"""The target `openvino`: OpenVINO on the CPU."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.targets.target import X86_WEIGHT_LIMIT, Package, Target

if TYPE_CHECKING:
    from bnfold.graph.model import Model
    from bnfold.runtime.engine import Values
    from bnfold.runtime.runners import Runner


class OpenVino(Target):
    name = "openvino"
    title = "OpenVINO"
    activations = ("uint8", "int8")
    fallbacks = ("float", "none")
    quantizes = "layer inputs"
    weight_limit = X86_WEIGHT_LIMIT
    needs_float_weights = frozenset({"GRU", "LSTM", "RNN"})
    package = Package(
        "openvino", frozenset({("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"), ("darwin", "arm64")})
    )

    def takes_factors(self, layer_op: str, shape: Sequence[int]) -> bool:
        # With a dynamic batch, it computes such a Mul wrongly after a Conv's activation, if that has one pixel.
        return layer_op != "Conv" or prod(shape[2:]) != 1

    def load(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        from bnfold.targets.runners import CompiledRunner

        with _with_short_errors():
            # On some processors, the default is to compute the float parts in 16 bits.
            compiled = _openvino().Core().compile_model(str(model.path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        request, inputs = compiled.create_infer_request(), {name for port in compiled.inputs for name in port.names}

        def run(feeds: Values) -> Any:
            with _with_short_errors():
                return request.infer({name: value for name, value in feeds.items() if name in inputs})

        return CompiledRunner(model, run)


@contextmanager
def _with_short_errors() -> Iterator[None]:
    """Raises DoesNotRunError with the last line of OpenVINO's error. Those before it are places in its source."""
    from bnfold.runtime.sessions import DoesNotRunError

    try:
        yield
    except RuntimeError as error:
        raise DoesNotRunError(str(error).strip().rpartition("\n")[2].strip("-. ")) from None


def _openvino() -> Any:
    """Imports OpenVINO without its package for telemetry, with which the import sends a usage event."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino
