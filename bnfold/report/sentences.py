"""Words each result once, for the terminal and the reports alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from bnfold.report.runs import Run
from bnfold.results import (
    Comparison,
    Equalization,
    Folded,
    FuseResult,
    Suggestion,
)
from bnfold.wording import counted, error_and_limit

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


def overview_cells(run: Run) -> tuple[str, str, str]:
    if not isinstance(run.result, FuseResult):
        return run.status, "", ""
    before, after = run.result.before, run.result.after
    return run.status, f"{before.normalizations} -> {after.normalizations}", f"{before.nodes} -> {after.nodes}"


def tally(runs: Sequence[Run]) -> str:
    statuses = Counter(run.status for run in runs)
    return (
        f"{counted(len(runs), 'model')}: {', '.join(f'{count} {status}' for status, count in statuses.most_common())}"
    )


def equalized(done: Equalization) -> str:
    return f"{counted(done.layers, 'layer')}, with {counted(done.nodes_added, 'node')} added"


def decibels(snr_db: float) -> str:
    return "equal" if snr_db == math.inf else f"{snr_db:.1f} dB"


def folded(result: FuseResult, verbose: bool) -> list[str]:
    if not result.folded:
        if stay := len(result.kept):
            return [f"none of {counted(stay, 'normalization')}"]
        if any(each.normalizations for each in result.suggestions):
            return ["nothing with these flags"]
        return ["nothing: the model has no normalization to fold (exporters often fold them by default)"]
    kinds: dict[tuple[str, str], list[Folded]] = defaultdict(list)
    for each in result.folded:
        kinds[_subject(each, 1), f"{_VERBS[each.kind]} {', '.join(dict.fromkeys(each.into_ops))}"].append(each)
    texts = []
    for (_, fate), folds in sorted(kinds.items(), key=lambda item: -len(item[1])):
        texts.append(f"{_subject(folds[0], len(folds))} {fate}{_activations(folds)}")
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


def share_used(each: Comparison) -> float:
    error, limit = error_and_limit(each)
    return error / (limit or 1)


def shapes(by_input: dict[str, tuple[int, ...]]) -> list[str]:
    return [f"input `{name}` {list(shape)}" for name, shape in by_input.items()]
