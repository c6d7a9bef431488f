"""Finds how much of the outputs' noise each rounded tensor causes.

A run for each tensor would take time in the square of the layers. So neighbours are tried together, and further rounds
of trials split the groups that cause most of the noise.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import count
from typing import TypeVar

from bnfold.graph.dtypes import Array
from bnfold.measuring.trials import Rounding, Trials, first_position
from bnfold.options import Progress

_Tensor = TypeVar("_Tensor")

# With three further rounds, that is at most 24 + 3 * 8 * 3 = 96 trials, which single out the noisiest of 648 tensors.
_FIRST_GROUPS, _SPLITS_IN_A_ROUND, _WAYS = 24, 8, 3
# For each trial.
BATCHES = 6


def noise_of_each(
    trials: Trials,
    roundings: Mapping[_Tensor, Collection[Rounding]],
    progress: Progress,
    most_rounds: int | None = None,
    least_share: float = 0,
    most_batches: int = BATCHES,
) -> dict[_Tensor, Array]:
    """Each tensor's noise in each part of the outputs. A group that was not split shares its noise out evenly.

    The rounds end after `most_rounds`, or when no group causes over `least_share` of the noise.
    """
    ordered = sorted(roundings, key=lambda tensor: first_position(roundings[tensor]))
    groups, noise = _split(tuple(ordered), _FIRST_GROUPS), dict[_Tensor, Array]()
    splittable: dict[tuple[_Tensor, ...], float] = {}
    for turn in count(1):
        for done, (group, by_part) in enumerate(_tried(trials, groups, roundings, most_batches), 1):
            share_done = turn - 1 + done / len(groups)
            progress(f"round {turn}, trial {done} of {len(groups)}", share_done / (most_rounds or share_done + 4))
            noise |= dict.fromkeys(group, by_part / len(group))
            splittable |= {group: float(by_part.sum())} if group[1:] else {}
        least = least_share * sum(float(by_part.sum()) for by_part in noise.values())
        noisiest = sorted(
            (group for group in splittable if splittable[group] > least), key=lambda group: -splittable[group]
        )
        if turn == most_rounds or not noisiest:
            break
        groups = [part for group in noisiest[:_SPLITS_IN_A_ROUND] for part in _split(group, _WAYS)]
        for group in noisiest[:_SPLITS_IN_A_ROUND]:
            del splittable[group]
    return noise


def _tried(
    trials: Trials,
    groups: list[tuple[_Tensor, ...]],
    roundings: Mapping[_Tensor, Collection[Rounding]],
    most_batches: int,
) -> Iterator[tuple[tuple[_Tensor, ...], Array]]:
    together = {group: [rounding for tensor in group for rounding in roundings[tensor]] for group in groups}
    return trials.each(together, trials.batches(most_batches), lambda group, measure: measure(together[group]))


def _split(tensors: tuple[_Tensor, ...], ways: int) -> list[tuple[_Tensor, ...]]:
    parts = (tensors[len(tensors) * part // ways : len(tensors) * (part + 1) // ways] for part in range(ways))
    return list(filter(None, parts))
