"""Finds out what each flag that is off would gain, by folding the model again with it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from bnfold.errors import InputError
from bnfold.fusion.driver import fold_model
from bnfold.fusion.log import FoldOutcome
from bnfold.fusion.result import FuseResult, Suggestion
from bnfold.graph.model import Model


def suggestions(read_again: Callable[[], Model], outcome: FoldOutcome) -> Iterator[Suggestion]:
    result = outcome.result
    nodes_now = result.after.nodes - (result.equalization.nodes_added if result.equalization else 0)
    for flag, options in outcome.promising_flags.items():
        try:
            other = fold_model(read_again(), replace(options, equalize=False, equalize_activations=False)).result
        except InputError:  # damage that only this flag runs into
            continue
        normalizations, nodes = _folded(other) - _folded(result), nodes_now - other.after.nodes
        if normalizations > 0 or (normalizations == 0 and nodes > 0):
            yield Suggestion(flag, normalizations, nodes)


def _folded(result: FuseResult) -> int:
    return sum(fold.is_normalization and fold.kind != "leftover" for fold in result.folded)
