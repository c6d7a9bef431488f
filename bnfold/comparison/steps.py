"""Measures how close a lossy model is to its original. This runs in the child process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnfold.comparison.blame import SensitivityAnalysis
from bnfold.comparison.comparers import Comparer, ModelComparer, Partners, SavedComparer
from bnfold.comparison.operator_form import integer_tensors
from bnfold.comparison.options import CompareOptions
from bnfold.comparison.result import CompareResult
from bnfold.comparison.target_run import judged_drop, judged_figures, loaded_in_target, unjudged_in_target
from bnfold.comparison.verdict import require_conclusive_drop, with_verdict
from bnfold.data.batch import Batch
from bnfold.data.batching import BatchSizer
from bnfold.data.copies import Sketches, require_enough_samples
from bnfold.data.input_check import InputCheck
from bnfold.data.input_shapes import Shapes
from bnfold.data.inputs import Inputs
from bnfold.data.model_inputs import NoInputsError
from bnfold.data.saved_outputs import SavedOutputs
from bnfold.errors import InputError
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.analysis.qdq import is_dequantize
from bnfold.graph.io.read import load_to_run
from bnfold.graph.io.write import saved
from bnfold.graph.model import Model
from bnfold.graph.proto import ModelProto, text
from bnfold.graph.signature import declared, fed_inputs, set_sizes
from bnfold.measuring.goals import no_classes_error
from bnfold.measuring.outputs import GROUPS
from bnfold.measuring.pairing.by_values import diff_by_names_or_values
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.pairs import pair_by_name
from bnfold.measuring.plugins import PluginEnd, with_outputs, with_outputs_renamed
from bnfold.measuring.reference import MeasuringSetup, Reference, judged_outputs
from bnfold.measuring.scores import scorer_for
from bnfold.measuring.tensor_errors import Level
from bnfold.options import Progress
from bnfold.runtime.limits import memory_limit
from bnfold.runtime.runners import StagedRunner, runner_for
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.wording import counted, listed, quoted

# --sensitivity uses the first batches, up to this many bytes of inputs and outputs.
_KEPT_BYTES = 1 << 26


class HeldOut(NamedTuple):
    """The test samples that `quantize` held out.

    `inputs` is all of the user's data, which needs no second check. `batches` yields just the test samples.
    """

    inputs: Inputs
    batches: Callable[[], Iterator[Batch]]
    # Inner tensors are measured on only this many of the batches.
    batches_with_layers: int


class Measured(NamedTuple):
    """A comparison's result, and the signal and noise behind it."""

    result: CompareResult
    # Measured with optimizations off. They have standard errors only for the test samples.
    levels: Sequence[Level] = ()


@np.errstate(all="ignore")
def compare_files(
    progress: Progress, paths: Sequence[Path], folder: Path, options: CompareOptions, versions: Iterable[Model] = ()
) -> CompareResult:
    """Compare two model files.

    `versions` are fused versions of the original, which --sensitivity searches for the float values of weights.
    """
    result = compare_models(progress, [load_to_run(path) for path in paths], folder, options, versions).result
    require_conclusive_drop(result, options.goals)
    return result


