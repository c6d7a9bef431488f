"""Schedules the passes.

Each fold lowers a cost: the number of normalizations, then of nodes, then of layer normalizations with a scale or
shift of their own. So the rounds end without a cap, and the last one has tried every survivor in the final graph.
"""

from dataclasses import dataclass, replace

import numpy as np

from bnfold.fold.ledger import Ledger
from bnfold.fold.passes import ACTIVATIONS, BACKWARD, FOLDING, LEFTOVER, Pass, Round
from bnfold.fold.refusal import Refusal
from bnfold.fold.sources import BATCH_NORM
from bnfold.fold.view import View
from bnfold.model.graph import Index, Node
from bnfold.model.storage import Model
from bnfold.results import Folded, Kept
from bnfold.settings import Options


@dataclass(frozen=True)
class Outcome:
    folded: list[Folded]
    kept: list[Kept]
    warnings: list[str]
    counts_before: tuple[int, int]
    counts_after: tuple[int, int]


# The gates look at every result, so NumPy need not warn of an overflow or a division by zero.
@np.errstate(all="ignore")
def fold_model(model: Model, options: Options) -> Outcome:
    """Fold the model in place."""
    index = Index(model)
    view = View(index, freeze_initializers=options.freeze_initializers, exclude=options.exclude)
    ledger = Ledger(view)
    before = ledger.counts()

    _fold_until_nothing_does(view, options, ledger)
    if _run(LEFTOVER, Round(view, options, ledger)):
        why_not_rewritten = ledger.refusals
        _fold_until_nothing_does(view, options, ledger)
        ledger.refusals |= why_not_rewritten
    folded, kept = ledger.folded(), list(ledger.kept(may_suggest_merging=not options.merge_branches))
    merged = _run(ACTIVATIONS, Round(view, options, ledger))
    folded = [
        replace(each, activation_merged=fold.tail in merged) for each, fold in zip(folded, ledger.folds, strict=True)
    ]

    outcome = Outcome(folded, kept, ledger.warnings(), before, ledger.counts())
    index.commit()
    return outcome


def _fold_until_nothing_does(view: View, options: Options, ledger: Ledger) -> None:
    while True:
        ledger.refusals, now = {}, Round(view, options, ledger)
        if not [node for each in FOLDING for node in _run(each, now)]:
            return


def _run(step: Pass, now: Round) -> set[Node]:
    """Try a pass on each of its candidates. Returns those that it rewrote."""
    rewritten = set()
    for node in step.candidates(now) if step.is_on(now) else ():
        if node.removed or node in now.view.excluded:
            continue
        try:
            rewrite = step.plan(now, node)
        except Refusal as refusal:
            if node.op == BATCH_NORM or step is not BACKWARD:
                now.ledger.refusals[node] = refusal.copy()
            continue
        if rewrite:
            now.ledger.note(rewrite.apply(), rewrite.plan)
            node.graph.sweep()
            rewritten.add(node)
    return rewritten
