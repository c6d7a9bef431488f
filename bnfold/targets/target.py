"""The interface that every target implements. docs/targets.md lists the targets' rules."""

from __future__ import annotations

import platform
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from bnfold.errors import UsageError
from bnfold.wording import command_line

if TYPE_CHECKING:
    from bnfold.graph.analysis.dataflow import Step
    from bnfold.graph.model import Model
    from bnfold.runtime.engine import Values
    from bnfold.runtime.runners import Runner

Fallback = Literal["float", "int16", "none"]
ActivationType = Literal["uint8", "int8"]
# The rewrites of the float model that a target may require. They are implemented in quantization/npu/.
RewriteName = Literal["Gelu", "normalizations as Convs", "constants on the right", "wider kernels", "mild masks"]

# Without VNNI, x86 adds pairs of products in 16 bits. With weights up to 64, the sum 2 * 255 * 64 can't overflow.
X86_WEIGHT_LIMIT = 64
REFUSED_HINT = "export the model in a form that it accepts, or choose another --target"


class Package(NamedTuple):
    """The Python module that runs a target, and the (system, processor) pairs for which it is available."""

    module: str
    platforms: frozenset[tuple[str, str]]


class InputCopy(NamedTuple):
    """A separately quantized copy of an input, for one node's use. 32 bits means that it is quantized like a bias."""

    bits: int
    scale_factor: int = 1


KernelKind = Literal["integer layer", "float layer", "conversion", "other"]


class Kernel(NamedTuple):
    """A kernel that a runtime ran. Its `name` usually contains the names of the nodes that it implements."""

    name: str
    op: str
    kind: KernelKind
    seconds: float


