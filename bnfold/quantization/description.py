"""Describes the result of `quantize`, for the terminal and the reports."""

from collections.abc import Iterator
from functools import partial

from bnfold.comparison.description import (
    NEGLIGIBLE_SHARE,
    decibel_plot,
    decibels,
    gate_flag,
    metric_fact,
    metric_sentence,
    milliseconds,
    noise_sections,
    output_fact,
    output_table,
    percent,
    plot_level,
)
from bnfold.comparison.result import CompareResult, Sensitivity
from bnfold.quantization.result import MAX_TIME_FLAG, LatencyRatio, QuantizeResult, TradeOff
from bnfold.report.contents import Description, Fact, Name, Numeric, Plot, Point, Section, Series, Table, Tone
from bnfold.verification import description as verification
from bnfold.wording import brief, counted, files_written, kernels_in_words, quoted, shape_lines, shapes_in_words

# How much is listed without -v.
_MOST_ENTRIES = 5


def describe(result: QuantizeResult) -> Description:
    """Describe a result of `quantize`."""
    comparison = result.comparison
    if comparison is None or not comparison.outputs:  # the run ended before the int8 model was measured
        return Description(
            f"{result.message}. No model was written.",
            cause=result.message,
            facts=[*_preparation_facts(result)],
            sections=partial(_failed_verification, result),
            warnings=_warnings(result),
        )
    cause = "" if result.ok else result.cause or result.message
    return Description(
        _verdict(result, comparison) if result.ok else f"No model was written for {result.target}: {cause}.",
        cause=cause,
        cure=_cure(result),
        facts=[_slowness_fact(result), *_preparation_facts(result), *_facts(result, comparison)],
        sections=partial(_sections, result, comparison),
        warnings=_warnings(result),
        caution="no faster than the original" if _is_no_faster(result) else "",
        figures={
            "Signal to noise": decibels(comparison.worst_snr_db),
            "Int8 share": percent(result.int8_share),
            "Time ratio": f"{result.latency.ratio:.2f}" if result.latency else "",
        },
        samples=comparison.samples,
        samples_remark="held out from calibration and validation",
    )


def _warnings(result: QuantizeResult) -> list[str]:
    measuring = () if result.comparison is None else result.comparison.warnings
    return [*dict.fromkeys([*result.warnings, *measuring])]


def _cure(result: QuantizeResult) -> str:
    """How to rerun with a goal that can be met, or "" if no such goal was found."""
    if result.accepts_min_snr is None:
        return ""
    if result.accepting_command:
        return f"to accept less, run: {result.accepting_command}"
    return f"to accept less, call it with min_snr={result.accepts_min_snr:g} as the only goal"


def _verdict(result: QuantizeResult, comparison: CompareResult) -> str:
    """Summarize the accuracy and speed of a written model. Speed comes first if it is no faster than the original."""
    if _has_accuracy_goal(comparison):
        goals = f"meets {' and '.join(map(gate_flag, comparison.gates))}, with"
    else:
        goals = f"had no {'accuracy ' if comparison.gates else ''}goal to meet, so its accuracy was not judged. It has"
    figure = f"{decibels(comparison.worst_snr_db)} on {counted(comparison.samples, 'test sample')}"
    accuracy = f"{goals} {figure}.{metric_sentence(comparison)} That was measured in {result.judged_in}."
    subject = f"The int8 model for {result.target}"
    if result.latency is None:
        return f"{subject} {accuracy} Its speed was not measured."
    if not result.latency.is_no_faster:
        return f"{subject} {accuracy} It takes {_relative_time(result.latency.ratio)}."
    return f"{subject} is {_slowness(result, result.latency)}. It {accuracy}"


def _slowness(result: QuantizeResult, latency: LatencyRatio) -> str:
    speed = f"{latency.ratio - 1:.0%} slower" if latency.is_slower else "no faster"
    return f"{speed} than the original here" + (f": {result.latency_cause}" if result.latency_cause else "")


def _slowness_fact(result: QuantizeResult) -> Fact:
    """The "Speed" warning. It is empty unless a model was written that is no faster than the original."""
    if not (result.ok and result.latency and result.latency.is_no_faster):
        return Fact("Speed", [])
    return Fact("Speed", [f"the int8 model is {_slowness(result, result.latency)}"], "caution")


def _has_accuracy_goal(comparison: CompareResult) -> bool:
    return any(gate.flag != MAX_TIME_FLAG for gate in comparison.gates)


