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
    candidates: Callable[[Round], Iterable[Node]]
    # Changes nothing. Returns None if the pass doesn't apply, and raises CannotFold to say why the node stays.
    plan: Callable[[Round, Node], Rewrite | None]
    is_on: Callable[[FoldOptions], bool] = lambda _: True


def nodes_of(*operators: str) -> Callable[[Round], Iterable[Node]]:
    return lambda now: [node for node in now.view.index.nodes() if node.op in operators]


def _heads(now: Round, *, arithmetic: bool = False, preprocessing: bool = False) -> Iterable[Node]:
    """The first node of each normalization, and of the other chains asked for, unless it is removed or excluded."""
    for head, chain in now.chains.items():
        is_wanted = chain.is_normalization or (preprocessing if chain.is_preprocessing else arithmetic)
        if is_wanted and not any(node.removed or node in now.view.excluded for node in chain.nodes):
            yield head


def _leftover(now: Round, head: Node) -> Rewrite | None:
    # A quantizer would round a Conv's input, the raw features.
    is_needed = not now.options.fold_input_scaling and is_uneven_standardization(now.view, now.chains[head])
    return leftover.plan_leftover(now.view, now.chains[head], as_conv=now.options.leftover == "conv" and not is_needed)


BACKWARD = Pass(
    lambda now: _heads(now, arithmetic=True),
    lambda now, head: directions.plan_backward(now.view, now.chains[head], now.failures),
)
MERGE_BRANCHES = Pass(
    nodes_of(*SUMS),
    lambda now, node: branches.plan_merge(now.view, now.chains, node),
    lambda options: options.merge_branches,
)
BACKWARD_INTO_MERGED = Pass(BACKWARD.candidates, BACKWARD.plan, MERGE_BRANCHES.is_on)
FORWARD = Pass(
    lambda now: _heads(now, preprocessing=True),
    lambda now, head: directions.plan_forward_or_compensated(
        now.view, now.chains[head], now.failures, now.options.fold_input_scaling
    ),
)
LAYER_NORM = Pass(
    nodes_of(*layer_norm.OPERATORS),
    lambda now, node: layer_norm.plan_move(now.view, node),
    lambda options: options.layer_norm,
)
LEFTOVER = Pass(
    _heads,
    _leftover,
    lambda options: options.leftover != "keep",
)
ACTIVATIONS = Pass(
    lambda now: now.log.result_nodes(),
    lambda now, node: activations.plan_activation(now.view, node),
    lambda options: options.target == "onnxruntime",
)

# Backward first: it is the most accurate, and shortens the chains that the others cross.
FOLDING = (BACKWARD, MERGE_BRANCHES, BACKWARD_INTO_MERGED, FORWARD, LAYER_NORM)
