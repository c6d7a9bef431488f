"""Finds chains: consecutive nodes that together compute one affine transform.

A chain is a BatchNormalization, a Scaler, or arithmetic with constants, such as a normalization that was exported as
Mul and Add. `chain_values` reads the transform itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.constants import Variable
from bnfold.graph.analysis.operators import ARITHMETIC, BATCH_NORM, RESHAPING, SCALER, SCALING
from bnfold.graph.dtypes import FLOATS
from bnfold.graph.index import Graph, Node
from bnfold.graph.proto import TensorProto

_CHAIN_OPERATORS = (BATCH_NORM, SCALER, *ARITHMETIC)
_BETWEEN_INPUT_AND_PREPROCESSING = RESHAPING | {"Cast", "Gather", "Slice", "Split", "Transpose"}
# The operators between the ReduceMean and the result in an exported x / sqrt(mean + epsilon).
_DIVIDING_BY_A_DEVIATION = {"Div", "Mul", "Reciprocal", "Sqrt", "Pow", "Add", "Cast", "CastLike"}
_MEANS = ("GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceSumSquare")
_LONGEST_PATTERN = 7


class Link(NamedTuple):
    """An Add, Sub, Mul or Div with one constant operand."""

    node: Node
    # Which input is the data.
    position: int
    # The axes along which the constant varies, counted from the last.
    axes: frozenset[int]

    @property
    def data(self) -> str:
        return self.node.inputs[self.position]


@dataclass(frozen=True)
class Chain:
    """Consecutive nodes that compute one affine transform. Only the last node's output may be used elsewhere."""

    nodes: list[Node]
    # Which input of the first node is the data.
    position: int = 0
    # Only normalizations count in the report, which gives a reason for each one that is not folded.
    is_normalization: bool = True
    # Preprocessing is arithmetic on a graph input. It folds like a normalization.
    is_preprocessing: bool = False

    @property
    def head(self) -> Node:
        """The node that stands for the chain in a report."""
        return self.nodes[-1] if self.nodes[-1].op == BATCH_NORM else self.nodes[0]

    @property
    def is_lone_arithmetic(self) -> bool:
        """Whether this is a single Mul, Add or the like that is neither a normalization nor preprocessing.

        Such a node is folded only through linear operators, so that the patterns that runtimes fuse stay intact.
        """
        return not (self.is_normalization or self.is_preprocessing)

    @property
    def graph(self) -> Graph:
        return self.nodes[0].graph

    @property
    def data(self) -> str:
        return self.nodes[0].inputs[self.position]

    @property
    def result(self) -> str:
        return self.nodes[-1].output


Chains = dict[Node, Chain]


def find_chains(view: View) -> Chains:
    """Find all chains, in topological order, each keyed by the node that represents it (`Chain.head`).

    No node belongs to two chains.
    """
    chains, taken = {}, set[Node]()
    for graph in view.index.graphs:
        for node in sorted(
            (n for n in graph.nodes if n.op in _CHAIN_OPERATORS and not n.removed), key=attrgetter("position")
        ):
            if node not in taken:
                for chain in _chains_from(view, node, taken):
                    chains[chain.head] = chain
                    taken.update(chain.nodes)
    return chains


def link_at(view: View, node: Node | None) -> Link | None:
    """The node as a Link, or None if it is not floating-point arithmetic with one constant.

    An initializer that the caller may override counts as a constant here. The fold is then tried and refused, so that
    the report can name the initializer as the reason.
    """
    if node is None or node.op not in ARITHMETIC or len(node.inputs) != 2 or view.is_too_old:
        return None
    found = [view.constants.get(node.graph, name) for name in node.inputs]
    is_data = [isinstance(operand, Variable) and operand.cause != "overridable" for operand in found]
    if is_data.count(True) != 1 or (node.op == "Div" and is_data[1]):
        return None
    position = is_data.index(True)
    constant, name = found[1 - position], node.inputs[1 - position]
    if isinstance(constant, Variable):
        elem_type = view.shapes.elem_type(node.graph, name)
        shape = view.shapes.any_shape(node.graph, name)
    else:
        elem_type, shape = constant.elem_type, constant.shape
    if elem_type not in FLOATS or shape is None:
        return None
    axes = frozenset(axis for axis in range(-len(shape), 0) if shape[axis] != 1)
    # If the constant broadcasts the data to a larger shape, the node is not a per-channel transform.
    data = view.shapes.quick(node.graph, node.inputs[position]).shape
    widens = data is not None and (len(shape) > len(data) or any(data[axis] == 1 for axis in axes))
    return None if widens else Link(node, position, axes)


def next_link(view: View, link: Link) -> Link | None:
    """The Link that is the only consumer of this link's output, if there is one."""
    following = link_at(view, link.node.graph.sole_consumer(link.node.output))
    return following if following and following.data == link.node.output else None


def ends_a_layer_norm(graph: Graph, name: str) -> bool:
    """Whether a tensor was divided by a standard deviation that the graph computes, as in a decomposed LayerNorm."""
    # Each path leads upstream to a tensor, and records whether it has passed a square root.
    paths = {(name, False)}
    for _ in range(_LONGEST_PATTERN):
        producers = [(found, under_root) for path_end, under_root in paths if (found := graph.producers.get(path_end))]
        if any(under_root and node.op in _MEANS for node, under_root in producers):
            return True
        paths = {
            (read, under_root or node.op in ("Sqrt", "Pow"))
            for node, under_root in producers
            if node.op in _DIVIDING_BY_A_DEVIATION and (under_root or node.op != "Add")
            for read in node.inputs
        }
    return False


def _ends_a_group_norm(graph: Graph, name: str) -> bool:
    """Whether a tensor is a GroupNorm's output as PyTorch exports it: an InstanceNormalization, then a Reshape."""
    operators: list[str] = []
    while len(operators) < 2 and (producer := graph.producers.get(name)):
        if producer.op != "Cast":
            operators.append(producer.op)
        name = producer.input(0)
    return operators == ["Reshape", "InstanceNormalization"]


def _chains_from(view: View, first: Node, taken: set[Node]) -> Iterator[Chain]:
    """Split the arithmetic that starts at a node into chains, and add all of its nodes to `taken`."""
    if first.op in (BATCH_NORM, SCALER):
        yield Chain([first])
        return
    links, link = [], link_at(view, first)
    while link:
        links.append(link)
        link = next_link(view, link)
    taken.update(link.node for link in links)
    if not links:
        return
    if cancelling := _cancelled_by_a_batch_norm(links):
        yield cancelling
        return
    links = links[_links_of_previous_layer(links) :]
    on_input = bool(links) and is_graph_input(view, first.graph, links[0].data)
    for run in _along_one_axis(links):
        yield from _classified(run, on_input and run[0] is links[0])


def _cancelled_by_a_batch_norm(links: list[Link]) -> Chain | None:
    """Match `Div -> [Add] -> BatchNormalization`, as PyTorch's quantization-aware training exports it, or give None.

    PyTorch quantizes a Conv's weights with the normalization's scale already in them. After the Conv it divides that
    scale out, adds the bias, and normalizes.
    """
    graph = links[0].node.graph
    operators = [link.node.op for link in links]
    layer = graph.producers.get(links[0].data)
    norm = graph.sole_consumer(links[-1].node.output)
    weights = layer and graph.scope(layer.input(1)).producers.get(layer.input(1))
    if not (weights and weights.op == "DequantizeLinear" and operators in (["Div"], ["Div", "Add"])):
        return None
    is_normalized = norm and norm.op == BATCH_NORM and norm.input(0) == links[-1].node.output
    return Chain([*(link.node for link in links), norm]) if norm and is_normalized else None


def _links_of_previous_layer(links: list[Link]) -> int:
    """How many leading links are a MatMul's bias, or the scale and shift of a layer or group normalization."""
    first = links[0]
    producer = first.node.graph.producers.get(first.data)
    if first.node.op == "Add":
        return int(producer is not None and producer.op == "MatMul")
    patterns = (ends_a_layer_norm, _ends_a_group_norm) if first.node.op == "Mul" and first.axes else ()
    if any(ends(first.node.graph, first.data) for ends in patterns):
        return 2 if links[1:] and links[1].node.op == "Add" else 1
    return 0


def _along_one_axis(links: list[Link]) -> Iterator[list[Link]]:
    """Split links into consecutive groups, so that the constants in a group vary along at most one axis in all."""
    run, axes = list[Link](), frozenset[int]()
    for link in links:
        if run and len(axes | link.axes) > 1:
            yield run
            run, axes = [], frozenset()
        run.append(link)
        axes |= link.axes
    if run:
        yield run


def _classified(run: list[Link], on_input: bool) -> Iterator[Chain]:
    """Turn consecutive links into chains.

    The links that form a normalization or input preprocessing become one chain. Every other link is a chain by itself.
    """
    per_channel = [at for at, link in enumerate(run) if len(link.axes) == 1]
    scales = any(run[at].node.op in SCALING for at in per_channel)
    shifts = any(run[at].node.op not in SCALING for at in per_channel)
    is_normalization = scales and shifts
    on_input &= len(run[0].axes) < 2
    if on_input:
        start, end = 0, len(run)
    elif is_normalization:
        # The scalars at either end may belong to an activation, such as GELU's last factor.
        start, end = per_channel[0], per_channel[-1] + 1
    else:
        start = end = 0
    yield from (Chain([link.node], link.position, False) for link in run[:start])
    if end:
        yield Chain([link.node for link in run[start:end]], run[start].position, is_normalization, on_input)
    yield from (Chain([link.node], link.position, False) for link in run[end:])


def is_graph_input(view: View, graph: Graph, name: str) -> bool:
    """Whether a tensor is a data input of the model, or only a cast, reshaped or sliced version of one."""
    while (producer := graph.producers.get(name)) and producer.op in _BETWEEN_INPUT_AND_PREPROCESSING:
        name = producer.input(0)
    # Booleans and int64 are masks and indices, which no layer reads.
    is_data = view.shapes.quick(graph, name).elem_type not in (TensorProto.BOOL, TensorProto.INT64)
    return graph.owner is None and name in graph.inputs and is_data
