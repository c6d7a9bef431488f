"""Turns a plan and its figures into the result of `quantize`."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from math import inf, log10, sqrt
from typing import Literal

from bnfold.comparison.result import CompareResult, Sensitivity
from bnfold.comparison.target_run import NOTABLE_DB
from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.proto import label, text
from bnfold.measuring.goals import Figures
from bnfold.measuring.tensor_errors import Z_95
from bnfold.quantization.chosen_kernels import steps_in_integer_kernels
from bnfold.quantization.judging import Judged
from bnfold.quantization.noise import Item
from bnfold.quantization.plan import Plan
from bnfold.quantization.result import FloatNode, PreciseLayer, QuantizeResult, TradeOff
from bnfold.quantization.search import Search
from bnfold.wording import counted, kernels_in_words, listed

# Fewer test samples than this get a warning. It is the number held out from the recommended 64.
_FEW_SAMPLES = 16


class _OriginalNames:
    """Maps names in the prepared model back to the original's, by stripping the suffixes that rewrites added."""

    def __init__(self, original: Dataflow) -> None:
        self._original = original
        self._known = {*original.producers, *original.consumers, *original.stored}

    def tensor(self, name: str) -> str:
        stem = name
        while isinstance(stem, str) and stem and stem not in self._known:
            stem = stem.rpartition("_")[0]
        return stem or name

    def node(self, step: Step) -> str:
        """The name under which a node is reported.

        An unnamed node, such as one that a rewrite added, is reported as the original's producer of the tensor that it
        acts on. If that tensor is a model input, its first reader is used.
        """
        original, source = self._original, self.tensor(step.outputs[0])
        neighbour = original.producers.get(source) or original.consumers.get(source, [step])[0]
        return label((step if step.proto.name else neighbour).proto)


def result_of(original: Dataflow, plan: Plan, search: Search, judged: Judged) -> QuantizeResult:
    """Build the result of `quantize` from a plan, its search, and its figures on the test samples."""
    comparison = judged.comparison
    if not comparison.outputs or comparison.status in ("mismatch", "unverified"):
        return QuantizeResult(comparison.status, comparison.message, comparison, target=plan.options.target)
    options = plan.options
    names = _OriginalNames(original)
    sensitivities = _with_shares(plan, search, names) if plan.precise or not comparison.ok else {}
    kept_float = [step for step in plan.network.flow.steps if step in plan.network.kept_float]
    changed = [step for step, bits in plan.all_int8.bits.items() if plan.placement.bits.get(step) != bits]
    in_integers = steps_in_integer_kernels(plan)
    int8_share = plan.share_of(in_integers)
    lost = plan.integer_steps - in_integers

    def trade_off(precise: frozenset[Item]) -> TradeOff:
        is_chosen = precise == plan.precise
        share = int8_share if is_chosen else plan.share_of(plan.with_precise(precise).integer_steps - lost)
        return TradeOff(len(precise), share, search.tried[precise].snr_db, is_chosen)

    uncertainty_db = _uncertainty_db(search, judged)
    result = QuantizeResult(
        "ok" if judged.ok else "gate-failed",
        _figures_in_words(plan, int8_share, comparison),
        comparison,
        int8_share=int8_share,
        target=options.target,
        judged_in=options.rules.judged_in,
        fallback=options.higher_precision,
        high_precision=tuple(entry for item, entry in sensitivities.items() if item in plan.precise),
        high_precision_layers=tuple(_precise_layers(plan, names)),
        float_nodes=tuple(_float_nodes(plan, lost)),
        nodes_to_exclude=tuple(dict.fromkeys(map(names.node, (*kept_float, *changed)))),
        other_sizes=judged.other_sizes,
        trade_offs=tuple(map(trade_off, sorted(search.tried, key=len))),
        uncertainty_db=uncertainty_db,
        warnings=(*comparison.warnings, *_warnings(judged, uncertainty_db)),
    )
    if judged.ok:
        return result
    if comparison.ok:
        return replace(result, message=_wrong_at_another_size(judged))
    in_int8 = [entry for item, entry in sensitivities.items() if plan.is_in_8_bits(item)]
    message = (
        f"{_why_missed(plan, search, comparison)}; the best found has {result.message}{_noisiest_in_words(in_int8)}"
    )
    return replace(result, message=message)


def no_gain_message(result: QuantizeResult) -> str:
    """The message for a file that has no layer in integers, and is larger than its original."""
    cause = "no layer would run in integers, and the file would be larger than the original"
    reason = "".join(f"; `{entry.node}` stays in float because {entry.reason}" for entry in result.float_nodes[:1])
    return f"{cause}{reason}; ship the float model"


def _figures_in_words(plan: Plan, int8_share: float, comparison: CompareResult) -> str:
    metric = comparison.metric
    drop = f"a drop of {metric.drop:z.2f} points in {metric.name} and " if metric else ""
    kernels = kernels_in_words(plan.options.higher_precision, bool(plan.precise))
    figures = f"{drop}{comparison.worst_snr_db:.1f} dB with {int8_share:.0%} of the multiply-adds in {kernels}"
    return f"{figures}, on {counted(comparison.samples, 'test sample')}"


