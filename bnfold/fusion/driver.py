"""Runs the folding passes in rounds, until nothing changes.

The rounds always end, because each fold makes progress. It lowers the number of normalizations or, failing that, the
number of nodes or, failing that, the number of layer normalizations with a scale or shift. The last round changes
nothing, so every remaining node has been tried in the final graph.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bnfold.fusion.log import FoldLog, FoldOutcome
from bnfold.fusion.options import FoldOptions
from bnfold.fusion.passes.failures import FailureCache
from bnfold.fusion.passes.table import ACTIVATIONS, FOLDING, LEFTOVER, Pass, Round
from bnfold.fusion.rewriting.chains import find_chains
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.graph.index import Index
from bnfold.graph.model import Model


# The checks in `numerics` test every result, so NumPy need not warn of overflow or division by zero.
@np.errstate(all="ignore")
def fold_model(model: Model, options: FoldOptions, always_advise: bool = False) -> FoldOutcome:
    """Fold the model in place, and report what changed.

    If a normalization can't be folded, or with `always_advise`, also look for flags that would fold more.
    """
    index = Index(model, options.freeze_initializers)
    view = View(index, options.exclude)
    chains = find_chains(view)
    current = Round(view, options, FoldLog(view, chains), chains)
    equalize = _equalizer(view, options, current.log) if options.equalizes else None

    current = _repeat(FOLDING, current)
    while _run(LEFTOVER, current):
        current.log.obstacles.clear()
        current = _repeat(FOLDING, current.next())
    if equalize:
        equalize()
    _run(ACTIVATIONS, current)

    outcome = current.log.close(current.chains, options, always_advise)
    index.commit()
    return outcome


@np.errstate(all="ignore")
def apply_passes(model: Model, passes: Sequence[Pass]) -> int:
    """Run each pass once, and change the model in place. Returns how many nodes were rewritten."""
    view = View(Index(model), ())
    current = Round(view, FoldOptions(), FoldLog(view, {}), {})
    count = sum(_run(step, current) for step in passes)
    view.index.commit()
    return count


def _equalizer(view: View, options: FoldOptions, log: FoldLog) -> Callable[[], None]:
    """Read the normalizations' statistics before they are folded, and return the step that equalizes afterwards."""
    from bnfold.fusion.equalization.statistics import recorded_by_normalizations
    from bnfold.fusion.equalization.steps import activations_to_cross, plan_equalization

    recorded = recorded_by_normalizations(view)

    def equalize() -> None:
        not_crossed = 0 if options.equalize_activations else activations_to_cross(view)
        try:
            rewrite = plan_equalization(view, recorded, options)
        except CannotFold as obstacle:
            return log.note_not_equalized(obstacle.reason, 0)
        if rewrite is None or not rewrite.plan.layers:
            return log.note_not_equalized("no scale can pass from one float layer to another", not_crossed)
        count = len(view.index.root.nodes)
        rewrite.apply()
        view.index.root.sweep()
        return log.note_equalized(rewrite.plan, len(view.index.root.nodes) - count, not_crossed)

    return equalize


def _repeat(passes: Sequence[Pass], current: Round) -> Round:
    """Run the passes in rounds until a round changes nothing, and return that last round."""
    obstacles = current.log.obstacles
    while True:
        current.failures = FailureCache(obstacles)
        changed = False
        # Whether a pass changed the graph after some of the obstacles were recorded.
        are_stale = False
        for step in passes:
            if _run(step, current):
                current.failures.forget_nodes()
                changed = True
                are_stale = are_stale or bool(obstacles)
        if not changed:
            current.failures.forget_nodes()
            return current
        previous, current = current, current.next()
        # A node that failed after the last change would fail again, unless it now belongs to another chain.
        for node in [node for node in obstacles if are_stale or previous.chains.get(node) != current.chains.get(node)]:
            del obstacles[node]


def _run(step: Pass, current: Round) -> int:
    """Try a pass on each of its candidates. Returns how many it rewrote."""
    if not step.is_on(current.options):
        return 0
    count = 0
    for node in step.candidates(current):
        if node.removed or current.failures.lookup(node) or node in current.view.excluded:
            continue
        try:
            rewrite = step.plan(current, node)
        except CannotFold as obstacle:
            current.log.obstacles[node] = obstacle.copy()
            continue
        if rewrite:
            current.log.note(rewrite.apply(), rewrite.plan)
            node.graph.sweep()
            count += 1
    return count
