"""Merges parallel branches into one Conv, as RepVGG and FastViT do: Conv3x3(x) + Conv1x1(x) + x becomes Conv3x3(x).

A sum is a tree: its inner nodes are sums, differences and per-channel transforms, and its leaves are tensors.
So it equals

    bias + factor_1 * leaf_1 + factor_2 * leaf_2 + ...

A leaf is a branch of `x` if it is `x` itself, or a Conv of `x` that nothing else reads.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bnfold.fusion.passes import windows
from bnfold.fusion.passes.windows import Window
from bnfold.fusion.rewriting import numerics
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chain_values import transform_of
from bnfold.fusion.rewriting.chains import Chain, Chains, link_at
from bnfold.fusion.rewriting.plan import BIAS, Fold, FoldPlan, Rewrite
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules.integer_weights import is_cast_from_integers
from bnfold.graph.analysis.operators import BATCH_NORM, SUMS
from bnfold.graph.analysis.shapes import TensorInfo
from bnfold.graph.dtypes import FLOATS, Array
from bnfold.graph.index import Graph, Node
from bnfold.graph.tensors import Recomputed


@dataclass(eq=False)
class Summand:
    """A term in the tree of a sum. The same tensor may occur as several terms."""

    name: str
    parent: "Summand | None"
    # The tensor's producer, or None if something outside the tree also reads the tensor.
    node: Node | None = None
    # The inputs that are terms too, each by its position. A leaf has none.
    children: dict[int, "Summand"] = field(default_factory=dict)
    # For a per-channel transform; None for a sum.
    affine: Affine | None = None

    @property
    def conv(self) -> Node | None:
        return self.node if self.node and self.node.op == "Conv" else None

    @property
    def data(self) -> str:
        """The tensor that this leaf is a branch of: its Conv's input, or the leaf itself."""
        return self.conv.input(0) if self.conv else self.name

    def factor_of(self, child: "Summand") -> Array:
        """The factor, per channel or scalar, by which this term multiplies one of its children."""
        if self.affine:
            return self.affine.scale.astype(np.float64).reshape(-1)
        is_subtracted = self.node is not None and self.node.op == "Sub" and self.children.get(1) is child
        return np.array([-1.0 if is_subtracted else 1.0])

    def within(self) -> list["Summand"]:
        """This term and all below it, each before its children."""
        terms = [self]
        for term in terms:
            terms += term.children.values()
        return terms

    def above(self) -> Iterator["Summand"]:
        """Yield this term's ancestors, nearest first."""
        term = self.parent
        while term:
            yield term
            term = term.parent


def possible_merges(view: View, chains: Chains) -> Iterator[Rewrite]:
    """The merges that --merge-branches would make in the graph as it is now."""
    if not any(
        node.op == "Conv" and node.graph.scope(node.input(0)).uses(node.input(0))[1:] for node in view.index.nodes()
    ):
        return iter(())
    return (merge for node in view.index.nodes() if node.op in SUMS and (merge := plan_merge(view, chains, node)))


def plan_merge(view: View, chains: Chains, root: Node) -> Rewrite | None:
    """Plan one merge of branches in the sum that ends at `root`. Further merges are left to later rounds."""
    if not _is_sum(view, root) or _is_within_a_sum(view, root):
        return None
    tree = _tree(view, root)
    leaves_by_data = defaultdict(list)
    for term in tree.within():
        if not term.children:
            leaves_by_data[term.data].append(term)
    for leaves in leaves_by_data.values():
        for target, group in _mergeable_groups(view, leaves):
            with suppress(CannotFold):
                return _merge(view, chains, tree, target, group)
    return None


def _mergeable_groups(view: View, leaves: list[Summand]) -> Iterator[tuple[Summand, dict[Summand, Window]]]:
    """Yield (target, group) for each Conv among these branches that can absorb another branch, largest Conv first.

    The group holds the target and every branch whose kernel fits inside the target's.
    """
    if len(leaves) < 2:
        return
    convs = {leaf: window for leaf in leaves if leaf.conv and (window := windows.of_conv(view, leaf.conv))}
    for target in sorted(convs, key=lambda leaf: -convs[leaf].weights.size):
        identity = windows.identity(convs[target])
        candidates = {leaf: convs.get(leaf) if leaf.conv else identity for leaf in leaves}
        group = {leaf: window for leaf, window in candidates.items() if window and convs[target].holds(window)}
        if len(group) > 1:
            yield target, group


