"""Measures how close a lossy model is to its original. This runs in the child process."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.analysis.qdq import is_dequantize
from bnfold.comparison.blame import Blame
from bnfold.comparison.comparers import Comparer, ModelComparer, SavedComparer
from bnfold.comparison.operator_form import integer_tensors
from bnfold.comparison.target_run import judged_drop, judged_figures, loaded_in_target, unjudged_in_target
from bnfold.deployment.runtimes import runtime_of
from bnfold.errors import InputError
from bnfold.inputs.batching import BatchSizer
from bnfold.inputs.data import Sample
from bnfold.inputs.generated import Inputs, NoInputsError, Shapes
from bnfold.inputs.saved_outputs import SavedOutputs
from bnfold.measuring.goals import gated, no_classes
from bnfold.measuring.input_check import InputCheck
from bnfold.measuring.outputs import Reference
from bnfold.measuring.scores import require_telling, scorer_for
from bnfold.model.io.read import load_to_run
from bnfold.model.proto import ModelProto, text
from bnfold.model.signature import declared, fed_inputs, set_sizes
from bnfold.model.stored import Model
from bnfold.options import Progress
from bnfold.options.lossy import CompareOptions
from bnfold.pairing.by_values import diff_by_names_or_values
from bnfold.pairing.diff import Diff
from bnfold.pairing.pairs import pair_by_name
from bnfold.results.comparison import CompareResult
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.runners import StagedRunner, runner_for
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.wording import counted, listed, quoted

_RANDOM_INPUTS = "measured on random inputs; pass --inputs for figures that hold on your data"
# --sensitivity uses the first batches, up to this many bytes of inputs and outputs.
_KEPT_BYTES = 1 << 26


@np.errstate(all="ignore")
def compare_files(
    progress: Progress, original: Path, other: Path, options: CompareOptions, versions: Iterable[Model] = ()
) -> CompareResult:
    """`versions` are folded forms of the original, in which --sensitivity may find a quantized weight's floats."""
    result = compare_models(progress, [load_to_run(original), load_to_run(other)], options, versions)
    require_telling(result, options.goals)
    return result


def compare_models(
    progress: Progress,
    models: Sequence[Model],
    options: CompareOptions,
    versions: Iterable[Model] = (),
    held_out: tuple[Inputs, Iterable[Sample]] | None = None,
) -> CompareResult:
    """`held_out` has data that was read and checked before, and the samples to use in place of all of it."""
    runtime = runtime_of(options.target)
    _require_same_names(*(model.proto for model in models))
    _take_fixed_sizes(*(model.proto for model in models))
    diff = Diff.of(models[0], models[1], pair_by_name(models[0].proto, models[1].proto))
    runner = runner_for(diff.flows, options.run)
    inputs, samples = held_out or (_checked_inputs(runner, options), None)
    if not integer_tensors(diff.original, diff.other, diff.shared):
        diff = diff_by_names_or_values(diff, models, runner, inputs, is_lossy=True)
        runner = replace(runner, flow=diff.original)
    blame = Blame(diff.original, Dataflow.of(models[1]), versions) if options.sensitivity else None
    hint = "see the layers with the largest drops"
    if blame:
        hint = "leave the most sensitive tensors in float"
    elif any(is_dequantize(step) for step in diff.other.static.values()):
        hint = "add --sensitivity to find the tensors that cause it"

    def at_size(shapes: Shapes) -> CompareResult:
        progress("loading the second model")
        new_scorer, kept = partial(scorer_for, options.goals, inputs), list[Reference]()
        comparer = ModelComparer(runner, new_scorer, diff, loaded_in_target(models[1], options), runtime.most_samples)
        result = measured(comparer, samples or inputs.samples(shapes), options, hint, progress, kept if blame else None)
        if blame and result.outputs:
            parts = comparer.outputs.parts
            del comparer  # it holds the target's session
            runner.engine.close_sessions()
            result = blame.added_to(result, parts, kept, options.run, progress)
        return replace(result, assumed=inputs.assumed)

    try:
        return inputs.at_first_size_that_runs(at_size, DoesNotRunError)
    except (NoInputsError, DoesNotRunError) as error:
        return CompareResult("unverified", f"{error}; {options.run.hint}")


