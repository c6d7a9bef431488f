"""The figures of outputs, as `compare` and `quantize` return them."""

from dataclasses import dataclass
from typing import Literal

Problem = Literal["NaN", "infinity", "another shape"]
# Replaces minus infinity, which JSON lacks: the result has a new NaN, or another shape.
WORST_DB = -999.0


@dataclass(frozen=True)
class PartCloseness:
    """The indices from `start` up to `stop` on one axis of an output, which hold one kind of quantity."""

    axis: int
    start: int
    stop: int
    snr_db: float


@dataclass(frozen=True)
class OutputCloseness:
    """`snr_db` is infinite for equal values. `agreement` is None unless the output holds class scores or labels.

    `parts` has the worst first, and is empty unless the output joins different quantities. `problem` is what only the
    second model gives. If a selection such as an ArgMax makes the output, the decibels, the parts and the cosine are
    those of `measured_at`: the worst of the float tensors that the selection reads.
    """

    tensor: str
    snr_db: float
    cosine: float
    agreement: float | None
    parts: tuple[PartCloseness, ...] = ()
    problem: Problem | None = None
    measured_at: str | None = None

    @property
    def measured_tensor(self) -> str:
        return self.measured_at or self.tensor

    @property
    def worst_snr_db(self) -> float:
        return min([self.snr_db, *(part.snr_db for part in self.parts)])


@dataclass(frozen=True)
class MetricDrop:
    """Both models' scores, from 0 to 1. `drop` and its 95% confidence interval are in points: hundredths."""

    name: str
    original: float
    other: float
    drop: float
    drop_interval: tuple[float, float]
    samples: int
