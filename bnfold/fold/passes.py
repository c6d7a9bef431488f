"""The table of passes: what each looks at, what it plans, and which option turns it on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from bnfold.fold import branches, layer_norm, lower, moves
from bnfold.fold.ledger import Ledger
from bnfold.fold.plan import Rewrite
from bnfold.fold.reach import DeadEnds
from bnfold.fold.sources import BATCH_NORM, FIRST_OPSET, SOURCES
from bnfold.fold.view import View
from bnfold.model.graph import Node
from bnfold.settings import Options


@dataclass
class Round:
    """What the passes of one round share."""

    view: View
    options: Options
    ledger: Ledger
    dead_ends: DeadEnds = field(default_factory=DeadEnds)


@dataclass(frozen=True)
class Pass:
    candidates: Callable[[Round], Iterable[Any]]
    # Changes nothing. None means that the pass has no business with the candidate; a Refusal, why it stays.
    plan: Callable[[Round, Any], Rewrite | None]
    is_on: Callable[[Round], Any] = lambda now: now.view.index.opset >= FIRST_OPSET


def _nodes(*operators: str) -> Callable[[Round], list[Node]]:
    return lambda now: [node for node in now.view.index.nodes() if node.op in operators]


BACKWARD = Pass(_nodes(*SOURCES), lambda now, node: moves.plan_backward(now.view, node, now.dead_ends), lambda _: True)
MERGE_BRANCHES = Pass(
    _nodes("Add", "Sum"),
    lambda now, node: branches.plan_merge(now.view, node),
    lambda now: now.options.merge_branches and now.view.index.opset >= FIRST_OPSET,
)
FORWARD = Pass(_nodes(BATCH_NORM), lambda now, node: moves.plan_forward_or_compensated(now.view, node, now.dead_ends))
LAYER_NORM = Pass(
    _nodes("LayerNormalization", "RMSNormalization", "Mul"),
    lambda now, node: layer_norm.plan_move(now.view, node),
    lambda now: now.options.layer_norm and now.view.index.opset >= FIRST_OPSET,
)
LEFTOVER = Pass(
    _nodes(BATCH_NORM),
    lambda now, node: lower.plan_leftover(now.view, node, as_conv=now.options.leftover == "conv"),
    lambda now: now.options.leftover != "keep",
)
ACTIVATIONS = Pass(
    lambda now: now.ledger.tails(),
    lambda now, node: lower.plan_activation(now.view, node),
    lambda now: now.options.target == "onnxruntime",
)

# Backward first: it is the most accurate, and shortens the chains that the others cross.
FOLDING = (BACKWARD, MERGE_BRANCHES, FORWARD, LAYER_NORM)
