"""Describes the results of `compare` and `bench`, for the terminal and the reports."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import inf

from bnfold.comparison.result import BenchResult, CompareResult, Gate, Latency, LayerCloseness, Sensitivity
from bnfold.measuring.result import WORST_DB, MetricDrop, OutputCloseness, PartCloseness
from bnfold.report.contents import MOST_CALLOUTS, Description, Fact, Name, Numeric, Plot, Point, Section, Series, Table
from bnfold.wording import brief, counted, limited, part_name, quoted, shape_lines, shapes_in_words

# Smaller values than these would be shown as 0.0 dB and 0.0%.
_NEGLIGIBLE_DB, NEGLIGIBLE_SHARE = 0.05, 0.0005
# An activation's gain in SNR is shown only if it is above this.
_NOTABLE_GAIN_DB = 1
# How much is listed without -v.
_MOST_OUTPUTS, _MOST_LAYERS, _MOST_NOISE_SOURCES = 9, 5, 10
# Float layers have an SNR above this. If lossy layers are plotted too, the float ones share one row at the top.
_NEARLY_EXACT_DB = 100


def describe(result: CompareResult) -> Description:
    """Describe a result of `compare`."""
    return Description(
        _verdict(result),
        cause="" if result.ok else result.message,
        facts=[*_facts(result)],
        sections=partial(_sections, result),
        warnings=result.warnings,
        figures={"Signal to noise": decibels(result.worst_snr_db)} if result.outputs else {},
        samples=result.samples,
    )


def describe_bench(result: BenchResult) -> Description:
    """Describe a result of `bench`."""

    def shown(latency: Latency) -> str:
        return f"{milliseconds(latency.median_ms)} ({latency.lower_quartile_ms:.3g}-{latency.upper_quartile_ms:.3g})"

    if result.status != "ok":
        return Description(f"{result.message}.", cause=result.message)
    facts = [Fact("Optimizer", [f"{'original':26}{'other':26}other / original"])]
    for timing in result.timings:
        verdict = "within the noise" if timing.within_noise else "faster" if timing.ratio < 1 else "slower"
        line = f"{shown(timing.original):26}{shown(timing.fused):26}{timing.ratio:.2f}, {verdict}"
        facts.append(Fact("on" if timing.optimized else "off", [line]))
    method = [f"{result.message}, with quartiles", *shape_lines(result.input_shapes)]
    return Description(f"{result.message}.", facts=[*facts, Fact("Method", method), Fact("Assumed", result.assumed)])


def _verdict(result: CompareResult) -> str:
    """The one-line summary: the worst output's SNR, or why the comparison failed."""
    if not (result.ok and result.outputs):
        return f"{result.message}."
    output = _worst_first(result.outputs)[0]
    name = _named_parts(output)[0][0] if output.parts else f"`{output.tensor}`"
    figure = "is equal" if output.worst_snr_db == inf else f"has {decibels(output.worst_snr_db)}"
    return f"At worst, the output {name} {figure}, {result.message}.{metric_sentence(result)}"


def _facts(result: CompareResult) -> Iterator[Fact]:
    yield output_fact(result)
    yield metric_fact(result)
    layers = [f"{_loss(layer)} at `{layer.node}`, leaving {_what_is_left(layer)}" for layer in result.layers]
    notable = layers[: sum(layer.drop_db >= _NEGLIGIBLE_DB for layer in result.layers)]
    yield Fact("Loses", brief(notable, _MOST_LAYERS, "layer"), verbose_lines=layers, has_table=True)
    if result.batches:
        batches = "one batch" if result.batches == 1 else f"{result.batches} batches, the first"
        fed = shapes_in_words(result.input_shapes)
        yield Fact("Inputs", [f"{counted(result.samples, 'sample')} in {batches} with {fed}"])
    yield Fact("Assumed", result.assumed)
    if result.ok:
        yield Fact("Method", [result.message])
    if result.outputs:
        outcomes = ", ".join(f"{gate_flag(gate)} {'passed' if gate.passed else 'failed'}" for gate in result.gates)
        line = outcomes or "none was set, so no figure was judged; set one, such as --min-snr 20"
        yield Fact("Gates", [line], "good" if result.ok and result.gates else "caution")
    noise = [f"{entry.share:5.1%} from the {_rounded_tensor(entry)}" for entry in result.sensitivity]
    notable = noise[: sum(entry.share >= NEGLIGIBLE_SHARE for entry in result.sensitivity)]
    yield Fact("Noise", brief(notable, _MOST_NOISE_SOURCES, "tensor"), verbose_lines=noise, has_table=True)
    yield Fact("In float", _float_trials(result))


