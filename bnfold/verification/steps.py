"""Verifies two model files. This runs in the child process."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from bnfold.data.batching import BatchSizer
from bnfold.data.inputs import Inputs
from bnfold.data.model_inputs import NoInputsError
from bnfold.errors import Status
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.analysis.qdq import quantized_nodes
from bnfold.graph.dtypes import FLOAT16, SIXTEEN_BIT
from bnfold.graph.io.read import load_to_run
from bnfold.graph.precision import Precision
from bnfold.graph.proto import all_nodes
from bnfold.measuring.pairing.by_values import diff_by_names_or_values
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.interface import interface_changes, interface_warnings
from bnfold.measuring.pairing.pairs import pair_by_name
from bnfold.options import Progress, RunOptions
from bnfold.runtime.engine import Engine
from bnfold.runtime.limits import loop_seconds, memory_limit
from bnfold.runtime.runners import FileRunner
from bnfold.runtime.sessions import DoesNotRunError, RunError
from bnfold.verification.context import Context
from bnfold.verification.input_loop import InputLoop
from bnfold.verification.options import VerifyOptions
from bnfold.verification.result import Comparison, Unchecked, VerifyResult
from bnfold.verification.threads import share_between_threads
from bnfold.verification.verdicts import summary
from bnfold.verification.whole_file import WholeFile, load_failure
from bnfold.wording import listed, quoted


@np.errstate(all="ignore")
def verify_files(progress: Progress, paths: list[Path], options: VerifyOptions, use_runtime: bool) -> VerifyResult:
    """Verify that two model files compute the same function. docs/verification.md explains the method."""
    models = [load_to_run(path) for path in paths]
    protos = [model.proto for model in models]
    for model in models:
        model.maps_weights = True

    # 1. Both models must have the same inputs and outputs.
    if interface := interface_changes(*protos):
        message = f"the interface changed: {listed(interface, '; ')}"
        warnings = tuple(interface_warnings(*protos))
        return VerifyResult("mismatch", message, interface=tuple(interface), warnings=warnings)

    # 2. Pair the tensors, and find the changes: those that the models compute differently.
    diff = Diff.of(models[0], models[1], pair_by_name(*protos))
    context = _context(diff, options, progress, use_runtime)
    runner = context.runner(diff.original)
    inputs = Inputs(diff.original, options.run, BatchSizer(runner))
    if not options.own_output:
        context.tell("pairing tensors")
        diff = diff_by_names_or_values(diff, models, runner, inputs, is_lossy=False)

    # 3. On each input, compare every change against its error bound, and then the outputs.
    files = [WholeFile(context, model) for model in models]
    loop = InputLoop(context, diff, inputs, files)
    why_not_run = ""
    try:
        loop.run_first_inputs()
        loop.run_other_inputs()
    except NoInputsError as error:
        why_not_run = f"{error}; {options.hint}"
    except DoesNotRunError as error:
        why_not_run = f"the original does not run on the given inputs: {error}; change --inputs or --shape"
    finally:
        context.engine.close_sessions()  # Windows can't rename a file that is mapped

    # 4. onnxruntime must load the second file if it loads the first.
    with memory_limit(diff.weight_bytes, input_bytes=0):
        failure = load_failure(context, *files)

    # 5. A mismatch needs a counterexample, and a pass needs evidence.
    if why_not_run:
        return _result(context, diff, loop, *failure or ("unverified", why_not_run))
    return _result(context, diff, loop, *summary(loop.verdicts, loop.outputs, failure, options))


def run_alone(path: Path, options: RunOptions) -> bool:
    """Whether onnxruntime loads and runs one model. After a crash, this tells which of the two caused it."""
    model = load_to_run(path)
    inputs = Inputs(Dataflow.of(model), options)
    with suppress(RunError, NoInputsError):
        sample = next(inputs.samples(inputs.candidates()[0]))
        with memory_limit(model.file_bytes, sample.nbytes):
            FileRunner(model, options.custom_ops, optimize=False).outputs(sample.feeds)
        return True
    return False


def _context(diff: Diff, options: VerifyOptions, progress: Progress, use_runtime: bool) -> Context:
    before, after = (facts.float_types for facts in diff.facts)
    precision = Precision(frozenset(before | after) & SIXTEEN_BIT, saturates=FLOAT16 in before ^ after)
    engine = Engine(options.run.custom_ops, loop_seconds(diff.weight_bytes), use_runtime)
    share_between_threads(engine)
    return Context(engine, options, precision, progress)


def _quantized_node_count(flow: Dataflow) -> int:
    return len(quantized_nodes(all_nodes(flow.model.proto)))


def _result(context: Context, diff: Diff, loop: InputLoop, status: Status, message: str) -> VerifyResult:
    """Collect the verdicts and the warnings into the result."""
    warnings = [*interface_warnings(*(flow.model.proto for flow in diff.flows)), *context.warnings.values()]
    if status == "ok" and (moved := loop.moved_names):
        names = listed(quoted(moved))
        warnings.append(f"the two models use these names for different tensors: {names}")
    if referenced := context.engine.referenced_operators:
        warnings.append(
            f"onnxruntime has no kernel for {listed(referenced)} here, so onnx's reference evaluator was used"
        )
    if (
        status == "mismatch"
        and not context.options.own_output
        and _quantized_node_count(diff.original) < _quantized_node_count(diff.other)
    ):
        message += "; the second model is quantized, so measure how close it is with `bnfold compare`"
    verdicts = loop.verdicts
    return VerifyResult(
        status,
        message,
        changes=tuple(verdict for verdict in verdicts if isinstance(verdict, Comparison)),
        outputs=tuple(loop.outputs),
        unchecked=tuple(verdict for verdict in verdicts if isinstance(verdict, Unchecked)),
        warnings=tuple(warnings),
        input_shapes=loop.input_shapes,
        assumed=loop.assumed,
        samples=loop.samples,
    )
