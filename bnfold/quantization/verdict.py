"""Turns a plan and its figures into the result of `quantize`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from bnfold.deployment.runtimes import runtime_of
from bnfold.inputs.matching import usual_image_size
from bnfold.model.proto import ModelProto, label, text
from bnfold.model.signature import declared, fed_inputs
from bnfold.paths import before_equalizing
from bnfold.quantization.measuring import Figures
from bnfold.quantization.noise import Item
from bnfold.quantization.plan import Plan
from bnfold.quantization.samples import Split
from bnfold.quantization.search import Search
from bnfold.results import Choice, CompareResult, FloatNode, QuantizeResult, Sensitivity, TradeOff
from bnfold.wording import counted, listed

_FEW_SAMPLES = 16


def result_of(plan: Plan, search: Search, comparison: CompareResult, held_out: Figures) -> QuantizeResult:
    if not comparison.outputs or comparison.status in ("mismatch", "unverified"):
        return QuantizeResult(comparison.status, comparison.message, comparison, target=plan.options.target)
    options, float_nodes = plan.options, tuple(_float_nodes(plan))
    blamed = _with_shares(plan, search) if plan.precise or not comparison.ok else {}
    changed = (label(step.proto) for step, bits in plan.full.bits.items() if plan.placement.bits.get(step) != bits)
    tried = sorted(search.tried.items(), key=lambda item: len(item[0]))
    figures = f"{comparison.worst_snr_db:.1f} dB with {plan.int8_share:.0%} of the multiply-adds in int8"
    if metric := comparison.metric:
        figures = f"a drop of {metric.drop:z.2f} points in {metric.name} and {figures}"
    result = QuantizeResult(
        comparison.status,
        f"{figures}, on {counted(comparison.samples, 'held-out sample')}",
        comparison,
        int8_share=plan.int8_share,
        target=options.target,
        judged_in=runtime_of(options.target).judged_in,
        fallback=options.higher_precision,
        high_precision=tuple(entry for item, entry in blamed.items() if item in plan.precise),
        float_nodes=float_nodes,
        nodes_to_exclude=tuple(
            dict.fromkeys(
                (*(label(step.proto) for step in plan.network.flow.steps if step in plan.network.kept_float), *changed)
            )
        ),
        choices=(
            Choice(
                bool(plan.balanced),
                "extremes",
                bool(plan.biases),
                options.rules.weight_limit < 127,
                tried[0][1].snr_db if tried else comparison.worst_snr_db,
                True,
            ),
        ),
        trade_offs=tuple(
            TradeOff(len(precise), plan.keeping(precise).int8_share, figures.snr_db, precise == plan.precise)
            for precise, figures in tried
        ),
        uncertainty_db=held_out.uncertainty_db(comparison.samples),
        warnings=tuple(_warnings(comparison, held_out)),
    )
    if comparison.ok:
        return result
    culprits = [entry for item, entry in blamed.items() if item not in plan.precise][:3]
    missed = listed(f"{gate.flag} {gate.limit:g}" for gate in comparison.gates if not gate.passed)
    if options.higher_precision == "none":
        cause = f"{missed} can't be met with everything in int8"
    elif search.meets(plan.precise, options.goals):
        cause = f"{missed} held on the other samples, but not on those held out, so give more samples"
    else:
        cause = f"{missed} can't be met" + (" with at least half of the work in int8" if search.most_cost < 1 else "")
    blame = (
        f"; the noisiest of its int8 tensors are {listed(f'`{entry.tensor}`' for entry in culprits)}"
        if culprits
        else ""
    )
    return replace(result, message=f"{cause}; the best found has {result.message}{blame}")


def calibration_sizes(split: Split, model: ModelProto) -> tuple[list[str], list[str]]:
    """Notes and warnings for the inputs that have dynamic sizes: ranges such as a box's hold only up to those seen."""
    names, warnings, usual = dict[str, list[str]](), [], usual_image_size(model)
    for value in fed_inputs(model):
        shapes, stated = split.shapes[value.name], declared(value)[1] or ()
        if len({len(shape) for shape in shapes}) > 1 or all(isinstance(size, int) for size in stated[1:]):
            continue
        spans = [(min(sizes), max(sizes)) for sizes in zip(*shapes, strict=True)]
        sizes = ", ".join(f"{low} to {high}" if low < high else str(low) for low, high in spans)
        names.setdefault(sizes, []).append(f"`{text(value.name)}`")
        if usual and len(spans) == 4 and usual not in (tuple(high for _, high in spans[at : at + 2]) for at in (1, 2)):
            cause = (
                f"the model's metadata has imgsz {list(usual)}, but `{text(value.name)}` was calibrated at [{sizes}]"
            )
            warnings.append(f"{cause}; a larger input's values are cut off, so calibrate at the size that you deploy")
    notes = [
        f"{listed(own)}: calibrated at the size [{sizes}]; other sizes may lose more" for sizes, own in names.items()
    ]
    return notes, warnings


def _with_shares(plan: Plan, search: Search) -> dict[Item, Sensitivity]:
    """The largest share of the noise first."""
    noise = {item: float(own.sum()) for item, own in search.noise.items()} | dict.fromkeys(
        plan.precise - search.noise.keys(), 0.0
    )
    flow, total, found = plan.network.flow, sum(noise.values()) or 1, {}
    for item in sorted(noise, key=lambda item: (-noise[item], str(item))):
        name = item if isinstance(item, str) else item.name
        step = plan.full.written.get(name) or flow.producers.get(name) or flow.consumers[name][0]
        kind: Literal["weight", "activation"] = "activation" if isinstance(item, str) else "weight"
        found[item] = Sensitivity(text(before_equalizing(name)), label(step.proto), kind, noise[item] / total)
    return found


def _float_nodes(plan: Plan) -> Iterator[FloatNode]:
    """The layers that no integer kernel runs, whatever the goals, and the nodes that --keep-float names."""
    network = plan.network
    for step in network.flow.steps:
        if step in network.kept_float:
            reason = "it matches --keep-float"
        elif step in plan.full.bits or step not in plan.work:
            continue
        elif step in plan.weights_alone:
            reason = f"{plan.options.target} has no integer kernel for it, so only its weights are int8"
            reason = (
                "it has layers in a subgraph, so only their weights are int8"
                if step.op in ("If", "Loop", "Scan")
                else reason
            )
        elif step in network.layers:
            reason = "it borders on a layer that matches --keep-float, which onnxruntime would otherwise quantize"
        else:
            reason = "it multiplies two computed tensors"
        yield FloatNode(label(step.proto), reason)


def _warnings(comparison: CompareResult, held_out: Figures) -> Iterator[str]:
    if comparison.samples < _FEW_SAMPLES:
        few = f"the figures rest on only {counted(comparison.samples, 'held-out sample')}"
        yield f"{few}, which is too few to trust; give 64 samples or more with --inputs"
    elif held_out.concentration > 0.5:
        cause = "a few of the held-out samples cause most of the noise"
        uncertainty = held_out.uncertainty_db(comparison.samples)
        yield f"{cause}, so the figure is uncertain by {uncertainty:.1f} dB or more; give more samples"