def _preparation_facts(result: QuantizeResult) -> Iterator[Fact]:
    yield Fact("Prepared", result.preparation)
    if result.verification is not None and result.verification.ok:
        yield Fact("Verified", ["the prepared float model computes the same as the original"], "good")


def _facts(result: QuantizeResult, comparison: CompareResult) -> Iterator[Fact]:
    yield Fact("Target", [f"{result.target}; judged in {result.judged_in}"])
    fitted_on = f"{counted(result.calibration_samples, 'sample')} for calibration and validation"
    tested_on = counted(comparison.samples, "separate test sample")
    yield Fact("Inputs", [f"{fitted_on}; the figures are from {tested_on}"])
    yield Fact("Assumed", comparison.assumed)
    yield Fact("Tried", [], verbose_lines=[_trade_off(tried, result.fallback) for tried in result.trade_offs])
    yield from _precision_facts(result)
    kernels = kernels_in_words(result.fallback, bool(result.high_precision))
    share = f"{percent(result.int8_share)} of the multiply-adds in {kernels}"
    sizes = f"{result.bytes_before:,} -> {result.bytes_after:,} bytes"
    yield Fact("Model" if result.ok else "Best found", [f"{share}, {sizes}"])
    yield Fact("Latency", [*_latency_lines(result)], "caution" if _is_no_faster(result) else "plain")
    yield output_fact(comparison)
    if result.uncertainty_db:
        margin = decibels(max(result.uncertainty_db, 0.1))
        yield Fact("", [f"on other data of this kind, the lowest figure may differ by {margin} (two standard errors)"])
    other_sizes = [f"{decibels(size.snr_db)} with {shapes_in_words(size.input_shapes)}" for size in result.other_sizes]
    yield Fact("Other sizes", other_sizes)
    yield metric_fact(comparison)
    outcomes = ", ".join(f"{gate_flag(gate)} {'met' if gate.passed else 'missed'}" for gate in comparison.gates)
    tone: Tone = "bad" if not result.ok else "good" if _has_accuracy_goal(comparison) else "caution"
    if outcomes and not _has_accuracy_goal(comparison):
        outcomes += "; the accuracy was not judged"
    yield Fact("Goals", [outcomes or "none was set, so the accuracy was not judged"], tone)
    if result.output:
        yield Fact("Wrote", [Name(files_written(result.output, result.output_data))])


def _precision_facts(result: QuantizeResult) -> Iterator[Fact]:
    """The lines that list what is not in int8, and why."""

    def listing(heading: str, lines: list[str], noun: str) -> Fact:
        indent = "" if heading else "  "
        few = [indent + line for line in brief(lines, _MOST_ENTRIES, noun)]
        return Fact(heading, few, verbose_lines=[indent + line for line in lines], has_table=True)

    yield listing("Left out", [f"`{entry.node}`: {entry.reason}" for entry in result.float_nodes], "node")
    if not result.high_precision:
        return
    yield Fact(f"In {result.fallback}", [_kept_for_goals(result)], has_table=True)
    layers = [f"layer `{layer.node}`, because of `{layer.tensor}`" for layer in result.high_precision_layers]
    yield listing("", layers, "layer")
    tensors = [f"{entry.kind} `{entry.tensor}`: {_why_precise(entry)}" for entry in result.high_precision]
    yield listing("", tensors, "tensor")
    if names := quoted(result.nodes_to_exclude):
        advice = "in another quantizer, exclude "
        line = advice + ", ".join(brief(names, _MOST_ENTRIES, "node"))
        yield Fact("Nodes", [line], verbose_lines=[advice + ", ".join(names)], has_table=True)


def _kept_for_goals(result: QuantizeResult) -> str:
    layers, tensors = len(result.high_precision_layers), counted(len(result.high_precision), "tensor")
    return f"{counted(layers, 'layer')} and {tensors}, to meet the goals" if layers else f"{tensors}, to meet the goals"


def _why_precise(tensor: Sensitivity) -> str:
    """Why the search kept a tensor in higher precision."""
    if tensor.share < NEGLIGIBLE_SHARE:
        return "it adds little noise itself, but keeps the nodes next to it out of int8"
    return f"in int8 it causes {percent(tensor.share)} of the noise"


def _is_no_faster(result: QuantizeResult) -> bool:
    return result.latency is not None and result.latency.is_no_faster


def _relative_time(ratio: float) -> str:
    return f"{ratio:.2f} times the original's time"


