"""The account of what folded and what stayed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bnfold.analysis.operators import BATCH_NORM
from bnfold.folding import activations, branches, layer_norm
from bnfold.fusion.neighbours import neighbours
from bnfold.fusion.weight_ranges import Spread, spread_warnings
from bnfold.model.graph import Node
from bnfold.model.proto import label, nested_nodes, operator, text
from bnfold.options import Options
from bnfold.results import Equalization, Folded, Kept, Ranges
from bnfold.rewriting.chains import Chain, Chains
from bnfold.rewriting.plan import Fold, Plan
from bnfold.rewriting.reasons import CURES, Refusal
from bnfold.rewriting.view import View
from bnfold.wording import listed


class Counts(NamedTuple):
    """A function's nodes count once for each call."""

    nodes: int
    batch_normalizations: int
    normalizations: int


@dataclass(frozen=True)
class Outcome:
    folded: list[Folded]
    kept: list[Kept]
    warnings: list[str]
    before: Counts
    after: Counts
    # How many of `folded` are normalizations, rewritten ones aside.
    normalizations_folded: int
    # How many of those that stay match --exclude.
    normalizations_excluded: int
    # The options that were off and have something to work on. Whether they gain anything takes a run to tell.
    promising_options: list[str]
    equalization: Equalization | None
    ranges: list[Ranges]


class Ledger:
    def __init__(self, view: View) -> None:
        self._view, self._spread = view, Spread()
        self._folds: list[Fold] = []
        self._before = Counts(0, 0, 0)
        self._equalization: Equalization | None = None
        self._warnings: list[str] = []
        self.refusals: dict[Node, Refusal] = {}

    def open(self, chains: Chains) -> None:
        self._before = self._counts(chains)

    def note(self, folds: list[Fold], plan: Plan) -> None:
        self._folds += folds
        self._spread.note_folded(plan.peaks)

    def note_equalized(self, plan: Plan, nodes_added: int) -> None:
        self._equalization = Equalization(len(plan.layers), nodes_added)
        self._spread.note_equalized(plan.peaks)

    def note_not_equalized(self, reason: str) -> None:
        self._equalization = Equalization(0, 0)
        self._warnings.append(f"nothing was equalized: {reason}")

    def tails(self) -> list[Node]:
        return list(dict.fromkeys(fold.tail for fold in self._folds if fold.tail and not fold.tail.removed))

    def close(self, chains: Chains, options: Options, always_advise: bool) -> Outcome:
        view = self._view
        promising = self._promising_options(chains, options) if always_advise or self.refusals else []
        unmatched, ranges = view.unmatched_globs, self._spread.ranges()
        warnings = [f"--exclude {listed(map(repr, unmatched))} matches no node"] if unmatched else []
        return Outcome(
            list(self._folded()),
            list(self._kept(chains)),
            warnings + (self._warnings if options.equalize else spread_warnings(ranges)),
            self._before,
            self._counts(chains),
            sum(fold.is_normalization and fold.kind != "leftover" for fold in self._folds),
            sum(chain.is_normalization and self._is_excluded(chain) for chain in chains.values()),
            promising,
            self._equalization,
            ranges,
        )

    def _promising_options(self, chains: Chains, options: Options) -> list[str]:
        """On the way, a survivor that a merge would take gets that as its reason."""
        view = self._view
        merges = [] if options.merge_branches else list(branches.possible_merges(view, chains))
        for merge in merges:
            refusal = Refusal(
                "branches", f"it is a branch in parallel with {merge.plan.layers[0]}", merge.plan.layers[0]
            )
            self.refusals |= {node: refusal for node in merge.removes if node in self.refusals}
        applies = {
            "freeze_initializers": view.index.has_overridable_initializers,
            "merge_branches": bool(merges),
            "layer_norm": not options.layer_norm and layer_norm.has_candidates(view),
        }
        return [name for name in applies if applies[name]]

    def _counts(self, chains: Chains) -> Counts:
        index = self._view.index
        operators = [node.op for node in index.nodes()]
        operators += [
            operator(node) for function in index.functions.never_expanded() for node in nested_nodes(function)
        ]
        spelled_out = sum(chain.is_normalization and head.op != BATCH_NORM for head, chain in chains.items())
        return Counts(len(operators), operators.count(BATCH_NORM), operators.count(BATCH_NORM) + spelled_out)

    def _folded(self) -> Iterator[Folded]:
        following = {tail: activations.activation_of(self._view, tail) for tail in self.tails()}
        for fold in self._folds:
            layers = sorted(set(fold.layers))
            yield Folded(
                fold.head.label,
                fold.head.proto.op_type,
                fold.kind,
                tuple(layer.label for layer in layers),
                tuple(activations.operator_before_merging(self._view, layer) for layer in layers),
                following.get(fold.tail) if fold.tail else None,
                fold.tail in self._view.merged_activations,
                tuple(node.proto.op_type for node in fold.nodes),
                fold.is_normalization,
                tuple(text(layer.output) for layer in layers),
            )

    def _kept(self, chains: Chains) -> Iterator[Kept]:
        # What --leftover made is reported there, and not once more as a survivor.
        made = {node for fold in self._folds if fold.kind == "leftover" for node in fold.layers}
        for node in self._view.index.nodes():
            chain, refusal = chains.get(node), self.refusals.get(node)
            # A preprocessing that is no normalization stays without a word.
            if chain and (not chain.is_normalization or made.intersection(chain.nodes)):
                continue
            if chain and self._is_excluded(chain):
                refusal = Refusal("excluded", "it matches --exclude")
            if refusal:
                nodes, code = chain.nodes if chain else [node], refusal.code
                spelling = tuple(each.proto.op_type for each in nodes)
                around = neighbours(self._view, nodes, chain.position if chain else 0, refusal.blockers)
                yield Kept(
                    node.label, node.proto.op_type, code, refusal.reason, refusal.flag, spelling, CURES[code], around
                )
        for function in self._view.index.functions.never_expanded():
            reason = f"the function `{text(function.name)}` is never called, or has other opsets than the model"
            for proto in nested_nodes(function):
                if operator(proto) == BATCH_NORM:
                    yield Kept(label(proto), BATCH_NORM, "function", reason, None, (BATCH_NORM,), CURES["function"])

    def _is_excluded(self, chain: Chain) -> bool:
        return not self._view.excluded.isdisjoint(chain.nodes)
