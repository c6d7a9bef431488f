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
# A time ratio within this distance of 1 is treated as timing noise.
_TIMING_NOISE = 0.05


@dataclass(frozen=True)
class OtherSize:
    """The worst SNR on test samples that were tiled or cropped to another input shape."""

    input_shapes: dict[str, tuple[int, ...]]
    snr_db: float
    passed: bool


@dataclass(frozen=True)
class TradeOff:
    """One plan that the search tried: its number of tensors in higher precision, int8 share and validation SNR."""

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
    """A layer that was kept out of int8 to meet a goal, because `tensor` was kept in higher precision."""

    node: str
    tensor: str


@dataclass(frozen=True)
class LatencyRatio:
    """Both models' median run times in the target. `ratio` is the int8 model's time divided by the original's."""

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
    """The result of `quantize`. `comparison` holds its figures on the test samples.

    `int8_share` is the share of the multiply-adds that the target runs in integer kernels. `nodes_to_exclude` are the
    nodes that read or write the tensors in `high_precision`, and those that `keep_float` names. `calibration_samples`
    includes the validation samples.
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
    # How far the worst SNR may differ on other data of the same kind, at two standard errors.
    uncertainty_db: float | None = None
    # If a goal was missed: a `min_snr` with which the same call passes.
    accepts_min_snr: float | None = None
    # If `accepts_min_snr` is set: `message` without its advice, and the command that would pass. There is a command
    # only if the model and the data are files.
    cause: str | None = None
    accepting_command: str | None = None
    # A description of each change that was made to the float model.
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
