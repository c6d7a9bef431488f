"""Folds each per-channel Mul into the Conv next to it, if that Conv ended up in float and so needs no balancing."""

from collections.abc import Iterator

from bnfold.fusion.driver import apply_passes
from bnfold.fusion.passes.directions import plan_backward, plan_forward_or_compensated
from bnfold.fusion.passes.table import Pass, Round
from bnfold.fusion.rewriting.chains import Chain
from bnfold.fusion.rewriting.plan import Rewrite
from bnfold.graph.index import Node
from bnfold.graph.model import Model

# onnxruntime quantizes a float Conv that lies between quantized tensors, even with a Relu or Clip after it.
_LEADS_TO_A_QUANTIZER = ("QuantizeLinear", "Relu", "Clip")


def without_needless_factors(model: Model) -> Model:
    """Fold the Muls that are next to float Convs. The QDQ model is changed in place, and returned."""
    apply_passes(model, [Pass(_multiplications_by_constants, _folded)])
    return model


def _multiplications_by_constants(now: Round) -> Iterator[Node]:
    graph = now.view.index.root
    return (node for node in list(graph.nodes) if node.op == "Mul" and node.input(1) not in graph.producers)


def _folded(now: Round, mul: Node) -> Rewrite | None:
    """Fold a Mul into the float Convs that read it, or else into the float Conv that produces its input.

    The second is skipped if the Mul's result is quantized next, since onnxruntime could then quantize that Conv.
    """
    graph = mul.graph
    chain = Chain([mul], is_normalization=False)

    def is_float_conv(node: Node | None) -> bool:
        return node is not None and node.op == "Conv" and node.input(1) not in graph.producers

    readers = [reader for reader, _ in graph.uses(mul.output)]
    if readers and all(map(is_float_conv, readers)):
        return plan_forward_or_compensated(now.view, chain, now.failures, may_hurt_int8=True)
    is_quantized_next = any(reader.op in _LEADS_TO_A_QUANTIZER for reader in readers)
    if is_float_conv(graph.producers.get(mul.input(0))) and not is_quantized_next:
        return plan_backward(now.view, chain, now.failures)
    return None
