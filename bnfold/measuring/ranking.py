"""Measures how much of the output noise is caused by quantizing each tensor.

One run per tensor would take time quadratic in the number of layers. So neighbouring tensors are tried in groups, and
later rounds split the groups that cause the most noise.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import count
from typing import TypeVar

from bnfold.graph.dtypes import Array
from bnfold.measuring.trials import Rounding, Trials, first_position
from bnfold.options import Progress

_Tensor = TypeVar("_Tensor")

# Four rounds take at most 24 + 3 * 8 * 3 = 96 trials, which is enough to isolate the noisiest of 648 tensors.
_FIRST_GROUPS, _SPLITS_IN_A_ROUND, _WAYS = 24, 8, 3
# The number of batches that each trial runs on.
BATCHES = 6


def noise_by_tensor(
    trials: Trials,
    roundings: Mapping[_Tensor, Collection[Rounding]],
    progress: Progress,
    most_rounds: int | None = None,
    least_share: float = 0,
    most_batches: int = BATCHES,
) -> dict[_Tensor, Array]:
    """Measure the noise that quantizing each tensor causes in each part of the outputs.

    `roundings` gives the graph edits that quantize each tensor. The tensors of a group that was never split get equal
    shares of its noise. The rounds end after `most_rounds`, or when no group that can still be split causes more than
    `least_share` of the total noise.
    """
    ordered = sorted(roundings, key=lambda tensor: first_position(roundings[tensor]))
    groups = _split(tuple(ordered), _FIRST_GROUPS)
    noise: dict[_Tensor, Array] = {}
    splittable: dict[tuple[_Tensor, ...], float] = {}
    for round_number in count(1):
        for done, (group, by_part) in enumerate(_tried(trials, groups, roundings, most_batches), 1):
            share_done = round_number - 1 + done / len(groups)
            progress(
                f"round {round_number}, trial {done} of {len(groups)}", share_done / (most_rounds or share_done + 4)
            )
            noise |= dict.fromkeys(group, by_part / len(group))
            if len(group) > 1:
                splittable[group] = float(by_part.sum())
        least = least_share * sum(float(by_part.sum()) for by_part in noise.values())
        noisiest = sorted(
            (group for group in splittable if splittable[group] > least), key=lambda group: -splittable[group]
        )
        if round_number == most_rounds or not noisiest:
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
    """Run one trial per group, and yield each group with the noise that quantizing all of its tensors causes."""
    together = {group: [rounding for tensor in group for rounding in roundings[tensor]] for group in groups}
    return trials.run_all(together, trials.batches(most_batches), lambda group, measure: measure(together[group]))


def _split(tensors: tuple[_Tensor, ...], ways: int) -> list[tuple[_Tensor, ...]]:
    parts = (tensors[len(tensors) * part // ways : len(tensors) * (part + 1) // ways] for part in range(ways))
    return list(filter(None, parts))
