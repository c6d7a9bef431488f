"""Finds the fewest tensors to keep in higher precision that reach a signal to noise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from bnfold.analysis.dataflow import Dataflow
from bnfold.model.dtypes import Array
from bnfold.model.proto import ModelProto
from bnfold.options import Progress
from bnfold.quantization.fallback import roundings_of, with_higher_precision
from bnfold.quantization.knapsack import Knapsack, Selection
from bnfold.quantization.recipe import Candidate, measure
from bnfold.quantization.roundings import name_in
from bnfold.quantization.sensitivity import NoiseMeter, noise_of_each, shares, worst_db
from bnfold.quantization.trials import Trials
from bnfold.results import WORST_DB, Sensitivity, TradeOff
from bnfold.wording import counted

# A model with less of its work in int8 is not worth calling an int8 model.
LEAST_SHARE = 0.5
_MOST_MEASUREMENTS = 8
_SHARES_ON_THE_WAY = (0.99, 0.9, 0.75)
# The search ends at a selection that has no more than this to spare.
_CLOSE_DB = 0.15


@dataclass(frozen=True)
class Mixed:
    proto: ModelProto
    high_precision: tuple[Sensitivity, ...] = ()
    nodes: tuple[str, ...] = ()
    trade_offs: tuple[TradeOff, ...] = ()


def mixed_precision(
    plain: Candidate,
    aim_db: float,
    meter: NoiseMeter,
    work: Mapping[str, float],
    original: Dataflow,
    progress: Progress,
) -> Mixed:
    """The smallest selection that reaches `aim_db`, or else the most accurate one that leaves enough in int8."""
    roundings, custom_ops = roundings_of(plain), plain.recipe.options.run.custom_ops
    trials = Trials(roundings, custom_ops, meter.references[0].sample.feeds)
    noise, budget = noise_of_each(trials, roundings.all, meter, progress), 10 ** (-aim_db / 10)
    selections = list(Knapsack(roundings, noise, work).selections(budget, LEAST_SHARE))

    def measured(selection: Selection) -> Array:
        progress(f"measuring with {counted(len(selection.roundings), 'tensor')} in higher precision")
        return measure(with_higher_precision(plain, roundings, selection.roundings), meter, custom_ops)

    levels = {0: plain.choice.snr_db} | _search(selections, measured, aim_db)
    if max(levels.values()) < aim_db:
        # The user must choose a lower target, and needs the figures on the way for that.
        for share in _SHARES_ON_THE_WAY:
            at = max((at for at, each in enumerate(selections) if each.int8_share >= share), default=0)
            levels[at] = levels[at] if at in levels else worst_db(measured(selections[at]))
    reachable_db = aim_db if max(levels.values()) >= aim_db else max(levels.values()) - _CLOSE_DB
    best = min(at for at, level in levels.items() if level >= reachable_db)
    chosen, share_of = selections[best].roundings, shares(noise)
    tensors = [
        Sensitivity(name_in(original, roundings, each), roundings.node_name(each), each.kind, share_of.get(each, 0.0))
        for leader in sorted(chosen, key=lambda each: -share_of[each])
        for each in leader.group
    ]
    trade_offs = [
        TradeOff(
            sum(len(each.group) for each in selections[at].roundings), selections[at].int8_share, level, at == best
        )
        for at, level in sorted(levels.items())
    ]
    proto = with_higher_precision(plain, roundings, chosen)
    return Mixed(proto, tuple(tensors), tuple(roundings.nodes_touching(chosen)), tuple(trade_offs))


def _search(selections: list[Selection], measured: Callable[[Selection], Array], aim_db: float) -> dict[int, float]:
    """The dB of some selections, by position. Each measurement corrects the prediction that picks the next one."""
    levels, offset = dict[int, float](), 0.0
    predicted = np.array([worst_db(each.noise) for each in selections]).clip(max=-WORST_DB)
    short, enough = 0, len(selections)
    while enough - short > 1 and len(levels) < _MOST_MEASUREMENTS:
        reaching = np.flatnonzero(predicted + offset >= aim_db)
        at = int(reaching[0]) if len(reaching) else len(selections)
        if enough < len(selections) and not (short < at < enough and len(levels) < _MOST_MEASUREMENTS // 2):
            at = (short + enough) // 2
        elif enough == len(selections) and levels:
            # Steps of growing length, so that the last selection is reached however wrong the prediction is.
            at = max(at, short + (len(selections) >> _MOST_MEASUREMENTS - 1 - len(levels)))
        at = min(max(at, short + 1), enough - 1)
        levels[at] = worst_db(measured(selections[at]))
        offset = min(levels[at], -WORST_DB) - predicted[at]
        short, enough = (short, at) if levels[at] >= aim_db else (at, enough)
        if enough < len(selections) and levels[enough] - aim_db < _CLOSE_DB:
            break
    return levels
