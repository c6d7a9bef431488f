"""All that bnfold asks of a target, with the answers for a runtime that has no quirks. docs/targets.md has sources."""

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
# The rewrites of the float model that a target may ask for. quantization/npu/ has them.
RewriteName = Literal["Gelu", "normalizations as Convs", "constants on the right", "wider kernels", "mild masks"]

# Without VNNI, x86 adds two products in 16 bits, which 2 * 255 * 64 fits.
X86_WEIGHT_LIMIT = 64
REFUSED_HINT = "export the model in a form that it takes, or choose another --target"


class Package(NamedTuple):
    """The module that runs a target, and each system and processor for which it exists."""

    module: str
    platforms: frozenset[tuple[str, str]]


class InputCopy(NamedTuple):
    """A quantized copy of an input that only one node reads. With 32 bits, it is quantized as a bias is."""

    bits: int
    scale_factor: int = 1


KernelKind = Literal["integer layer", "float layer", "conversion", "other"]


class Kernel(NamedTuple):
    """A kernel that a runtime ran. Its `name` usually contains those of the nodes that it computes."""

    name: str
    op: str
    kind: KernelKind
    seconds: float


class Target(ABC):
    # The value of --target, and what messages call it.
    name: str
    title: str

    # The rules for a file.

    # Of several choices, the first is the default.
    activations: tuple[ActivationType, ...]
    fallbacks: tuple[Fallback, ...]
    quantizes: Literal["layer inputs", "between layers", "everything"]
    # The layers that have an integer kernel, and the widths of activations that it multiplies by int8 weights.
    integer_layers = frozenset({"Conv", "Gemm", "MatMul"})
    integer_widths: tuple[int, ...] = (8,)
    # The largest weight of a dense layer.
    weight_limit = 127
    # The operators that it refuses to load with quantized weights.
    needs_float_weights = frozenset[str]()
    needs_fixed_shapes = False
    is_symmetric = False
    # The layers whose integer kernel needs a zero point of 0 in its input.
    needs_zero_point_0 = frozenset[str]()
    has_float_biases = False
    # True if what is not in int8 is best written in float16, and each such tensor is then rounded to it.
    computes_in_float16 = False
    # False if it dequantizes a weight once, as it compiles.
    dequantizes_at_run_time = False
    # True if it has onnxruntime's optimizer, which can lose a Gemm's or a MatMul's kernel: see kernel_forms.py.
    needs_kernel_forms = False
    # True if some counts of channels get faster kernels: see channel_padding.py.
    pads_channels = False
    narrowest_range = 0.0
    least_opset = 0

    @property
    def runs_float_nodes(self) -> bool:
        return "float" in self.fallbacks

    def for_chip(self, chip: int) -> Target:
        """The same target, compiling for one chip."""
        raise UsageError(f"--chip is for --target qnn, and the target is {self.name}; leave it out, or add that")

    def rewrites(self, has_16_bits: bool) -> set[RewriteName]:
        """The rewrites that the float model needs before it is quantized."""
        return set()

    def has_integer_kernel(self, layer: Step) -> bool:
        return layer.op in self.integer_layers

    def takes_factors(self, layer_op: str, shape: Sequence[int]) -> bool:
        """Whether a Mul with a factor for each channel may be added to a layer's input or result of this shape."""
        return True

    def input_copy(self, step: Step, name: str, bits: int, is_constant: bool, is_shared: bool) -> InputCopy | None:
        """The copy of its input `name` that a quantized step needs, if the one that other steps read won't do."""
        return None

    def float_kernel_hint(self, activations: ActivationType) -> str:
        """What is known of why it gives a quantized layer a float kernel, as the end of a sentence."""
        return ""

    # How a file is run and judged.

    # None if the target needs only onnxruntime.
    package: Package | None = None
    # False if `load` gives None.
    has_runner = True
    # An emulator is so slow that it runs only this many samples.
    emulated_samples: int | None = None
    # What else must be said of a verdict.
    caveat = ""
    # True for the runtime that also gives the figures of the file, node by node. Messages then don't name it, and with
    # no goal, `compare` only warns of what it loses.
    is_reference = False
    lacks_bfloat16 = False

    @abstractmethod
    def load(self, model: Model, custom_ops: Sequence[Path]) -> Runner | None:
        """Loads a model's file, in the child process. Raises DoesNotRunError if the target refuses it."""

    def check(self, model: Model, feeds: Values) -> None:  # noqa: B027 (most targets check as they load)
        """Raises DoesNotRunError if a target that can't run here would refuse the model, for inputs like these."""

    def unchecked(self, model: Model) -> list[str]:
        """Says which parts of a model `check` leaves out."""
        return []

    def warnings(self, model: Model) -> Iterable[str]:
        """Says which parts of a model that it takes will run slower than they could."""
        return ()

    def load_to_time(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        """Loads a model's file as it is deployed, if `is_timed`. Raises DoesNotRunError."""
        runner = self.load(model, custom_ops)
        assert runner
        return runner

    def kernels(self, model: Model, custom_ops: Sequence[Path], feeds: Values, runs: int) -> list[Kernel]:
        """Profiles a model's file over some runs, if `tells_kernels`. Raises DoesNotRunError."""
        raise NotImplementedError

    def explain_failure(self, error: Exception) -> str:
        """The message for a compared model that runs node by node, and not in the target."""
        return f"{self.title} can't run the second model: {error}; {REFUSED_HINT}"

    @property
    def has_own_runtime(self) -> bool:
        """Whether a crash may come from another library than onnxruntime."""
        return self.package is not None

    @property
    def exists_here(self) -> bool:
        return self.package is None or _this_platform() in self.package.platforms

    @property
    def is_quick(self) -> bool:
        """Whether it can be searched in."""
        return self.exists_here and self.has_runner and self.emulated_samples is None

    @property
    def is_timed(self) -> bool:
        """Whether it can be timed on this machine."""
        return self.is_quick

    @property
    def tells_kernels(self) -> bool:
        """Whether `kernels` works on this machine."""
        return self.is_quick

    @property
    def judged_in(self) -> str:
        where = self.title if self.is_quick else "onnxruntime, node by node"
        if self.exists_here:
            return where + self.caveat
        system, processor = _this_platform()
        return f"{where}; it was not run in {self.title}, which doesn't exist for {system} on {processor}"

    @property
    def install_command(self) -> str:
        return command_line(["pip", "install", f"bnfold[{self.name}]"])

    def require_installed(self) -> None:
        """Raises UsageError if the target's package could be installed, and isn't."""
        if self.package and self.exists_here and not find_spec(self.package.module):
            cause = f"--target {self.name} judges the model in {self.title}, which is not installed"
            raise UsageError(f"{cause}; run: {self.install_command}")


def is_arm_host() -> bool:
    return _this_platform()[1].lower() in ("aarch64", "arm64")


def _this_platform() -> tuple[str, str]:
    return sys.platform, platform.machine()
