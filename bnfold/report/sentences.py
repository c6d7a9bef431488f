"""Words each result once, for the terminal and the reports alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from bnfold.report.runs import Run
from bnfold.results.comparison import (
    WORST_DB,
    CompareResult,
    Gate,
    LayerCloseness,
    MetricDrop,
    OutputCloseness,
    PartCloseness,
    Sensitivity,
)
from bnfold.results.fusion import Equalization, Folded, FuseResult, Kept, Ranges, Suggestion
from bnfold.results.quantization import QuantizeResult
from bnfold.results.verification import Comparison
from bnfold.wording import counted, error_and_limit, part_name

_FATES = {
    "backward": "into",
    "forward": "into the following",
    "compensated": "with compensation into",
    "branches": "merged into a parallel",
    "layer-norm": "with scale and shift moved into",
    "leftover": "replaced by",
    "constant": "of constant weights, precomputed for",
}
_MOST_KINDS = 7
# Less than these round to 0.0 dB and 0.0%.
NEGLIGIBLE_DB, NEGLIGIBLE_SHARE = 0.05, 0.0005


def overview_titles(command: str) -> tuple[str, ...]:
    """The columns of figures in the table of several models."""
    if command == "quantize":
        return "Signal to noise", "Int8 share", "Time ratio"
    return ("Normalizations", "Nodes") if command in ("fuse", "inspect") else ()


def overview_cells(command: str, run: Run) -> tuple[str, ...]:
    result = run.result
    if isinstance(result, FuseResult):
        before, after = result.before, result.after
        return f"{before.normalizations} -> {after.normalizations}", f"{before.nodes} -> {after.nodes}"
    if isinstance(result, QuantizeResult) and result.comparison is not None and result.comparison.outputs:
        ratio = f"{result.latency.ratio:.2f}" if result.latency else ""
        return decibels(result.comparison.worst_snr_db), percent(result.int8_share), ratio
    return ("",) * len(overview_titles(command))


def tally(runs: Sequence[Run]) -> str:
    statuses = Counter(run.status for run in runs)
    return (
        f"{counted(len(runs), 'model')}: {', '.join(f'{count} {status}' for status, count in statuses.most_common())}"
    )


def equalized(done: Equalization, ranges: Sequence[Ranges]) -> str:
    layers = sum(layer.equalized is not None for layer in ranges)
    others = f" and {counted(done.layers - layers, 'other node')}" if done.layers > layers else ""
    return f"{counted(layers, 'layer')}{others}, with {counted(done.nodes_added, 'node')} added"


def quoted(names: Iterable[str]) -> list[str]:
    return [f"`{name}`" for name in names]


def decibels(snr_db: float) -> str:
    if snr_db == WORST_DB:
        return "no valid result"
    return "equal" if snr_db == math.inf else f"{snr_db:z.1f} dB"


def percent(share: float) -> str:
    return f"{share:z.1%}"


def milliseconds(time_ms: float) -> str:
    return f"{time_ms:.3g} ms" if time_ms < 100 else f"{time_ms:,.0f} ms"


def loss(layer: LayerCloseness) -> str:
    """What a layer loses. One whose result is cleaner than its inputs loses nothing."""
    if layer.drop_db < NEGLIGIBLE_DB:
        return "nothing"
    return "everything" if layer.snr_db == WORST_DB else decibels(layer.drop_db)


def fate(fold: Folded) -> str:
    return f"{_FATES[fold.kind]} {', '.join(dict.fromkeys(fold.into_ops))}"


def by_reason(kept: Sequence[Kept]) -> list[list[Kept]]:
    """First those that a flag would fold, and the largest groups."""
    groups: dict[str, list[Kept]] = defaultdict(list)
    for normalization in kept:
        groups[normalization.code].append(normalization)
    return sorted(groups.values(), key=lambda group: (not group[0].flag, -len(group)))


def counts_by_reason(groups: Sequence[Sequence[Kept]]) -> str:
    return ", ".join(f"{len(group)} for `{group[0].code}`" for group in groups)


def reason_and_cure(group: Sequence[Kept]) -> str:
    return f"{counted(len(group), 'normalization')}, reason `{group[0].code}`. {group[0].cure}"


def folded(result: FuseResult, verbose: bool) -> list[str]:
    if not result.folded:
        if result.kept:
            return [f"none of {counted(len(result.kept), 'normalization')}"]
        if any(suggestion.normalizations for suggestion in result.suggestions):
            return ["nothing with these flags"]
        return ["nothing: the model has no normalization to fold (exporters often fold them by default)"]
    kinds: dict[tuple[str, str], list[Folded]] = defaultdict(list)
    for fold in result.folded:
        kinds[_subject(fold, 1), fate(fold)].append(fold)
    texts = []
    for (_, shared_fate), folds in sorted(kinds.items(), key=lambda item: -len(item[1])):
        texts.append(f"{_subject(folds[0], len(folds))} {shared_fate}{_activations(folds)}")
        if verbose:
            texts += [f"  `{fold.node}` -> {', '.join(quoted(fold.into))}" for fold in folds]
    return texts if verbose else limited(texts, _MOST_KINDS, "kind")


def _subject(fold: Folded, count: int) -> str:
    if fold.op_type == "BatchNormalization" or len(fold.spelling) < 2:
        return counted(count, f"{fold.op_type} node")
    noun = "decomposed normalization" if fold.is_normalization else "preprocessing step"
    return f"{counted(count, noun)} ({' + '.join(fold.spelling)})"


def _activations(folds: list[Folded]) -> str:
    # The JSON has Arm's names for a Clip, such as "bounded Relu".
    found = Counter(
        ("Clip" if fold.activation.endswith("bounded Relu") else fold.activation, fold.activation_merged)
        for fold in folds
        if fold.activation and fold.kind != "branches"
    )
    parts = [
        f"{counted(count, f'{name} activation')} {'merged' if merged else 'kept'}"
        for (name, merged), count in found.most_common()
    ]
    return f" ({', '.join(parts)})" if parts else ""


def gain(suggestion: Suggestion) -> str:
    gains = []
    if suggestion.normalizations > 0:
        gains.append(f"fold {counted(suggestion.normalizations, 'more normalization')}")
    if suggestion.nodes > 0 or not gains:
        gains.append(f"save {counted(suggestion.nodes, 'node')}")
    return f"{suggestion.flag} would {' and '.join(gains)}"


def limited(texts: list[str], most: int, noun: str) -> list[str]:
    if len(texts) <= most:
        return texts
    return [*texts[:most], f"and {counted(len(texts) - most, f'more {noun}')}, which -v lists"]


def severity(tensor: Comparison) -> tuple[bool, float]:
    """Sorts a failure above any pass, and then by the share of its limit that the error takes."""
    error, limit = error_and_limit(tensor)
    return not tensor.passed, error / (limit or 1)


def shapes(by_input: dict[str, tuple[int, ...]]) -> list[str]:
    return [f"input `{name}` {list(shape)}" for name, shape in by_input.items()]


def worst_first(outputs: Sequence[OutputCloseness]) -> list[OutputCloseness]:
    return sorted(outputs, key=lambda output: output.worst_snr_db)


def named_parts(output: OutputCloseness) -> list[tuple[str, PartCloseness]]:
    return [(part_name(output.tensor, part.axis, part.start, part.stop), part) for part in output.parts]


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
            texts[-1] += f", up from {decibels(before.snr_db)}, on {counted(trial.samples, 'sample')}"
        if nodes := quoted(name for name in trial.nodes if name not in before.nodes):
            texts[-1] += f"; {'also ' if before.nodes else ''}exclude the nodes {', '.join(nodes)}"
    return texts
