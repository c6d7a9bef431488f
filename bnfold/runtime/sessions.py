"""Opens and runs onnxruntime's sessions, and tells its failures apart."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from bnfold.errors import InputError
from bnfold.graph.analysis.operators import RANDOM
from bnfold.graph.proto import ModelProto, all_nodes, domain_of, operator
from bnfold.runtime.limits import loop_deadline

_LONGEST_MESSAGE = 200
# A tensor over this size counts as huge. The largest tensor of a usual batch is smaller.
HUGE_TENSOR_BYTES = 1 << 25
_NO_MEMORY = ("bad_alloc", "bad allocation", "Failed to allocate")
# The element types that onnxruntime hands to NumPy as they are, by its names for them.
_RETURNABLE = re.compile(r"float|double|float16|bool|string|u?int(8|16|32|64)")


class Cause(Enum):
    """Why a model did not run. Only INVALID is known to be the model's fault."""

    INVALID = "fails"
    NO_KERNEL = "has no kernel"
    OUT_OF_MEMORY = "needs too much memory"
    TIMEOUT = "does not end"


class DoesNotRunError(Exception):
    """A model fails on an input, and the caller can't continue without its values."""


class RunError(DoesNotRunError):
    """onnxruntime could not load or run a model."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def session_options(
    custom_ops: Sequence[Path], *, timed: bool = False, optimize: bool = False, threads: int = 0, spins: bool = True
) -> Any:
    """Returns the options for an onnxruntime session.

    `timed` sets it up for speed. Otherwise it saves memory: it frees each tensor at once, and doesn't prepack weights.
    """
    options = onnxruntime.SessionOptions()
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    # An idle session must not take the processor from the one that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    if not timed:
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    for library in custom_ops:
        try:
            options.register_custom_ops_library(str(library.absolute()))
        except Exception as error:  # onnxruntime's errors have no common base
            raise InputError(
                f"cannot load --custom-ops {library}: {brief(error)}; build it for this onnxruntime"
            ) from None
    return options


def options_for_many_runs(custom_ops: Sequence[Path], optimize: bool, shares_an_arena: bool) -> Any:
    """Returns the options for a session that stays open for many runs.

    `optimize` is for sessions that run in parallel. Each gets one thread, and all graph optimizations except the fusion
    of QuantizeLinear and DequantizeLinear nodes.
    """
    options = session_options(custom_ops, optimize=optimize, threads=int(optimize))
    for entry in ("session.disable_quant_qdq", "session.disable_double_qdq_remover"):
        options.add_session_config_entry(entry, "1")
    if shares_an_arena:
        _share_one_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
    else:
        _shrink_the_shared_arena()
    return options


@cache
def _share_one_arena() -> None:
    """Registers one memory arena for all sessions.

    Without it, the C library's heap fragments over many runs, and grows to several times what is in use.
    """
    kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", *kinds), None)


def _shrink_the_shared_arena() -> None:
    """Frees the shared arena's unused memory, by running an empty model: onnxruntime shrinks it only after a run."""
    nothing = _doing_nothing(ModelProto(ir_version=7, opset_import=[{"version": 13}]))
    session = open_session(nothing, options_for_many_runs((), optimize=False, shares_an_arena=True))
    session.run(None, {"x": np.zeros(1, np.float32)}, _run_options(shrinks_the_arena=True))


def _run_options(shrinks_the_arena: bool) -> Any:
    options = onnxruntime.RunOptions()
    if shrinks_the_arena:
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def open_session(model: bytes | str, options: Any) -> Any:
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def warm_up() -> None:
    """Opens a first session, which registers every operator. A child does this while it waits for its first call."""
    _knows_versions(ModelProto(ir_version=7, opset_import=[{"version": 13}]))


def brief(error: BaseException) -> str:
    """Shortens a runtime's error message to its end, where the cause is, without the paths of source files."""
    message = " ".join(str(error).split()).rpartition("Status Message: ")[2].rpartition("was false. ")[2]
    message = re.sub(r"^Load model from .*? failed:", "", message.split(" : ", 3)[-1]).strip()
    if len(message) > _LONGEST_MESSAGE:
        message = "..." + message[-_LONGEST_MESSAGE - 1 :].split(" ", 1)[-1]
    return (message or type(error).__name__).rstrip(".")


