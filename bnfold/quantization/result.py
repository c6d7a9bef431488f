"""What `quantize` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from bnfold.comparison.result import CompareResult, Sensitivity
from bnfold.errors import Status
from bnfold.verification.result import VerifyResult

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_TIME_FLAG = "--max-time"
# A ratio of two times that lies this near to 1 is within the noise of timing.
_TIMING_NOISE = 0.05


@dataclass(frozen=True)
class OtherSize:
    """The worst part's signal to noise on held-out samples that were repeated or cropped to other sizes."""

    input_shapes: dict[str, tuple[int, ...]]
    snr_db: float
    passed: bool


@dataclass(frozen=True)
class TradeOff:
    """The figures with some tensors in higher precision, on the samples used for choosing."""

    tensors: int
    int8_share: float
    snr_db: float
    chosen: bool = False


@dataclass(frozen=True)
class FloatNode:
    """A node that computes in float whatever the goals."""

    node: str
    reason: str


@dataclass(frozen=True)
class PreciseLayer:
    """A layer that a goal takes out of int8, and the tensor in `high_precision` that does so."""

    node: str
    tensor: str


@dataclass(frozen=True)
class LatencyRatio:
    """The median time of one run in the target. `ratio` is the int8 model's over the original's."""

    original_ms: float
    quantized_ms: float
    ratio: float

    @property
    def is_no_faster(self) -> bool:
        return self.ratio >= 1 - _TIMING_NOISE

    @property
    def is_slower(self) -> bool:
        return self.ratio > 1 + _TIMING_NOISE


@dataclass(frozen=True)
class QuantizeResult:
    """`comparison` is on samples that took no part in calibrating or choosing.

    `int8_share` is the share of the multiply-adds that the target runs in integer kernels. `nodes_to_exclude` are the
    nodes that touch the tensors of `high_precision`, and those that `keep_float` names.
    """

    status: Status
    message: str
    comparison: CompareResult | None = None
    int8_share: float = 0
    fallback: str = "float"
    high_precision: tuple[Sensitivity, ...] = ()
    high_precision_layers: tuple[PreciseLayer, ...] = ()
    float_nodes: tuple[FloatNode, ...] = ()
    nodes_to_exclude: tuple[str, ...] = ()
    calibration_samples: int = 0
    target: str = "onnxruntime"
    # Where the figures were measured, in words, and what could not be run.
    judged_in: str = ""
    latency: LatencyRatio | None = None
    # Where the time goes, in words, if the model is no faster than its original or misses `max_time`.
    latency_cause: str | None = None
    # How far the worst part's signal to noise may lie from that on all data of this kind: two standard errors.
    uncertainty_db: float | None = None
    # If a goal was missed: a `min_snr` with which the same call passes.
    accepts_min_snr: float | None = None
    # With that: `message` without its cure, and the command that passes, if the model and the data are files.
    cause: str | None = None
    accepting_command: str | None = None
    # What was done to the float model first, in words.
    preparation: tuple[str, ...] = ()
    other_sizes: tuple[OtherSize, ...] = ()
    trade_offs: tuple[TradeOff, ...] = ()
    verification: VerifyResult | None = None
    bytes_before: int = 0
    bytes_after: int = 0
    warnings: tuple[str, ...] = ()
    output: Path | None = None
    # The file that holds the external data of `output`, if it has any.
    output_data: Path | None = None
    model: "ModelProto | None" = field(default=None, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return self.status == "ok"
