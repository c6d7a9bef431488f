"""Folds into weights that are stored as integers and cast to float.

The integers stay as they are, and a Mul after the Cast applies the factors.
"""

from bnfold.fusion.rewriting import numerics
from bnfold.fusion.rewriting.plan import FoldPlan
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rewriting.weights import ChannelLayout
from bnfold.graph.dtypes import FLOATS, Array
from bnfold.graph.index import Node
from bnfold.graph.tensors import Tensor


def is_cast_from_integers(view: View, layer: Node, position: int) -> bool:
    """Whether a layer's weights are computed from an integer tensor through a Cast."""
    pending, seen = [layer.input(position)], set()
    while pending:
        name = pending.pop()
        if (node := layer.graph.scope(name).producers.get(name)) and node not in seen:
            seen.add(node)
            source = view.constants.get(node.graph, node.input(0)) if node.op in ("Cast", "CastLike") else None
            # A shape may be cast to float too, but it has no more values than the weights have axes.
            if (
                isinstance(source, Tensor)
                and source.elem_type not in FLOATS
                and source.size > len(view.constant(layer, position).shape)
            ):
                return True
            pending += node.inputs
    return False


def scale(plan: FoldPlan, layer: Node, position: int, channels: ChannelLayout, factors: Array) -> None:
    """Plan a Mul that scales a layer's weights by channel. Refuses if that needs more than one factor per channel."""
    weights = plan.view.constant(layer, position)
    factors = plan.factors.get((layer, position), 1) * channels.spread(factors, 0, channels.shape[0])
    if factors.size > channels.count:
        cause = f"the weights of {layer} are stored as integers, and would need almost one float factor per weight"
        raise CannotFold("quantized", f"{cause}; {plan.view.quantization_hint}", layer)
    numerics.check_overflow(factors, weights.elem_type, layer)
    plan.factors[layer, position] = factors
