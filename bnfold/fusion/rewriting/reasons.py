"""The reasons why a fold is refused, and a hint for each. The codes are stable, and docs/folds.md explains them."""

from typing import Literal

from bnfold.graph.index import Node

Code = Literal[
    "axis",
    "branches",
    "cancellation",
    "cost",
    "excluded",
    "function",
    "graph-output",
    "hurts-int8",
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

_LEFTOVER = "Add `--leftover conv` to use other operators instead."
HINTS: dict[Code, str] = {
    "axis": _LEFTOVER,
    "branches": "Add `--merge-branches`.",
    "cancellation": "Fuse the model in a wider type, or subtract the mean from the data first.",
    "cost": "Give the layers biases, or add `--leftover conv`.",
    "excluded": "Change the `--exclude` pattern.",
    "function": "Inline the function with `onnx.inliner`.",
    "graph-output": "Remove that output, or add `--leftover conv`.",
    "hurts-int8": "Add `--fold-input-scaling` if the model stays in float.",
    "ill-conditioned": _LEFTOVER,
    "invalid-parameters": "Fix the training or the export.",
    "negative-scale": _LEFTOVER,
    "neighbour-excluded": "Change the `--exclude` pattern.",
    "new-opset": "Upgrade bnfold, or export with an older opset.",
    "no-layer": _LEFTOVER,
    "nonlinear": _LEFTOVER,
    "not-constant": "Export the parameters as initializers.",
    "old-opset": "Use `onnx.version_converter`.",
    "overflow": "Fuse the model in a wider type, such as float32.",
    "overridable": "Add `--freeze-initializers`.",
    "padding": _LEFTOVER,
    "quantized": "Fuse before you quantize.",
    "shared": _LEFTOVER,
    "subgraph": _LEFTOVER,
    "too-large": "Export the constant as an initializer.",
    "training": "Export in evaluation mode.",
    "underflow": "Fuse the model in a wider type, such as float32.",
    "unknown-shape": "Export with fixed sizes, or add `value_info`.",
}
# --leftover doesn't replace a layer normalization.
_LAYER_NORM_HINTS: dict[Code, str] = {
    **dict.fromkeys(
        (code for code, hint in HINTS.items() if hint == _LEFTOVER),
        "No flag helps: a layer normalization's scale and shift fold only if all its consumers are MatMuls or Gemms.",
    ),
    "cost": "Give the layers biases.",
    "graph-output": "Remove that output, if you don't need it.",
}
_FLAGS = {"branches": "--merge-branches", "hurts-int8": "--fold-input-scaling", "overridable": "--freeze-initializers"}
# Obstacles that stop every transform with a shift, whatever its values.
_STOP_ANY_SHIFT = {"graph-output", "neighbour-excluded", "no-layer", "nonlinear", "padding", "quantized", "subgraph"}


def hint_for(code: Code, is_layer_norm: bool) -> str:
    return (HINTS | _LAYER_NORM_HINTS if is_layer_norm else HINTS)[code]


class CannotFold(Exception):
    """Says why a fold is not possible. A rule raises it while planning, before anything has changed.

    `blockers` are the nodes, and the names of the graph inputs and outputs, that the reason mentions.
    """

    def __init__(self, code: Code, reason: str, *blockers: Node | str, is_dead_end: bool | None = None) -> None:
        super().__init__(code, reason)
        self.code = code
        self.reason = reason
        self.blockers = blockers
        self.flag = _FLAGS.get(code)
        # Whether any other transform with a shift would be refused at the same place.
        self.is_dead_end = code in _STOP_ANY_SHIFT if is_dead_end is None else is_dead_end

    def copy(self, may_be_dead_end: bool = True) -> "CannotFold":
        """A copy to store. It has no traceback, which would keep the whole search in memory."""
        return CannotFold(self.code, self.reason, *self.blockers, is_dead_end=self.is_dead_end and may_be_dead_end)
