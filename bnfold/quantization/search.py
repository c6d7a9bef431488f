"""Finds the cheapest tensors to keep in higher precision so that the goals hold. It never sees the test samples."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace

from bnfold.graph.dtypes import Array
from bnfold.measuring.goals import Figures, budget_used, noise_ratio
from bnfold.measuring.options import Goals
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.knapsack import in_order_of_gain, items_of
from bnfold.quantization.measurer import Measurer
from bnfold.quantization.network import Weight
from bnfold.quantization.noise import Item, PlanTrials
from bnfold.quantization.plan import Plan

# At most this share of the multiply-adds may leave int8. Beyond it, the result is no longer an int8 model.
MOST_IN_HIGHER_PRECISION = 0.5
# Running this share of the multiply-adds in float costs about as much time as adding per-channel factors would.
_CHEAP_SHARE = 0.02
# After the search, this many of the costliest items are retried in int8, in case later items made them unnecessary.
_TRIED_AGAIN = 4


class Search:
    """Chooses which tensors of one plan to keep in higher precision, by trying choices on the validation samples.

    The plan overfits the calibration samples, so those only serve to rank the tensors and to estimate the variance of
    the noise.
    """

    def __init__(
        self, plan: Plan, calibration: Calibration, validation_measurer: Measurer, calibration_measurer: Measurer
    ) -> None:
        self.plan = plan
        self._calibration = calibration
        self._validation_measurer = validation_measurer
        self._calibration_measurer = calibration_measurer
        self.tried: dict[frozenset[Item], Figures] = {}
        self.emulator_loss_db = 0.0
        self._noise: dict[type, dict[Item, Array]] = {}

    @property
    def noise(self) -> dict[Item, Array]:
        """The output noise that each activation causes, and each weight too if that has already been measured."""
        return self.noise_of(str) | self._noise.get(Weight, {})

    def noise_of(self, kind: type) -> dict[Item, Array]:
        """For each tensor of one kind, the noise that it causes in each output, or slice of an output.

        `kind` is `str` for the activations, which are identified by name, or `Weight` for the weights.
        """
        if kind not in self._noise:
            items = [
                item for item in dict.fromkeys((*items_of(self.plan), *self.plan.weights)) if isinstance(item, kind)
            ]
            step = self._calibration.step(f"ranking the {'activations' if kind is str else 'weights'} by their noise")
            self._noise[kind] = PlanTrials(self.plan, step).noise_by_tensor(items)
        return self._noise[kind]

    def with_ranges_of(self, plan: Plan, noise_left: Mapping[str, float]) -> "Search":
        """Return a `Search` on `plan`, which differs from this one's plan in some ranges. Measured noise is reused.

        `noise_left` has each changed tensor's new noise divided by its old noise.
        """
        search = Search(plan, self._calibration, self._validation_measurer, self._calibration_measurer)
        narrowed: dict[Item, Array] = {name: self.noise_of(str)[name] * share for name, share in noise_left.items()}
        search._noise = self._noise | {str: self.noise_of(str) | narrowed}
        return search

    def share_of_noise_allowed(self, goals: Goals) -> float | None:
        """The noise that the goal allows, divided by the all-int8 plan's. None unless --min-snr is the only goal."""
        if goals != Goals(goals.min_snr):
            return None
        used = self.budget_used(frozenset(), goals)
        figures = self.tried[frozenset()]
        limit = noise_ratio(figures.snr_db) / used
        noise = [noise_ratio(level.snr_db) for level in figures.levels]
        return sum(min(part, limit) for part in noise) / sum(noise) if noise else None

    def with_cheap_tensors(self, goals: Goals) -> Plan | None:
        """A plan that meets the goals by keeping only a few cheap tensors in higher precision, or None."""
        excess = self.budget_used(frozenset(), goals)
        precise = frozenset[Item]()
        spent = 0.0
        for item, cost, noise_left in in_order_of_gain(self.plan, self.noise_of(str), _allowed_noise(goals) / 2):
            precise |= {item}
            spent += cost
            if spent > _CHEAP_SHARE:
                break
            if noise_left * excess <= 1:
                return self.plan.with_precise(precise) if self.meets(precise, goals) else None
        return None

    def fastest(self, goals: Goals) -> Plan:
        """The fastest plan that meets the goals with a margin or, if none does, the most accurate one."""
        noise = self.noise_of(str) | self.noise_of(Weight)
        candidates = []
        spent = 0.0
        for candidate in in_order_of_gain(self.plan, noise, _allowed_noise(goals) / 2):
            if (spent := spent + candidate.cost) > self.most_cost:
                break
            candidates.append(candidate)
        order = [candidate.item for candidate in candidates]
        costs = {candidate.item: candidate.cost for candidate in candidates}
        # Find the shortest prefix of that order that meets the goals, starting from the predicted length.
        excess = self.budget_used(frozenset(), goals)
        predicted = 1 + sum(candidate.noise_left * excess > 1 for candidate in candidates)
        count = _smallest_sufficient(lambda count: self.meets(frozenset(order[:count]), goals), predicted, len(order))
        if count is None:
            best = min(frozenset(), frozenset(order), key=lambda precise: self.budget_used(precise, goals))
            return self.plan.with_precise(best)
        chosen = frozenset(order[:count])
        for item in sorted(order[: count - 1], key=lambda item: -costs[item])[:_TRIED_AGAIN]:
            if costs[item] and self.meets(chosen - {item}, goals):
                chosen -= {item}
        return self.plan.with_precise(chosen)

    @property
    def most_cost(self) -> float:
        """The largest share of the multiply-adds that may leave int8. It is unlimited if 16-bit kernels exist."""
        return 2.0 if 16 in self.plan.options.rules.integer_widths else MOST_IN_HIGHER_PRECISION

    def meets(self, precise: frozenset[Item], goals: Goals) -> bool:
        """Whether the goals hold on the validation samples, with a margin, if `precise` is in higher precision."""
        return not goals.are_set or self.budget_used(precise, goals) <= 1

    def budget_used(self, precise: frozenset[Item], goals: Goals) -> float:
        """The error with `precise` in higher precision, plus a safety margin, divided by the error that is allowed.

        It is measured on the validation samples, for the tightest goal. Above 1, that goal may fail.
        """
        if precise not in self.tried:
            self._calibration.step("checking the goals").progress(f"{len(precise)} tensors in higher precision")
            wanted = goals if goals.max_drop is not None else replace(goals, metric=None)
            self.tried[precise] = self._validation_measurer.figures(self.plan.with_precise(precise), wanted)
        figures = self.tried[precise]
        # With under half of the allowed noise, even the largest margin meets the goal, so skip the extra measurement.
        is_close = noise_ratio(figures.snr_db) > _allowed_noise(goals) / 2 > 0
        spreads = self.spreads(figures) if is_close else figures.spreads
        return budget_used(figures, goals, self._calibration.split.counts["test"], spreads)

    def spreads(self, figures: Figures) -> dict[str, float]:
        """The relative standard deviation of the noise across samples, for each output or slice of an output.

        It is the larger of two estimates: that in `figures`, and that from the calibration samples. If a few samples
        cause most of the noise, one small set may miss them and underestimate it.
        """
        usual = self._calibration_measurer.spreads(self.plan)
        return {name: max(spread, usual.get(name, 0)) for name, spread in figures.spreads.items()}


def _smallest_sufficient(is_enough: Callable[[int], bool], guess: int, most: int) -> int | None:
    """The smallest count from 1 to `most` that is enough, or None. Uses exponential search from `guess`."""
    too_few, enough = 0, most + 1
    count = min(guess, most)
    step = 1
    while too_few < count < enough:
        if is_enough(count):
            enough, count = count, count - step
        else:
            too_few, count = count, min(count + step, most)
        step *= 2
    least = bisect_left(range(enough), True, too_few + 1, key=is_enough)
    return least if least <= most else None


def _allowed_noise(goals: Goals) -> float:
    """The noise-to-signal ratio that --min-snr allows, or 0 if it is not set."""
    return 0 if goals.min_snr is None else noise_ratio(goals.min_snr)
