"""Runs the second model in the target, which is the runtime that the user deploys to (--target).

The model also runs in onnxruntime with optimizations off. Goals are checked against the worse of the two runs.
"""

from dataclasses import replace
from math import inf

from bnfold.comparison.comparers import Comparer
from bnfold.comparison.options import CompareOptions
from bnfold.graph.dtypes import BFLOAT16
from bnfold.graph.model import Model
from bnfold.graph.precision import float_types
from bnfold.measuring.outputs import OutputErrors
from bnfold.measuring.result import MetricDrop, OutputCloseness
from bnfold.runtime.engine import Values
from bnfold.runtime.runners import FileRunner, Runner
from bnfold.runtime.sessions import DoesNotRunError, RunError

# Two runs whose SNRs differ by less than this count as equal.
_EQUAL_DB = 0.1
# A larger difference than this is reported.
NOTABLE_DB = 3.0
# Above this SNR, differences come only from the order of float operations.
_NEARLY_EXACT_DB = 100.0


def loaded_in_target(
    model: Model, shipped: Model, feeds: Values, options: CompareOptions
) -> Runner | DoesNotRunError | None:
    """Load a model in the target, and return its runner, or the error if the target refuses the model.

    Returns None if the target is skipped: it doesn't support this platform, or it lacks bfloat16 and the model uses it.
    """
    if not options.rules.supports_this_platform:
        return None
    if options.rules.lacks_bfloat16 and BFLOAT16 in float_types(model.proto) and not options.optimized:
        return None  # such a model is measured in float32
    try:
        options.rules.check(shipped, feeds)
        return options.rules.load(model, options.run.custom_ops)
    except DoesNotRunError as error:
        try:
            FileRunner(model, options.run.custom_ops, optimize=False)
        except RunError as plain:
            raise DoesNotRunError(f"the second model can't be run: onnxruntime can't load it ({plain})") from None
        return error


def unjudged_in_target(comparer: Comparer, options: CompareOptions) -> list[str]:
    """The reasons, if any, why the goals can't be checked in the target."""
    if comparer.deployed_failure:
        return [options.rules.explain_failure(comparer.deployed_failure)]
    counts_answers = replace(options.goals, min_snr=None).are_set
    if counts_answers and _lower_in_target(comparer.on_emulated_samples, comparer, NOTABLE_DB):
        title = options.rules.title
        return [f"{title} is much less exact than the file, and too slow to run every sample; use --min-snr"]
    return []


def judged_figures(
    comparer: Comparer, options: CompareOptions, warnings: list[str]
) -> tuple[tuple[OutputCloseness, ...], str]:
    """Choose the measurements to report for each output. May append to `warnings`.

    With `judges_both_runs`, they are the worse of the unoptimized run and the target's run. Otherwise they are the
    target's with --optimized, and the unoptimized run's without it.

    Also returns a phrase such as ", in OpenVINO" if the user should be told that they come from the target.
    """
    unoptimized = _by_name(comparer.outputs)
    where = f", in {options.rules.title}"
    if comparer.deployed_failure and options.optimized:
        return (), ""
    if comparer.deployed_failure or not (deployed := _by_name(comparer.deployed)):
        return tuple(unoptimized.values()), ""
    if on_emulated := _by_name(comparer.on_emulated_samples):
        for name in on_emulated.keys() & deployed.keys():
            unoptimized[name] = with_loss_of(unoptimized[name], on_emulated[name], deployed[name])
        is_notable = _lower_in_target(comparer.on_emulated_samples, comparer, NOTABLE_DB)
        return tuple(unoptimized.values()), where if is_notable else ""
    notable = _lower_in_target(comparer.outputs, comparer, NOTABLE_DB)
    if options.judges_both_runs or any(output.problem for output in deployed.values()):
        lower = _lower_in_target(comparer.outputs, comparer, _EQUAL_DB)
        for name, output in deployed.items():
            if output in lower or output.agreement != unoptimized.setdefault(name, output).agreement:
                unoptimized[name] = _lower_of(unoptimized[name], output)
        return tuple(unoptimized.values()), where if notable or options.optimized else ""
    if options.optimized:
        return tuple(deployed.values()), where
    if notable:
        figure = f"`{notable[0].tensor}` has only {notable[0].worst_snr_db:.1f} dB"
        warnings.append(f"{figure}{where}; goals are checked against that figure, and --optimized shows it")
    return tuple(unoptimized.values()), ""


def judged_drop(comparer: Comparer, options: CompareOptions) -> MetricDrop | None:
    """The metric's drop, from the same runs that `judged_figures` uses. With two runs, the larger drop counts."""
    runs = [comparer.outputs]
    if not comparer.deployed_failure and any(comparer.deployed.results()) and options.rules.runs_natively:
        if options.judges_both_runs:
            runs.append(comparer.deployed)
        elif options.optimized:
            runs = [comparer.deployed]
    return max((run.scorer.drop() for run in runs if run.scorer), key=lambda metric: metric.drop, default=None)


def _lower_of(first: OutputCloseness, second: OutputCloseness) -> OutputCloseness:
    """Combine two runs' results for one output, taking the lower value of each figure."""
    if first.measured_at != second.measured_at:  # their parts don't correspond
        lower = min(first, second, key=lambda output: output.worst_snr_db)
        first, second = (replace(lower, agreement=run.agreement) for run in (first, second))
    levels = {(part.axis, part.start): part.snr_db for part in second.parts}
    parts = [
        replace(part, snr_db=min(part.snr_db, levels.get((part.axis, part.start), part.snr_db))) for part in first.parts
    ]
    return replace(
        min(first, second, key=lambda output: output.snr_db),
        parts=tuple(sorted(parts, key=lambda part: part.snr_db)),
        agreement=min((run.agreement for run in (first, second) if run.agreement is not None), default=None),
    )


def with_loss_of(whole: OutputCloseness, before: OutputCloseness, after: OutputCloseness) -> OutputCloseness:
    """Estimate an output's SNRs in a target that was run on only a few samples.

    `before` and `after` are the unoptimized run and the target's run on those samples. The dB lost between them are
    subtracted from `whole`, the unoptimized run on all samples.
    """

    def lowered(level: float, old: float, new: float) -> float:
        if new >= old:
            return level
        return min(level, new) if old == inf else level - (old - new)

    old, new = ({(part.axis, part.start): part.snr_db for part in run.parts} for run in (before, after))
    parts = []
    for part in whole.parts:
        key = part.axis, part.start
        snr_db = lowered(part.snr_db, old.get(key, before.worst_snr_db), new.get(key, after.worst_snr_db))
        parts.append(replace(part, snr_db=snr_db))
    levels = (before.snr_db, after.snr_db) if whole.parts else (before.worst_snr_db, after.worst_snr_db)
    return replace(
        whole,
        snr_db=lowered(whole.snr_db, *levels),
        parts=tuple(sorted(parts, key=lambda part: part.snr_db)),
        problem=whole.problem or after.problem,
    )


def _by_name(errors: OutputErrors) -> dict[str, OutputCloseness]:
    return {output.tensor: output for output in errors.results()}


def _lower_in_target(unoptimized: OutputErrors, comparer: Comparer, margin_db: float) -> list[OutputCloseness]:
    """The outputs whose SNR in the target is more than `margin_db` below that of the unoptimized run."""
    limits = {output.tensor: min(output.worst_snr_db - margin_db, _NEARLY_EXACT_DB) for output in unoptimized.results()}
    return [output for output in comparer.deployed.results() if output.worst_snr_db < limits.get(output.tensor, -inf)]
