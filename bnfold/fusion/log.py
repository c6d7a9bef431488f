"""Records which nodes were folded, which were not, and how the weights' ranges changed, and builds the result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bnfold.fusion.neighbours import neighbours
from bnfold.fusion.options import FoldOptions
from bnfold.fusion.passes import activations, branches, layer_norm
from bnfold.fusion.result import Equalization, Folded, FuseResult, Kept, Ranges, Size, Span
from bnfold.fusion.rewriting.chains import Chain, Chains
from bnfold.fusion.rewriting.plan import Fold, FoldPlan
from bnfold.fusion.rewriting.reasons import HINTS, CannotFold, hint_for
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.operators import BATCH_NORM
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node
from bnfold.graph.proto import label, nested_nodes, operator, text
from bnfold.wording import counted

# Warn about a layer whose spread is at least 8, so that its median channel uses at most 16 of int8's 127 steps, if
# folding has at least doubled that spread.
_WIDE, _WIDENED = 8, 2
_LAYERS_NAMED = 3

# For each layer, the largest weight of each output channel, before and after a change.
Maxima = dict[Node, tuple[Array, Array]]


class WeightRanges:
    """Tracks the range of each layer's output channels through folding and equalization."""

    def __init__(self) -> None:
        self._ranges: dict[Node, Ranges] = {}

    def note_folded(self, maxima: Maxima) -> None:
        for node, (before, after) in maxima.items():
            self._ranges[node] = replace(self._so_far(node, before), folded=_span(after))

    def note_equalized(self, maxima: Maxima) -> None:
        for node, (before, after) in maxima.items():
            self._ranges[node] = replace(self._so_far(node, before), folded=_span(before), equalized=_span(after))

    def ranges(self) -> list[Ranges]:
        """Each changed layer's ranges, in topological order and under the layer's current name."""
        nodes = sorted(node for node in self._ranges if not node.removed)
        return [replace(self._ranges[node], layer=text(node.output), node=node.label) for node in nodes]

    def _so_far(self, node: Node, before: Array) -> Ranges:
        return self._ranges.get(node) or Ranges("", "", span := _span(before), span)


def spread_warnings(ranges: list[Ranges]) -> list[str]:
    """A warning, if folding made the channels of some layers too uneven for per-tensor quantization."""
    spreads = ((layer.folded.spread, layer.original.spread, layer.node) for layer in ranges)
    wide = [(after, before, name) for after, before, name in spreads if after >= max(_WIDE, _WIDENED * before)]
    if not wide:
        return []
    worst = [f"`{name}` ({before:.0f}x to {after:.0f}x)" for after, before, name in sorted(wide, reverse=True)]
    return [
        f"folding made the channels' weight ranges more uneven in {counted(len(wide), 'layer')}, most of all in "
        f"{', '.join(worst[:_LAYERS_NAMED])}; if you quantize next, use a scale per channel or add --equalize"
    ]


