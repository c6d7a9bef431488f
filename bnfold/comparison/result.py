"""What `compare` and `bench` return."""

from dataclasses import dataclass, field
from typing import Literal

from bnfold.errors import Status
from bnfold.measuring.result import MetricDrop, OutputCloseness


@dataclass(frozen=True)
class LayerCloseness:
    """How close one inner tensor is in the two models.

    `drop_db` is the SNR lost relative to the layer's noisiest input. `depth` is its position in topological order.
    """

    tensor: str
    node: str
    snr_db: float
    drop_db: float
    depth: int
    layer: str
    # The SNR after the tensor's activation, if that is higher. `drop_db` is then measured up to that point.
    activated_snr_db: float | None = None


@dataclass(frozen=True)
class Gate:
    """The check of one goal: its command-line flag, such as --min-snr, the limit given, and whether it holds."""

    flag: str
    limit: float
    passed: bool


@dataclass(frozen=True)
class Sensitivity:
    """The share of the output noise caused by quantizing one tensor. `node` produces it or, for a weight, reads it."""

    tensor: str
    node: str
    kind: Literal["weight", "activation"]
    share: float


@dataclass(frozen=True)
class FloatTrial:
    """The worst output SNR when the most sensitive tensors stay in float.

    `tensors` is how many stay in float, and `nodes` names the nodes that produce or read them.
    """

    tensors: int
    snr_db: float
    samples: int
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class CompareResult:
    """The result of `compare`. `layers` has the largest drop first, and `sensitivity` has the largest share first."""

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
    """One model's time per run."""

    median_ms: float
    lower_quartile_ms: float
    upper_quartile_ms: float


@dataclass(frozen=True)
class Timing:
    """Both models' latencies, with onnxruntime's optimizations on or off.

    `fused` is the second model's latency, even if that model is not a fused one. `ratio` is the second model's time
    divided by the original's, as a median over the rounds.
    """

    optimized: bool
    original: Latency
    fused: Latency
    ratio: float
    within_noise: bool


@dataclass(frozen=True)
class BenchResult:
    """The result of `bench`."""

    status: Status
    message: str
    timings: tuple[Timing, ...] = ()
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()
