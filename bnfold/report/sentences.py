"""Words the results of folding and verifying once, for the terminal and the reports alike."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from bnfold.fusion.result import Equalization, Folded, FuseResult, Kept, Ranges, Suggestion
from bnfold.verification.result import Comparison
from bnfold.wording import counted, error_and_limit, quoted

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


def equalized(done: Equalization, ranges: Sequence[Ranges]) -> str:
    layers = sum(layer.equalized is not None for layer in ranges)
    others = f" and {counted(done.layers - layers, 'other node')}" if done.layers > layers else ""
    return f"{counted(layers, 'layer')}{others}, with {counted(done.nodes_added, 'node')} added"


def fate(fold: Folded) -> str:
    return f"{_FATES[fold.kind]} {', '.join(dict.fromkeys(fold.into_ops))}"


def by_reason(kept: Sequence[Kept]) -> list[list[Kept]]:
    """Groups that share a reason and its cure. First those that a flag would fold, and the largest."""
    groups: dict[tuple[str, str], list[Kept]] = defaultdict(list)
    for normalization in kept:
        groups[normalization.code, normalization.cure].append(normalization)
    return sorted(groups.values(), key=lambda group: (not group[0].flag, -len(group)))


def counts_by_reason(groups: Sequence[Sequence[Kept]]) -> str:
    counts = Counter(normalization.code for group in groups for normalization in group)
    return ", ".join(f"{count} for `{code}`" for code, count in counts.items())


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