class Target(ABC):
    """A runtime to deploy to: its rules for a quantized model, and how to run one. The defaults assume no quirks."""

    # The value of --target, and the name used in messages.
    name: str
    title: str

    # Rules for the quantized model.

    # The allowed values of --activations and --fallback. The first of each is the default.
    activations: tuple[ActivationType, ...]
    fallbacks: tuple[Fallback, ...]
    # Which tensors are quantized.
    quantizes: Literal["layer inputs", "between layers", "everything"]
    # The layers that have an integer kernel, and the activation bit widths that those kernels accept.
    integer_layers = frozenset({"Conv", "Gemm", "MatMul"})
    integer_widths: tuple[int, ...] = (8,)
    # The largest magnitude allowed for a quantized weight, except in depthwise Convs.
    weight_limit = 127
    # The operators that the target refuses to load with quantized weights.
    needs_float_weights = frozenset[str]()
    needs_fixed_shapes = False
    # True if every zero point must be 0.
    is_symmetric = False
    # The layers whose integer kernel needs a zero point of 0 in its input.
    needs_zero_point_0 = frozenset[str]()
    has_float_biases = False
    # True if the unquantized part of the model should be written in float16.
    computes_in_float16 = False
    # True if a float layer's quantized weights are dequantized on every run, and not once at compile time.
    dequantizes_at_run_time = False
    # True if it uses onnxruntime's optimizer, which can leave a Gemm or MatMul in float: see kernel_forms.py.
    needs_kernel_forms = False
    # True if padding to certain channel counts gives faster kernels: see channel_padding.py.
    pads_channels = False
    # The narrowest quantization range, and the lowest opset, that the target needs.
    narrowest_range = 0.0
    least_opset = 0

    @property
    def runs_float_nodes(self) -> bool:
        return "float" in self.fallbacks

    def for_chip(self, chip: int) -> Target:
        """The same target, compiling for one chip."""
        raise UsageError(
            f"--chip is for --target qnn, and the target is {self.name}; leave --chip out, or use --target qnn"
        )

    def rewrites(self, has_16_bits: bool) -> set[RewriteName]:
        """The rewrites that the float model needs before it is quantized."""
        return set()

    def has_integer_kernel(self, layer: Step) -> bool:
        return layer.op in self.integer_layers

    def takes_factors(self, layer_op: str, shape: Sequence[int]) -> bool:
        """Whether a per-channel Mul may be added to a layer's input or output of this shape."""
        return True

    def input_copy(self, step: Step, name: str, bits: int, is_constant: bool, is_shared: bool) -> InputCopy | None:
        """How to quantize the input `name` separately for this node, or None if it needs no copy of its own.

        By default, all the readers of a tensor use the same quantized version of it.
        """
        return None

    def float_kernel_hint(self, activations: ActivationType) -> str:
        """Advice to append to the message that a quantized layer ran in float. Starts with "; ", or is empty."""
        return ""

    # How a model is run and measured.

    # None if the target needs only onnxruntime.
    package: Package | None = None
    # False if `load` returns None.
    has_runner = True
    # Set if the target is emulated. An emulator is slow, so it runs only this many samples.
    emulated_samples: int | None = None
    # Text that is appended to `judged_in`.
    caveat = ""
    # True for onnxruntime, which also gives the figures with optimizations off. Messages don't name this target, and
    # without a goal `compare` only warns if its optimizations lose accuracy.
    is_reference = False
    lacks_bfloat16 = False

    @abstractmethod
    def load(self, model: Model, custom_ops: Sequence[Path]) -> Runner | None:
        """Load a model's file, in the child process. Raises DoesNotRunError if the target rejects it."""

    def check(self, model: Model, feeds: Values) -> None:  # noqa: B027 (most targets check as they load)
        """Raise DoesNotRunError if the target would reject the model. For targets that can't run on this machine."""

    def unchecked(self, model: Model) -> list[str]:
        """Notes for the user on the parts of a model that `check` can't check."""
        return []

    def warnings(self, model: Model) -> Iterable[str]:
        """Warnings about the parts of a model that the target accepts, but runs slower than it could."""
        return ()

    def load_to_time(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        """Load a model as it would be deployed, for timing. Requires `is_timed`. Raises DoesNotRunError."""
        runner = self.load(model, custom_ops)
        assert runner
        return runner

    def kernels(self, model: Model, custom_ops: Sequence[Path], feeds: Values, runs: int) -> list[Kernel]:
        """Profile a model, and list the kernels that ran. Requires `reports_kernels`. Raises DoesNotRunError."""
        raise NotImplementedError

    def explain_failure(self, error: Exception) -> str:
        """The message for a model that runs in onnxruntime with optimizations off, but fails in the target."""
        return f"{self.title} can't run the second model: {error}; {REFUSED_HINT}"

    @property
    def has_own_runtime(self) -> bool:
        """Whether the target loads a library other than onnxruntime, which may be the cause of a crash."""
        return self.package is not None

    @property
    def supports_this_platform(self) -> bool:
        """Whether the target is available for this platform. It may still need to be installed."""
        return self.package is None or _this_platform() in self.package.platforms

    @property
    def runs_natively(self) -> bool:
        """Whether the target runs models on this machine without an emulator, and so is fast enough for the search."""
        return self.supports_this_platform and self.has_runner and self.emulated_samples is None

    @property
    def is_timed(self) -> bool:
        """Whether models can be timed in the target on this machine."""
        return self.runs_natively

    @property
    def reports_kernels(self) -> bool:
        """Whether `kernels` works on this machine."""
        return self.runs_natively

    @property
    def judged_in(self) -> str:
        """The runtime in which accuracy was measured, as a phrase that follows "judged in"."""
        where = self.title if self.runs_natively else "onnxruntime, node by node"
        if self.supports_this_platform:
            return where + self.caveat
        system, processor = _this_platform()
        return f"{where}; it was not run in {self.title}, which doesn't exist for {system} on {processor}"

    @property
    def install_command(self) -> str:
        return command_line(["pip", "install", f"bnfold[{self.name}]"])

    def require_installed(self) -> None:
        """Raise UsageError if the target's package is available for this platform but not installed."""
        if self.package and self.supports_this_platform and not find_spec(self.package.module):
            cause = f"--target {self.name} judges the model in {self.title}, which is not installed"
            raise UsageError(f"{cause}; run: {self.install_command}")


def is_arm_host() -> bool:
    return _this_platform()[1].lower() in ("aarch64", "arm64")


def _this_platform() -> tuple[str, str]:
    return sys.platform, platform.machine()
