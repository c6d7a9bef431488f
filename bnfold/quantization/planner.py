"""Does the least that meets the goals: calibrates, then narrows ranges, then adds factors, then keeps tensors in float.

With no goal, or with no validation samples to show that one is met, every step runs.
"""

from dataclasses import replace

from bnfold.measuring.options import Goals
from bnfold.measuring.result import WORST_DB
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.measurer import Measurer
from bnfold.quantization.method.factors import Place, places_for_factors, with_factors
from bnfold.quantization.method.float16_nodes import choose_float16_nodes
from bnfold.quantization.method.range_search import narrow_ranges
from bnfold.quantization.method.steps import calibrated
from bnfold.quantization.method.token_scales import with_cheap_factors
from bnfold.quantization.method.uncalibrated import keep_uncalibrated_in_float
from bnfold.quantization.plan import Plan
from bnfold.quantization.search import Search

# One plan shows the emulator's loss, and a second whether aiming higher changed it. Each has to be compiled.
_EMULATED_PLANS = 2
# Narrowing gained at most 5 dB on ten networks. With more noise to remove than that, factors are tried first.
_MOST_GAIN_BY_NARROWING = 10**0.5


class Planner:
    def __init__(self, plan: Plan, calibration: Calibration, choosing: Measurer, calibrating: Measurer) -> None:
        """`plan` has only the float model. Each plan that is made from it is kept, for a call with other goals."""
        self._calibration, self._choosing, self._calibrating = calibration, choosing, calibrating
        self._float_plan = with_cheap_factors(keep_uncalibrated_in_float(plan, calibration))
        self._by_factors: dict[tuple[Place, ...], Search] = {}
        self._by_wider: dict[Search, Search] = {}

    def best(self, goals: Goals) -> tuple[Search, Plan]:
        """The fastest plan that meets the goals or, if none does, the most accurate one, with the search that found it.

        An emulator is too slow to search in, so the search aims higher by what it loses on the plans found.
        """
        (search, plan), added_db = self._fastest(goals), 0.0
        if goals.min_snr is None or not plan.options.searches:
            return search, plan
        for _ in range(_EMULATED_PLANS):
            loss_db = search.emulator_loss_db = min(self._choosing.emulator_loss_db(plan), -WORST_DB)
            if loss_db <= added_db:
                break
            before, added_db = (search, plan.precise), loss_db
            search, plan = self._fastest(replace(goals, min_snr=goals.min_snr + added_db))
            search.emulator_loss_db = loss_db
            if (search, plan.precise) == before:
                break
        return search, plan

    def _fastest(self, goals: Goals) -> tuple[Search, Plan]:
        if not self._float_plan.options.searches:
            search = self._narrowed(self._with_factors(self._places(None)))
            return search, search.plan
        first = self._with_factors(())
        if first.meets(frozenset(), goals):
            return first, first.plan
        tried, places = [first], self._places(first.share_of_noise_allowed(goals))
        if first.budget_used(frozenset(), goals) < _MOST_GAIN_BY_NARROWING or not places:
            tried.append(self._narrowed(first))
            if tried[-1].meets(frozenset(), goals):
                return tried[-1], tried[-1].plan
        if places:
            if plan := tried[-1].with_cheap_tensors(goals):
                return tried[-1], plan
            tried.append(self._with_factors(places))
            if not tried[-1].meets(frozenset(), goals):
                tried.append(self._narrowed(tried[-1]))
        best = min(tried, key=lambda search: search.budget_used(frozenset(), goals))
        return best, best.plan if best.meets(frozenset(), goals) else best.fastest(goals)

    def _places(self, may_stay: float | None) -> tuple[Place, ...]:
        first = self._with_factors(())
        return places_for_factors(self._float_plan, first.plan, first.noise_of, may_stay)

    def _with_factors(self, places: tuple[Place, ...]) -> Search:
        if places not in self._by_factors:
            plan = calibrated(with_factors(self._float_plan, places), self._calibration)
            self._by_factors[places] = Search(plan, self._calibration, self._choosing, self._calibrating)
        return self._by_factors[places]

    def _narrowed(self, search: Search) -> Search:
        if search not in self._by_wider:
            noise = search.noise_of(str)
            plan, noise_left = narrow_ranges(search.plan, noise, self._calibration.step("narrowing ranges"))
            self._by_wider[search] = search
            if noise_left:
                self._by_wider[search] = search.with_ranges_of(
                    choose_float16_nodes(plan, self._calibration), noise_left
                )
        return self._by_wider[search]
