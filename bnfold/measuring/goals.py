"""Checks measurements against the goals, both for the verdict of `compare` and for the search in `quantize`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import sqrt
from typing import NamedTuple

from bnfold.errors import InputError
from bnfold.measuring.options import Goals
from bnfold.measuring.result import WORST_DB, MetricDrop, OutputCloseness
from bnfold.measuring.tensor_errors import Z_95, Level
from bnfold.wording import part_name

# Replaces a divisor of 0.
_TINY = 1e-200


@dataclass(frozen=True)
class Figures:
    """A model's measurements on a set of samples."""

    outputs: Sequence[OutputCloseness]
    metric: MetricDrop | None
    samples: int
    levels: Sequence[Level] = field(default=(), compare=False)

    @property
    def snr_db(self) -> float:
        return min(output.worst_snr_db for output in self.outputs)

    @property
    def spreads(self) -> dict[str, float]:
        """The relative standard deviation of the noise from sample to sample, for each measured tensor or part."""
        return {level.name: level.error * sqrt(self.samples) for level in self.levels}


class Loss(NamedTuple):
    """One error that a goal limits, with that limit.

    `amount` and `allowed` are a noise-to-signal ratio for --min-snr, a share of changed classes for --min-agreement,
    and percentage points for --max-drop.
    """

    flag: str
    amount: float
    allowed: float
    # The standard error of `amount`.
    error: float
    # The start of a failure message, such as "`y` has 12.00 dB, under".
    description: str


def noise_ratio(snr_db: float) -> float:
    """Convert an SNR in dB to noise power divided by signal power."""
    return float(10 ** (-min(max(snr_db, WORST_DB), -WORST_DB) / 10))


def losses(figures: Figures, goals: Goals, spreads: Mapping[str, float]) -> Iterator[Loss]:
    """Yield a loss for each goal and each output or part that it applies to.

    `spreads` gives the relative standard deviation of each output's or part's noise from sample to sample.
    """
    sqrt_samples = sqrt(max(1, figures.samples))
    for output in figures.outputs:
        if goals.min_snr is not None:
            for name, snr_db in _lowest_levels(output):
                description = f"{name}{_selected_in(output)} has {output.problem or f'{snr_db:.2f} dB'}, under"
                noise = noise_ratio(snr_db)
                yield Loss(
                    "--min-snr",
                    noise,
                    noise_ratio(goals.min_snr),
                    noise * spreads.get(name, 0) / sqrt_samples,
                    description,
                )
        if goals.min_agreement is not None and (share := output.agreement) is not None:
            description = f"`{output.tensor}` agrees on a share of {share:.4g}, under"
            yield Loss(
                "--min-agreement",
                1 - share,
                1 - goals.min_agreement,
                sqrt(share * (1 - share)) / sqrt_samples,
                description,
            )
    if goals.max_drop is not None and (metric := figures.metric):
        description = f"{metric.name} falls by {metric.drop:.2f} points, over"
        low, high = metric.drop_interval
        # Without rounding, float error would make 0.86 - 0.85 count as more than one point.
        yield Loss("--max-drop", round(metric.drop, 9), goals.max_drop, (high - low) / 2 / Z_95, description)


def budget_used(figures: Figures, goals: Goals, other_samples: int, spreads: Mapping[str, float]) -> float:
    """The fraction of the tightest goal's error budget that is used. Above 1, the goal may fail.

    Each loss includes a safety margin, since it may be higher on new samples. `other_samples` is their number.
    """

    def used(loss: Loss) -> float:
        # The margin is capped at half of the budget. Otherwise a few unlucky samples would force most of the model to
        # stay in float.
        margin = min(Z_95 * loss.error * sqrt(1 + figures.samples / other_samples), loss.allowed / 2)
        return (loss.amount + margin) / max(loss.allowed, _TINY)

    return max(map(used, losses(figures, goals, spreads)), default=0)


def no_classes_error() -> InputError:
    return InputError("no output holds class scores, so --min-agreement can't apply; use --min-snr or --metric")


def _lowest_levels(output: OutputCloseness) -> list[tuple[str, float]]:
    """The name and SNR of each part of an output, and of the whole output if that is lower than every part."""
    parts = [
        (part_name(output.measured_tensor, part.axis, part.start, part.stop), part.snr_db) for part in output.parts
    ]
    is_lowest = all(output.snr_db < snr_db for _, snr_db in parts)
    return [*parts, (f"`{output.measured_tensor}`", output.snr_db)] if is_lowest else parts


def _selected_in(output: OutputCloseness) -> str:
    return f", from which `{output.tensor}` is selected," if output.measured_at else ""
