"""Runs some steps of a graph: in onnxruntime or, where that has no kernel, in onnx's reference evaluator."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any, Literal

import numpy as np
import onnxruntime

from bnfold.errors import InputError
from bnfold.model import wire
from bnfold.model.dtypes import NATIVE, elem_type_of
from bnfold.model.proto import ModelProto, NodeProto, TensorProto, attribute, nested_nodes, set_attribute
from bnfold.runtime.flow import RANDOM, Flow, Step

# The oldest that allows initializers outside the inputs, and the newest that every supported onnxruntime reads.
_IR_VERSIONS = (4, 10)
_FEEDABLE = {*NATIVE, TensorProto.STRING}
_NO_KERNEL = (
    *("NOT_IMPLEMENTED", "not a registered function/op", "No Op registered", "No corresponding Numpy type", "bfloat16"),
    *("under development", "only *guarantees* support"),  # an opset that is newer than the runtime
)
_NO_MEMORY = ("bad_alloc", "bad allocation", "Failed to allocate")
_MAX_GENERATED_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Missing:
    """Stands for a value that could not be computed. `broken` is a failure of the model, not a want of a kernel."""

    reason: str
    broken: bool


Values = dict[str, Any]


class _Failure(Exception):
    def __init__(self, message: str, kind: Literal["fails", "has no kernel", "needs too much memory"]) -> None:
        super().__init__(message)
        self.kind = kind


def session_options(custom_ops: Sequence[str], optimize: bool) -> Any:
    options = onnxruntime.SessionOptions()
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # An idle session must not take the processor from the one that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for library in custom_ops:
        try:
            options.register_custom_ops_library(library)
        except Exception as error:  # onnxruntime's errors have no common base
            raise InputError(
                f"cannot load --custom-ops {library}: {brief(error)}; build it for this onnxruntime"
            ) from None
    return options


def open_session(model: bytes | str, options: Any) -> Any:
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def brief(error: BaseException) -> str:
    """The end of a runtime's message, where the cause is, without source paths."""
    message = " ".join(str(error).split()).rpartition("Status Message: ")[2].rpartition("was false. ")[2]
    return (message.split(" : ", 3)[-1] or type(error).__name__)[-200:].rstrip(".")


