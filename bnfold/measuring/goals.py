"""Judges figures against the goals. The verdict of `compare` and the search of `quantize` both do that here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import sqrt
from typing import NamedTuple

from bnfold.errors import InputError
from bnfold.measuring.options import Goals
from bnfold.measuring.result import WORST_DB, MetricDrop, OutputCloseness
from bnfold.measuring.tensor_errors import DEVIATIONS, Level
from bnfold.wording import part_name

# Stands for 0 as a divisor.
_NOTHING = 1e-200


@dataclass(frozen=True)
class Figures:
    """What was measured of a model on some samples."""

    outputs: Sequence[OutputCloseness]
    metric: MetricDrop | None
    samples: int
    levels: Sequence[Level] = field(default=(), compare=False)

    @property
    def snr_db(self) -> float:
        return min(output.worst_snr_db for output in self.outputs)

    @property
    def spreads(self) -> dict[str, float]:
        """For each level, the standard deviation of one sample's noise, as a share of the mean."""
        return {level.name: level.error * sqrt(self.samples) for level in self.levels}


class Loss(NamedTuple):
    """What one output or part loses by one goal's measure, what the goal allows, and the loss's standard error."""

    flag: str
    amount: float
    allowed: float
    error: float
    # Such as "`y` has 12.00 dB, under".
    words: str


def noise_ratio(snr_db: float) -> float:
    return float(10 ** (-min(max(snr_db, WORST_DB), -WORST_DB) / 10))


def losses(figures: Figures, goals: Goals, spreads: Mapping[str, float]) -> Iterator[Loss]:
    root = sqrt(max(1, figures.samples))
    for output in figures.outputs:
        if goals.min_snr is not None:
            for name, snr_db in _lowest_levels(output):
                words = f"{name}{_selected_in(output)} has {output.problem or f'{snr_db:.2f} dB'}, under"
                noise = noise_ratio(snr_db)
                yield Loss("--min-snr", noise, noise_ratio(goals.min_snr), noise * spreads.get(name, 0) / root, words)
        if goals.min_agreement is not None and (share := output.agreement) is not None:
            words = f"`{output.tensor}` agrees on a share of {share:.4g}, under"
            yield Loss("--min-agreement", 1 - share, 1 - goals.min_agreement, sqrt(share * (1 - share)) / root, words)
    if goals.max_drop is not None and (metric := figures.metric):
        words = f"{metric.name} falls by {metric.drop:.2f} points, over"
        low, high = metric.drop_interval
        # Rounding keeps 0.86 - 0.85 from counting as more than a point.
        yield Loss("--max-drop", round(metric.drop, 9), goals.max_drop, (high - low) / 2 / DEVIATIONS, words)


def budget_used(figures: Figures, goals: Goals, other_samples: int, spreads: Mapping[str, float]) -> float:
    """The loss to expect at worst on that many other samples, over the loss that the tightest goal allows."""

    def used(loss: Loss) -> float:
        # Half of what a goal allows is margin enough. With more, a few unlucky samples would cost all the speed.
        margin = min(DEVIATIONS * loss.error * sqrt(1 + figures.samples / other_samples), loss.allowed / 2)
        return (loss.amount + margin) / max(loss.allowed, _NOTHING)

    return max(map(used, losses(figures, goals, spreads)), default=0)


def no_classes() -> InputError:
    return InputError("no output holds class scores, so --min-agreement can't apply; use --min-snr or --metric")


def _lowest_levels(output: OutputCloseness) -> list[tuple[str, float]]:
    """Its parts, and the whole if that is lower than all of them."""
    parts = [
        (part_name(output.measured_tensor, part.axis, part.start, part.stop), part.snr_db) for part in output.parts
    ]
    is_lowest = all(output.snr_db < snr_db for _, snr_db in parts)
    return [*parts, (f"`{output.measured_tensor}`", output.snr_db)] if is_lowest else parts


def _selected_in(output: OutputCloseness) -> str:
    return f", from which `{output.tensor}` is selected," if output.measured_at else ""
