"""Finds the fewest tensors to keep in higher precision so that the goals hold. It never sees the held-out samples."""

from bisect import bisect_left
from functools import cached_property

from bnfold.model.dtypes import Array
from bnfold.options import Goals
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.knapsack import in_order_of_gain, items_of
from bnfold.quantization.measuring import Figures, Measurer
from bnfold.quantization.noise import Item, PlanTrials
from bnfold.quantization.plan import Plan

# With more of its work in higher precision than this, a model is no int8 model.
MOST_IN_HIGHER_PRECISION = 0.5
# This many of the costliest items are tried in int8 again, since those after them may have made them needless.
_TRIED_AGAIN = 4


class Search:
    def __init__(self, plan: Plan, calibration: Calibration, measurer: Measurer, held_out: int) -> None:
        """`held_out` is how many samples will judge the result, which sets the margin."""
        self._plan, self._calibration, self._measurer, self._held_out = plan, calibration, measurer, held_out
        self.tried: dict[frozenset[Item], Figures] = {}

    @cached_property
    def noise(self) -> dict[Item, Array]:
        items = dict.fromkeys((*items_of(self._plan), *self._plan.weights))
        return PlanTrials(self._plan, self._calibration).noise_of_each(list(items))

    def best(self, goals: Goals) -> Plan:
        """The fastest plan that meets the goals with a margin or, if none does, the most accurate one."""
        if self.meets(frozenset(), goals) or self._plan.options.higher_precision == "none":
            return self._plan
        allowed = 0 if goals.min_snr is None else 10 ** (-goals.min_snr / 10) / 2
        costs: dict[Item, float] = {}
        spent = 0.0
        for item, cost in in_order_of_gain(self._plan, self.noise, allowed):
            spent += cost
            if spent > self.most_cost:
                break
            costs[item] = cost
        order = list(costs)
        if not self.meets(frozenset(order), goals):
            return self._plan.keeping(
                max(frozenset(), frozenset(order), key=lambda own: self.tried[own].assured_db(self._held_out))
            )
        count = bisect_left(range(len(order)), True, 1, key=lambda count: self.meets(frozenset(order[:count]), goals))
        chosen = frozenset(order[:count])
        for item in sorted(order[: count - 1], key=lambda item: -costs[item])[:_TRIED_AGAIN]:
            if costs[item] and self.meets(chosen - {item}, goals):
                chosen -= {item}
        return self._plan.keeping(chosen)

    @property
    def most_cost(self) -> float:
        """On an NPU, 16 bits are integer work too."""
        return 2.0 if self._plan.options.rules.quantizes == "everything" else MOST_IN_HIGHER_PRECISION

    def meets(self, precise: frozenset[Item], goals: Goals) -> bool:
        if precise not in self.tried:
            self._calibration.progress(f"trying {len(precise)} tensors in higher precision", 1 - 0.8 ** len(self.tried))
            self.tried[precise] = self._measurer.figures(self._plan.keeping(precise))
        figures = self.tried[precise]
        return (goals.min_snr is None or figures.assured_db(self._held_out) >= goals.min_snr) and (
            goals.min_agreement is None or figures.assured_agreement(self._held_out) >= goals.min_agreement
        )
