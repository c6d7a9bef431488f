"""Measures how close a lossy model is to its original. This runs in the child process."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.comparison.blame import Blame
from bnfold.comparison.deployed import DefaultSession
from bnfold.comparison.gates import gated
from bnfold.comparison.outputs import Reference
from bnfold.comparison.readings import integer_readings
from bnfold.comparison.tally import ModelTally, SavedTally, Tally
from bnfold.errors import InputError
from bnfold.inputs.data import Sample
from bnfold.inputs.generated import Inputs, NoInputsError, Shapes
from bnfold.inputs.saved_outputs import SavedOutputs
from bnfold.model.dtypes import BFLOAT16
from bnfold.model.precision import Precision, float_types
from bnfold.model.proto import ModelProto, text
from bnfold.model.signature import fed_inputs
from bnfold.model.stored import Model
from bnfold.options import CompareOptions, Progress, RunOptions
from bnfold.pairing.diff import Diff
from bnfold.pairing.pairs import pair_by_name
from bnfold.pairing.values import diff_by_names_or_values
from bnfold.results import CompareResult
from bnfold.runtime.batching import BatchSizer
from bnfold.runtime.engine import DoesNotRunError, Engine
from bnfold.runtime.limits import loop_seconds, memory_limit
from bnfold.runtime.runner import Runner
from bnfold.runtime.whole import read_to_run
from bnfold.wording import listed

_RANDOM_INPUTS = "measured on random inputs; pass --inputs for figures that hold on your data"
# Up to this size, a model's stages stay loaded from one batch to the next.
_LARGEST_KEPT_OPEN, _OPEN_STAGES = 1 << 28, 64
# --sensitivity uses the first batches, up to this many bytes of inputs and outputs.
KEPT_BYTES = 1 << 26


@np.errstate(all="ignore")
def compare_files(
    progress: Progress, original: Path, other: Path, options: CompareOptions, versions: Iterable[Model] = ()
) -> CompareResult:
    """`versions` are folded forms of the original, in which --sensitivity may find a quantized weight's floats."""
    return compare_models(progress, [read_to_run(original), read_to_run(other)], options, versions)


def compare_models(
    progress: Progress,
    models: Sequence[Model],
    options: CompareOptions,
    versions: Iterable[Model] = (),
    samples: Iterable[Sample] | None = None,
) -> CompareResult:
    """`samples` are a part of the user's data, to be used in place of all of it."""
    _require_same_names(*(model.proto for model in models))
    diff = Diff.of(models[0], models[1], pair_by_name(models[0].proto, models[1].proto))
    runner = runner_for(diff.flows, options.run)
    inputs = Inputs(diff.original, options.run, BatchSizer(runner))
    if not integer_readings(diff.original, diff.other, diff.shared):
        diff = diff_by_names_or_values(diff, models, runner, inputs, is_lossy=True)
        runner = replace(runner, flow=diff.original)
    blame = Blame(diff.original, Dataflow.of(models[1]), versions) if options.sensitivity else None
    hint = "see the layers with the largest drops"
    if blame:
        hint = "leave the most sensitive tensors in float"
    elif any(step.proto.op_type == "DequantizeLinear" for step in diff.other.static.values()):
        hint = "add --sensitivity to find the tensors that cause it"

    def at_size(shapes: Shapes) -> CompareResult:
        session.forget_failed_runs()
        tally, kept = ModelTally(runner, diff, session), list[Reference]()
        result = measured(tally, samples or inputs.samples(shapes), options, hint, progress, kept if blame else None)
        if blame and result.outputs:
            typed = Runner(runner.engine, diff.other, runner.precision).in_declared_types
            kept = [replace(each, sample=replace(each.sample, feeds=typed(each.sample.feeds))) for each in kept]
            result = blame.added_to(result, tally.outputs.parts, kept, options.run, progress)
        return replace(result, assumed=inputs.assumed)

    try:
        progress("loading the second model")
        session = DefaultSession(models[1], options.run.custom_ops, options.optimized)
        return inputs.at_first_size_that_runs(at_size, DoesNotRunError)
    except (NoInputsError, DoesNotRunError) as error:
        return CompareResult("unverified", f"{error}; {options.run.hint}")