def _span(maxima: Array) -> Span:
    live = np.sort(maxima[maxima > 0])
    return Span(*live[[0, (len(live) - 1) // 2, -1]].tolist()) if len(live) else Span(0, 0, 0)


class FoldOutcome(NamedTuple):
    """The result of folding, with what the later steps of `fuse` need to know."""

    # Its sizes in bytes are 0, since the model is not encoded yet.
    result: FuseResult
    # How many normalizations were kept on purpose, because they match --exclude or an int8 model needs them.
    kept_on_purpose: int
    # The unused flags that might fold more, each with the options that would turn it on.
    promising_flags: dict[str, FoldOptions]


class FoldLog:
    """Collects the folds and the obstacles while the passes run."""

    def __init__(self, view: View, chains: Chains) -> None:
        self._view = view
        self._ranges_seen = WeightRanges()
        self._folds: list[Fold] = []
        self._before = self._size(chains)
        self._equalization: Equalization | None = None
        self._warnings: list[str] = []
        self.obstacles: dict[Node, CannotFold] = {}

    def note(self, folds: list[Fold], plan: FoldPlan) -> None:
        self._folds += folds
        self._ranges_seen.note_folded(plan.maxima)

    def note_equalized(self, plan: FoldPlan, nodes_added: int, not_crossed: int) -> None:
        self._equalization = Equalization(len(plan.layers), nodes_added, not_crossed)
        self._ranges_seen.note_equalized(plan.maxima)

    def note_not_equalized(self, reason: str, not_crossed: int) -> None:
        self._equalization = Equalization(0, 0, not_crossed)
        self._warnings.append(f"nothing was equalized: {reason}")

    def result_nodes(self) -> list[Node]:
        """The nodes that now produce the output of a folded normalization."""
        return list(
            dict.fromkeys(fold.result_node for fold in self._folds if fold.result_node and not fold.result_node.removed)
        )

    def close(self, chains: Chains, options: FoldOptions, always_advise: bool) -> FoldOutcome:
        """Build the `FoldOutcome` from the log, once all passes have run."""
        promising = self._promising_flags(chains, options) if always_advise or self.obstacles else {}
        ranges = self._ranges_seen.ranges()
        warnings = self._warnings if options.equalizes else spread_warnings(ranges)
        result = FuseResult(
            "ok", (*self._folded(),), (*self._kept(chains),), self._before, self._size(chains), (*warnings,)
        )
        wanted = (chain for chain in chains.values() if self._is_excluded(chain) or self._hurts_int8(chain))
        on_purpose = sum(chain.is_normalization for chain in wanted)
        promising = promising if always_advise or result.kept else {}
        return FoldOutcome(
            replace(result, equalization=self._equalization, ranges=tuple(ranges)), on_purpose, promising
        )

    def _promising_flags(self, chains: Chains, options: FoldOptions) -> dict[str, FoldOptions]:
        """The unused flags that might fold more, each with the options that would turn it on.

        As a side effect, each unfolded node that --merge-branches would remove gets the reason code `branches`.
        """
        view = self._view
        merges = [] if options.merge_branches else list(branches.possible_merges(view, chains))
        for merge in merges:
            obstacle = CannotFold(
                "branches", f"it is a branch in parallel with {merge.plan.layers[0]}", merge.plan.layers[0]
            )
            self.obstacles |= {node: obstacle for node in merge.removes if node in self.obstacles}
        found = {}
        if view.index.has_overridable_initializers:
            found["--freeze-initializers"] = replace(options, freeze_initializers=True)
        if merges:
            found["--merge-branches"] = replace(options, merge_branches=True)
        if not options.layer_norm and layer_norm.has_candidates(view):
            found["--layer-norm"] = replace(options, layer_norm=True)
        return found

    def _size(self, chains: Chains) -> Size:
        index = self._view.index
        operators = [node.op for node in index.nodes()]
        operators += [
            operator(node) for function in index.functions.never_expanded() for node in nested_nodes(function)
        ]
        decomposed = sum(chain.is_normalization and head.op != BATCH_NORM for head, chain in chains.items())
        return Size(len(operators), operators.count(BATCH_NORM), 0, operators.count(BATCH_NORM) + decomposed)

    def _folded(self) -> Iterator[Folded]:
        following = {
            result_node: activations.activation_of(self._view, result_node) for result_node in self.result_nodes()
        }
        for fold in self._folds:
            layers = sorted(set(fold.layers))
            yield Folded(
                fold.head.label,
                fold.head.proto.op_type,
                fold.kind,
                tuple(layer.label for layer in layers),
                tuple(activations.operator_before_merging(self._view, layer) for layer in layers),
                following.get(fold.result_node) if fold.result_node else None,
                fold.result_node in self._view.merged_activations,
                tuple(node.proto.op_type for node in fold.nodes),
                fold.is_normalization,
                tuple(text(layer.output) for layer in layers),
            )

    def _kept(self, chains: Chains) -> Iterator[Kept]:
        """Yield an entry with a reason for each normalization that stays, including those in uninlined functions."""
        # A node that --leftover made is already reported as its replacement.
        made = {node for fold in self._folds if fold.kind == "leftover" for node in fold.layers}
        for node in self._view.index.nodes():
            chain = chains.get(node)
            obstacle = self.obstacles.get(node)
            # Preprocessing that stays is not reported, unless it is also a normalization, or a flag would fold it.
            if chain and (not (chain.is_normalization or self._hurts_int8(chain)) or made.intersection(chain.nodes)):
                continue
            if chain and self._is_excluded(chain):
                obstacle = CannotFold("excluded", "it matches --exclude")
            if obstacle:
                nodes = chain.nodes if chain else [node]
                code = obstacle.code
                spelling = tuple(member.proto.op_type for member in nodes)
                around = neighbours(self._view, nodes, chain.position if chain else 0, obstacle.blockers)
                cure = hint_for(code, is_layer_norm=not chain and node.op in layer_norm.OPERATORS)
                yield Kept(node.label, node.proto.op_type, code, obstacle.reason, obstacle.flag, spelling, cure, around)
        for function in self._view.index.functions.never_expanded():
            reason = f"the function `{text(function.name)}` is never called, or has other opsets than the model"
            for proto in nested_nodes(function):
                if operator(proto) == BATCH_NORM:
                    yield Kept(label(proto), BATCH_NORM, "function", reason, None, (BATCH_NORM,), HINTS["function"])

    def _hurts_int8(self, chain: Chain) -> bool:
        return chain.head in self.obstacles and self.obstacles[chain.head].code == "hurts-int8"

    def _is_excluded(self, chain: Chain) -> bool:
        return not self._view.excluded.isdisjoint(chain.nodes)
