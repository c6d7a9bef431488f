"""Turns a plan and its figures into the result of `quantize`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from bnfold.model.proto import label, text
from bnfold.paths import before_equalizing
from bnfold.quantization.measuring import Figures
from bnfold.quantization.noise import Item
from bnfold.quantization.plan import Plan
from bnfold.quantization.search import Search
from bnfold.results import Choice, CompareResult, FloatNode, QuantizeResult, Sensitivity, TradeOff
from bnfold.wording import counted, listed

_FEW_SAMPLES = 16


def result_of(plan: Plan, search: Search, comparison: CompareResult, held_out: Figures) -> QuantizeResult:
    if not comparison.outputs or comparison.status in ("mismatch", "unverified"):
        return QuantizeResult(comparison.status, comparison.message, comparison)
    options, float_nodes = plan.options, tuple(_float_nodes(plan))
    blamed = _with_shares(plan, search) if plan.precise or not comparison.ok else {}
    changed = (label(step.proto) for step, bits in plan.full.bits.items() if plan.placement.bits.get(step) != bits)
    tried = sorted(search.tried.items(), key=lambda item: len(item[0]))
    figures = f"{comparison.worst_snr_db:.1f} dB with {plan.int8_share:.0%} of the multiply-adds in int8"
    result = QuantizeResult(
        comparison.status,
        f"{figures}, on {counted(comparison.samples, 'held-out sample')}",
        comparison,
        int8_share=plan.int8_share,
        target=options.target,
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
                tried[0][1].snr_db,
                True,
            ),
        ),
        trade_offs=tuple(
            TradeOff(len(precise), plan.keeping(precise).int8_share, figures.snr_db, precise == plan.precise)
            for precise, figures in tried
        ),
        uncertainty_db=held_out.uncertainty_db,
        warnings=tuple(_warnings(comparison, held_out)),
    )
    if comparison.ok:
        return result
    culprits = [entry for item, entry in blamed.items() if item not in plan.precise][:3]
    missed = listed(f"{gate.flag} {gate.limit:g}" for gate in comparison.gates if not gate.passed)
    if search.meets(plan.precise, options.goals):
        cause = f"{missed} held on the other samples, but not on those held out, so give more samples"
    elif options.higher_precision == "none":
        cause = f"{missed} can't be met with everything in int8"
    else:
        cause = f"{missed} can't be met" + (" with at least half of the work in int8" if search.most_cost < 1 else "")
    blame = (
        f"; the noisiest of its int8 tensors are {listed(f'`{entry.tensor}`' for entry in culprits)}"
        if culprits
        else ""
    )
    return replace(result, message=f"{cause}; the best found has {result.message}{blame}")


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
        yield f"{cause}, so the figure is uncertain by {held_out.uncertainty_db:.1f} dB or more; give more samples"
