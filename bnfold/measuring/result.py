"""The per-output results that `compare` and `quantize` return."""

from dataclasses import dataclass
from typing import Literal

Problem = Literal["NaN", "infinity", "another shape"]
# The SNR of a result with a new NaN or the wrong shape. It stands for minus infinity, which JSON can't hold.
WORST_DB = -999.0


@dataclass(frozen=True)
class PartCloseness:
    """The SNR of one part of an output: the indices from `start` up to `stop` on `axis`, which hold one quantity."""

    axis: int
    start: int
    stop: int
    snr_db: float


@dataclass(frozen=True)
class OutputCloseness:
    """How close one output of the second model is to the original's.

    `snr_db` is infinite if they are equal. `agreement` is the share of predicted classes that match, or None if the
    output has no classes. `parts` is sorted worst first, and is empty unless the output concatenates different
    quantities. `problem` is a NaN, infinity or shape that only the second model gives.

    If the output comes from a selection such as ArgMax, then `snr_db`, `parts` and `cosine` describe the tensor
    `measured_at`: the worst of the float tensors that the selection reads.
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
    """Both models' scores, from 0 to 1, and the drop between them with its 95% interval, in percentage points."""

    name: str
    original: float
    other: float
    drop: float
    drop_interval: tuple[float, float]
    samples: int
