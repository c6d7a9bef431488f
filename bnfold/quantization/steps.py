"""The steps of `quantize`, in order. This runs in the child process. docs/int8.md explains the method."""

from dataclasses import replace
from math import floor
from pathlib import Path

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.comparison.outputs import OutputForms
from bnfold.comparison.steps import compare_models, runner_for
from bnfold.inputs.data import Sample
from bnfold.inputs.generated import Inputs
from bnfold.inputs.spool import spooled
from bnfold.model.io.read import load_to_run
from bnfold.model.io.write import saved
from bnfold.model.stored import Model
from bnfold.options import CompareOptions, Goals, Progress, QuantizeOptions, RunOptions, VerifyOptions
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.measuring import Measurer, meter_for, references_for
from bnfold.quantization.method import METHOD
from bnfold.quantization.network import Network
from bnfold.quantization.plan import Plan
from bnfold.quantization.preparation import no_layers, prepared, require_quantizable
from bnfold.quantization.samples import Role, Split
from bnfold.quantization.search import Search
from bnfold.quantization.verdict import result_of
from bnfold.quantization.writer import written
from bnfold.results import QuantizeResult, VerifyResult
from bnfold.rewriting.view import require_matches
from bnfold.runtime.batching import BatchSizer
from bnfold.runtime.sessions import DoesNotRunError
from bnfold.verification.steps import verify_files

_ROLES: list[Role] = ["calibrate", "judge", "calibrate", "calibrate"]


@np.errstate(all="ignore")
def quantize_file(progress: Progress, path: Path, output: Path, options: QuantizeOptions) -> QuantizeResult:
    """Writes `output`, whatever the verdict. Its folder also takes temporary files."""
    original = load_to_run(path)
    require_quantizable(original)
    if not options.is_one_of_several:
        require_matches("--keep-float", options.keep_float, [original])
    try:
        result = _quantized(_Steps(progress), original, output, options)
    except DoesNotRunError as error:
        return QuantizeResult("unverified", f"{error}; {options.run.hint}")
    return replace(result, bytes_before=original.file_bytes)


def _quantized(steps: "_Steps", original: Model, output: Path, options: QuantizeOptions) -> QuantizeResult:
    # 1. Hold samples out, and run the original on some of the others.
    steps.next("reading the data")
    runner = runner_for([Dataflow.of(original)], options.run)
    inputs, forms = Inputs(runner.flow, options.run, BatchSizer(runner)), OutputForms(runner)
    split = Split(inputs, original.proto, BatchSizer(runner), _ROLES)
    references, held_out = (references_for(forms, split.kept(role)) for role in ("calibrate", "judge"))
    meter, first = meter_for(forms, references), references[0].sample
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

    # 3. Make the best plan that has everything in int8.
    plan = Plan(Network(model, first.feeds, options.keep_float, options.run.custom_ops), options)
    if not (plan.network.stored_weights or plan.network.kept_float):
        raise no_layers()
    for name, step in METHOD:
        plan = step(plan, Calibration(split, meter, steps.next(name)))

    # 4. Keep tensors in higher precision until the goals hold.
    calibration = Calibration(split, meter, steps.next("meeting the goals"))
    search = Search(plan, calibration, Measurer(forms, references, output.parent), split.counts["judge"])
    plan = search.best(options.goals)

    # 5. The held-out samples judge, once.
    progress, judge = steps.next("judging"), Measurer(forms, held_out, output.parent)
    quantized, gates = saved(written(plan), output), CompareOptions(options.run, options.goals, as_deployed=True)
    comparison = compare_models(progress, [original, quantized], gates, samples=split.batches("judge"))
    result = result_of(plan, search, replace(comparison, assumed=inputs.assumed), judge.figures(plan))
    return replace(
        result,
        accepts_min_snr=_accepting_goal(plan, search, judge, comparison.worst_snr_db)
        if result.status == "gate-failed"
        else None,
        calibration_samples=calibration.samples,
        preparation=tuple(preparation),
        verification=verification,
        bytes_after=quantized.file_bytes,
    )


class _Steps:
    """Numbers the steps in the progress that they report."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._done, self._count = progress, 0, len(METHOD) + 4

    def next(self, name: str) -> Progress:
        done, self._done = self._done, self._done + 1
        title = f"step {done + 1} of {self._count}, {name}"
        self._progress(title, done / self._count)
        return lambda activity, share=0: self._progress(f"{title}: {activity}", (done + share) / self._count)


def _verified(original: Model, model: Model, sample: Sample, options: QuantizeOptions) -> VerifyResult:
    assert original.path and model.path
    with spooled(sample.feeds, "inputs") as data:
        run = RunOptions(data, custom_ops=options.run.custom_ops, inputs_are_from_memory=True)
        return verify_files(lambda *_: None, [original.path, model.path], VerifyOptions(run), True)


def _accepting_goal(plan: Plan, search: Search, judge: Measurer, reached_db: float) -> float:
    """A --min-snr with which another run passes. A lower goal leads to another model, so that is measured too."""
    goal = floor(min(reached_db, 99))
    while (found := judge.figures(search.best(Goals(goal))).snr_db - 0.2) < goal:
        goal = floor(found)
    return goal
