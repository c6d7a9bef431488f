"""What the public functions return. The JSON output has the same fields.

`layer` is the key that joins them: the name of a node's result in the second model, which every node has.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from onnx import ModelProto

Status = Literal["ok", "mismatch", "unverified", "gate-failed"]
Problem = Literal["NaN", "infinity", "another shape"]
# Replaces minus infinity, which JSON lacks: the result has a new NaN, or another shape.
WORST_DB = -999.0
FoldKind = Literal["backward", "forward", "compensated", "branches", "layer-norm", "leftover", "constant"]


@dataclass(frozen=True)
class Comparison:
    """One tensor, as both models compute it. `error` is infinite when shapes, types or NaNs disagree.

    `error` is relative to the tensor's absolute maximum. `channel_error` is the worst channel's error relative to its
    own size, and `allowance` is its error bound. `witness` describes an input on which the models differ.
    """

    tensor: str
    node: str
    op_type: str
    error: float
    tolerance: float
    passed: bool
    channel: int | None = None
    note: str | None = None
    channel_error: float | None = None
    allowance: float | None = None
    witness: str | None = None
    layer: str = ""
    # What the original calls `node`.
    original_node: str = ""


@dataclass(frozen=True)
class Unchecked:
    """A changed tensor for which there is no evidence either way."""

    tensor: str
    node: str
    reason: str


@dataclass(frozen=True)
class VerifyResult:
    status: Status
    message: str
    changes: tuple[Comparison, ...] = ()
    outputs: tuple[Comparison, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    interface: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The assumptions made to fit the user's data to the model.
    assumed: tuple[str, ...] = ()
    # How many of the user's samples, or else of the first random ones, the models ran on.
    samples: int = 0

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def first_difference(self) -> Comparison | None:
        return next((tensor for tensor in (*self.changes, *self.outputs) if not tensor.passed), None)

    def __bool__(self) -> bool:
        # So that `assert verify(...)` can fail.
        return self.ok


@dataclass(frozen=True)
class Folded:
    """What was folded away. `into` names the layers that took it, and `into_ops` their operators.

    A decomposed normalization is one entry: `node` is its first node, and `spelling` has the operators of all.
    """

    node: str
    op_type: str
    kind: FoldKind
    into: tuple[str, ...]
    into_ops: tuple[str, ...]
    activation: str | None = None
    activation_merged: bool = False
    spelling: tuple[str, ...] = ()
    is_normalization: bool = True
    layers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Neighbour:
    """A node near a normalization that stays, or else the `input` or `output` where the graph ends."""

    node: str
    op_type: str
    side: Literal["before", "itself", "after", "elsewhere"]
    is_obstacle: bool


@dataclass(frozen=True)
class Kept:
    """A normalization that stays: a stable code, the obstacle, and the flag that would help."""

    node: str
    op_type: str
    code: str
    reason: str
    flag: str | None = None
    spelling: tuple[str, ...] = ()
    cure: str = ""
    neighbours: tuple[Neighbour, ...] = ()


@dataclass(frozen=True)
class Suggestion:
    """What a flag would gain: how many more normalizations it would fold, and how many nodes it would save."""

    flag: str
    normalizations: int
    nodes: int


@dataclass(frozen=True)
class Size:
    nodes: int
    batch_normalizations: int
    bytes: int
    # BatchNormalization nodes and decomposed normalizations together.
    normalizations: int = 0


@dataclass(frozen=True)
class Equalization:
    """How many layers were rescaled, and how many nodes that took."""

    layers: int
    nodes_added: int
    # How many Relu6 and hard-swish activations only --equalize-activations could cross.
    activations_not_crossed: int = 0


@dataclass(frozen=True)
class Span:
    """The smallest, median and largest of a layer's channel ranges (absolute maxima). All-zero channels don't count."""

    smallest: float
    median: float
    largest: float

    @property
    def spread(self) -> float:
        return self.largest / self.median if self.median else 1.0


@dataclass(frozen=True)
class Ranges:
    """The ranges of a layer's output channels at each stage."""

    layer: str
    node: str
    original: Span
    folded: Span
    equalized: Span | None = None

    @property
    def stages(self) -> tuple[Span, Span, Span]:
        return self.original, self.folded, self.equalized or self.folded


@dataclass(frozen=True)
class FuseResult:
    """`output` is the file written, if any. `model` is the fused model when the input was a ModelProto."""

    status: Status
    folded: tuple[Folded, ...]
    kept: tuple[Kept, ...]
    before: Size
    after: Size
    warnings: tuple[str, ...] = ()
    verification: VerifyResult | None = None
    output: Path | None = None
    model: "ModelProto | None" = field(default=None, repr=False, compare=False)
    suggestions: tuple[Suggestion, ...] = ()
    equalization: Equalization | None = None
    ranges: tuple[Ranges, ...] = ()

    @property
    def is_changed(self) -> bool:
        return bool(self.folded or (self.equalization and self.equalization.layers))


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
    second model gives.
    """

    tensor: str
    snr_db: float
    cosine: float
    agreement: float | None
    parts: tuple[PartCloseness, ...] = ()
    problem: Problem | None = None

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


@dataclass(frozen=True)
class Choice:
    """The model with everything in int8, and its worst part's signal to noise on the samples used for choosing."""

    equalized: bool
    ranges: str
    biases_corrected: bool
    # Whether the layers that read the model's inputs have 7-bit weights, so that they can't saturate on x86.
    seven_bit_input_layers: bool
    snr_db: float
    chosen: bool = False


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
class LatencyRatio:
    """The median time of one run in the target. `ratio` is the int8 model's over the original's."""

    original_ms: float
    quantized_ms: float
    ratio: float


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
    float_nodes: tuple[FloatNode, ...] = ()
    nodes_to_exclude: tuple[str, ...] = ()
    calibration_samples: int = 0
    # The held-out samples judge once.
    attempts: int = 1
    target: str = "onnxruntime"
    # Where the figures were measured, in words, and what could not be run.
    judged_in: str = ""
    latency: LatencyRatio | None = None
    # How far the worst part's signal to noise may lie from that on all data of this kind: two standard errors.
    uncertainty_db: float | None = None
    # If a goal was missed: a `min_snr` with which the same call passes.
    accepts_min_snr: float | None = None
    # What was done to the float model first, in words.
    preparation: tuple[str, ...] = ()
    choices: tuple[Choice, ...] = ()
    trade_offs: tuple[TradeOff, ...] = ()
    verification: VerifyResult | None = None
    bytes_before: int = 0
    bytes_after: int = 0
    warnings: tuple[str, ...] = ()
    output: Path | None = None
    model: "ModelProto | None" = field(default=None, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return self.status == "ok"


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
