"""Turns the results of `quantize`, `compare` and `bench` into lines for a terminal."""

from collections.abc import Iterator

from bnfold.comparison.result import BenchResult, CompareResult, Latency
from bnfold.quantization.result import QuantizeResult
from bnfold.report import int8_sentences
from bnfold.report.compare_sentences import (
    NEGLIGIBLE_DB,
    NEGLIGIBLE_SHARE,
    decibels,
    float_trials,
    gates,
    loss,
    measured_before,
    metric_drop,
    milliseconds,
    named_parts,
    percent,
    rounded_tensor,
    worst_first,
)
from bnfold.report.lines import brief, titled
from bnfold.report.sentences import limited, shapes
from bnfold.wording import Line, counted, files_written, quoted

# How much is listed without -v.
_MOST_OUTPUTS, _MOST_ENTRIES, _MOST_NOISE_SOURCES = 9, 5, 10


def quantize_lines(result: QuantizeResult, *, verbose: bool) -> Iterator[Line]:
    yield from titled("Prepared", result.preparation)
    if result.verification is not None and result.verification.ok:
        yield Line("Verified", "the prepared float model computes the same as the original", "bold green")
    if (comparison := int8_sentences.measured(result)) is None:
        return
    yield Line("Target", int8_sentences.target(result))
    yield Line("Inputs", int8_sentences.samples_used(result, comparison))
    yield from titled("Assumed", comparison.assumed)
    if verbose:
        yield from titled("Tried", [int8_sentences.trade_off(tried, result.fallback) for tried in result.trade_offs])
    yield from _higher_precision_lines(result, verbose)
    yield Line("Model" if result.ok else "Best found", int8_sentences.share_and_size(result))
    if result.ok or result.latency:
        style = "bold yellow" if int8_sentences.is_no_faster(result) else "bold"
        yield from titled("Latency", [*int8_sentences.latency(result)], style)
    yield from _output_lines(comparison, verbose)
    yield from titled("", int8_sentences.uncertainty(result))
    yield from titled("Other sizes", int8_sentences.other_sizes(result))
    yield from titled("Metric", metric_drop(comparison))
    style = "bold red" if not result.ok else "bold green" if comparison.gates else "bold yellow"
    yield Line("Goals", int8_sentences.goals(comparison), style)
    if result.output:
        yield Line("Wrote", files_written(result.output, result.output_data))


def _higher_precision_lines(result: QuantizeResult, verbose: bool) -> Iterator[Line]:
    nodes = [f"`{entry.node}`: {entry.reason}" for entry in result.float_nodes]
    yield from titled("Left out", brief(nodes, _MOST_ENTRIES, "node", verbose))
    if result.high_precision:
        tensors = [f"{rounded_tensor(entry)}: {int8_sentences.why_precise(entry)}" for entry in result.high_precision]
        indented = (f"  {text}" for text in brief(tensors, _MOST_ENTRIES, "tensor", verbose))
        yield from titled(f"In {result.fallback}", [int8_sentences.kept_for_goals(result), *indented])
        if names := brief(quoted(result.nodes_to_exclude), _MOST_ENTRIES, "node", verbose):
            yield Line("Nodes", f"in another quantizer, exclude {', '.join(names)}")


def _output_lines(result: CompareResult, verbose: bool) -> Iterator[Line]:
    texts = []
    for output in worst_first(result.outputs):
        whole = output.problem or f"{decibels(output.snr_db)}{measured_before(output)}, cosine {output.cosine:.4f}"
        if output.agreement is not None:
            whole += f", top class agrees {percent(output.agreement)}"
        texts += [f"{name}: {decibels(part.snr_db)}" for name, part in named_parts(output)]
        texts.append(f"`{output.tensor}`{' as a whole' if output.parts else ''}: {whole}")
    return titled("Output", texts if verbose else limited(texts, _MOST_OUTPUTS, "line"))


def compare_lines(result: CompareResult, *, verbose: bool) -> Iterator[Line]:
    yield from _output_lines(result, verbose)
    yield from titled("Metric", metric_drop(result))
    layers = [
        f"{loss(layer)} at `{layer.node}`, leaving {decibels(layer.snr_db)}"
        for layer in result.layers
        if verbose or layer.drop_db >= NEGLIGIBLE_DB
    ]
    yield from titled("Loses", brief(layers, _MOST_ENTRIES, "layer", verbose))
    if result.batches:
        batches = "one batch" if result.batches == 1 else f"{result.batches} batches, the first"
        fed = ", ".join(shapes(result.input_shapes)) or "no input"
        yield Line("Inputs", f"{counted(result.samples, 'sample')} in {batches} with {fed}")
    yield from titled("Assumed", result.assumed)
    if result.ok:
        yield Line("Measured", result.message.removeprefix("measured "))
    if result.outputs:
        yield Line("Gates", gates(result), "bold green" if result.ok and result.gates else "bold yellow")
    shown = [entry for entry in result.sensitivity if verbose or entry.share >= NEGLIGIBLE_SHARE]
    noise = [f"{entry.share:5.1%} from the {rounded_tensor(entry)}" for entry in shown]
    yield from titled("Noise", brief(noise, _MOST_NOISE_SOURCES, "tensor", verbose))
    yield from titled("In float", float_trials(result))


def bench_lines(result: BenchResult) -> Iterator[Line]:
    def shown(latency: Latency) -> str:
        return f"{milliseconds(latency.median_ms)} ({latency.lower_quartile_ms:.3g}-{latency.upper_quartile_ms:.3g})"

    if result.timings:
        yield Line("Optimizer", f"{'original':26}{'other':26}other / original")
        for timing in result.timings:
            verdict = "within the noise" if timing.within_noise else "faster" if timing.ratio < 1 else "slower"
            text = f"{shown(timing.original):26}{shown(timing.fused):26}{timing.ratio:.2f}, {verdict}"
            yield Line("on" if timing.optimized else "off", text)
        yield from titled("Method", [f"{result.message}, with quartiles", *shapes(result.input_shapes)])
        yield from titled("Assumed", result.assumed)
