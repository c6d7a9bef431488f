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
    # The file that holds the external data of `output`, if it has any.
    output_data: Path | None = None
    # Why nothing was written, unless the status is ok.
    message: str | None = None

    @property
    def is_changed(self) -> bool:
        return bool(self.folded or (self.equalization and self.equalization.layers))

    @property
    def is_applied(self) -> bool:
        """Whether a fused model was written or returned. A dry run and a failure only tell what would change."""
        return self.output is not None or self.model is not None
