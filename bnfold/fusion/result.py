"""What `fuse` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bnfold.errors import Status
from bnfold.verification.result import VerifyResult

if TYPE_CHECKING:
    from onnx import ModelProto

FoldKind = Literal["backward", "forward", "compensated", "branches", "layer-norm", "leftover", "constant"]


@dataclass(frozen=True)
class Folded:
    """A node that was folded away. `into` names the layers that absorbed it, and `into_ops` has their operators.

    A decomposed normalization is one entry: `node` is its first node, and `spelling` lists the operators of all its
    nodes.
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
    # The output tensor of each layer in `into`.
    layers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Neighbour:
    """A node near a normalization that was kept, or a graph input or output, whose `op_type` is `input` or `output`."""

    node: str
    op_type: str
    side: Literal["before", "itself", "after", "elsewhere"]
    is_obstacle: bool


@dataclass(frozen=True)
class Kept:
    """A normalization that was not folded, with the reason as a stable code and as text.

    `cure` says what to do about it, and `flag` is the flag that would fold it, if there is one.
    """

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
    """A model's size, in nodes and in bytes."""

    nodes: int
    batch_normalizations: int
    bytes: int
    # BatchNormalization nodes and decomposed normalizations together.
    normalizations: int = 0


@dataclass(frozen=True)
class Equalization:
    """How many layers equalization rescaled, and how many nodes it added."""

    layers: int
    nodes_added: int
    # How many Relu6 and hard-swish activations blocked a scale that --equalize-activations could move across them.
    activations_not_crossed: int = 0


@dataclass(frozen=True)
class Span:
    """The smallest, median and largest of a layer's channel ranges (each output channel's largest absolute weight).

    Channels that are all zero are left out.
    """

    smallest: float
    median: float
    largest: float

    @property
    def spread(self) -> float:
        """The largest range divided by the median one."""
        return self.largest / self.median if self.median else 1.0


@dataclass(frozen=True)
class Ranges:
    """The ranges of a layer's output channels: in the original, after folding, and after any equalization."""

    # The layer's output tensor, and its node's name.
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
    """What `fuse` or `inspect` did to a model, or would do.

    `output` is the file written, if any. `model` is the fused model, if the input was a ModelProto.
    """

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
    # The file that holds the external data of `output`, if it has any.
    output_data: Path | None = None
    # Why nothing was written, when the status is not ok.
    message: str | None = None

    @property
    def is_changed(self) -> bool:
        return bool(self.folded or (self.equalization and self.equalization.layers))

    @property
    def is_applied(self) -> bool:
        """Whether a fused model was written or returned. False after a dry run or a failure."""
        return self.output is not None or self.model is not None