def _is_sum(view: View, node: Node) -> bool:
    has_constant = any(view.is_constant(node, position) for position in range(len(node.inputs)))
    return node.op in SUMS and len(node.inputs) > 1 and node not in view.excluded and not has_constant


def _is_within_a_sum(view: View, node: Node) -> bool:
    consumer = node.graph.sole_consumer(node.output)
    while consumer and not _is_sum(view, consumer) and _as_transform(view, consumer):
        consumer = consumer.graph.sole_consumer(consumer.output)
    return consumer is not None and _is_sum(view, consumer)


def _as_transform(view: View, node: Node) -> tuple[int, Affine] | None:
    """Read a node as a per-channel affine transform, and return (position of its data input, transform).

    Returns None if the node is something else, or if a Conv can't absorb it accurately.
    """
    link = link_at(view, node)
    if node in view.excluded or not (link or node.op == BATCH_NORM):
        return None
    position = link.position if link else 0
    try:
        affine = transform_of(view, Chain([node], position))
        if node.op == BATCH_NORM:
            numerics.check_cancellation(affine, view.shapes.elem_type(node.graph, node.input(0)))
    except CannotFold:
        return None
    return None if set(affine.varying_axes) - {1} else (position, affine)


def _tree(view: View, root: Node) -> Summand:
    """Build the tree of terms of the sum that ends at `root`."""
    graph = root.graph
    terms = [Summand(root.output, None, root)]
    for term in terms:
        positions: range | list[int] = []
        if term.node and _is_sum(view, term.node):
            positions = range(len(term.node.inputs))
        elif term.node and (found := _as_transform(view, term.node)):
            positions, term.affine = [found[0]], found[1]
        for position in positions:
            assert term.node
            name = term.node.inputs[position]
            node = graph.producers.get(name) if graph.sole_consumer(name) else None
            is_free = node is not None and node.output == name and node not in view.excluded
            term.children[position] = Summand(name, term, node if is_free else None)
        terms += term.children.values()
    return terms[0]


def _merge(view: View, chains: Chains, tree: Summand, target: Summand, group: dict[Summand, Window]) -> Rewrite:
    """Plan to merge a group of branches into the Conv of `target`.

    Consider the largest subtrees of the sum whose leaves are all in the group. The merged Conv replaces the one that
    contains `target`, and the others are removed. Their weights are added to the Conv's, divided by any factor that is
    still applied after the Conv.
    """
    if any(term.conv and is_cast_from_integers(view, term.conv, 1) for term in group):
        raise CannotFold("quantized", "a branch's weights are stored as integers, and would become floats")
    view.require_known_opsets()
    conv = target.conv
    assert conv
    terms = tree.within()
    subtrees = _subtrees_within(group, terms)
    kept = next(term for term in (target, *target.above()) if term in subtrees)
    for term in (kept, *kept.above()):
        view.require_free_name(conv.graph, term.name)
    _require_per_output_channel(terms, group[target])

    factors = _factors(terms, relative_to=kept)
    inner = [term for subtree in subtrees for term in subtree.within()]
    shifts = [factors[term] * term.affine.shift.reshape(-1) for term in inner if term.affine]
    bias = sum(shifts, sum((factors[leaf] * window.bias for leaf, window in group.items()), np.zeros(1)))

    kernels = [(window, factors[leaf]) for leaf, window in group.items()]
    merged = partial(windows.summed, group[target], kernels)
    plan = FoldPlan(view, layers=[conv])
    weights = group[target].weights
    if not windows.largest_in_sum(kernels).max() < FLOATS[weights.elem_type].largest:
        numerics.check_overflow(merged(), weights.elem_type, conv)
    plan.constants[conv, 1] = Recomputed(merged, weights)
    if conv.input(BIAS) or bias.any():
        plan.put(conv, BIAS, bias, weights)
    gone = [term.node for term in inner if term.node and term is not target and (term.children or term.conv)]

    dropped = [subtree for subtree in subtrees if subtree is not kept]
    _require_full_remainders(view, dropped, kept, group[target])

    def rewire() -> list[Fold]:
        graph = conv.graph
        for node in gone:
            graph.remove(node)
        if kept is not target:
            graph.set_output(conv, kept.name)
        view.shapes.learn(
            conv, TensorInfo(weights.elem_type, (None, weights.shape[0], *[None] * len(weights.shape[2:])))
        )
        _cut_off(graph, dropped, kept)
        return _folds(chains, conv, gone, dropped)

    return Rewrite(plan, rewire, gone)


