"""What `compare` and `bench` return."""

from dataclasses import dataclass, field
from typing import Literal

from bnfold.errors import Status
from bnfold.measuring.result import MetricDrop, OutputCloseness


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
    # Set if the figure is higher after the tensor's activation, which cuts noise off. `drop_db` then counts to this.
    activated_snr_db: float | None = None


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


@dataclass(frozen=True)
class Latency:
    median_ms: float
    lower_quartile_ms: float
    upper_quartile_ms: float


@dataclass(frozen=True)
class Timing:
    """`ratio` is the median, over the rounds, of the second model's time over the original's. `fused` is that model."""

    optimized: bool
    original: Latency
    fused: Latency
    ratio: float
    within_noise: bool


@dataclass(frozen=True)
class BenchResult:
    status: Status
    message: str
    timings: tuple[Timing, ...] = ()
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()