@np.errstate(all="ignore")
def compare_saved(progress: Progress, original: Path, outputs: Path, options: CompareOptions) -> CompareResult:
    model = load_to_run(original)
    runner = runner_for([Dataflow.of(model)], options.run)
    inputs, saved = _checked_inputs(runner, options), SavedOutputs(outputs, runner.flow)
    hint = "see the layers with the largest drops"
    if set(saved.tensors) <= set(runner.flow.outputs):
        hint = "save inner tensors too, under their names, to find the first bad layer"
    comparer = SavedComparer(runner, partial(scorer_for, options.goals, inputs), saved)
    try:
        result = measured(comparer, inputs.samples({}), options, hint, progress)
    except DoesNotRunError as error:
        return CompareResult("unverified", f"{error}; {options.run.hint}")
    require_telling(result, options.goals)
    return replace(result, assumed=(*inputs.assumed, *saved.assumed))


def _checked_inputs(runner: StagedRunner, options: CompareOptions) -> Inputs:
    inputs = Inputs(runner.flow, options.run, BatchSizer(runner))
    if options.input_check and options.goals.are_set and options.run.inputs:
        InputCheck(runner, inputs, options.run).require_fitting_data()
    return inputs


def measured(
    comparer: Comparer,
    samples: Iterable[Sample],
    options: CompareOptions,
    hint: str,
    progress: Progress,
    kept: list[Reference] | None = None,
) -> CompareResult:
    """The figures and the verdict. The original's results for the first batches are added to `kept`."""
    batches, count, lacking, held, shapes = 0, 0, 0, 0, Shapes()
    for sample in samples:
        progress(f"comparing: {sample.place}" if sample.place else "comparing", sample.share_done)
        with memory_limit(comparer.weight_bytes, sample.nbytes):
            reference = comparer.add(sample)
        batches, count, shapes = batches + 1, count + sample.count, shapes or sample.shapes
        lacking += reference.samples_without_numbers
        _require_classes(comparer.outputs.may_agree, options)
        if kept is not None and held < _KEPT_BYTES:
            kept.append(reference)
            held += reference.nbytes
    warnings, unjudged = [] if options.run.inputs else [_RANDOM_INPUTS], []
    if operators := comparer.original.engine.referenced_operators:
        warnings.append(f"onnxruntime has no kernel for {listed(operators)}, so onnx's slow reference evaluator ran it")
    if empty := comparer.outputs.empty:
        names = listed(quoted(empty))
        warnings.append(f"nothing was detected: {names} is empty in both; pass --inputs with something to find")
    if skipped := comparer.outputs.skipped:
        names = listed(quoted(skipped))
        unjudged.append(f"the output {names} holds no finite numbers on these inputs; {options.run.hint}")
    elif lacking:
        cause = f"{lacking} of {counted(count, 'sample')} give the original NaN or infinity, and can't be judged"
        unjudged.append(f"{cause}; prepare the data as the model expects it, or leave those out")
    unjudged += unjudged_in_target(comparer, options)
    outputs, where = judged_figures(comparer, options, warnings)
    _require_classes(bool(unjudged) or any(output.agreement is not None for output in outputs), options)
    message = f"measured on {'your data' if options.run.inputs else 'random inputs'}{where}"
    if options.target != "onnxruntime" and not comparer.deployed_failure:
        message += f"; judged in {runtime_of(options.target).judged_in}"
    layers = tuple(comparer.finish())
    result = CompareResult("ok", message, outputs, layers, tuple(warnings), shapes, batches, samples=count - lacking)
    if not (unjudged or any(output.problem for output in outputs)):
        result = replace(result, metric=judged_drop(comparer, options))
    hint = f"that is{where.removeprefix(',')}; {hint}" if where else hint
    return gated(result, options.goals, unjudged, hint, comparer.layers.first_not_finite(comparer.original.flow))


def _require_classes(has_classes: bool, options: CompareOptions) -> None:
    if options.goals.min_agreement is not None and not has_classes:
        raise no_classes()


def _require_same_names(original: ModelProto, other: ModelProto) -> None:
    """Types may differ, as they do in a float16 model."""
    for role, values in (("input", fed_inputs), ("output", lambda model: model.graph.output)):
        if odd := {value.name for value in values(original)} ^ {value.name for value in values(other)}:
            names = listed(quoted(sorted(map(text, odd))))
            raise InputError(f"only one of the models has the {role} {names}; name a model and a version of it")


def _take_fixed_sizes(original: ModelProto, other: ModelProto) -> None:
    """A version for an NPU may have fixed sizes, and then both models are fed those."""
    shapes = {value.name: declared(value)[1] for value in fed_inputs(other)}
    for value in fed_inputs(original):
        if (own := declared(value)[1]) and (sizes := shapes[value.name]) and len(own) == len(sizes):
            set_sizes(value, sizes)
