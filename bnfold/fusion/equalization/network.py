"""A model as equalization sees it: numbered channels, and the steps that compute them.

Each new channel gets a number, and a tensor that only rearranges channels reuses their numbers. So one array, with a
value for each number, describes the whole model.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from bnfold.fusion.equalization.matrices import Matrix
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node

# The number shared by all channels that are not tracked, such as those of a graph input. Their scale is 1.
UNTRACKED = 0


@dataclass(eq=False)
class LinearStep:
    """A layer that computes `outputs = weights @ inputs + bias`.

    It can absorb any scales on either side: W'[o, i] = W[o, i] * s[o] / s[i].
    """

    node: Node
    inputs: Array
    outputs: Array
    matrix: Matrix
    bias: Array


@dataclass(eq=False)
class Pointwise:
    """An elementwise step, `outputs = function(operands)`. The function works on a row of values for each channel."""

    node: Node
    operands: list[Array]
    outputs: Array
    function: Callable[..., Array]


@dataclass(eq=False)
class Crossing:
    """A place where a scale can move freely across an activation only if the graph is changed.

    The kinds, and the change that each needs:

    ceiling: add a Min after the Clip `node`, to give each channel its own upper bound.
    entry:   add a Div after `node`, to remove the scale before a hard-swish.
    exit:    add a Div after the hard-swish `node`, to apply a scale.
    factor:  make the scalar that `node` applies to a hard-swish per channel. This adds no node.
    """

    kind: Literal["ceiling", "entry", "exit", "factor"]
    node: Node
    channels: Array
    # A Clip's upper bound.
    ceiling: float = 0
    # The layer that represents the added Div of an entry or an exit.
    added: LinearStep | None = None


@dataclass
class ChannelNetwork:
    """A model's numbered channels, the steps that compute them, and which of them share a scale."""

    # The number of channels, including UNTRACKED.
    count: int = 1
    steps: list[LinearStep | Pointwise] = field(default_factory=list)
    # For each tensor, the numbers of its channels, shaped to broadcast against it.
    tensors: dict[str, Array] = field(default_factory=dict)
    # The channels of each tensor that gets its own quantization scale.
    quantized: list[Array] = field(default_factory=list)
    # The channels of each tensor that a quantizer merges with the Relu or Clip after it.
    merged: list[Array] = field(default_factory=list)
    # Constant terms of sums, which take the scale of the result: the node, and the constant's position.
    terms: list[tuple[Node, int]] = field(default_factory=list)
    crossings: list[Crossing] = field(default_factory=list)
    # For each channel, the number of its scale. Tied channels share one, and scale 0 is pinned to 1.
    scale_of: Array = field(default_factory=lambda: np.zeros(1, int))

    @property
    def layers(self) -> list[LinearStep]:
        return [step for step in self.steps if isinstance(step, LinearStep)]

    @property
    def scale_count(self) -> int:
        return int(self.scale_of.max()) + 1