def compare_models(
    progress: Progress,
    models: Sequence[Model],
    folder: Path,
    options: CompareOptions,
    versions: Iterable[Model] = (),
    held_out: HeldOut | None = None,
) -> Measured:
    """Pair the two models' tensors, run both on the data, and check the goals. Temporary files go in `folder`."""
    options.rules.require_installed()
    file = models[1]
    _require_same_names(*(model.proto for model in models))
    _take_fixed_sizes(*(model.proto for model in models))
    ends = [PluginEnd(model, options.run.custom_ops) for model in models]
    names = judged_outputs(ends[0], options)
    models = _with_the_same_outputs(*ends)
    # `quantize` copies the original's plugins unchanged, so they need no check.
    not_run = None if held_out else ends[0].difference_from(ends[1])
    diff = Diff.of(models[0], models[1], pair_by_name(models[0].proto, models[1].proto))
    runner = runner_for(diff.flows, options.run)
    inputs = held_out.inputs if held_out else _checked_inputs(runner, options)
    if not integer_tensors(diff.original, diff.other, diff.shared):
        diff = diff_by_names_or_values(diff, models, runner, inputs, is_lossy=True)
        runner = replace(runner, flow=diff.original)
    partners = Partners(diff)
    hint = _hint_for_a_missed_goal(diff.other, options)

    def at_size(shapes: Shapes) -> Measured:
        """Measure with these input shapes. If the models can't run on them, this is called again with others."""
        first, batches = _peeked(held_out.batches() if held_out else inputs.samples(shapes))
        with memory_limit(diff.weight_bytes, first.nbytes):
            setup = MeasuringSetup(runner, first, names, options.goals.count_classes, partners.in_file)
        progress("loading the second model")
        # A target only returns outputs, so the inner tensors that are measured must become outputs.
        outputs = {value.name for value in models[1].proto.graph.output}
        inner = [partners.in_file[name] for name in setup.tensors if partners.in_file[name] not in outputs]
        other = with_outputs(models[1], dict.fromkeys(inner, 0)) if inner else models[1]
        other = other if other is file else saved(other, folder / "measured.onnx")
        analysis = SensitivityAnalysis(diff.original, Dataflow.of(other), versions) if options.sensitivity else None
        new_scorer = partial(scorer_for, options.goals, inputs)
        kept: list[Reference] = []
        deployed = loaded_in_target(other, ends[1].body, first.feeds, options)
        groups = GROUPS if held_out else 1
        comparer = ModelComparer(setup, new_scorer, groups, partners, deployed, options.rules)
        if held_out:
            comparer.batches_with_layers = held_out.batches_with_layers
        result = _measure_batches(
            comparer, batches, options, hint, progress, kept if analysis else None, bool(held_out), not_run
        )
        levels = comparer.outputs.levels()
        if analysis and result.outputs:
            del comparer, deployed  # frees the target's session
            runner.engine.close_sessions()
            result = analysis.added_to(result, kept, partners.in_file, options.run, progress)
        assumed = (*inputs.assumed, *ends[0].notes, *options.rules.unchecked(ends[1].body))
        warnings = (*result.warnings, *options.rules.warnings(ends[1].body))
        return Measured(replace(result, assumed=assumed, warnings=warnings), levels)

    try:
        return inputs.at_first_size_that_runs(at_size, DoesNotRunError)
    except (NoInputsError, DoesNotRunError) as error:
        return Measured(CompareResult("unverified", f"{error}; {options.run.hint}"))


@np.errstate(all="ignore")
def compare_saved(progress: Progress, original: Path, outputs: Path, options: CompareOptions) -> CompareResult:
    """Compare the original with the results that another runtime saved in `outputs`."""
    end = PluginEnd(load_to_run(original), options.run.custom_ops)
    runner = runner_for([Dataflow.of(end.body)], options.run)
    names = judged_outputs(end, options)
    inputs = _checked_inputs(runner, options)
    results = SavedOutputs(outputs, runner.flow)
    hint = "see the layers with the largest drops"
    if set(results.tensors) <= set(runner.flow.outputs):
        hint = "save inner tensors too, under their names, to find the first bad layer"
    try:
        first, batches = _peeked(inputs.samples({}))
        # Saved inner tensors can't show whether the other runtime selects correctly, so measure the outputs directly.
        setup = MeasuringSetup(runner, first, names, options.goals.count_classes, available=())
        comparer = SavedComparer(setup, partial(scorer_for, options.goals, inputs), results)
        result = _measure_batches(comparer, batches, options, hint, progress)
    except DoesNotRunError as error:
        return CompareResult("unverified", f"{error}; {options.run.hint}")
    require_conclusive_drop(result, options.goals)
    return replace(result, assumed=(*inputs.assumed, *end.notes, *results.assumed))


def _hint_for_a_missed_goal(other: Dataflow, options: CompareOptions) -> str:
    if options.sensitivity:
        return "leave the most sensitive tensors in float"
    if any(is_dequantize(step) for step in other.static.values()):
        return "add --sensitivity to find the tensors that cause it"
    return "see the layers with the largest drops"


def _checked_inputs(runner: StagedRunner, options: CompareOptions) -> Inputs:
    """Open the input data. If a goal is set, check its scaling against the model's BatchNormalization statistics."""
    inputs = Inputs(runner.flow, options.run, BatchSizer(runner))
    if options.input_check and options.goals.are_set and inputs.reader:
        InputCheck(runner, inputs.reader, options.run).require_fitting_data()
    return inputs


def _peeked(batches: Iterator[Batch]) -> tuple[Batch, Iterator[Batch]]:
    first = next(batches)
    return first, chain([first], batches)