class Engine:
    def __init__(self, custom_ops: Sequence[str], use_runtime: bool) -> None:
        self._options = session_options(custom_ops, optimize=False)
        self._options.enable_cpu_mem_arena = False
        self._use_runtime = use_runtime
        self.referenced_operators: dict[str, None] = {}

    def evaluate(self, flow: Flow, steps: Sequence[Step], wanted: Collection[str], given: Mapping[str, Any]) -> Values:
        """The wanted tensors. One that can't be had is a Missing, and doesn't stop those that don't need it."""
        values = {name: given[name] for step in steps for name in step.reads if name in given}
        self._evaluate(flow, steps, set(wanted), values)
        return {name: values[name] for name in wanted}

    def _evaluate(self, flow: Flow, steps: Sequence[Step], wanted: set[str], values: Values) -> None:
        runnable, made = [], set[str]()
        for step in steps:
            needed = [name for name in step.reads if name not in made and not flow.is_constant(name)]
            found = (values[name] if name in values else _undefined(step, name) for name in needed)
            if missing := next((each for each in found if isinstance(each, Missing)), None):
                values |= dict.fromkeys(step.outputs, missing)
            else:
                runnable.append(step)
                made.update(step.outputs)
        outputs = sorted(made & wanted)
        if not outputs:
            return
        try:
            values |= self._in_runtime(flow, runnable, outputs, values)
        except _Failure as failure:
            if len(runnable) == 1:
                values |= self._alone(flow, runnable[0], outputs, values, failure)
                return
            first, second = runnable[: len(runnable) // 2], runnable[len(runnable) // 2 :]
            self._evaluate(flow, first, wanted.union(*(step.reads for step in second)), values)
            self._evaluate(flow, second, wanted, values)

    def _in_runtime(self, flow: Flow, steps: Sequence[Step], outputs: list[str], values: Values) -> Values:
        if not self._use_runtime:
            raise _Failure("onnxruntime crashed", "has no kernel")
        model, feeds = _piece(flow, steps, outputs, values)
        if any(isinstance(each, np.ndarray) and elem_type_of(each) not in _FEEDABLE for each in feeds.values()):
            raise _Failure("onnxruntime takes no array of this type", "has no kernel")
        try:
            session = open_session(model.SerializeToString(), self._options)
            results = session.run(outputs, feeds)
        except Exception as error:  # onnxruntime's errors have no common base
            said = str(error)
            if isinstance(error, MemoryError) or any(sign in said for sign in _NO_MEMORY):
                raise _Failure(brief(error), "needs too much memory") from None
            raise _Failure(
                brief(error), "has no kernel" if any(sign in said for sign in _NO_KERNEL) else "fails"
            ) from None
        if any("float8" in each.type for each in session.get_outputs()):
            raise _Failure("onnxruntime returns float8 as integers", "has no kernel")
        return dict(zip(outputs, results, strict=True))

    def _alone(self, flow: Flow, step: Step, outputs: list[str], values: Values, failure: _Failure) -> Values:
        if failure.kind == "has no kernel" and ("::" not in step.op or flow.callee(step.proto) or "ai.onnx" in step.op):
            from bnfold.runtime import reference  # imports onnx, which is slow

            try:
                results = reference.run(*_piece(flow, [step], outputs, values))
                self.referenced_operators[step.op] = None
                return dict(zip(outputs, results, strict=True))
            except Exception:  # the evaluator raises whatever NumPy does; onnxruntime's message says more
                pass
        return dict.fromkeys(outputs, Missing(f"{step} {failure.kind} ({failure})", broken=failure.kind == "fails"))


def _undefined(step: Step, name: str) -> Missing:
    return Missing(f"{step} reads `{name}`, which nothing defines", broken=True)


def _piece(flow: Flow, steps: Sequence[Step], outputs: list[str], values: Values) -> tuple[ModelProto, Values]:
    """A model of these steps alone, and what to feed it. Large weights are fed, which spares protobuf their bytes."""
    source = flow.model.proto
    model = ModelProto(ir_version=min(max(source.ir_version, _IR_VERSIONS[0]), _IR_VERSIONS[1]))
    model.opset_import.extend(source.opset_import)
    model.functions.extend(source.functions)
    graph = model.graph
    graph.name = "piece"
    read = dict.fromkeys(name for step in steps for name in step.reads)
    static, stored = flow.constants_of(read)
    for step in (*static, *steps):
        _refuse_giants(flow, step)
        graph.node.append(step.proto)
    made = {name for step in steps for name in step.outputs}
    feeds = {name: values[name] for name in read if name not in made and not flow.is_constant(name)}
    for name in stored:
        tensor = flow.model.tensor(flow.stored[name]) if name in flow.stored else None
        if tensor and tensor.nbytes >= wire.LARGE_BYTES and tensor.elem_type in NATIVE:
            feeds[name] = np.require(tensor.array(), requirements=["A", "C"])
        elif name in flow.stored:
            graph.initializer.append(flow.stored[name])
            graph.initializer[-1].name = name
        else:
            graph.sparse_initializer.append(flow.sparse[name])
    for name, value in feeds.items():
        declared = graph.input.add(name=name).type
        if isinstance(value, np.ndarray):
            declared.tensor_type.elem_type = elem_type_of(value)
        elif name in flow.types:
            declared.CopyFrom(flow.types[name])
        else:
            first = value[0] if isinstance(value, list) and value else None
            elem_type = elem_type_of(first) if isinstance(first, np.ndarray) else TensorProto.FLOAT
            declared.sequence_type.elem_type.tensor_type.elem_type = elem_type
    for name in outputs:
        graph.output.add(name=name)
    for node in chain(nested_nodes(graph), *map(nested_nodes, model.functions)):
        if node.op_type in (*RANDOM, "Dropout") and attribute(node, "seed") is None:
            _seed(node)
    return flow.model.filled(model), feeds


def _refuse_giants(flow: Flow, step: Step) -> None:
    """The system may grant such an allocation, and then kill the process that fills it."""
    if step.op in ("ConstantOfShape", "Expand") and step.reads and step.reads[-1] in flow.stored:
        dims = flow.model.tensor(flow.stored[step.reads[-1]])
        if dims and (size := prod(dims.array().reshape(-1).tolist())) > _MAX_GENERATED_ELEMENTS:
            raise _Failure(f"{step} would make {size:.0e} values", "needs too much memory")


def _seed(node: NodeProto) -> None:
    """Both models must draw the same numbers."""
    if node.op_type != "Dropout":
        set_attribute(node, "seed", 1.0)
    elif any(node.input[2:]):
        set_attribute(node, "seed", 1)
