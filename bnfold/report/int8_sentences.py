"""Words the result of `quantize` once, for the terminal and the reports alike."""

from collections.abc import Iterator

from bnfold.comparison.result import CompareResult, Sensitivity
from bnfold.quantization.result import QuantizeResult, TradeOff
from bnfold.report.compare_sentences import NEGLIGIBLE_SHARE, decibels, gate_flag, milliseconds, percent
from bnfold.report.sentences import shapes
from bnfold.wording import TO_ACCEPT_LESS, counted, kernels_in_words, listed, quoted

# A ratio of two times that is this close to 1 lies within the noise of timing.
_NO_FASTER = 0.95
# A run this short is mostly the fixed cost of calling each kernel.
_TOO_SHORT_MS = 1.0
# Even at four times the float kernels' speed, the integer ones then save less than a third of the layers' time.
_LOW_INT8_SHARE = 0.4


def measured(result: QuantizeResult) -> CompareResult | None:
    """The int8 model's figures, if the run got that far."""
    return result.comparison if result.comparison is not None and result.comparison.outputs else None


def target(result: QuantizeResult) -> str:
    return f"{result.target}; judged in {result.judged_in}"


def samples_used(result: QuantizeResult, comparison: CompareResult) -> str:
    held_out = counted(comparison.samples, "other")
    return f"{counted(result.calibration_samples, 'sample')} to calibrate and choose; the figures are from {held_out}"


def uncertainty(result: QuantizeResult) -> list[str]:
    if not result.uncertainty_db:
        return []
    margin = decibels(max(result.uncertainty_db, 0.1))
    return [f"on other data of this kind, the lowest figure may differ by {margin} (two standard errors)"]


def other_sizes(result: QuantizeResult) -> list[str]:
    return [f"{decibels(size.snr_db)} with {listed(shapes(size.input_shapes))}" for size in result.other_sizes]


def goals(comparison: CompareResult) -> str:
    outcomes = [f"{gate_flag(gate)} {'met' if gate.passed else 'missed'}" for gate in comparison.gates]
    return ", ".join(outcomes) or "none was set, so the accuracy was not judged"


def share_and_size(result: QuantizeResult) -> str:
    kernels = kernels_in_words(result.fallback, bool(result.high_precision))
    sizes = f"{result.bytes_before:,} -> {result.bytes_after:,} bytes"
    return f"{percent(result.int8_share)} of the multiply-adds in {kernels}, {sizes}"


def is_no_faster(result: QuantizeResult) -> bool:
    return result.latency is not None and result.latency.ratio >= _NO_FASTER


def relative_time(ratio: float) -> str:
    return f"{ratio:.2f} times the original's time"


def latency(result: QuantizeResult) -> Iterator[str]:
    if (timed := result.latency) is None:
        yield f"the model could not be timed in {result.target} here; time it on the device that will run it"
        return
    times = f"{milliseconds(timed.original_ms)} -> {milliseconds(timed.quantized_ms)}"
    yield f"{relative_time(timed.ratio)} in {result.target} here, from alternating runs (medians: {times})"
    if is_no_faster(result):
        yield f"int8 is no faster here: {_why_no_faster(result, timed.original_ms)}"


def _why_no_faster(result: QuantizeResult, original_ms: float) -> str:
    causes, is_short = [], original_ms < _TOO_SHORT_MS
    if is_short:
        causes.append("the model is too small to gain, since converting to and from int8 costs as much as it saves")
    in_float = [*(entry.node for entry in result.float_nodes), *result.nodes_to_exclude]
    if result.int8_share < _LOW_INT8_SHARE or (in_float and round(result.int8_share, 3) < 1):
        where = f", at {listed(quoted(in_float))}" if in_float else ""
        causes.append(f"{percent(1 - result.int8_share)} of the multiply-adds run in float{where}")
    if not is_short and result.int8_share >= _LOW_INT8_SHARE:
        causes.append("on this processor, the integer kernels save no more time than converting to and from int8 costs")
    return "; ".join(causes)


def kept_for_goals(result: QuantizeResult) -> str:
    tensors = counted(len(result.high_precision), "tensor")
    return f"{tensors} and the nodes next to {'them' if result.high_precision[1:] else 'it'}, for the goals"


def why_precise(tensor: Sensitivity) -> str:
    """Why the search kept a tensor in higher precision."""
    if tensor.share < NEGLIGIBLE_SHARE:
        return "it adds little noise itself, but keeps the nodes next to it out of int8"
    return f"in int8 it causes {percent(tensor.share)} of the noise"


def trade_off(tried: TradeOff, fallback: str) -> str:
    kept = f"{counted(tried.tensors, 'tensor')} in {fallback}" if tried.tensors else f"no tensor kept in {fallback}"
    return f"{decibels(tried.snr_db)} with {percent(tried.int8_share)} in int8 and {kept}"


def cause_and_command(result: QuantizeResult) -> tuple[str, str]:
    """The two halves of the message of a missed goal. The command accepts the best found; it may be empty."""
    cause, found, command = result.message.rpartition(f"{TO_ACCEPT_LESS}run: ")
    return (cause, command) if found and result.accepts_min_snr is not None else (result.message, "")
