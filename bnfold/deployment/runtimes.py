"""How each target judges a model, and whether this machine can run it."""

import platform
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from bnfold.deployment.openvino import OpenVinoRunner
from bnfold.deployment.qnn import qnn_runner
from bnfold.deployment.tensorrt import require_tensorrt_rules
from bnfold.errors import UsageError
from bnfold.graph.model import Model
from bnfold.runtime.runners import FileRunner, Runner
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.targets import TargetName

# Loads a model with these libraries of custom operators. Raises DoesNotRunError if the target refuses the model.
Loader = Callable[[Model, Sequence[Path]], Runner | None]
REFUSED_HINT = "export the model in a form that it takes, or choose another --target"


class RefusedError(DoesNotRunError):
    """The target takes no such model, whatever the data."""


@dataclass(frozen=True)
class Runtime:
    # What messages call it.
    title: str
    # It gives no runner if the target can't be run.
    load: Loader
    # An emulator is so slow that it runs only this many samples.
    most_samples: int | None = None
    # What else must be said of a verdict.
    caveat: str = ""
    # The module that runs it, and each system and processor that has that.
    module: str = "onnxruntime"
    platforms: frozenset[tuple[str, str]] | None = None
    runs_here: bool = True

    @property
    def is_quick(self) -> bool:
        """Whether it can be searched in, and timed."""
        return self.runs_here and self.most_samples is None

    @property
    def judged_in(self) -> str:
        return (self.title if self.is_quick else "onnxruntime, node by node") + self.caveat

    def quick_runner(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        """The target if it is quick, or else the model as its file spells it."""
        return self.runner(model, custom_ops) if self.is_quick else _as_spelled(model, custom_ops)

    def runner(self, model: Model, custom_ops: Sequence[Path]) -> Runner:
        try:
            return self.load(model, custom_ops) or _as_spelled(model, custom_ops)
        except DoesNotRunError as error:
            raise RefusedError(f"{self.title} can't load the model: {error}") from None


def _as_spelled(model: Model, custom_ops: Sequence[Path]) -> Runner:
    return FileRunner(model, custom_ops, optimize=False, timed=True)


_EMULATED_SAMPLES = 4
_RUNTIMES: dict[TargetName, Runtime] = {
    "onnxruntime": Runtime("a default onnxruntime session", partial(FileRunner, optimize=True)),
    "openvino": Runtime(
        "OpenVINO",
        lambda model, _: OpenVinoRunner(model),
        module="openvino",
        platforms=frozenset({("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"), ("darwin", "arm64")}),
    ),
    "tensorrt": Runtime(
        "TensorRT",
        lambda model, _: require_tensorrt_rules(model),
        caveat=", and against TensorRT's documented rules; it was not run in TensorRT, which needs a GPU",
        runs_here=False,
    ),
    "qnn": Runtime(
        "Qualcomm's NPU emulator",
        lambda model, _: qnn_runner(model),
        _EMULATED_SAMPLES,
        f", and on {_EMULATED_SAMPLES} of the samples in Qualcomm's NPU emulator, with no fallback to the CPU",
        "onnxruntime_qnn",
        frozenset({("linux", "x86_64")}),
    ),
}


def _this_platform() -> tuple[str, str]:
    return sys.platform, platform.machine()


def runtime_of(target: TargetName) -> Runtime:
    """Raises UsageError if the target's package could be installed, and isn't."""
    runtime = _RUNTIMES[target]
    if runtime.platforms is None:
        return runtime
    system, processor = _this_platform()
    if (system, processor) not in runtime.platforms:
        caveat = f"; it was not run in {runtime.title}, which doesn't exist for {system} on {processor}"
        return replace(runtime, load=lambda *_: None, caveat=caveat, runs_here=False)
    if not find_spec(runtime.module):
        cause = f"--target {target} judges the model in {runtime.title}, which is not installed"
        raise UsageError(f"{cause}; run: pip install 'bnfold[{target}]'")
    return runtime
