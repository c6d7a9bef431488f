"""The target `onnxruntime`: a default session on the CPU."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnfold.paths import temporary_folder
from bnfold.targets.target import X86_WEIGHT_LIMIT, ActivationType, Kernel, KernelKind, Target

if TYPE_CHECKING:
    from bnfold.graph.model import Model
    from bnfold.runtime.engine import Values
    from bnfold.runtime.runners import Runner

_KINDS: dict[str, KernelKind] = {
    **dict.fromkeys(("MatMulIntegerToFloat", "QGemm", "QLinearConv", "QLinearMatMul"), "integer layer"),
    **dict.fromkeys(("Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"), "float layer"),
    **dict.fromkeys(("FusedConv", "FusedGemm", "FusedMatMul"), "float layer"),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), "conversion"),
}
# The profile is JSON with one event per line. Node names are not escaped in it, so a JSON parser can fail.
_KERNEL_EVENT = re.compile(r'"dur" *: *(\d+),.*?"name" *: *"(.*)_kernel_time".*"op_name" *: *"(\w+)"')
_END_OF_A_RUN = re.compile(r'"name" *: *"model_run"')
# These are skipped, because the kernels in their subgraphs have events of their own.
_CONTROL_FLOW = "If", "Loop", "Scan"


class OnnxRuntime(Target):
    """onnxruntime's CPU provider with default settings. Weights are limited so that x86 kernels can't saturate."""

    name = "onnxruntime"
    title = "a default onnxruntime session"
    activations = ("uint8", "int8")
    fallbacks = ("float", "int16", "none")
    quantizes = "between layers"
    weight_limit = X86_WEIGHT_LIMIT
    dequantizes_at_run_time = True
    needs_kernel_forms = True
    pads_channels = True
    is_reference = True
    lacks_bfloat16 = True

    def float_kernel_hint(self, activations: ActivationType) -> str:
        # On x86, only Gemm has a kernel for int8 activations. onnxruntime converts other int8 tensors to uint8, but
        # only those with a single reader.
        return "; use --activations uint8 for x86, or --target arm" if activations == "int8" else ""

    def load(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        from bnfold.runtime.runners import with_the_same_draws

        return with_the_same_draws(model, lambda: self.load_to_time(model, custom_ops))

    def load_to_time(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        from bnfold.runtime.runners import FileRunner

        return FileRunner(model, custom_ops, optimize=True)

    def kernels(self, model: Model, custom_ops: Sequence[Path], feeds: Values, runs: int) -> list[Kernel]:
        return profiled_kernels(model, custom_ops, feeds, runs)

    def explain_failure(self, error: Exception) -> str:
        return f"the second model runs only with onnxruntime's optimizations off: {error}"


def profiled_kernels(
    model: Model, custom_ops: Sequence[Path], feeds: Values, runs: int, settings: Sequence[str] = ()
) -> list[Kernel]:
    """Profile a default session with the given `settings` turned on. Returns each kernel with its fastest time."""
    from bnfold.runtime.runners import FileRunner

    with temporary_folder() as folder:

        def configure(options: Any) -> None:
            options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
            for setting in settings:
                options.add_session_config_entry(setting, "1")

        runner = FileRunner(model, custom_ops, optimize=True, configure=configure)
        try:
            for _ in range(runs):
                runner.outputs(feeds)
        finally:
            profile = runner.session.end_profiling().read_text("utf-8", errors="replace")
    times = defaultdict[tuple[str, str], list[int]](lambda: [0] * runs)
    for run, events in enumerate(_END_OF_A_RUN.split(profile)[:runs]):
        for microseconds, name, op in _KERNEL_EVENT.findall(events):
            if op not in _CONTROL_FLOW:
                times[name, op][run] += int(microseconds)
    return [Kernel(name, op, _KINDS.get(op, "other"), min(by_run) / 1e6) for (name, op), by_run in times.items()]
