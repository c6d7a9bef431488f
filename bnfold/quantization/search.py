"""Finds the fewest tensors to keep in higher precision so that the goals hold. It never sees the held-out samples."""

from bisect import bisect_left
from dataclasses import replace
from functools import cached_property

from bnfold.graph.dtypes import Array
from bnfold.measuring.goals import Figures, budget_used, noise_ratio
from bnfold.measuring.options import Goals
from bnfold.measuring.result import WORST_DB
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.knapsack import in_order_of_gain, items_of
from bnfold.quantization.measurer import Measurer
from bnfold.quantization.noise import Item, PlanTrials
from bnfold.quantization.plan import Plan

# With more of its work in higher precision than this, a model is no int8 model.
MOST_IN_HIGHER_PRECISION = 0.5
# This many of the costliest items are tried in int8 again, since those after them may have made them needless.
_TRIED_AGAIN = 4
# One plan shows the emulator's loss, and a second whether aiming higher changed it. Each has to be compiled.
_EMULATED_PLANS = 2


class Search:
    def __init__(self, plan: Plan, calibration: Calibration, choosing: Measurer, calibrating: Measurer) -> None:
        """Searches on the choosing samples. The plan overfits the calibrating ones, so those only show the spread."""
        self._plan, self._calibration, self._choosing, self._calibrating = plan, calibration, choosing, calibrating
        self.tried: dict[frozenset[Item], Figures] = {}
        self.emulator_loss_db = 0.0

    @cached_property
    def noise(self) -> dict[Item, Array]:
        items = dict.fromkeys((*items_of(self._plan), *self._plan.weights))
        return PlanTrials(self._plan, self._calibration).noise_of_each(list(items))

    def best(self, goals: Goals) -> Plan:
        """An emulator is too slow to search in, so the search aims higher by what it loses on the plans found."""
        plan, added_db = self._fastest(goals), 0.0
        if goals.min_snr is None or not self._plan.options.searches:
            return plan
        for _ in range(_EMULATED_PLANS):
            self.emulator_loss_db = min(self._choosing.emulator_loss_db(plan), -WORST_DB)
            if self.emulator_loss_db <= added_db:
                break
            before, added_db = plan, self.emulator_loss_db
            if (plan := self._fastest(replace(goals, min_snr=goals.min_snr + added_db))).precise == before.precise:
                break
        return plan

    def _fastest(self, goals: Goals) -> Plan:
        """The fastest plan that meets the goals with a margin or, if none does, the most accurate one."""
        if self._plan.options.higher_precision == "none" or self.meets(frozenset(), goals):
            return self._plan
        costs: dict[Item, float] = {}
        spent = 0.0
        for item, cost in in_order_of_gain(self._plan, self.noise, _allowed_noise(goals) / 2):
            spent += cost
            if spent > self.most_cost:
                break
            costs[item] = cost
        order = list(costs)
        if not self.meets(frozenset(order), goals):
            return self._plan.keeping(
                min(frozenset(), frozenset(order), key=lambda precise: self._budget_used(precise, goals))
            )
        count = bisect_left(range(len(order)), True, 1, key=lambda count: self.meets(frozenset(order[:count]), goals))
        chosen = frozenset(order[:count])
        for item in sorted(order[: count - 1], key=lambda item: -costs[item])[:_TRIED_AGAIN]:
            if costs[item] and self.meets(chosen - {item}, goals):
                chosen -= {item}
        return self._plan.keeping(chosen)

    @property
    def most_cost(self) -> float:
        """The share of the work that may be in higher precision. There is no limit if that is integer work too."""
        return 2.0 if 16 in self._plan.options.rules.integer_widths else MOST_IN_HIGHER_PRECISION

    def meets(self, precise: frozenset[Item], goals: Goals) -> bool:
        return not goals.are_set or self._budget_used(precise, goals) <= 1

    def _budget_used(self, precise: frozenset[Item], goals: Goals) -> float:
        if precise not in self.tried:
            self._calibration.progress(f"trying {len(precise)} tensors in higher precision", 1 - 0.8 ** len(self.tried))
            wanted = goals if goals.max_drop is not None else replace(goals, metric=None)
            self.tried[precise] = self._choosing.figures(self._plan.keeping(precise), wanted)
        figures = self.tried[precise]
        # Below this, the largest margin leaves the goal met.
        is_close = noise_ratio(figures.snr_db) > _allowed_noise(goals) / 2 > 0
        spreads = self.spreads(figures) if is_close else figures.spreads
        return budget_used(figures, goals, self._calibration.split.counts["judge"], spreads)

    def spreads(self, figures: Figures) -> dict[str, float]:
        """The spread of each part's noise: that of these figures, or of the calibrating samples if that is larger.

        Where a few samples cause most of the noise, a small set may well lack those, and seem all alike.
        """
        return {name: max(spread, self._calibrating_spreads.get(name, 0)) for name, spread in figures.spreads.items()}

    @cached_property
    def _calibrating_spreads(self) -> dict[str, float]:
        return self._calibrating.figures(self._plan, Goals()).spreads


def _allowed_noise(goals: Goals) -> float:
    """As a share of the signal. It is 0 if no goal is in decibels."""
    return 0 if goals.min_snr is None else noise_ratio(goals.min_snr)
