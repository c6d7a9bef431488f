"""The steps of `quantize`, in order. This runs in the child process. docs/int8.md explains the method."""

import gc
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bnfold.comparison.verdict import require_conclusive_drop
from bnfold.data.batch import Batch
from bnfold.data.batching import BatchSizer
from bnfold.data.copies import require_enough_samples
from bnfold.data.dataset import Dataset
from bnfold.data.input_check import InputCheck
from bnfold.data.inputs import Inputs
from bnfold.data.spool import spooled
from bnfold.fusion.rewriting.view import require_matches
from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.dtypes import elem_type_of
from bnfold.graph.io.read import load, load_to_run
from bnfold.graph.io.write import saved
from bnfold.graph.model import Model
from bnfold.graph.proto import text
from bnfold.measuring.plugins import PluginEnd, with_outputs
from bnfold.measuring.reference import MeasuringSetup, Reference, judged_outputs
from bnfold.measuring.scores import fewest_samples, require_labels, too_few_samples_error
from bnfold.options import Progress, RunOptions
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.judging import Judge, latency_of
from bnfold.quantization.measurer import Measurer
from bnfold.quantization.network import Network
from bnfold.quantization.npu.attention_masks import MILD_MASK, with_mild_masks
from bnfold.quantization.npu.fixed_shapes import with_fixed_inputs, without_shape_arithmetic
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.plan import Plan
from bnfold.quantization.planner import Planner
from bnfold.quantization.preparation.steps import no_layers_error, prepared, require_quantizable
from bnfold.quantization.result import QuantizeResult
from bnfold.quantization.samples import Split, total_samples_needed
from bnfold.quantization.speed import with_speed_judged
from bnfold.quantization.verdict import no_gain_message, result_of
from bnfold.runtime.engine import Engine
from bnfold.runtime.runners import StagedRunner, runner_for
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.targets.runners import RefusedError
from bnfold.targets.target import REFUSED_HINT
from bnfold.verification.options import VerifyOptions
from bnfold.verification.result import VerifyResult
from bnfold.verification.steps import verify_files
from bnfold.wording import counted, listed

# The search measures at most about this many values of one output per sample. More would not change its choice, and
# attention maps can have ten million.
_MOST_VALUES_IN_SEARCH = 1 << 19


@np.errstate(all="ignore")
def quantize_file(progress: Progress, path: Path, output: Path, options: QuantizeOptions) -> QuantizeResult:
    """Quantize a model file. `output` is written even if a goal is missed, and temporary files go in its folder."""
    options.rules.require_installed()
    original = load_to_run(path)
    require_quantizable(original)
    if not options.is_one_of_several:
        require_matches("--keep-float", options.keep_float, [original])
    try:
        result = _quantized(_Steps(progress), original, output, options)
    except RefusedError as error:
        return QuantizeResult("unverified", f"{error}; {REFUSED_HINT}")
    except DoesNotRunError as error:
        return QuantizeResult("unverified", f"{error}; {options.run.hint}")
    return replace(result, bytes_before=original.file_bytes)


def _quantized(steps: "_Steps", original: Model, output: Path, options: QuantizeOptions) -> QuantizeResult:
    """Run the four stages: read the data, prepare the float model, find a plan, and test it."""
    # 1. Check the data, give each sample its role, and run the original on them.
    steps.next("reading the data")
    goals = options.goals
    folder = output.parent
    end = PluginEnd(original, options.run.custom_ops)
    names = judged_outputs(end, options)
    fed = end.body
    if options.rules.needs_fixed_shapes:
        fed = with_fixed_inputs(fed, options.run)
        options = replace(options, run=replace(options.run, shape={}))
    runner = runner_for([Dataflow.of(fed)], options.run)
    split, warnings = _checked_data(runner, options)
    setup = MeasuringSetup(runner, split.dataset.first, names, goals.count_classes)
    # Labels and the user's metric need whole outputs. The final verdict always measures whole outputs.
    setup = setup if goals.count_answers else setup.with_subsampling(_MOST_VALUES_IN_SEARCH)
    calibration_measurer, validation_measurer = _measurers(setup, split, options, folder)
    first = calibration_measurer.references[0].batch

    # 2. Prepare the float model, and go on only if it is shown to compute the same.
    steps.next("preparing the float model")
    measured = _with_measured_outputs(end.body, calibration_measurer.references[0])
    model, preparation = prepared(measured, options)
    verification = None
    if preparation:
        before = measured if measured is original else saved(measured, folder / "original.onnx")
        verification = _verified(before, saved(model, folder / "prepared.onnx"), first, options)
    if verification is not None and not verification.ok:
        message = f"the prepared float model could not be verified against the original: {verification.message}"
        return QuantizeResult(verification.status, message, preparation=tuple(preparation), verification=verification)
    if options.rules.needs_fixed_shapes:
        model = without_shape_arithmetic(model, first.feeds, options.run)
        shapes = listed(f"`{text(name)}` {list(shape)}" for name, shape in first.shapes.items())
        preparation.append(f"fixed the shapes, which the target needs: {shapes}")
    if "mild masks" in options.rewrites:
        model, masks = with_mild_masks(model)
        if masks:
            preparation.append(f"after verifying, raised {counted(masks, 'attention mask')} to {MILD_MASK:g}")

    # 3. Calibrate, and refine the plan until the goals hold on the validation samples.
    plan = Plan(Network(model, first, options.keep_float, options.run.custom_ops), options)
    if not (plan.network.stored_weights or plan.network.kept_float):
        raise no_layers_error()
    calibration = Calibration(split, lambda: calibration_measurer.meter, steps.progress, steps.next)
    planner = Planner(plan, calibration, validation_measurer, calibration_measurer)
    search, plan = planner.best(goals)

    # 4. Check the goals on the test samples, and time the model.
    progress = steps.next("testing")
    judge = Judge(end, setup, split, progress)
    judged = judge.judged(plan, goals, output)
    require_conclusive_drop(judged.comparison, goals, partial(total_samples_needed, needs_validation=options.searches))
    result = result_of(runner.flow, plan, search, judged)
    if result.status == "gate-failed":
        result = replace(
            result, accepts_min_snr=judge.accepting_goal(planner, search, plan, judged, folder / "other.onnx")
        )
    quantized = load(output)
    if result.ok and not result.int8_share and quantized.file_bytes > original.file_bytes:
        result = replace(result, status="gate-failed", message=no_gain_message(result))
    timed = PluginEnd(quantized, options.run.custom_ops).body
    bodies = (
        (end.body, timed)
        if timed is quantized
        else (saved(end.body, folder / "original.onnx"), saved(timed, folder / "other.onnx"))
    )
    result = replace(
        result,
        latency=latency_of(*bodies, first, options, progress) if result.ok else None,
        calibration_samples=split.counts["calibration"] + split.counts["validation"],
        preparation=(*preparation, *plan.float16.in_words()),
        verification=verification,
        bytes_after=quantized.file_bytes,
        warnings=(*warnings, *result.warnings),
    )
    return with_speed_judged(result, bodies, first.feeds, options)


