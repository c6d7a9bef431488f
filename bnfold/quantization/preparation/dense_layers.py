"""Passes that rewrite other forms of a dense layer as a MatMul or Gemm with a 2-D weight matrix."""

from collections.abc import Sequence
from math import prod

import numpy as np

from bnfold.fusion.passes.table import Pass, Round, nodes_of
from bnfold.fusion.rewriting.plan import Rewrite
from bnfold.fusion.rewriting.view import View
from bnfold.graph.dtypes import FLOAT
from bnfold.graph.index import Node
from bnfold.graph.proto import NodeProto, TensorProto, set_attribute
from bnfold.graph.tensors import InMemory
from bnfold.quantization.preparation.patterns import rewiring

# An Einsum's label for an axis: a letter or, within an ellipsis, its distance from the ellipsis's end.
_Label = str | int


class _Replacement:
    """Builds a sequence of nodes that replaces one node.

    The last new node takes over the old node's output. The new Gemm or MatMul takes over the old node's name.
    """

    def __init__(self, node: Node) -> None:
        self._old = node
        self._nodes: list[NodeProto] = []

    def add(self, op_type: str, *inputs: str | Sequence[int], **attributes: int | list[int]) -> str:
        """Append a node, and return its output. An input given as integers is stored as an int64 constant."""
        old, graph = self._old, self._old.graph
        names = [
            given
            if isinstance(given, str)
            else graph.add_constant(InMemory(np.array(given, np.int64), TensorProto.INT64), old.output, "sizes")
            for given in inputs
        ]
        node = NodeProto(op_type=op_type, input=names, output=[graph.index.derived(old.output, op_type.lower())])
        if op_type in ("Gemm", "MatMul"):
            node.name = old.label
        for name, value in attributes.items():
            set_attribute(node, name, value)
        self._nodes.append(node)
        return node.output[0]

    def transposed(self, name: str, labels: Sequence[_Label], wanted: Sequence[_Label]) -> str:
        """Reorder a tensor's axes from `labels` to `wanted`, adding a Transpose only if they differ."""
        return name if labels == wanted else self.add("Transpose", name, perm=[*map(labels.index, wanted)])

    def apply(self) -> None:
        self._old.graph.remove(self._old)
        self._nodes[-1].output[0] = self._old.output
        for node in self._nodes:
            self._old.graph.insert_before(self._old, node)


def _einsum_as_matmul(now: Round, node: Node) -> Rewrite | None:
    """Rewrite an Einsum of an activation and a weight as a MatMul.

    Each axis of the weight must either be summed over with an axis of the activation, or appear only in the output.
    """
    view = now.view
    stored = [position for position in range(len(node.inputs)) if view.is_constant(node, position)]
    if len(node.inputs) != 2 or len(stored) != 1 or (weights := view.constant(node, stored[0])).elem_type != FLOAT:
        return None
    order = 1 - stored[0], stored[0]
    operands, result = _labels(view, node)
    data_labels, weight_labels = (operands[position] for position in order)
    rows = [label for label in data_labels if label not in weight_labels]
    summed = [label for label in data_labels if label in weight_labels]
    columns = [label for label in weight_labels if label not in data_labels]
    has_diagonal = any(len(set(labels)) < len(labels) for labels in operands)
    if has_diagonal or not (summed and columns and weights.size) or set(result) != {*rows, *columns}:
        return None
    sizes = dict(zip(weight_labels, weights.shape, strict=True))
    data, matrix = (node.input(position) for position in order)
    for label in summed:  # an Einsum broadcasts an axis of size 1
        size = view.shapes.dim(node.graph, data, data_labels.index(label))
        if size != sizes[label] and 1 in (size, sizes[label]):
            return None

    def rewire() -> None:
        new = _Replacement(node)
        same_rows = [0] * len(rows)  # a 0 in a Reshape keeps that size
        depth, width = (prod(sizes[label] for label in labels) for labels in (summed, columns))
        right = new.transposed(matrix, weight_labels, summed + columns)
        right = new.add("Reshape", right, [depth, width]) if len(weight_labels) > 2 else right
        left = new.transposed(data, data_labels, rows + summed)
        left = new.add("Reshape", left, [*same_rows, depth]) if len(summed) > 1 else left
        product = new.add("MatMul", left, right)
        if len(columns) > 1:
            product = new.add("Reshape", product, [*same_rows, *(sizes[label] for label in columns)])
        new.transposed(product, rows + columns, result)
        new.apply()

    return rewiring(view, rewire)


