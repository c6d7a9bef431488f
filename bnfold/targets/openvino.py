"""The target `openvino`: OpenVINO on the CPU."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.targets.target import X86_WEIGHT_LIMIT, ActivationType, Kernel, KernelKind, Package, Target, is_arm_host

if TYPE_CHECKING:
    from bnfold.graph.analysis.dataflow import Step
    from bnfold.graph.model import Model
    from bnfold.runtime.engine import Values
    from bnfold.runtime.runners import Runner

_LAYERS = "Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNCell", "RNNSeq"
_CONVERSIONS = "Convert", "FakeQuantize"


class OpenVino(Target):
    """OpenVINO's CPU plugin. Only the inputs of layers are quantized."""

    name = "openvino"
    title = "OpenVINO"
    activations = ("uint8", "int8")
    fallbacks = ("float", "none")
    # Its int8 Conv writes floats and includes the activation after it, so a layer's result need not be rounded.
    # Against "between layers", EfficientNet-B0 gains 14 dB and takes 0.56 of the time. MobileNetV2 is 8% slower.
    quantizes = "layer inputs"
    integer_layers = Target.integer_layers | {"ConvTranspose"}
    needs_zero_point_0 = frozenset({"ConvTranspose"})
    weight_limit = X86_WEIGHT_LIMIT
    # After a quantized layer, it fails to load a recurrent layer whose weights are quantized.
    needs_float_weights = frozenset({"GRU", "LSTM", "RNN"})
    package = Package(
        "openvino", frozenset({("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"), ("darwin", "arm64")})
    )

    def has_integer_kernel(self, layer: Step) -> bool:
        from bnfold.graph.proto import attribute

        is_grouped_transpose = layer.op == "ConvTranspose" and attribute(layer.proto, "group", 1) > 1
        return super().has_integer_kernel(layer) and not is_grouped_transpose

    def takes_factors(self, layer_op: str, shape: Sequence[int]) -> bool:
        # OpenVINO miscomputes such a Mul after a Conv's activation if the batch is dynamic and the image is 1 x 1.
        return layer_op != "Conv" or prod(shape[2:]) != 1

    def float_kernel_hint(self, activations: ActivationType) -> str:
        return "; it has few integer kernels on Arm, so try --target arm" if is_arm_host() else ""

    def load(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        return _runner(model, _compiled(model))

    def kernels(self, model: Model, custom_ops: Sequence[Path], feeds: Values, runs: int) -> list[Kernel]:
        runner = _runner(model, compiled := _compiled(model, PERF_COUNT="YES"))
        for _ in range(runs):
            runner.outputs(feeds)
        return [_kernel(node.get_rt_info()) for node in compiled.get_runtime_model().get_ordered_ops()]


def _compiled(model: Model, **settings: str) -> Any:
    with _with_short_errors():
        # On some processors, the default is to compute the float parts in 16 bits.
        return _openvino().Core().compile_model(str(model.path), "CPU", {"INFERENCE_PRECISION_HINT": "f32", **settings})


def _runner(model: Model, compiled: Any) -> Runner:
    from bnfold.targets.runners import CompiledRunner

    request = compiled.create_infer_request()
    inputs = {name for port in compiled.inputs for name in port.names}

    def run(feeds: Values) -> Any:
        with _with_short_errors():
            return request.infer({name: value for name, value in feeds.items() if name in inputs})

    return CompiledRunner(model, run)


def _kernel(info: Any) -> Kernel:
    """Build a `Kernel` from the runtime information of a node in the compiled graph."""
    keys = "originalLayersNames", "layerType", "runtimePrecision", "execTimeMcs"
    names, op, precision, microseconds = (info[key].astype(str) for key in keys)
    kind: KernelKind = "conversion" if op in _CONVERSIONS else "other"
    if op in _LAYERS:
        kind = "integer layer" if precision in ("i8", "u8") else "float layer"
    return Kernel(names, op, kind, int(microseconds) / 1e6 if microseconds.isdigit() else 0)


@contextmanager
def _with_short_errors() -> Iterator[None]:
    """Turn OpenVINO's errors into DoesNotRunError, keeping only the last line. The others are source locations."""
    from bnfold.runtime.sessions import DoesNotRunError

    try:
        yield
    except RuntimeError as error:
        raise DoesNotRunError(str(error).strip().rpartition("\n")[2].strip("-. ")) from None


def _openvino() -> Any:
    """Import OpenVINO with its telemetry package blocked. Otherwise the import sends a usage event."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino
