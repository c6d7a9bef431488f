"""Stops onnxruntime from running a quantized Gemm or MatMul in float when its output is not quantized.

Its optimizer looks at the nodes that read the result, and loses the integer kernel in three cases:

- An Add follows a MatMul, and the input's shape is known, even if a user only fixes it at load time. The two become a
  Gemm with a float bias, which dequantizes its weights in every run.
- A Relu or a Clip follows, and can't be merged into a QuantizeLinear after it.
- A QuantizeLinear reads the result, and another node does too.

The optimizer leaves Sum alone. So the Add becomes a Sum, and in the other cases a Sum of one input copies the result.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set

from bnfold.graph.analysis.operators import READS_SHAPE_ONLY, REARRANGING
from bnfold.graph.order import reads
from bnfold.graph.proto import NodeProto, copied, operator
from bnfold.quantization.network import Network

# onnxruntime may remove these operators, or move a QuantizeLinear across them.
_TRANSPARENT = REARRANGING | {"Cast", "Dropout", "MaxPool"}
# It also removes these operators when their constant operand has this value.
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def with_kernels_kept(
    network: Network, nodes: Sequence[NodeProto], results: Set[str], unique: Callable[[str], str]
) -> Iterator[NodeProto]:
    """Yield `nodes`, with the Sum nodes that keep each dense layer's integer kernel.

    `results` are the outputs of the quantized Gemm and MatMul nodes. `unique` makes an unused name.
    """
    readers = _Readers(network, nodes)
    sums = set[str]()
    for node in nodes:
        if node.output and node.output[0] in sums:
            (node := copied(node)).op_type = "Sum"
        if results.isdisjoint(node.output):
            yield node
            continue
        following = readers.after(result := node.output[0])
        if _needs_a_copy(readers, following):
            node.output[0] = unique(f"{result}_product")
            yield node
            yield NodeProto(op_type="Sum", input=node.output, output=[result])
            continue
        if node.op_type == "MatMul" and (add := _only_reader(following)) and operator(add) == "Add":
            sums.add(add.output[0])
        yield node


class _Readers:
    """Finds each tensor's readers in a list of nodes. None stands for a graph output."""

    def __init__(self, network: Network, nodes: Sequence[NodeProto]) -> None:
        self.network = network
        self.direct = defaultdict[str, list[NodeProto | None]](list)
        for node in nodes:
            for name in dict.fromkeys(reads(node)):
                self.direct[name].append(node)
        for value in network.model.proto.graph.output:
            self.direct[value.name].append(None)

    def after(self, name: str) -> list[NodeProto | None]:
        """The nodes that may read a tensor once onnxruntime has optimized the graph. None stands for an output."""
        found, pending = list[NodeProto | None](), [name]
        while pending:
            for node in self.direct[pending.pop()]:
                if node and self._is_transparent(node):
                    pending += node.output
                else:
                    found.append(node)
        return found

    def _is_transparent(self, node: NodeProto) -> bool:
        if (neutral := _NEUTRAL.get(operator(node))) is None:
            return operator(node) in _TRANSPARENT
        constants = filter(self.network.is_float_constant, node.input)
        return any((self.network.array(name) == neutral).all() for name in constants)


def _needs_a_copy(readers: _Readers, following: Sequence[NodeProto | None]) -> bool:
    """Whether a layer's output must pass through a one-input Sum for the layer to keep its integer kernel.

    It must if its readers, `following`, are a QuantizeLinear and another node, or a Relu or Clip that onnxruntime can't
    merge into a QuantizeLinear.
    """
    if len(following) > 1 and any(map(_quantizes, following)):
        return True
    clamp = _only_reader(following)
    if not clamp or operator(clamp) not in ("Clip", "Relu"):
        return False
    step = readers.network.flow.producers.get(clamp.output[0])
    bounds = step and readers.network.clamp_bounds(step)
    after_clamp = readers.direct[clamp.output[0]]
    return not (bounds and bounds[0] == 0 and len(after_clamp) == 1 and _quantizes(after_clamp[0]))


def _only_reader(following: Sequence[NodeProto | None]) -> NodeProto | None:
    """The only reader, or None. Shape nodes don't count, since they are removed once the shape is known."""
    readers = [node for node in following if not (node and operator(node) in READS_SHAPE_ONLY)]
    return readers[0] if len(readers) == 1 else None


def _quantizes(node: NodeProto | None) -> bool:
    return node is not None and node.op_type == "QuantizeLinear"
