"""What an activation or a pool does to the values of a channel.

This only improves the predicted statistics. The PASS_THROUGH table decides whether a scale may cross an operator.
"""

from collections.abc import Callable

import numpy as np

from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.ranges import clip_bounds
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node

Curve = Callable[[Array], Array]

# The mean of a whole image still varies from one image to the next, by about this share of a pixel's deviation.
_POOLED_DEVIATION = 0.5


def curve_of(view: View, node: Node) -> Curve | None:
    match node.op:
        case "Relu":
            return lambda x: np.maximum(x, 0)
        case "LeakyRelu" | "PRelu":
            is_stored = view.is_constant(node, 1)
            slope = float(view.parameter(node, 1).wide().mean()) if is_stored else node.attribute("alpha", 0.01)
            return lambda x: np.where(x > 0, x, slope * x)
        case "Clip" if bounds := clip_bounds(view.constants, node):
            return lambda x: x.clip(bounds[0], bounds[1])
        case "HardSigmoid":
            return lambda x: np.clip(node.attribute("alpha", 0.2) * x + node.attribute("beta", 0.5), 0, 1)
        case "HardSwish":
            return lambda x: x * np.clip(x / 6 + 0.5, 0, 1)
        case "Sigmoid":
            return lambda x: (1 + np.tanh(x / 2)) / 2
        case "Tanh":
            return np.tanh
        case "GlobalAveragePool" | "ReduceMean":
            return lambda x: _POOLED_DEVIATION * x + (1 - _POOLED_DEVIATION) * x.mean(1, keepdims=True)
    return None
