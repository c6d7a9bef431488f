"""The few sentences with which a report on one model starts."""

from collections.abc import Sequence
from math import inf, log2
from statistics import fmean

from bnfold.comparison.result import CompareResult
from bnfold.fusion.result import FuseResult, Ranges
from bnfold.quantization.result import QuantizeResult
from bnfold.report import compare_sentences, int8_sentences
from bnfold.report.runs import Run
from bnfold.wording import counted


def verdict_of(run: Run, command: str) -> str:
    result = run.result
    if isinstance(result, QuantizeResult) and (comparison := int8_sentences.measured(result)) is not None:
        return _quantizing(result, comparison)
    if isinstance(result, CompareResult) and result.ok:
        return f"At worst, the output {_worst_part(result)}, {run.message}.{_metric(result)}"
    if isinstance(result, FuseResult) and not run.message:
        equalizing = f" {_equalizing(result.ranges, command)}" if result.equalization else ""
        return _folding(result, command) + equalizing
    is_unwritten = command in ("fuse", "quantize") and result is not None and "written" not in str(run.message)
    return f"{run.message}.{' No model was written.' if is_unwritten else ''}"


def _folding(result: FuseResult, command: str) -> str:
    share = f"{result.after.normalizations} of {counted(result.before.normalizations, 'normalization')}"
    if command == "inspect":
        return f"{share} would stay. Nothing was run or written."
    if result.verification is not None:
        return f"The fused model computes the same as the original. {share} stay."
    if result.is_changed:
        return f"Not verified, because of --no-verify. {share} stay."
    return "There was nothing to change."


def _equalizing(ranges: Sequence[Ranges], command: str) -> str:
    """With one int8 scale for a layer, each doubling of its spread costs its typical channel a bit."""
    gains = [log2(layer.folded.spread / layer.equalized.spread) for layer in ranges if layer.equalized]
    helped, did_not_help = ("would help", "would not help") if command == "inspect" else ("helped", "did not help")
    if not gains:
        return f"Equalizing {did_not_help}: it found no layer to rescale."
    bits, layers = round(fmean(gains), 1), counted(len(gains), "rescaled layer")
    change = f"{'gain' if bits > 0 else 'lose'} {abs(bits)} bits" if bits else "gain nothing"
    effect = f"with one int8 scale for a layer, the weights of {layers} {change} on average"
    return f"Equalizing {helped if bits > 0 else did_not_help}: {effect}."


def _quantizing(result: QuantizeResult, comparison: CompareResult) -> str:
    if not result.ok:
        return f"No model was written for {result.target}: {int8_sentences.cause_and_command(result)[0]}."
    if comparison.gates:
        goals = f"meets {' and '.join(map(compare_sentences.gate_flag, comparison.gates))}, with"
    else:
        goals = "had no goal to meet, so its accuracy was not judged. It has"
    figure = (
        f"{compare_sentences.decibels(comparison.worst_snr_db)} on {counted(comparison.samples, 'held-out sample')}"
    )
    where = f"That was measured in {result.judged_in}"
    if result.latency is None:
        speed = "Its speed was not measured"
    else:
        no_faster = "is no faster here, and " if int8_sentences.is_no_faster(result) else ""
        speed = f"It {no_faster}takes {int8_sentences.relative_time(result.latency.ratio)}"
    return f"The int8 model for {result.target} {goals} {figure}.{_metric(comparison)} {where}. {speed}."


def _metric(result: CompareResult) -> str:
    metric = result.metric
    return f" In {metric.name}, it has {compare_sentences.points_dropped(metric)}." if metric else ""


def _worst_part(result: CompareResult) -> str:
    """Such as "`y`[:, 4:84] has 1.6 dB"."""
    output = compare_sentences.worst_first(result.outputs)[0]
    name = compare_sentences.named_parts(output)[0][0] if output.parts else f"`{output.tensor}`"
    return (
        f"{name} is equal"
        if output.worst_snr_db == inf
        else f"{name} has {compare_sentences.decibels(output.worst_snr_db)}"
    )
