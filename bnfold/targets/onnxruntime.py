"""The target `onnxruntime`: a default session on the CPU."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.targets.target import X86_WEIGHT_LIMIT, ActivationType, Target

if TYPE_CHECKING:
    from bnfold.graph.model import Model
    from bnfold.runtime.runners import Runner

_X86 = "AMD64", "x86_64"


class OnnxRuntime(Target):
    name = "onnxruntime"
    title = "a default onnxruntime session"
    activations = ("uint8", "int8")
    fallbacks = ("float", "int16", "none")
    quantizes = "between layers"
    weight_limit = X86_WEIGHT_LIMIT
    dequantizes_at_run_time = True
    is_reference = True
    lacks_bfloat16 = True

    def why_in_float(self, layer_op: str, activations: ActivationType, shares_a_tensor: bool) -> str | None:
        # On x86, only Gemm has a kernel for int8 activations. A tensor is converted to uint8 if one node reads it.
        if activations == "int8" and shares_a_tensor and layer_op != "Gemm" and platform.machine() in _X86:
            return "on x86, onnxruntime runs it in float with --activations int8; use uint8 there"
        return None

    def load(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        from bnfold.runtime.runners import FileRunner

        return FileRunner(model, custom_ops, optimize=True)

    def explain_failure(self, error: Exception) -> str:
        return f"the second model runs only with onnxruntime's optimizations off: {error}"
