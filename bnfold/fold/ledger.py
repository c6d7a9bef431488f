"""The account of what folded and what stayed."""

from collections.abc import Iterator

from bnfold.fold import branches, lower
from bnfold.fold.plan import Fold, Plan
from bnfold.fold.refusal import Refusal
from bnfold.fold.sources import BATCH_NORM
from bnfold.fold.spread import Spread
from bnfold.fold.view import View
from bnfold.model.graph import Node
from bnfold.model.proto import label, nested_nodes, operator, text
from bnfold.results import Folded, Kept
from bnfold.wording import listed


class Ledger:
    def __init__(self, view: View) -> None:
        self._view, self._spread = view, Spread()
        self.folds: list[Fold] = []
        self.refusals: dict[Node, Refusal] = {}

    def note(self, folds: list[Fold], plan: Plan) -> None:
        self.folds += folds
        self._spread.note(plan.peaks)

    def tails(self) -> list[Node]:
        return list(dict.fromkeys(fold.tail for fold in self.folds if fold.tail and not fold.tail.removed))

    def counts(self) -> tuple[int, int]:
        """Of nodes and of BatchNormalizations. A function's nodes count once for each call."""
        index = self._view.index
        operators = [node.op for node in index.nodes()]
        operators += [
            operator(node) for function in index.functions.never_expanded() for node in nested_nodes(function)
        ]
        return len(operators), operators.count(BATCH_NORM)

    def folded(self) -> list[Folded]:
        """Call this before activations are merged, while the layers still have their own operators."""
        activations = {tail: lower.activation_after(self._view, tail) for tail in self.tails()}
        return [
            Folded(
                fold.nodes[0].label,
                fold.nodes[0].op,
                fold.kind,
                tuple(layer.label for layer in sorted(set(fold.layers))),
                tuple(layer.op for layer in sorted(set(fold.layers))),
                activations.get(fold.tail) if fold.tail else None,
            )
            for fold in self.folds
        ]

    def kept(self, may_suggest_merging: bool) -> Iterator[Kept]:
        view = self._view
        refusals = self.refusals | (self._as_branches() if may_suggest_merging else {})
        for node in view.index.nodes():
            if node.op == BATCH_NORM and node in view.excluded:
                yield Kept(node.label, node.op, "excluded", "it matches --exclude")
            elif refusal := refusals.get(node):
                yield Kept(node.label, node.op, refusal.code, refusal.reason, refusal.flag)
        for function in view.index.functions.never_expanded():
            reason = f"the function `{text(function.name)}` is never called, or has other opsets than the model"
            for proto in nested_nodes(function):
                if operator(proto) == BATCH_NORM:
                    yield Kept(label(proto), BATCH_NORM, "function", reason)

    def warnings(self) -> list[str]:
        unmatched = self._view.unmatched_globs
        return [f"--exclude {listed(map(repr, unmatched))} matches no node"] * bool(unmatched) + self._spread.warnings()

    def _as_branches(self) -> dict[Node, Refusal]:
        """The survivors that --merge-branches would take."""
        found: dict[Node, Refusal] = {}
        for root in self._view.index.nodes() if self.refusals else ():
            if root.op in ("Add", "Sum") and (merge := branches.plan_merge(self._view, root)):
                refusal = Refusal("branches", f"it is a branch in parallel with {merge.plan.layers[0]}")
                found |= {node: refusal for node in merge.removes if node in self.refusals}
        return found