class Session:
    """A loaded model. Loading and running raise RunError and nothing else."""

    # Whether any session has returned a huge tensor. An arena would hold on to that memory, so from then on arenas
    # shrink after each run, and engines don't use the shared one.
    has_met_huge_tensors = False

    def __init__(self, proto: ModelProto, options: Any, path: str | None = None) -> None:
        """Loads `proto` or, if `path` is given, that file. `proto` is then only used to see which nodes it has."""
        self._operators = {node.op_type for node in all_nodes(proto)}
        self.is_random = not self._operators.isdisjoint((*RANDOM, "Dropout"))
        try:
            self._native = open_session(path or proto.SerializeToString(), options)
        except Exception as error:  # onnxruntime's errors have no common base
            cause = _cause(error)
            if cause == Cause.INVALID and (unknown_operators(proto) or not _knows_versions(proto)):
                cause = Cause.NO_KERNEL
            raise RunError(cause, brief(error)) from None
        self._has_arena = options.enable_cpu_mem_arena
        types = re.findall(r"tensor\((\w+)\)", " ".join(output.type for output in self._native.get_outputs()))
        self._unreturnable = sorted(name for name in types if not _RETURNABLE.fullmatch(name))

    def run(self, outputs: Sequence[str], feeds: Mapping[str, Any], loop_seconds: float) -> dict[str, Any]:
        if self._unreturnable:
            raise RunError(Cause.NO_KERNEL, f"onnxruntime returns no array of {self._unreturnable[0]}")
        options = _run_options(shrinks_the_arena=self._has_arena and Session.has_met_huge_tensors)
        try:
            with loop_deadline(self._operators, loop_seconds, lambda: setattr(options, "terminate", True)):
                results = self._native.run(outputs, feeds, options)
        except Exception as error:  # onnxruntime's errors have no common base
            if options.terminate:
                raise RunError(Cause.TIMEOUT, "it was stopped at the limit of time or memory") from None
            raise RunError(_cause(error), brief(error)) from None
        if any(getattr(value, "nbytes", 0) > HUGE_TENSOR_BYTES for value in results):
            Session.has_met_huge_tensors = True
        return dict(zip(outputs, results, strict=True))

    def end_profiling(self) -> Path:
        """Writes the profile of a session whose options enable one, and returns its file."""
        return Path(self._native.end_profiling())


def unknown_operators(proto: ModelProto) -> list[str]:
    """The operators that neither onnxruntime nor the model itself defines."""
    defined = _known_operators() | {(domain_of(function.domain), function.name) for function in proto.functions}
    return sorted(
        {operator(node) for node in all_nodes(proto) if (domain_of(node.domain), node.op_type) not in defined}
    )


def _cause(error: Exception) -> Cause:
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in _NO_MEMORY):
        return Cause.OUT_OF_MEMORY
    return Cause.NO_KERNEL if isinstance(error, native.NotImplemented) else Cause.INVALID


@cache
def _known_operators() -> set[tuple[str, str]]:
    return {(schema.domain, schema.name) for schema in native.get_all_operator_schema()}


def _knows_versions(proto: ModelProto) -> bool:
    """Whether onnxruntime loads a model that does nothing, with the same IR version and opsets."""
    try:
        open_session(_doing_nothing(proto), session_options(()))
    except Exception:  # onnxruntime's errors have no common base
        return False
    return True


def _doing_nothing(like: ModelProto) -> bytes:
    """A serialized model whose output is its input, with the IR version and opsets of `like`."""
    empty = ModelProto(ir_version=like.ir_version, opset_import=like.opset_import)
    for value in (empty.graph.input.add(name="x"), empty.graph.output.add(name="x")):
        value.type.tensor_type.elem_type = 1
    return empty.SerializeToString()