def _labels(view: View, node: Node) -> tuple[list[list[_Label]], list[_Label]]:
    """Parse an Einsum's equation into the axis labels of each input, and those of the output."""
    left, arrow, right = node.attribute("equation", "").replace(" ", "").partition("->")

    def expanded(term: str, hidden_axes: int) -> list[_Label]:
        before, ellipsis, after = term.partition("...")
        return [*before, *range(hidden_axes if ellipsis else 0, 0, -1), *after]

    terms = left.split(",")
    hidden = [
        view.rank(node, name) - len(term.replace("...", "")) if "..." in term else 0
        for term, name in zip(terms, node.inputs, strict=True)
    ]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return [*map(expanded, terms, hidden)], expanded(right, max(hidden))


def _without_leading_ones(now: Round, node: Node) -> Rewrite | None:
    """Reshape MatMul weights such as [1, 1, K, N] to [K, N]. An Unsqueeze restores any axes they gave the output."""
    view = now.view
    if view.is_constant(node, 0) or not view.is_constant(node, 1):
        return None
    shape = (weights := view.constant(node, 1)).shape
    if weights.elem_type != FLOAT or len(shape) <= 2 or prod(shape[:-2]) != 1 or not weights.size:
        return None
    added_axes = len(shape) - max(view.rank(node, node.input(0)), 2)

    def rewire() -> None:
        new = _Replacement(node)
        product = new.add("MatMul", node.input(0), new.add("Reshape", node.input(1), shape[-2:]))
        if added_axes > 0:
            new.add("Unsqueeze", product, range(added_axes))
        new.apply()

    return rewiring(view, rewire)


def _reading_the_table_itself(now: Round, node: Node) -> Rewrite | None:
    """Rewrite x @ Transpose(table), where `table` is a tied embedding table, as a Gemm with `transB`.

    The Gemm and the embedding's Gather can then share one quantized copy of the table.
    """
    view = now.view
    transposed = _before_identities(node, node.input(1))
    transpose = node.graph.scope(transposed).producers.get(transposed)
    if not transpose or transpose.op != "Transpose" or view.is_constant(node, 0) or not view.is_constant(node, 1):
        return None
    weights = view.constant(node, 1)
    table = _before_identities(transpose, transpose.input(0))
    if weights.elem_type != FLOAT or len(weights.shape) != 2 or transpose.attribute("perm", [1, 0]) != [1, 0]:
        return None
    gathers = [other for other in nodes_of("Gather")(now) if _before_identities(other, other.input(0)) == table]
    if not gathers:
        return None

    def rewire() -> None:
        for gather in gathers:
            gather.graph.set_input(gather, 0, table)
        new = _Replacement(node)
        data = node.input(0)
        product = new.add("Gemm", new.add("Reshape", data, [-1, weights.shape[0]]), table, transB=1)
        rows = new.add("Slice", new.add("Shape", data), [0], [-1])
        new.add("Reshape", product, new.add("Concat", rows, weights.shape[1:], axis=0))
        new.apply()

    return rewiring(view, rewire)


def _before_identities(reader: Node, name: str) -> str:
    while (producer := reader.graph.scope(name).producers.get(name)) and producer.op == "Identity":
        name = producer.input(0)
    return name


EINSUMS = Pass(nodes_of("Einsum"), _einsum_as_matmul)
LEADING_ONES = Pass(nodes_of("MatMul"), _without_leading_ones)
TRANSPOSED_TABLES = Pass(nodes_of("MatMul"), _reading_the_table_itself)
