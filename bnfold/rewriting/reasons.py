"""Why a fold does not apply. The codes are stable, and docs/folds.md explains each."""

from typing import Literal

from bnfold.model.graph import Node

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
    "new-opset",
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

_LEFTOVER = "Rewrite it with `--leftover`."
CURES: dict[Code, str] = {
    "axis": _LEFTOVER,
    "branches": "Add `--merge-branches`.",
    "cancellation": "Fuse in a wider type, or centre the data before the model.",
    "cost": "Give the layers biases, or rewrite it with `--leftover`.",
    "excluded": "Change the glob.",
    "function": "Inline it with `onnx.inliner`.",
    "graph-output": "Remove that output, or rewrite it with `--leftover`.",
    "ill-conditioned": _LEFTOVER,
    "invalid-parameters": "Fix the training or the export.",
    "negative-scale": _LEFTOVER,
    "neighbour-excluded": "Change the glob.",
    "new-opset": "Upgrade bnfold, or export with an older opset.",
    "no-layer": _LEFTOVER,
    "nonlinear": _LEFTOVER,
    "not-constant": "Export them as initializers.",
    "old-opset": "Use `onnx.version_converter`.",
    "overflow": "Fuse in a wider type.",
    "overridable": "Add `--freeze-initializers`.",
    "padding": _LEFTOVER,
    "quantized": "Fuse before you quantize.",
    "shared": _LEFTOVER,
    "subgraph": _LEFTOVER,
    "too-large": "Export it as an initializer.",
    "training": "Export in evaluation mode.",
    "underflow": "Fuse in a wider type.",
    "unknown-shape": "Export with fixed sizes, or add `value_info`.",
}
_FLAGS = {"branches": "--merge-branches", "overridable": "--freeze-initializers"}
# Obstacles that stop every map with a shift, whatever its values.
_STOP_ANY_SHIFT = {"graph-output", "neighbour-excluded", "no-layer", "nonlinear", "padding", "quantized", "subgraph"}


class Refusal(Exception):
    """Raised by a rule while planning, when nothing has changed yet.

    `blockers` are the nodes that the reason names, and the graph inputs and outputs that it names.
    """

    def __init__(self, code: Code, reason: str, *blockers: Node | str, is_dead_end: bool | None = None) -> None:
        super().__init__(code, reason)
        self.code, self.reason, self.blockers, self.flag = code, reason, blockers, _FLAGS.get(code)
        # Whether any other map with a shift would be refused at the same place.
        self.is_dead_end = code in _STOP_ANY_SHIFT if is_dead_end is None else is_dead_end

    def copy(self, may_be_dead_end: bool = True) -> "Refusal":
        """Without the traceback, which would keep a whole walk alive."""
        return Refusal(self.code, self.reason, *self.blockers, is_dead_end=self.is_dead_end and may_be_dead_end)