@np.errstate(all="ignore")
def compare_saved(progress: Progress, original: Path, outputs: Path, options: CompareOptions) -> CompareResult:
    model = read_to_run(original)
    runner = runner_for([Dataflow.of(model)], options.run)
    inputs, saved = Inputs(runner.flow, options.run, BatchSizer(runner)), SavedOutputs(outputs, runner.flow)
    hint = "see the layers with the largest drops"
    if set(saved.tensors) <= set(runner.flow.outputs):
        hint = "save inner tensors too, under their names, to find the first bad layer"
    try:
        result = measured(SavedTally(runner, saved), inputs.samples({}), options, hint, progress)
    except DoesNotRunError as error:
        return CompareResult("unverified", f"{error}; {options.run.hint}")
    return replace(result, assumed=(*inputs.assumed, *saved.assumed))


def runner_for(flows: Sequence[Dataflow], options: RunOptions) -> Runner:
    """Of the first graph, with an engine and a precision that suit them all."""
    weight_bytes = max(flow.model.file_bytes for flow in flows)
    engine = Engine(options.custom_ops, loop_seconds(weight_bytes), use_runtime=True)
    if weight_bytes <= _LARGEST_KEPT_OPEN:
        engine.most_sessions = _OPEN_STAGES
    # onnxruntime can't compute in bfloat16.
    widened = {BFLOAT16}.intersection(each for flow in flows for each in float_types(flow.model.proto))
    return Runner(engine, flows[0], Precision(frozenset(widened)))


def measured(
    tally: Tally,
    samples: Iterable[Sample],
    options: CompareOptions,
    hint: str,
    progress: Progress,
    kept: list[Reference] | None = None,
) -> CompareResult:
    """The figures and the verdict. The original's results for the first batches are added to `kept`."""
    batches, count, held, shapes = 0, 0, 0, Shapes()
    for sample in samples:
        progress(f"comparing: {sample.place}" if sample.place else "comparing", sample.share_done)
        batches, count, shapes = batches + 1, count + sample.count, shapes or sample.shapes
        with memory_limit(tally.weight_bytes, sample.nbytes):
            reference = tally.add(sample)
        if kept is not None and held < KEPT_BYTES:
            kept.append(reference)
            held += reference.nbytes
    outputs, has_data = tuple(tally.outputs.results()), options.run.inputs is not None
    warnings = [*([] if has_data else [_RANDOM_INPUTS]), *tally.finish()]
    if operators := tally.original.engine.referenced_operators:
        warnings.append(f"onnxruntime has no kernel for {listed(operators)}, so onnx's slow reference evaluator ran it")
    if empty := tally.outputs.empty:
        warnings.append(f"nothing was detected: {_named(empty)} is empty in both; pass --inputs with something to find")
    if skipped := tally.outputs.skipped:
        lack = f"the output {_named(skipped)} holds no finite numbers on these inputs"
        if not outputs:
            return CompareResult("unverified", f"{lack}; {options.run.hint}")
        warnings.append(f"{lack}, and was not compared")
    message = f"measured on {'your data' if has_data else 'random inputs'}"
    if options.optimized:
        message += ", in a default onnxruntime session"
    layers = tuple(tally.layer_results())
    result = CompareResult("ok", message, outputs, layers, tuple(warnings), shapes, batches, samples=count)
    return gated(result, options, hint, tally.layers.first_not_finite(tally.original.flow))


def _require_same_names(original: ModelProto, other: ModelProto) -> None:
    """Types may differ, as they do in a float16 model."""
    for role, values in (("input", fed_inputs), ("output", lambda model: model.graph.output)):
        if odd := {each.name for each in values(original)} ^ {each.name for each in values(other)}:
            names = _named(sorted(map(text, odd)))
            raise InputError(f"only one of the models has the {role} {names}; name a model and a version of it")


def _named(names: Iterable[str]) -> str:
    return listed(f"`{name}`" for name in names)
