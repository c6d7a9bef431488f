"""What `compare` returns."""

from dataclasses import dataclass, field
from typing import Literal

from bnfold.results import Status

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
class LayerCloseness:
    """A tensor that both models make. `drop_db` is what it lost against its inputs; `depth` counts in topological
    order."""

    tensor: str
    node: str
    snr_db: float
    drop_db: float
    depth: int
    layer: str


@dataclass(frozen=True)
class Gate:
    flag: str
    limit: float
    passed: bool


@dataclass(frozen=True)
class Sensitivity:
    """The share of the outputs' noise that rounding one tensor causes. `node` makes it or, for a weight, reads it."""

    tensor: str
    node: str
    kind: Literal["weight", "activation"]
    share: float


@dataclass(frozen=True)
class FloatTrial:
    """The worst part's signal to noise with the most sensitive tensors in float, and the nodes that touch those."""

    tensors: int
    snr_db: float
    samples: int
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class MetricDrop:
    """Both models' scores, from 0 to 1. `drop` and its 95% confidence interval are in points: hundredths."""

    name: str
    original: float
    other: float
    drop: float
    drop_interval: tuple[float, float]
    samples: int


@dataclass(frozen=True)
class CompareResult:
    """`layers` has the largest drop first, and `sensitivity` the largest share."""

    status: Status
    message: str
    outputs: tuple[OutputCloseness, ...] = ()
    layers: tuple[LayerCloseness, ...] = ()
    warnings: tuple[str, ...] = ()
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    batches: int = 0
    assumed: tuple[str, ...] = ()
    samples: int = 0
    gates: tuple[Gate, ...] = ()
    sensitivity: tuple[Sensitivity, ...] = ()
    float_trials: tuple[FloatTrial, ...] = ()
    # The quantized nodes whose noise `sensitivity` leaves out.
    not_measured: tuple[str, ...] = ()
    metric: MetricDrop | None = None

    @property
    def worst_snr_db(self) -> float:
        return min(output.worst_snr_db for output in self.outputs)

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def __bool__(self) -> bool:
        return self.ok
