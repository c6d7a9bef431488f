"""The steps of `quantize`, in order. This runs in the child process. docs/int8.md explains the method."""

import gc
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.deployment.runtimes import REFUSED_HINT, RefusedError, runtime_of
from bnfold.inputs.batching import BatchSizer
from bnfold.inputs.data import Sample
from bnfold.inputs.generated import Inputs
from bnfold.inputs.spool import spooled
from bnfold.measuring.input_check import InputCheck
from bnfold.measuring.outputs import OutputForms
from bnfold.measuring.scores import fewest_samples, require_labels, require_telling, too_few_samples
from bnfold.model.io.read import load, load_to_run
from bnfold.model.io.write import saved
from bnfold.model.proto import text
from bnfold.model.stored import Model
from bnfold.options import Progress
from bnfold.options.exact import VerifyOptions
from bnfold.options.lossy import Goals, QuantizeOptions
from bnfold.options.running import RunOptions
from bnfold.quantization.attention_masks import MILD_MASK, with_mild_masks
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.fixed_shapes import with_fixed_inputs, without_shape_arithmetic
from bnfold.quantization.judging import Judge
from bnfold.quantization.latency import latency_of
from bnfold.quantization.measuring import Measurer
from bnfold.quantization.method import METHOD
from bnfold.quantization.network import Network
from bnfold.quantization.plan import Plan
from bnfold.quantization.preparation import no_layers, prepared, require_quantizable
from bnfold.quantization.samples import Split, samples_to_give
from bnfold.quantization.search import Search
from bnfold.quantization.verdict import result_of
from bnfold.results.quantization import QuantizeResult
from bnfold.results.verification import VerifyResult
from bnfold.rewriting.view import require_matches
from bnfold.runtime.runners import StagedRunner, runner_for
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.verification.method import verify_files
from bnfold.wording import counted, listed


@np.errstate(all="ignore")
def quantize_file(progress: Progress, path: Path, output: Path, options: QuantizeOptions) -> QuantizeResult:
    """Writes `output`, whatever the verdict. Its folder also takes temporary files."""
    runtime_of(options.target)  # a missing package shows before any work
    original = load_to_run(path)
    require_quantizable(original)
    if not options.is_one_of_several:
        require_matches("--keep-float", options.keep_float, [original])
    try:
        result = _quantized(_Steps(progress), original, output, options)
    except RefusedError as error:
        return QuantizeResult("unverified", f"{error}; {REFUSED_HINT}", target=options.target)
    except DoesNotRunError as error:
        return QuantizeResult("unverified", f"{error}; {options.run.hint}")
    return replace(result, bytes_before=original.file_bytes)


def _quantized(steps: "_Steps", original: Model, output: Path, options: QuantizeOptions) -> QuantizeResult:
    # 1. Check the data, give each sample its role, and run the original on them.
    steps.next("reading the data")
    fed = original
    if options.rules.needs_fixed_shapes:
        fed, options = with_fixed_inputs(original, options.run), replace(options, run=replace(options.run, shape={}))
    runner = runner_for([Dataflow.of(fed)], options.run)
    (split, warnings), forms, goals = _checked_data(runner, options), OutputForms(runner), options.goals
    calibrating = Measurer(forms, split, "calibrate", output.parent)
    choosing = Measurer(forms, split, "choose", output.parent) if split.counts["choose"] else calibrating
    held_out = Measurer(forms, split, "judge", output.parent)
    held_out.require_measurable(goals)
    meter, first = calibrating.meter, calibrating.meter.references[0].sample
    runner.engine.close_sessions()

    # 2. Prepare the float model, and go on only if it is shown to compute the same.
    steps.next("preparing the float model")
    model, preparation = prepared(original, options)
    verification = (
        _verified(original, saved(model, output.with_name("prepared.onnx")), first, options) if preparation else None
    )
    if verification is not None and not verification.ok:
        message = f"the prepared float model is not shown to equal the original: {verification.message}"
        return QuantizeResult(verification.status, message, preparation=tuple(preparation), verification=verification)
    if options.rules.needs_fixed_shapes:
        model = without_shape_arithmetic(model, first.feeds, options.run)
        shapes = listed(f"`{text(name)}` {list(shape)}" for name, shape in first.shapes.items())
        preparation.append(f"fixed the shapes, which the target needs: {shapes}")
        model, masks = with_mild_masks(model)
        if masks:
            preparation.append(f"after verifying, raised {counted(masks, 'attention mask')} to {MILD_MASK:g}")

    # 3. Make the best plan that has everything in int8.
    plan = Plan(Network(model, first.feeds, options.keep_float, options.run.custom_ops), options)
    if not (plan.network.stored_weights or plan.network.kept_float):
        raise no_layers()
    for name, step in METHOD:
        plan = step(plan, Calibration(split, meter, steps.next(name)))

    # 4. Keep tensors in higher precision until the goals hold.
    calibration = Calibration(split, meter, steps.next("meeting the goals"))
    search = Search(plan, calibration, choosing, calibrating)
    plan = search.best(goals)

    # 5. The held-out samples judge, once.
    judge = Judge(fed, split, progress := steps.next("judging"))
    comparison = judge.comparison(plan, goals, output)
    require_telling(comparison, goals, partial(samples_to_give, chooses=options.searches))
    comparison = replace(comparison, assumed=(*comparison.assumed, *split.size_notes()))
    result = result_of(runner.flow, plan, search, comparison, held_out.figures(plan, Goals()))
    if result.status == "gate-failed":
        goal = judge.accepting_goal(search, plan, comparison, output.with_name("other.onnx"))
        result = replace(result, accepts_min_snr=goal)
    quantized = load(output)
    return replace(
        result,
        latency=latency_of(original, quantized, first, options, progress) if result.ok else None,
        calibration_samples=split.counts["calibrate"] + split.counts["choose"],
        preparation=tuple(preparation),
        verification=verification,
        bytes_after=quantized.file_bytes,
        warnings=(*warnings, *result.warnings),
    )


def _checked_data(runner: StagedRunner, options: QuantizeOptions) -> tuple[Split, list[str]]:
    """Also returns warnings."""
    inputs = Inputs(runner.flow, options.run, sizer := BatchSizer(runner))
    check = InputCheck(runner, inputs, options.run)
    check.require_stated_scaling()
    require_labels(options.goals, inputs)
    split = Split(inputs, runner.flow.model.proto, sizer, options.searches)
    if options.input_check:
        check.require_fitting_data()
    if split.counts["judge"] < (fewest := fewest_samples(options.goals)):
        judged = f"{split.counts['judge']} of the {split.counts.total()} samples are held out to judge, and so few"
        raise too_few_samples(options.goals, judged, samples_to_give(fewest, options.searches))
    return split, [*(check.warnings() if options.input_check else ()), *split.size_warnings()]


class _Steps:
    """Numbers the steps in the progress that they report."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._done, self._count = progress, 0, len(METHOD) + 4

    def next(self, name: str) -> Progress:
        gc.collect()  # frees the sessions of the step before
        done, self._done = self._done, self._done + 1
        title = f"step {done + 1} of {self._count}, {name}"
        self._progress(title, done / self._count)
        return lambda activity, share=0: self._progress(f"{title}: {activity}", (done + share) / self._count)


def _verified(original: Model, model: Model, sample: Sample, options: QuantizeOptions) -> VerifyResult:
    assert original.path and model.path
    with spooled(sample.feeds, "inputs") as data:
        run = RunOptions(data, custom_ops=options.run.custom_ops, inputs_are_from_memory=True)
        return verify_files(lambda *_: None, [original.path, model.path], VerifyOptions(run), True)
