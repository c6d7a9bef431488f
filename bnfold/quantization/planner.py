"""Improves a plan only as far as the goals require.

The techniques, from cheapest to costliest at run time, are: calibrate, narrow the ranges, add per-channel factors, and
keep tensors in higher precision. With no goal, or with --fallback none, the first three always run and the last never
does.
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

# The emulator runs at most this many plans, since each must be compiled. The first shows its loss, and the second shows
# whether raising the goal changed that loss.
_EMULATED_PLANS = 2
# Narrowing ranges gained at most 5 dB on ten networks. If more than that is needed, factors are tried first.
_MOST_GAIN_BY_NARROWING = 10**0.5


class Planner:
    """Turns a plan that has only the float model into one that meets the goals.

    Intermediate plans are cached, so that a later call with other goals is cheap.
    """

    def __init__(
        self, plan: Plan, calibration: Calibration, validation_measurer: Measurer, calibration_measurer: Measurer
    ) -> None:
        self._calibration = calibration
        self._validation_measurer = validation_measurer
        self._calibration_measurer = calibration_measurer
        self._float_plan = with_cheap_factors(keep_uncalibrated_in_float(plan, calibration))
        self._by_factors: dict[tuple[Place, ...], Search] = {}
        self._by_wider: dict[Search, Search] = {}

    def best(self, goals: Goals) -> tuple[Search, Plan]:
        """Return the fastest plan that meets the goals, or else the most accurate one, together with its `Search`.

        Some targets run only in an emulator, which is too slow for trying many plans. So the search runs in
        onnxruntime, and is repeated with the goal raised by the dB that the chosen plan loses in the emulator.
        """
        search, plan = self._fastest(goals)
        added_db = 0.0
        if goals.min_snr is None or not plan.options.searches:
            return search, plan
        for _ in range(_EMULATED_PLANS):
            loss_db = search.emulator_loss_db = min(self._validation_measurer.emulator_loss_db(plan), -WORST_DB)
            if loss_db <= added_db:
                break
            before = search, plan.precise
            added_db = loss_db
            search, plan = self._fastest(replace(goals, min_snr=goals.min_snr + added_db))
            search.emulator_loss_db = loss_db
            if (search, plan.precise) == before:
                break
        return search, plan

    def _fastest(self, goals: Goals) -> tuple[Search, Plan]:
        """Try the steps from cheapest to costliest, and stop at the first plan that meets the goals."""
        if not self._float_plan.options.searches:
            search = self._narrowed(self._with_factors(self._places(None)))
            return search, search.plan
        first = self._with_factors(())
        if first.meets(frozenset(), goals):
            return first, first.plan
        tried = [first]
        places = self._places(first.share_of_noise_allowed(goals))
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

    def _places(self, allowed_share: float | None) -> tuple[Place, ...]:
        """Where to add per-channel factors. `allowed_share` is the allowed noise divided by the current, if known."""
        first = self._with_factors(())
        return places_for_factors(self._float_plan, first.plan, first.noise_of, allowed_share)

    def _with_factors(self, places: tuple[Place, ...]) -> Search:
        """Add per-channel factors at these places, calibrate, and return a `Search` on that plan. It is cached."""
        if places not in self._by_factors:
            plan = calibrated(with_factors(self._float_plan, places), self._calibration)
            self._by_factors[places] = Search(
                plan, self._calibration, self._validation_measurer, self._calibration_measurer
            )
        return self._by_factors[places]

    def _narrowed(self, search: Search) -> Search:
        """Narrow the ranges of `search.plan`, and return a `Search` on the resulting plan. It is cached."""
        if search not in self._by_wider:
            noise = search.noise_of(str)
            plan, noise_left = narrow_ranges(search.plan, noise, self._calibration.step("narrowing ranges"))
            self._by_wider[search] = search
            if noise_left:
                self._by_wider[search] = search.with_ranges_of(
                    choose_float16_nodes(plan, self._calibration), noise_left
                )
        return self._by_wider[search]
