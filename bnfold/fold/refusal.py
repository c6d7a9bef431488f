"""Why a fold does not apply. The codes are stable, and docs/folds.md explains each."""

from typing import Literal

Code = Literal[
    "axis",
    "branches",
    "cancellation",
    "cost",
    "excluded",
    "function",
    "graph-output",
    "ill-conditioned",
    "invalid-parameters",
    "negative-scale",
    "neighbour-excluded",
    "no-layer",
    "nonlinear",
    "not-constant",
    "old-opset",
    "overflow",
    "overridable",
    "padding",
    "quantized",
    "shared",
    "subgraph",
    "too-large",
    "training",
    "underflow",
    "unknown-shape",
]

_FLAGS = {"branches": "--merge-branches", "overridable": "--freeze-initializers"}
# Obstacles that stop every map with a shift, whatever its values.
_FIRM = {"graph-output", "neighbour-excluded", "no-layer", "nonlinear", "padding", "quantized", "subgraph"}


class Refusal(Exception):
    """Raised by a rule while planning, when nothing has changed yet."""

    def __init__(self, code: Code, reason: str, firm: bool | None = None) -> None:
        super().__init__(code, reason)
        self.code, self.reason, self.flag = code, reason, _FLAGS.get(code)
        self.firm = code in _FIRM if firm is None else firm

    def again(self, firm: bool = True) -> "Refusal":
        return Refusal(self.code, self.reason, self.firm and firm)
