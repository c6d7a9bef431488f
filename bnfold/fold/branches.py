"""Merges summed, parallel convolutions of one tensor into the largest of them, as RepVGG and MobileOne do."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bnfold.fold import gates
from bnfold.fold.plan import BIAS, Fold, Plan, Rewrite
from bnfold.fold.refusal import Refusal
from bnfold.fold.sources import BATCH_NORM, batch_norm
from bnfold.fold.view import View
from bnfold.model.dtypes import Array
from bnfold.model.graph import Node
from bnfold.model.tensors import Recomputed, Tensor, Values


@dataclass(frozen=True)
class Branch:
    """A convolution. A BatchNormalization counts as a depthwise one of size 1."""

    node: Node
    weights: Tensor
    bias: Array
    groups: int
    strides: tuple[int, ...]
    # Per spatial axis: the offsets of the kernel's taps from the output position, and the change in length.
    taps: tuple[range, ...]
    growth: tuple[int, ...]

    @property
    def channels(self) -> tuple[int, int]:
        return self.weights.shape[1] * self.groups, self.weights.shape[0]

    def holds(self, other: "Branch") -> bool:
        """Whether the other's kernel lies within this one, so that the merged Conv costs no more than this does."""
        return (
            (self.channels, self.strides, self.growth) == (other.channels, other.strides, other.growth)
            and other.groups % self.groups == 0
            and all(set(theirs) <= set(ours) for ours, theirs in zip(self.taps, other.taps, strict=True))
        )


def _merge(root: Node, host: Node, guests: list[Node], plan: Plan) -> Rewrite:
    graph, result = root.graph, root.output
    for node in (host, *guests):
        while node is not root and (graph, node.output) not in plan.changed:
            plan.changed[graph, node.output] = None
            node = _only_reader(node)

    def rewire() -> list[Fold]:
        for guest in guests:
            total = _only_reader(guest)
            others = [name for name in total.inputs if name != guest.output]
            graph.remove(guest)
            if len(others) > 1:
                for position in reversed(range(len(total.inputs))):
                    graph.set_input(total, position, others[position] if position < len(others) else "")
                continue
            graph.remove(total)
            if total.output == result:
                graph.rename(others[0], result)
            else:
                graph.redirect(total.output, others[0])
        return [Fold([guest], "branches", [host], host) for guest in guests]

    return Rewrite(plan, rewire, guests)


def is_outermost_sum(view: View, node: Node) -> bool:
    reader = node.graph.sole_reader(node.output) if _is_sum(view, node) else node
    return reader is None or (reader is not node and not _is_sum(view, reader))


def plan_merge(view: View, root: Node) -> Rewrite | None:
    """One merge among the terms of a sum."""
    if not is_outermost_sum(view, root):
        return None
    by_data = defaultdict(list)
    for node in _terms(view, root):
        by_data[node.input(0)].append(node)
    for nodes in by_data.values():
        branches = [branch for node in nodes if len(nodes) > 1 and (branch := _branch(view, node))]
        branches.sort(key=lambda branch: (branch.node.op != "Conv", -branch.weights.size, branch.node.position))
        while len(branches) > 1 and (host := branches.pop(0)).node.op == "Conv":
            guests = [branch for branch in branches if host.holds(branch)]
            if guests and (plan := _plan(view, host, guests)):
                return _merge(root, host.node, [guest.node for guest in guests], plan)
    return None


def _is_sum(view: View, node: Node) -> bool:
    return node.op in ("Add", "Sum") and len(node.inputs) > 1 and node not in view.excluded


def _only_reader(node: Node) -> Node:
    reader = node.graph.sole_reader(node.output)
    assert reader
    return reader


def _terms(view: View, root: Node) -> Iterator[Node]:
    """The nodes whose results only this sum reads."""
    graph, sums = root.graph, [root]
    while sums:
        for name in sums.pop().inputs:
            node = graph.producers.get(name)
            if node and name == node.output and graph.sole_reader(name) and node not in view.excluded:
                if _is_sum(view, node):
                    sums.append(node)
                else:
                    yield node


def _branch(view: View, node: Node) -> Branch | None:
    try:
        return _identity(view, node) if node.op == BATCH_NORM else _conv(view, node) if node.op == "Conv" else None
    except Refusal:
        return None


def _identity(view: View, node: Node) -> Branch | None:
    affine, elem_type = batch_norm(view, node).affine, view.shapes.elem_type(node.graph, node.input(0))
    if set(affine.varying_axes) - {1}:
        return None
    gates.check_cancellation(affine, elem_type)
    spatial = affine.rank - 2
    weights = Values(affine.scale.reshape(-1, 1, *[1] * spatial), elem_type)
    return Branch(
        node, weights, affine.shift.reshape(-1), weights.size, (1,) * spatial, (range(1),) * spatial, (0,) * spatial
    )


def _conv(view: View, node: Node) -> Branch | None:
    weights = view.parameter(node, 1)
    kernel = weights.shape[2:]
    strides, dilations = (node.attribute(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    pads = node.attribute("pads") or [0] * 2 * len(kernel)
    bias = view.parameter(node, BIAS).wide() if node.input(BIAS) else np.zeros(weights.shape[0])
    if not kernel or {len(strides), len(dilations), len(pads) / 2} != {len(kernel)} or bias.shape != weights.shape[:1]:
        return None
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    if (mode := node.attribute("auto_pad", "NOTSET")).startswith("SAME"):
        if any(stride > 1 and span for stride, span in zip(strides, spans, strict=True)):
            return None  # the padding then depends on the input's size
        halves = [span // 2 for span in spans], [span - span // 2 for span in spans]
        pads = [*halves[mode == "SAME_LOWER"], *halves[mode != "SAME_LOWER"]]
    taps = [range(-pad, span - pad + 1, step) for pad, span, step in zip(pads, spans, dilations, strict=False)]
    growth = [sum(pads[axis :: len(kernel)]) - span for axis, span in enumerate(spans)]
    return Branch(node, weights, bias, node.attribute("group", 1), tuple(strides), tuple(taps), tuple(growth))


def _plan(view: View, host: Branch, guests: list[Branch]) -> Plan | None:
    def merged() -> Array:
        total = host.weights.wide().astype(np.float64)
        outputs, host_width = total.shape[:2]
        for guest in guests:
            width = guest.weights.shape[1]
            taps = [[ours.index(tap) for tap in theirs] for ours, theirs in zip(host.taps, guest.taps, strict=True)]
            rows, columns, *spatial = np.ix_(range(outputs), range(width), *taps)
            first_column = rows // (outputs // guest.groups) * width % host_width
            total[(rows, first_column + columns, *spatial)] += guest.weights.wide()
        return total

    plan = Plan(view, layers=[host.node])
    bias = sum((guest.bias for guest in guests), host.bias.astype(np.float64))
    try:
        gates.check_overflow(merged(), host.weights.elem_type, host.node)
        if host.node.input(BIAS) or bias.any():
            plan.put(host.node, BIAS, bias, host.weights)
    except Refusal:
        return None
    plan.constants[host.node, 1] = Recomputed(merged, host.weights)
    return plan