def output_fact(result: CompareResult) -> Fact:
    """The "Output" lines: each output's SNR, cosine similarity and top-class agreement, worst first."""
    lines = []
    for output in _worst_first(result.outputs):
        whole = output.problem or f"{decibels(output.snr_db)}{_measured_before(output)}, cosine {output.cosine:.4f}"
        if output.agreement is not None:
            whole += f", top class agrees {percent(output.agreement)}"
        lines += [f"{name}: {decibels(part.snr_db)}" for name, part in _named_parts(output)]
        lines.append(f"`{output.tensor}`{' as a whole' if output.parts else ''}: {whole}")
    return Fact("Output", limited(lines, _MOST_OUTPUTS, "line"), verbose_lines=lines)


def metric_fact(result: CompareResult) -> Fact:
    """The "Metric" line: both models' scores, and the drop."""
    if (metric := result.metric) is None:
        return Fact("Metric", [])
    scores = f"{metric.original:.2%} -> {metric.other:.2%} on {counted(metric.samples, 'sample')}"
    return Fact("Metric", [f"{metric.name} {scores}: {_points_dropped(metric)}"])


def metric_sentence(result: CompareResult) -> str:
    """A sentence on the metric's drop, to append to the summary. It is empty if no metric was measured."""
    metric = result.metric
    return f" In {metric.name}, it has {_points_dropped(metric)}." if metric else ""


def _points_dropped(metric: MetricDrop) -> str:
    low, high = metric.drop_interval
    return f"a drop of {metric.drop:z.2f} points (95% confidence: {low:z.2f} to {high:z.2f})"


def _rounded_tensor(entry: Sensitivity) -> str:
    return f"{entry.kind} `{entry.tensor}`" + ("" if entry.node == entry.tensor else f", at `{entry.node}`")


def _float_trials(result: CompareResult) -> list[str]:
    """Lines that give the SNR as more and more of the most sensitive tensors stay in float.

    Each line names the nodes to exclude from quantization, in addition to those of the lines before it.
    """
    texts = []
    for before, trial in pairwise(result.float_trials):
        subject = "the first tensor gives" if trial.tensors == 1 else f"the first {trial.tensors} give"
        texts.append(f"{subject} {decibels(trial.snr_db)}")
        if before is result.float_trials[0]:
            texts[-1] += f", against {decibels(before.snr_db)} with none, on {counted(trial.samples, 'sample')}"
        if nodes := quoted(name for name in trial.nodes if name not in before.nodes):
            texts[-1] += f"; {'also ' if before.nodes else ''}exclude the nodes {', '.join(nodes)}"
    return texts


def _sections(result: CompareResult) -> Iterator[Section]:
    if result.outputs:
        yield Section("Outputs", tables=[output_table(result)])
        yield from noise_sections(result)


def output_table(result: CompareResult) -> Table:
    """The report's table with a row for each output and each part of one, and the limits, if any, that it misses."""
    limits = {gate.flag: gate.limit for gate in result.gates}

    def row(name: str, snr_db: float, cosine: str = "", agreement: float | None = None, problem: str = "") -> list[str]:
        figures = {"--min-snr": snr_db, "--min-agreement": inf if agreement is None else agreement}
        faults = [f"has {problem}"] if problem else []
        faults += [f"under {flag} {limit:g}" for flag, limit in limits.items() if figures.get(flag, inf) < limit]
        return [name, ", ".join(faults), decibels(snr_db), cosine, "" if agreement is None else percent(agreement)]

    rows = []
    for output in _worst_first(result.outputs):
        rows += [row(name, part.snr_db) for name, part in _named_parts(output)]
        cosine = "" if output.problem else f"{output.cosine:.4f}"
        name = f"`{output.tensor}`{where}" if (where := _measured_before(output)) else Name(output.tensor)
        rows.append(row(name, output.snr_db, cosine, output.agreement, output.problem or ""))
    columns = ("Output", "Result", *map(Numeric, ("Signal to noise", "Cosine", "Top class agrees")))
    failed = {position for position, (_, faults, *_) in enumerate(rows) if faults}
    return Table(columns, rows, failed=failed).without_empty_columns()


