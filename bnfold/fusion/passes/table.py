"""The table of passes: what each looks at, what it plans, and which option turns it on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bnfold.fusion.log import FoldLog
from bnfold.fusion.options import FoldOptions
from bnfold.fusion.passes import activations, branches, directions, layer_norm, leftover
from bnfold.fusion.passes.failures import FailureCache
from bnfold.fusion.passes.standardization import is_uneven_standardization
from bnfold.fusion.rewriting.chains import Chains, find_chains
from bnfold.fusion.rewriting.plan import Rewrite
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.operators import SUMS
from bnfold.graph.index import Node


@dataclass
class Round:
    """What the passes of one round share."""

    view: View
    options: FoldOptions
    log: FoldLog
    chains: Chains
    failures: FailureCache = field(default_factory=FailureCache)

    def next(self) -> "Round":
        return Round(self.view, self.options, self.log, find_chains(self.view))


class Pass(NamedTuple):
    """A rewriting pass: the nodes that it tries, how it plans a rewrite of one, and whether the options enable it."""

    candidates: Callable[[Round], Iterable[Node]]
    # Changes nothing. Returns None if the pass doesn't apply, and raises CannotFold to say why the node stays.
    plan: Callable[[Round, Node], Rewrite | None]
    is_on: Callable[[FoldOptions], bool] = lambda _: True


def nodes_of(*operators: str) -> Callable[[Round], Iterable[Node]]:
    """Return a function that lists the model's nodes of these operators, for use as `Pass.candidates`."""
    return lambda current: [node for node in current.view.index.nodes() if node.op in operators]


def _heads(current: Round, *, arithmetic: bool = False, preprocessing: bool = False) -> Iterable[Node]:
    """Yield the node that represents each normalization (its `Chain.head`), skipping removed and excluded ones.

    `preprocessing` also yields the chains on the model's inputs, and `arithmetic` any other Mul, Add and the like.
    """
    for head, chain in current.chains.items():
        is_wanted = chain.is_normalization or (preprocessing if chain.is_preprocessing else arithmetic)
        if is_wanted and not any(node.removed or node in current.view.excluded for node in chain.nodes):
            yield head


def _leftover(current: Round, head: Node) -> Rewrite | None:
    view = current.view
    options = current.options
    chain = current.chains[head]
    # An input standardization that int8 needs must not become a Conv, whose raw input a quantizer would round.
    int8_needs_it = not options.fold_input_scaling and is_uneven_standardization(view, chain)
    return leftover.plan_leftover(view, chain, as_conv=options.leftover == "conv" and not int8_needs_it)


BACKWARD = Pass(
    lambda current: _heads(current, arithmetic=True),
    lambda current, head: directions.plan_backward(current.view, current.chains[head], current.failures),
)
MERGE_BRANCHES = Pass(
    nodes_of(*SUMS),
    lambda current, node: branches.plan_merge(current.view, current.chains, node),
    lambda options: options.merge_branches,
)
BACKWARD_INTO_MERGED = Pass(BACKWARD.candidates, BACKWARD.plan, MERGE_BRANCHES.is_on)
FORWARD = Pass(
    lambda current: _heads(current, preprocessing=True),
    lambda current, head: directions.plan_forward_or_compensated(
        current.view, current.chains[head], current.failures, current.options.fold_input_scaling
    ),
)
LAYER_NORM = Pass(
    nodes_of(*layer_norm.OPERATORS),
    lambda current, node: layer_norm.plan_move(current.view, node),
    lambda options: options.layer_norm,
)
LEFTOVER = Pass(
    _heads,
    _leftover,
    lambda options: options.leftover != "keep",
)
ACTIVATIONS = Pass(
    lambda current: current.log.result_nodes(),
    lambda current, node: activations.plan_activation(current.view, node),
    lambda options: options.target == "onnxruntime",
)

# Backward first: it is the most accurate, and shortens the chains that the others cross.
FOLDING = (BACKWARD, MERGE_BRANCHES, BACKWARD_INTO_MERGED, FORWARD, LAYER_NORM)