def _measure_batches(
    comparer: Comparer,
    batches: Iterable[Batch],
    options: CompareOptions,
    hint: str,
    progress: Progress,
    kept: list[Reference] | None = None,
    are_distinct: bool = False,
    not_run: str | None = None,
) -> CompareResult:
    """Run the comparer on every batch, and return the measurements with a verdict.

    If `kept` is given, the original's results for the first batches are appended to it. `are_distinct` skips the check
    for duplicate samples. `not_run` is an error message if the models differ in nodes that onnxruntime can't run; no
    goal passes then.
    """
    batch_count = sample_count = unmeasurable = kept_bytes = 0
    shapes = Shapes()
    sketches = Sketches() if options.goals.are_set and options.run.inputs and not are_distinct else None
    for batch in batches:
        if sketches is not None:
            sketches.add(batch)
        progress(f"comparing: {batch.place}" if batch.place else "comparing", batch.share_done)
        with memory_limit(comparer.weight_bytes, batch.nbytes):
            reference = comparer.add(batch)
        batch_count += 1
        sample_count += batch.count
        shapes = shapes or batch.shapes
        unmeasurable += reference.samples_without_numbers
        _require_classes(comparer.outputs.may_agree, options)
        if kept is not None and kept_bytes < _KEPT_BYTES:
            kept.append(reference)
            kept_bytes += reference.nbytes
        del reference  # the outputs may be large
    warnings = list(_warnings(comparer, options))
    unjudged = [not_run] if not_run else []
    if fault := comparer.outputs.unmeasurable(options.run.hint):
        unjudged.append(fault)
    elif unmeasurable:
        samples = counted(sample_count, "sample")
        cause = f"{unmeasurable} of {samples} give the original NaN or infinity, and can't be judged"
        unjudged.append(f"{cause}; prepare the data as the model expects it, or leave those out")
    unjudged += unjudged_in_target(comparer, options)
    outputs, where = judged_figures(comparer, options, warnings)
    _require_classes(bool(unjudged) or any(output.agreement is not None for output in outputs), options)
    message = f"measured on {'your data' if options.run.inputs else 'random inputs'}{where}"
    if not options.rules.is_reference and not comparer.deployed_failure:
        message += f"; judged in {options.rules.judged_in}"
    layers = tuple(comparer.finish())
    result = CompareResult(
        "ok", message, outputs, layers, tuple(warnings), shapes, batch_count, samples=sample_count - unmeasurable
    )
    if not (unjudged or any(output.problem for output in outputs)):
        if sketches is not None:
            require_enough_samples(len(sketches.distinct(not options.input_check)), len(sketches))
        result = replace(result, metric=judged_drop(comparer, options))
    hint = f"that was measured{where.removeprefix(',')}; {hint}" if where else hint
    return with_verdict(result, options.goals, unjudged, hint, comparer.layers.first_not_finite(comparer.original.flow))


def _warnings(comparer: Comparer, options: CompareOptions) -> Iterator[str]:
    if not options.run.inputs:
        yield "measured on random inputs; pass --inputs for figures that hold on your data"
    if operators := comparer.original.engine.referenced_operators:
        yield f"onnxruntime has no kernel for {listed(operators)}, so onnx's slow reference evaluator ran it"
    if names := listed(quoted(comparer.outputs.found_nothing)):
        yield f"nothing was detected: {names} is empty in both; pass --inputs with something to find"
    if (names := listed(quoted(comparer.outputs.always_empty))) and any(comparer.outputs.results()):
        cause = f"the output {names} is empty in both models on these inputs, so it has no figure"
        yield f"{cause}; if it is unused, leave it out with --ignore-output"


def _with_the_same_outputs(original: PluginEnd, other: PluginEnd) -> list[Model]:
    """Both models without their plugins, with the second one's outputs renamed to match the original's.

    A plugin is an operator that onnxruntime lacks, such as TensorRT's NMS. Its inputs become the outputs, and a
    quantizer may have renamed them.
    """
    wanted, found = ([value.name for value in end.body.proto.graph.output] for end in (original, other))
    if set(wanted) == set(found):
        return [original.body, other.body]
    if [step.op for step in original.steps] != [step.op for step in other.steps] or len(wanted) != len(found):
        plugins = listed(map(str, (original.steps or other.steps)[:1]))
        cause = f"onnxruntime has no kernel for {plugins}, and the models differ from there on"
        raise InputError(f"{cause}; give a kernel with --custom-ops, or export both models without that node")
    return [original.body, with_outputs_renamed(other.body, dict(zip(found, wanted, strict=True)))]


def _require_classes(has_classes: bool, options: CompareOptions) -> None:
    if options.goals.min_agreement is not None and not has_classes:
        raise no_classes_error()


def _require_same_names(original: ModelProto, other: ModelProto) -> None:
    """Raise InputError unless both models have the same input and output names. Their types may differ."""
    for role, values in (("input", fed_inputs), ("output", lambda model: model.graph.output)):
        if odd := {value.name for value in values(original)} ^ {value.name for value in values(other)}:
            names = listed(quoted(sorted(map(text, odd))))
            raise InputError(f"only one of the models has the {role} {names}; name a model and a version of it")


def _take_fixed_sizes(original: ModelProto, other: ModelProto) -> None:
    """Fix the original's input sizes to the second model's, since a model for an NPU may take only those."""
    shapes = {value.name: declared(value)[1] for value in fed_inputs(other)}
    for value in fed_inputs(original):
        if (
            (original_sizes := declared(value)[1])
            and (sizes := shapes[value.name])
            and len(original_sizes) == len(sizes)
        ):
            set_sizes(value, sizes)