def noise_sections(result: CompareResult) -> Iterator[Section]:
    """The report's sections on the noise: which quantized tensors cause it, and at which layers the SNR drops."""
    if shares := [
        (Name(entry.tensor), entry.kind, Name(entry.node), percent(entry.share)) for entry in result.sensitivity
    ]:
        table = Table(("Tensor", "Kind", "Node", Numeric("Share of the noise")), shares, markdown_rows=8)
        yield Section("The most sensitive tensors", tables=[table])
    if result.layers:
        titles = ("Loses", "Signal to noise", "After its activation", "Depth")
        table = Table(("Node", *map(Numeric, titles), "Tensor"), [*map(_layer_row, result.layers)], markdown_rows=8)
        conclusion, plot = _signal_plot(result.layers)
        meaning = (
            "a layer's loss is measured from its noisiest input to the output of its activation; a layer with a low "
            "signal to noise loses nothing if its input was already as noisy, or if its activation removes the noise"
        )
        yield Section("The largest drops", [conclusion, meaning], [table.without_empty_columns()], plot)


def _layer_row(layer: LayerCloseness) -> tuple[str, ...]:
    figures = _loss(layer), decibels(layer.snr_db), _after_activation(layer)
    return Name(layer.node), *figures, str(layer.depth), Name(layer.tensor)


def _signal_plot(layers: Sequence[LayerCloseness]) -> tuple[str, Plot]:
    """Plot the SNR by depth, and return a one-line conclusion with the plot. `layers` has the largest drop first."""
    is_lossy = any(WORST_DB < layer.snr_db < _NEARLY_EXACT_DB for layer in layers)

    def point(layer: LayerCloseness, callout: str = "") -> Point:
        label = f"{layer.node} (tensor {layer.tensor}): loses {_loss(layer)}, leaving {_what_is_left(layer)}"
        level = inf if is_lossy and layer.snr_db > _NEARLY_EXACT_DB else plot_level(layer.snr_db)
        return Point(layer.depth, level, label, callout, layer.node)

    worst = [layer for layer in layers[:MOST_CALLOUTS] if layer.drop_db >= _NEGLIGIBLE_DB]
    series = [
        Series("a layer", "plain", "dot", [point(layer) for layer in layers[len(worst) :]]),
        Series("the largest drops", "bad", "square", [point(layer, layer.node) for layer in worst]),
    ]
    drops = ", ".join(f"`{layer.node}` ({_loss(layer)})" for layer in worst)
    conclusion = f"the signal to noise drops most at {drops}" if worst else "no layer loses anything"
    plot = decibel_plot("depth", series)
    return conclusion, plot._replace(above=f"> {_NEARLY_EXACT_DB}") if is_lossy else plot


def decibel_plot(x_title: str, series: Sequence[Series]) -> Plot:
    return Plot(x_title, "signal to noise", series, "{:g} dB".format, above="equal", below="inf, NaN")


def plot_level(snr_db: float) -> float:
    """An SNR as a plot coordinate. WORST_DB, the floor for all SNRs, becomes minus infinity."""
    return -inf if snr_db == WORST_DB else snr_db


def _loss(layer: LayerCloseness) -> str:
    """A layer's drop in SNR, as text. A layer whose output is cleaner than its inputs loses "nothing"."""
    if layer.drop_db < _NEGLIGIBLE_DB:
        return "nothing"
    return "everything" if layer.snr_db == WORST_DB else decibels(layer.drop_db)


def _what_is_left(layer: LayerCloseness) -> str:
    activated = _after_activation(layer)
    return decibels(layer.snr_db) + (f" ({activated} after its activation, which cuts noise off)" if activated else "")


def _after_activation(layer: LayerCloseness) -> str:
    """The SNR after a layer's activation, as text. It is empty unless that is notably higher than before it."""
    level = layer.activated_snr_db
    return decibels(level) if level is not None and level > layer.snr_db + _NOTABLE_GAIN_DB else ""


def _worst_first(outputs: Sequence[OutputCloseness]) -> list[OutputCloseness]:
    return sorted(outputs, key=lambda output: output.worst_snr_db)


def _named_parts(output: OutputCloseness) -> list[tuple[str, PartCloseness]]:
    return [(part_name(output.measured_tensor, part.axis, part.start, part.stop), part) for part in output.parts]


def _measured_before(output: OutputCloseness) -> str:
    """For an output of a selection such as ArgMax, a phrase naming the tensor measured in its place. Otherwise ""."""
    return f" at `{output.measured_at}`, before the selection" if output.measured_at else ""


def gate_flag(gate: Gate) -> str:
    return f"{gate.flag} {gate.limit:g}"


def decibels(snr_db: float) -> str:
    if snr_db == WORST_DB:
        return "no valid result"
    return "equal" if snr_db == inf else f"{snr_db:z.1f} dB"


def percent(share: float) -> str:
    return f"{share:z.1%}"


def milliseconds(time_ms: float) -> str:
    return f"{time_ms:.3g} ms" if time_ms < 100 else f"{time_ms:,.0f} ms"