def _subtrees_within(group: dict[Summand, Window], terms: list[Summand]) -> list[Summand]:
    """The roots of the largest subtrees whose leaves are all in the group."""
    is_within: dict[Summand, bool] = {}
    for term in reversed(terms):
        is_within[term] = all(is_within[child] for child in term.children.values()) if term.children else term in group
    return [term for term in terms if is_within[term] and not (term.parent and is_within[term.parent])]


def _require_per_output_channel(terms: list[Summand], target: Window) -> None:
    for affine in (term.affine for term in terms if term.affine):
        if affine.rank != len(target.weights.shape) or affine.shape[1] not in (1, target.channels[1]):
            raise CannotFold("axis", "a scale in the sum varies along an axis other than the Conv's channels")


def _factors(terms: list[Summand], relative_to: Summand) -> dict[Summand, Array]:
    """Each term's factor in the whole sum, divided by the factor of `relative_to`.

    The factors of their common ancestors cancel. They are left out of the computation, since a zero would give 0 / 0.
    """
    factors = {relative_to: np.ones(1)}
    child = relative_to
    for term in relative_to.above():
        factors[term] = factors[child] / term.factor_of(child)
        child = term
    for term in terms:
        if term not in factors and term.parent:
            factors[term] = factors[term.parent] * term.parent.factor_of(term)
    return factors


def _require_full_remainders(view: View, dropped: list[Summand], kept: Summand, target: Window) -> None:
    """Refuse if removing a branch would change the shape of a sum.

    That happens if the remaining operands got their rank or channel count only by broadcasting against that branch.
    """
    holding_target = set(kept.above())
    for term in {subtree.parent for subtree in dropped} - holding_target:
        assert term and term.node
        left = [child.name for child in term.children.values() if child not in dropped]
        rank = len(target.weights.shape)
        channels = target.channels[1]
        if not any(view.rank(term.node, name) == rank and view.dim(term.node, name, 1) == channels for name in left):
            raise CannotFold("axis", f"{term.node} broadcasts a term over the channels", term.node)


def _cut_off(graph: Graph, subtrees: list[Summand], kept: Summand) -> None:
    """Remove subtrees from their sums, and rename each tensor whose value changes."""
    # The deepest first, so that a name is taken over only by a tensor that stays.
    sums = dict.fromkeys(subtree.parent for subtree in reversed(subtrees) if subtree.parent)
    paths = [[kept, *kept.above()], *(list(subtree.above()) for subtree in subtrees)]
    unchanged = set(paths[0]).intersection(*paths[1:])
    for term in dict.fromkeys(term for path in paths for term in path if term not in unchanged):
        graph.rename(term.name, same_shape=term is kept)
    for term in sums:
        node = term.node
        assert node
        left = [(at, node.inputs[at]) for at, child in term.children.items() if child not in subtrees]
        if node.op == "Sub" and left[0][0] == 1:
            node.op = node.proto.op_type = "Neg"
        if len(left) > 1 or node.op == "Neg":
            for position in reversed(range(len(node.inputs))):
                graph.set_input(node, position, left[position][1] if position < len(left) else "")
        else:
            graph.bypass(node, left[0][1], keep_name=term in unchanged)


def _folds(chains: Chains, conv: Node, gone: list[Node], dropped: list[Summand]) -> list[Fold]:
    """The report's entries for a merge: one for each removed chain and each removed Conv.

    If there are none, as in Conv(x) + x, the sum itself is reported.
    """
    folds = [Fold.of(chains[node], "branches", [conv], conv) for node in gone if node in chains]
    others = [node for node in gone if node.op == "Conv"]
    if not folds and not others:
        others = gone[:1] or [subtree.parent.node for subtree in dropped[:1] if subtree.parent and subtree.parent.node]
    return folds + [Fold(node, "branches", [conv], [node], conv, is_normalization=False) for node in others]
