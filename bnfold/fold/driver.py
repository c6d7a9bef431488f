"""Schedules the passes.

Each fold lowers a cost: the number of normalizations, then of nodes, then of layer normalizations with a scale or
shift of their own. So the rounds end without a cap, and the last one has tried every survivor in the final graph.
"""

from collections.abc import Sequence

import numpy as np

from bnfold.fold.ledger import Ledger, Outcome
from bnfold.fold.passes import ACTIVATIONS, FOLDING, LEFTOVER, Pass, Round
from bnfold.fold.refusal import Refusal
from bnfold.fold.view import View
from bnfold.model.graph import Index
from bnfold.model.storage import Model
from bnfold.settings import Options


# The gates look at every result, so NumPy need not warn of an overflow or a division by zero.
@np.errstate(all="ignore")
def fold_model(model: Model, options: Options, always_advise: bool = False) -> Outcome:
    """Fold the model in place. Other options are looked into if something stays, or with `always_advise`."""
    index = Index(model, options.freeze_initializers)
    view = View(index, options.exclude)
    now = Round(view, options, Ledger(view))
    now.ledger.open(now.chains)

    now = _repeat(FOLDING, now)
    while _run(LEFTOVER, now):
        why_not_rewritten = now.ledger.refusals
        now = _repeat(FOLDING, Round(view, options, now.ledger))
        now.ledger.refusals |= why_not_rewritten
    _run(ACTIVATIONS, now)

    outcome = now.ledger.close(now.chains, options, always_advise)
    index.commit()
    return outcome


def _repeat(passes: Sequence[Pass], now: Round) -> Round:
    """Run rounds until one changes nothing, and return that one."""
    while True:
        now.ledger.refusals = {}
        if not sum(_run(each, now) for each in passes):
            return now
        now = Round(now.view, now.options, now.ledger)


def _run(step: Pass, now: Round) -> int:
    """Try a pass on each of its candidates. Returns how many it rewrote."""
    count = 0
    for node in step.candidates(now) if step.is_on(now.options) else ():
        if node.removed or node in now.view.excluded:
            continue
        try:
            rewrite = step.plan(now, node)
        except Refusal as refusal:
            now.ledger.refusals[node] = refusal.copy()
            continue
        if rewrite:
            now.ledger.note(rewrite.apply(), rewrite.plan)
            node.graph.sweep()
            count += 1
    return count
