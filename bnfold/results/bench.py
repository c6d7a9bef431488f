"""What `bench` measures."""

from dataclasses import dataclass, field

from bnfold.results import Status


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
