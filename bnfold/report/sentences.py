"""Words each result once, for the terminal and the reports alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from bnfold.report.runs import Run
from bnfold.results import (
    WORST_DB,
    CompareResult,
    Comparison,
    Equalization,
    Folded,
    FuseResult,
    Gate,
    Kept,
    LayerCloseness,
    OutputCloseness,
    PartCloseness,
    QuantizeResult,
    Ranges,
    Sensitivity,
    Suggestion,
)
from bnfold.wording import counted, error_and_limit, part_name

_VERBS = {
    "backward": "into",
    "forward": "into the following",
    "compensated": "with compensation into",
    "branches": "merged into a parallel",
    "layer-norm": "with scale and shift moved into",
    "leftover": "replaced by",
    "constant": "of constant weights, precomputed for",
}
_MAX_KINDS = 7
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
    layers = sum(each.equalized is not None for each in ranges)
    others = f" and {counted(done.layers - layers, 'other node')}" if done.layers > layers else ""
    return f"{counted(layers, 'layer')}{others}, with {counted(done.nodes_added, 'node')} added"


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
    return f"{_VERBS[fold.kind]} {', '.join(dict.fromkeys(fold.into_ops))}"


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
        if stay := len(result.kept):
            return [f"none of {counted(stay, 'normalization')}"]
        if any(each.normalizations for each in result.suggestions):
            return ["nothing with these flags"]
        return ["nothing: the model has no normalization to fold (exporters often fold them by default)"]
    kinds: dict[tuple[str, str], list[Folded]] = defaultdict(list)
    for each in result.folded:
        kinds[_subject(each, 1), fate(each)].append(each)
    texts = []
    for (_, shared_fate), folds in sorted(kinds.items(), key=lambda item: -len(item[1])):
        texts.append(f"{_subject(folds[0], len(folds))} {shared_fate}{_activations(folds)}")
        if verbose:
            texts += [f"  `{each.node}` -> {', '.join(f'`{name}`' for name in each.into)}" for each in folds]
    return texts if verbose else limited(texts, _MAX_KINDS, "kind")


def _subject(each: Folded, count: int) -> str:
    if each.op_type == "BatchNormalization" or len(each.spelling) < 2:
        return counted(count, f"{each.op_type} node")
    noun = "decomposed normalization" if each.is_normalization else "preprocessing step"
    return f"{counted(count, noun)} ({' + '.join(each.spelling)})"


def _activations(folds: list[Folded]) -> str:
    # The JSON has Arm's names for a Clip, such as "bounded Relu".
    found = Counter(
        ("Clip" if each.activation.endswith("bounded Relu") else each.activation, each.activation_merged)
        for each in folds
        if each.activation and each.kind != "branches"
    )
    parts = [
        f"{counted(count, f'{name} activation')} {'merged' if merged else 'kept'}"
        for (name, merged), count in found.most_common()
    ]
    return f" ({', '.join(parts)})" if parts else ""


def gain(each: Suggestion) -> str:
    folds, saves = f"fold {counted(each.normalizations, 'more normalization')}", f"save {counted(each.nodes, 'node')}"
    gains = (
        f"{folds} and {saves}"
        if each.normalizations > 0 and each.nodes > 0
        else folds
        if each.normalizations > 0
        else saves
    )
    return f"{each.flag} would {gains}"


def limited(texts: list[str], most: int, noun: str) -> list[str]:
    return (
        texts
        if len(texts) <= most
        else [*texts[:most], f"and {counted(len(texts) - most, f'more {noun}')}, which -v lists"]
    )


def severity(tensor: Comparison) -> tuple[bool, float]:
    """Sorts a failure above any pass, and then by the share of its limit that the error takes."""
    error, limit = error_and_limit(tensor)
    return not tensor.passed, error / (limit or 1)


def shapes(by_input: dict[str, tuple[int, ...]]) -> list[str]:
    return [f"input `{name}` {list(shape)}" for name, shape in by_input.items()]


def worst_first(outputs: Sequence[OutputCloseness]) -> list[OutputCloseness]:
    return sorted(outputs, key=lambda each: each.worst_snr_db)


def named_parts(output: OutputCloseness) -> list[tuple[str, PartCloseness]]:
    return [(part_name(output.tensor, part.axis, part.start, part.stop), part) for part in output.parts]


def worst_part(result: CompareResult) -> str:
    """Such as "`y`[:, 4:84] has 1.6 dB"."""
    output = worst_first(result.outputs)[0]
    name = named_parts(output)[0][0] if output.parts else f"`{output.tensor}`"
    return f"{name} is equal" if output.worst_snr_db == math.inf else f"{name} has {decibels(output.worst_snr_db)}"


def gate_flag(gate: Gate) -> str:
    return f"{gate.flag} {gate.limit:g}"


def gates(result: CompareResult) -> str:
    outcomes = [f"{gate_flag(gate)} {'passed' if gate.passed else 'failed'}" for gate in result.gates]
    return ", ".join(outcomes) or "none was set, so no figure was judged; set one, such as --min-snr 20"


def metric_drop(result: CompareResult) -> list[str]:
    if (metric := result.metric) is None:
        return []
    low, high = metric.drop_interval
    scores = f"{metric.original:.2%} -> {metric.other:.2%} on {counted(metric.samples, 'sample')}"
    return [f"{metric.name} {scores}: a drop of {metric.drop:z.2f} points (95% confidence: {low:z.2f} to {high:z.2f})"]


def rounded_tensor(each: Sensitivity) -> str:
    return f"{each.kind} `{each.tensor}`" + ("" if each.node == each.tensor else f", at `{each.node}`")


def float_trials(result: CompareResult) -> list[str]:
    """Each line names only the nodes that it adds to those before it."""
    texts = []
    for before, trial in pairwise(result.float_trials):
        subject = "the first tensor gives" if trial.tensors == 1 else f"the first {trial.tensors} give"
        texts.append(f"{subject} {decibels(trial.snr_db)}")
        if before is result.float_trials[0]:
            texts[-1] += f", up from {decibels(before.snr_db)}, on {counted(trial.samples, 'sample')}"
        if nodes := [f"`{name}`" for name in trial.nodes if name not in before.nodes]:
            texts[-1] += f"; {'also ' if before.nodes else ''}exclude the nodes {', '.join(nodes)}"
    return texts