def _latency_lines(result: QuantizeResult) -> Iterator[str]:
    """Yield the "Latency" line. There is none for a model that missed an accuracy goal, since it was not timed."""
    if timed := result.latency:
        times = f"{milliseconds(timed.original_ms)} -> {milliseconds(timed.quantized_ms)}"
        yield f"{_relative_time(timed.ratio)} in {result.target} here, from alternating runs (medians: {times})"
    elif result.ok:
        yield f"a model for --target {result.target} cannot be timed here; time it on the device that will run it"


def _failed_verification(result: QuantizeResult) -> Iterator[Section]:
    if result.verification is not None and not result.verification.ok:
        yield from verification.describe(result.verification).sections()


def _sections(result: QuantizeResult, comparison: CompareResult) -> Iterator[Section]:
    if result.accepting_command:
        yield Section("To accept a lower goal, run", [Name(result.accepting_command)])
    yield Section("Outputs" if result.ok else "Outputs of the best model found", tables=[output_table(comparison)])
    if result.float_nodes or result.high_precision:
        yield Section("What is not in int8", tables=[*_precision_tables(result)])
    if result.trade_offs and _has_accuracy_goal(comparison):
        conclusion, plot = _trade_off_plot(result, comparison)
        rows = [(str(trial.tensors), percent(trial.int8_share), decibels(trial.snr_db)) for trial in result.trade_offs]
        columns = [*map(Numeric, (f"Tensors in {result.fallback}", "Int8 share", "Signal to noise"))]
        caption = "What the search tried, on the validation samples"
        table = Table(columns, rows, markdown_rows=0, html_rows=0, caption=caption)
        margin = "the search keeps a margin over each goal, so that it holds on other samples too"
        yield Section("Accuracy against the int8 share", [conclusion, margin], [table], plot)
    yield from noise_sections(comparison)
    if comparison.input_shapes:
        yield Section("Input shapes", shape_lines(comparison.input_shapes))


def _precision_tables(result: QuantizeResult) -> Iterator[Table]:
    if layers := [(Name(layer.node), Name(layer.tensor)) for layer in result.high_precision_layers]:
        caption = f"In {result.fallback}, to meet the goals: {counted(len(layers), 'layer')}"
        yield Table(("Layer", "The tensor that keeps it there"), layers, caption=caption)
    if nodes := [(Name(entry.node), entry.reason) for entry in result.float_nodes]:
        yield Table(("Node", "Reason"), nodes, caption=f"In float, whatever the goals: {counted(len(nodes), 'node')}")
    if tensors := [(Name(entry.tensor), entry.kind, _why_precise(entry)) for entry in result.high_precision]:
        caption = f"In {result.fallback}, to meet the goals: {counted(len(tensors), 'tensor')}"
        yield Table(("Tensor", "Kind", "Reason"), tensors, caption=caption)
    if excluded := [(Name(node),) for node in result.nodes_to_exclude]:
        yield Table(("Node",), excluded, html_rows=0, caption="In another quantizer, exclude these nodes")


def _trade_off_plot(result: QuantizeResult, comparison: CompareResult) -> tuple[str, Plot]:
    """Plot SNR against int8 share, and return a one-line conclusion with the plot.

    The search's trials (validation samples) and the final result (test samples) are separate series.
    """
    tried: list[Point] = []
    test_db = comparison.worst_snr_db
    for trial in result.trade_offs:
        label = f"tried: {_trade_off(trial, result.fallback)}"
        tried.append(Point(round(100 * trial.int8_share, 1), plot_level(trial.snr_db), label))
    name = "the model written" if result.ok else "the best found"
    figures = f"{decibels(test_db)} with {percent(result.int8_share)} in int8"
    judged = Point(
        round(100 * result.int8_share, 1),
        plot_level(test_db),
        f"{name}: {figures}",
        f"{name}: {decibels(test_db)}",
    )
    series = [
        Series("tried, on the validation samples", "plain", "ring", tried),
        Series(f"{name}, on the test samples", "good" if result.ok else "bad", "square", [judged]),
    ]
    plot = decibel_plot("% of the multiply-adds in int8", series)
    goal = next((gate.limit for gate in comparison.gates if gate.flag == "--min-snr"), None)
    conclusion = (
        f"{name} has {figures}, on the test samples; "
        f"the search began at {_trade_off(result.trade_offs[0], result.fallback)}"
    )
    return conclusion, plot._replace(lines=[sorted(tried)], goal=goal, x_span=(90, 100))


def _trade_off(tried: TradeOff, fallback: str) -> str:
    kept = f"{counted(tried.tensors, 'tensor')} in {fallback}" if tried.tensors else f"no tensor kept in {fallback}"
    return f"{decibels(tried.snr_db)} with {percent(tried.int8_share)} in int8 and {kept}"
