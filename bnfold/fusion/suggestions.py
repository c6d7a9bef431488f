"""Finds out what each flag that is off would gain, by folding the model again with it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from bnfold.errors import InputError
from bnfold.fusion.driver import fold_model
from bnfold.fusion.log import Outcome
from bnfold.model.stored import Model
from bnfold.options import Options
from bnfold.results import Suggestion


def suggestions(read_again: Callable[[], Model], options: Options, outcome: Outcome) -> Iterator[Suggestion]:
    for name in outcome.promising_options:
        turned_on: dict[str, Any] = {name: True, "equalize": False}
        try:
            other = fold_model(read_again(), replace(options, **turned_on))
        except InputError:  # damage that only this flag runs into
            continue
        normalizations = other.normalizations_folded - outcome.normalizations_folded
        nodes = (
            outcome.after.nodes - (outcome.equalization.nodes_added if outcome.equalization else 0) - other.after.nodes
        )
        if normalizations > 0 or (normalizations == 0 and nodes > 0):
            yield Suggestion(f"--{name.replace('_', '-')}", normalizations, nodes)
