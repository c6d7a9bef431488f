"""A model as equalization sees it: numbered channels, and the steps that compute them.

Every channel that a node computes gets a number that is unique in the model. A node that only rearranges channels
reuses their numbers. So one array, indexed by these numbers, can hold a value for every channel of the model.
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
    """An elementwise step, `outputs = function(operands)`. The function takes arrays of shape [channels, samples]."""

    node: Node
    operands: list[Array]
    outputs: Array
    function: Callable[..., Array]


@dataclass(eq=False)
class Crossing:
    """A place next to a Clip or a hard-swish where the graph must be changed to allow arbitrary channel scales.

    These activations don't commute with scaling: f(s * x) differs from s * f(x). Each `kind` needs its own change:

    ceiling: add a Min after the Clip `node`, to give each channel its own upper bound.
    entry:   add a Div after `node`, to remove the scale before a hard-swish.
    exit:    add a Div after the hard-swish `node`, to apply a scale.
    factor:  `node` multiplies or divides a hard-swish by a scalar. Replace that with a per-channel constant.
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
