"""What `verify` returns."""

from dataclasses import dataclass, field

from bnfold.errors import Status


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one tensor between the two models.

    `error` is the largest difference relative to the tensor's largest magnitude. It is infinite if shapes, types or
    NaNs disagree. `channel_error` is the worst channel's error relative to that channel's magnitude, and `allowance` is
    the error that rounding explains there. `witness` describes an input on which the models differ.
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
    # The first output of `node` in the second model, which identifies the node even if its name is not unique.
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
    """The outcome of a verification, with the comparisons behind it.

    `bool(result)` is True only if the models were shown to be equivalent.
    """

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
        """The earliest changed tensor that failed, or else the first output that did."""
        return next((tensor for tensor in (*self.changes, *self.outputs) if not tensor.passed), None)

    def __bool__(self) -> bool:
        # Without this, `assert verify(...)` would always pass.
        return self.ok
