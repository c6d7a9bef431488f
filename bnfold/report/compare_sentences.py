"""Words the figures of a lossy model once, for the terminal and the reports alike."""

import math
from collections.abc import Sequence
from itertools import pairwise

from bnfold.comparison.result import CompareResult, Gate, LayerCloseness, Sensitivity
from bnfold.measuring.result import WORST_DB, MetricDrop, OutputCloseness, PartCloseness
from bnfold.wording import counted, part_name, quoted

# Less than these round to 0.0 dB and 0.0%.
NEGLIGIBLE_DB, NEGLIGIBLE_SHARE = 0.05, 0.0005


def decibels(snr_db: float) -> str:
    if snr_db == WORST_DB:
        return "no valid result"
    return "equal" if snr_db == math.inf else f"{snr_db:z.1f} dB"


def loss(layer: LayerCloseness) -> str:
    """What a layer loses. One whose result is cleaner than its inputs loses nothing."""
    if layer.drop_db < NEGLIGIBLE_DB:
        return "nothing"
    return "everything" if layer.snr_db == WORST_DB else decibels(layer.drop_db)


def worst_first(outputs: Sequence[OutputCloseness]) -> list[OutputCloseness]:
    return sorted(outputs, key=lambda output: output.worst_snr_db)


def named_parts(output: OutputCloseness) -> list[tuple[str, PartCloseness]]:
    return [(part_name(output.measured_tensor, part.axis, part.start, part.stop), part) for part in output.parts]


def measured_before(output: OutputCloseness) -> str:
    """Says where the decibels of a selection's output were measured. Empty for any other output."""
    return f" at `{output.measured_at}`, before the selection" if output.measured_at else ""


def gate_flag(gate: Gate) -> str:
    return f"{gate.flag} {gate.limit:g}"


def gates(result: CompareResult) -> str:
    outcomes = [f"{gate_flag(gate)} {'passed' if gate.passed else 'failed'}" for gate in result.gates]
    return ", ".join(outcomes) or "none was set, so no figure was judged; set one, such as --min-snr 20"


def metric_drop(result: CompareResult) -> list[str]:
    if (metric := result.metric) is None:
        return []
    scores = f"{metric.original:.2%} -> {metric.other:.2%} on {counted(metric.samples, 'sample')}"
    return [f"{metric.name} {scores}: {points_dropped(metric)}"]


def points_dropped(metric: MetricDrop) -> str:
    low, high = metric.drop_interval
    return f"a drop of {metric.drop:z.2f} points (95% confidence: {low:z.2f} to {high:z.2f})"


def rounded_tensor(entry: Sensitivity) -> str:
    return f"{entry.kind} `{entry.tensor}`" + ("" if entry.node == entry.tensor else f", at `{entry.node}`")


def float_trials(result: CompareResult) -> list[str]:
    """Each line names only the nodes that it adds to those before it."""
    texts = []
    for before, trial in pairwise(result.float_trials):
        subject = "the first tensor gives" if trial.tensors == 1 else f"the first {trial.tensors} give"
        texts.append(f"{subject} {decibels(trial.snr_db)}")
        if before is result.float_trials[0]:
            texts[-1] += f", against {decibels(before.snr_db)} with none, on {counted(trial.samples, 'sample')}"
        if nodes := quoted(name for name in trial.nodes if name not in before.nodes):
            texts[-1] += f"; {'also ' if before.nodes else ''}exclude the nodes {', '.join(nodes)}"
    return texts


def percent(share: float) -> str:
    return f"{share:z.1%}"


def milliseconds(time_ms: float) -> str:
    return f"{time_ms:.3g} ms" if time_ms < 100 else f"{time_ms:,.0f} ms"