def _checked_data(runner: StagedRunner, options: QuantizeOptions) -> tuple[Split, list[str]]:
    """Read and check the data, and split it into roles. Returns the split, and warnings about the data."""
    inputs = Inputs(runner.flow, options.run, BatchSizer(runner))
    assert inputs.reader
    check = InputCheck(runner, inputs.reader, options.run)
    check.require_stated_scaling()
    require_labels(options.goals, inputs)
    dataset = Dataset(inputs.reader, runner, keeps_near_copies=not options.input_check)
    if options.goals.are_set:
        require_enough_samples(dataset.distinct, dataset.given)
    split = Split(inputs, dataset, runner.flow, options.searches)
    if options.input_check:
        inputs.reader.prefer_pictures(dataset.numbers(split.indices["calibration"]))
        check.require_fitting_data()
    if split.counts["test"] < (fewest := fewest_samples(options.goals)):
        share = f"{split.counts['test']} of the {split.counts.total()}"
        subject = f"only {share} distinct samples are test samples, and that many"
        raise too_few_samples_error(options.goals, subject, total_samples_needed(fewest, options.searches))
    return split, [*(check.warnings() if options.input_check else ()), *split.size_warnings()]


def _measurers(
    setup: MeasuringSetup, split: Split, options: QuantizeOptions, folder: Path
) -> tuple[Measurer, Measurer]:
    """Runs the original on the calibration and the validation samples, and checks that the goals can be measured."""
    setup.runner.engine.close_sessions()
    engine = Engine(options.run.custom_ops, setup.runner.engine.loop_seconds, runs="in threads")
    optimized = replace(setup.runner, engine=engine)
    batch = next(split.batches("calibration"))
    output_bytes = setup.reference(batch, optimized.values_of(batch.feeds, setup.watched)).nbytes - batch.nbytes
    measurer = partial(Measurer, optimized, setup, split, output_bytes=output_bytes // batch.count, folder=folder)
    calibration_measurer = measurer("calibration")
    validation_measurer = measurer("validation") if split.counts["validation"] else calibration_measurer
    # Catch wrong labels before any work. Check those of the test samples, since they decide the verdict.
    (measurer("test") if options.goals.count_answers else validation_measurer).require_measurable(options.goals)
    engine.close_sessions()
    return calibration_measurer, validation_measurer


def _with_measured_outputs(model: Model, reference: Reference) -> Model:
    """Expose as outputs the inner tensors at which accuracy is measured, so that nothing renames or rescales them."""
    outputs = {value.name for value in model.proto.graph.output}
    inner = {name: elem_type_of(values) for name, values in reference.values.items() if name not in outputs}
    return with_outputs(model, inner) if inner else model


class _Steps:
    """Reports progress, prefixed with the name of the current step.

    The number of steps is not known in advance, so each one gets a fixed share of the remaining progress bar.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._name = ""
        self._count = -1

    def next(self, name: str) -> Progress:
        if name != self._name:
            gc.collect()  # frees the sessions of the step before
            self._name, self._count = name, self._count + 1
            self.progress("")
        return self.progress

    def progress(self, activity: str, share_done: float = 0) -> None:
        self._progress(": ".join(filter(None, (self._name, activity))), 1 - 0.85 ** (self._count + share_done))


def _verified(original: Model, model: Model, batch: Batch, options: QuantizeOptions) -> VerifyResult:
    """Run `verify` on the original and the prepared float model, with one batch of the user's data."""
    assert original.path and model.path
    with spooled(batch.feeds, "inputs") as data:
        run = RunOptions(data, custom_ops=options.run.custom_ops, inputs_are_from_memory=True)
        return verify_files(lambda *_: None, [original.path, model.path], VerifyOptions(run), True)