def _why_missed(plan: Plan, search: Search, comparison: CompareResult) -> str:
    """Explain a missed goal: no plan meets it, it fails only in the emulator, or it fails only on the test samples."""
    missed = listed(f"{gate.flag} {gate.limit:g}" for gate in comparison.gates if not gate.passed)
    if plan.options.higher_precision == "none":
        return f"{missed} can't be met with everything in int8"
    if not search.meets(plan.precise, plan.options.goals):
        return f"{missed} can't be met" + (" with at least half of the work in int8" if search.most_cost < 1 else "")
    if search.emulator_loss_db > NOTABLE_DB:
        loss = f"{plan.options.rules.title} loses {search.emulator_loss_db:.0f} dB more"
        return f"{missed} holds in onnxruntime, but {loss}"
    return f"{missed} held on the validation samples but not on the test samples, so give more samples"


def _noisiest_in_words(tensors: Sequence[Sensitivity]) -> str:
    noisiest = listed(f"`{entry.tensor}`" for entry in tensors[:3])
    return f"; the noisiest of its int8 tensors are {noisiest}" if tensors else ""


def _with_shares(plan: Plan, search: Search, names: _OriginalNames) -> dict[Item, Sensitivity]:
    """Each tensor's share of the output noise, largest first."""
    noise = dict.fromkeys(plan.precise, 0.0) | {item: float(parts.sum()) for item, parts in search.noise.items()}
    flow = plan.network.flow
    total = sum(noise.values()) or 1
    found = {}
    for item in sorted(noise, key=lambda item: (-noise[item], str(item))):
        name = item if isinstance(item, str) else item.name
        step = plan.all_int8.written.get(name) or flow.producers.get(name) or flow.consumers[name][0]
        kind: Literal["weight", "activation"] = "activation" if isinstance(item, str) else "weight"
        found[item] = Sensitivity(text(names.tensor(name)), names.node(step), kind, noise[item] / total)
    return found


def _precise_layers(plan: Plan, names: _OriginalNames) -> Iterator[PreciseLayer]:
    """The layers that the search took out of int8, each with the tensor that caused it."""
    all_int8 = plan.all_int8
    for step, layer in plan.network.layers.items():
        if step in all_int8.bits and plan.placement.bits.get(step) != all_int8.bits[step]:
            sources = (all_int8.sources.get(name) for name in (layer.data, *all_int8.absorbed.get(step, step).outputs))
            tensor = next((source for source in sources if source and source in plan.precise), layer.data)
            yield PreciseLayer(names.node(step), text(names.tensor(tensor)))


def _float_nodes(plan: Plan, lost: Set[Step]) -> Iterator[FloatNode]:
    """The nodes that run in float whatever the goals, each with the reason.

    `lost` holds the layers that are quantized, but that the target still ran in float.
    """
    network = plan.network
    hint = plan.options.rules.float_kernel_hint(plan.options.activation_type)
    for step in network.flow.steps:
        if step.outputs[0] in network.uncalibrated:
            if step not in plan.work:
                continue
            reason = network.uncalibrated[step.outputs[0]]
        elif step in network.kept_float:
            reason = "it matches --keep-float"
        elif step in lost:
            reason = f"{plan.options.target} runs it in a float kernel, though it is quantized{hint}"
        elif step in plan.all_int8.bits or step not in plan.work:
            continue
        elif step in plan.weight_only and step.op in ("If", "Loop", "Scan"):
            reason = "it has layers in a subgraph, so only their weights are int8"
        elif step in plan.weight_only:
            reason = f"{plan.options.target} has no integer kernel for it, so only its weights are int8"
        elif step.op in plan.options.rules.needs_float_weights:
            reason = f"{plan.options.target} takes it only with float weights"
        elif step in network.layers:
            reason = "it is next to a layer kept in float, which onnxruntime would otherwise quantize"
        else:
            reason = "it multiplies two computed tensors"
        yield FloatNode(label(step.proto), reason)


def _uncertainty_db(search: Search, judged: Judged) -> float:
    """How many dB lower the worst SNR could be on other data, at 95% confidence.

    Every output and slice of an output is considered, since a different one may be the worst on that data.
    """
    samples = judged.comparison.samples
    spreads = search.spreads(Figures((), None, samples, judged.levels))
    margins = {level: 10 * log10(1 + Z_95 * spreads[level.name] / sqrt(samples)) for level in judged.levels}
    finite = [level for level in margins if level.snr_db < inf]
    lowest = min((level.snr_db for level in finite), default=0)
    return max((lowest - level.snr_db + margins[level] for level in finite), default=0)


def _wrong_at_another_size(judged: Judged) -> str:
    """The message for a model that meets its goal at the data's size, but not at another size that it accepts."""
    size = min(judged.other_sizes, key=lambda size: size.snr_db)
    shapes = listed(f"`{name}` {list(shape)}" for name, shape in size.input_shapes.items())
    usual = f"the int8 model has {judged.comparison.worst_snr_db:.1f} dB at your data's size"
    cause = f"{usual}, but {size.snr_db:.1f} dB with {shapes}"
    return f"{cause}, which the model also takes; add samples of that size to --inputs, or export it with fixed sizes"


def _warnings(judged: Judged, uncertainty_db: float) -> Iterator[str]:
    samples = judged.comparison.samples
    if samples < _FEW_SAMPLES:
        few = f"the figures rest on only {counted(samples, 'test sample')}"
        yield f"{few}, which is too few to trust; give 64 distinct samples or more with --inputs"
    elif judged.levels and min(judged.levels, key=lambda level: level.snr_db).concentration > 0.5:
        cause = "a few of the test samples cause most of the noise"
        yield f"{cause}, so the figure is uncertain by {uncertainty_db:.1f} dB or more; give more samples"
    if judged.ok and not all(size.passed for size in judged.other_sizes):
        yield _wrong_at_another_size(judged)
