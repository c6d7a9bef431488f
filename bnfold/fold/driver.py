"""Applies folds until none is left, and keeps the account of what folded and what stayed.

Each fold lowers a cost: the number of normalizations, then of nodes, then of layer normalizations with a scale or
shift of their own. So the rounds end without a cap, and the last one has tried every survivor in the final graph.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from bnfold.fold import branches, gates, layer_norm, lower
from bnfold.fold.absorbers import CONVOLUTIONS, OUTPUT_SIDE
from bnfold.fold.carriers import BACKWARD, Split
from bnfold.fold.plan import Plan
from bnfold.fold.quantized import CURE, QUANTIZERS
from bnfold.fold.refusal import Refusal
from bnfold.fold.sources import ARITHMETIC, BATCH_NORM, FIRST_OPSET, SOURCES, Source, constant_operand
from bnfold.fold.spread import Spread
from bnfold.fold.view import View
from bnfold.fold.walk import DeadEnds, Walk
from bnfold.model.graph import Index, Node
from bnfold.model.proto import label, nested_nodes, operator, text
from bnfold.model.storage import Model
from bnfold.results import Folded, FoldKind, Kept
from bnfold.settings import Options
from bnfold.wording import listed

# Obstacles that say little: of two refusals, the other one gives the code.
_COMMONPLACE = ("no-layer", "nonlinear", "graph-output")


@dataclass(frozen=True)
class Outcome:
    folded: list[Folded]
    kept: list[Kept]
    warnings: list[str]
    # Of nodes and of BatchNormalizations. A function's nodes count once for each call.
    counts_before: tuple[int, int]
    counts_after: tuple[int, int]


def fold_model(model: Model, options: Options) -> Outcome:
    """Fold the model in place."""
    index = Index(model)
    # The gates look at every result, so NumPy need not warn of an overflow or a division by zero.
    with np.errstate(all="ignore"):
        outcome = _Folder(index, options).run()
    index.commit()
    return outcome


@dataclass(frozen=True)
class _Record:
    node: Node
    kind: FoldKind
    layers: Sequence[Node]
    # The node that now makes the normalized values, if one does.
    tail: Node | None


class _Folder:
    def __init__(self, index: Index, options: Options) -> None:
        self._index, self._options = index, options
        self._view = View(index, freeze_initializers=options.freeze_initializers, exclude=options.exclude)
        self._records: list[_Record] = []
        self._refusals: dict[Node, Refusal] = {}
        self._dead_ends = DeadEnds()
        self._spread = Spread()

    def run(self) -> Outcome:
        before = self._counts()
        self._fold_all()
        if self._options.leftover != "keep" and self._attempt_each(self._rewrite_leftover, BATCH_NORM):
            refusals = self._refusals
            self._fold_all()
            self._refusals |= refusals
        if not self._options.merge_branches:
            self._suggest_merging()
        unmatched = self._view.unmatched_globs
        warnings = [f"--exclude {listed(map(repr, unmatched))} matches no node"] if unmatched else []
        return Outcome(self._lowered(), list(self._kept()), warnings + self._spread.warnings(), before, self._counts())

    def _counts(self) -> tuple[int, int]:
        functions = self._index.functions.never_expanded()
        operators = [node.op for node in self._index.nodes()]
        operators += [operator(node) for function in functions for node in nested_nodes(function)]
        return len(operators), operators.count(BATCH_NORM)

    def _fold_all(self) -> None:
        before = -1
        while before < len(self._records):
            before, self._refusals, self._dead_ends = len(self._records), {}, DeadEnds()
            # Backward first: it is the most accurate, and shortens the chains that the others cross.
            self._attempt_each(self._fold_backward, *SOURCES)
            if self._index.opset < FIRST_OPSET:
                return
            if self._options.merge_branches:
                self._attempt_each(self._merge_branches, "Add", "Sum")
            self._attempt_each(self._fold_forward_or_compensated, BATCH_NORM)
            if self._options.layer_norm:
                self._attempt_each(self._move_layer_norm, "LayerNormalization", "RMSNormalization", "Mul")

    def _attempt_each(self, attempt: Callable[[Node], None], *operators: str) -> bool:
        before = len(self._records)
        for node in [node for node in self._index.nodes() if node.op in operators]:
            if node.removed or node in self._view.excluded:
                continue
            try:
                attempt(node)
            except Refusal as refusal:
                if node.op == BATCH_NORM or attempt == self._move_layer_norm:
                    self._refusals[node] = refusal.again()
            node.graph.sweep()
        return len(self._records) > before

    def _record(self, node: Node, kind: FoldKind, plan: Plan, tail: Node | None = None) -> None:
        self._records.append(_Record(node, kind, sorted(set(plan.layers)), tail))
        self._spread.note(plan.peaks)

    def _source(self, node: Node) -> Source:
        source = SOURCES[node.op](self._view, node)
        producer = node.graph.producers.get(source.data)
        if producer and producer.op in QUANTIZERS:
            raise Refusal("quantized", f"it reads a quantized activation, from {producer}; {CURE}")
        if self._view.is_constant(node, source.position):
            raise Refusal("no-layer", f"its input, `{source.data}`, is a constant")
        return source

    def _fold_backward(self, node: Node) -> None:
        if node.op not in ARITHMETIC or self._is_spelled_out_normalization(node):
            self._walk_backward(self._source(node), compensate=False)

    def _is_spelled_out_normalization(self, node: Node) -> bool:
        """Quickly tells the arithmetic that is worth a walk from that of the patterns that runtimes fuse."""
        position = constant_operand(self._view, node) if self._index.opset >= FIRST_OPSET else None
        producer = None if position is None else node.graph.producers.get(node.inputs[1 - position])
        if position is None or producer is None or producer.op in ("Mul", "Div"):
            return False
        if self._view.constant(node, position).size == 1:
            return producer.op in CONVOLUTIONS
        is_bias = node.op == "Add" and producer.op == "MatMul"
        return not is_bias and (producer.op in OUTPUT_SIDE or producer.op in BACKWARD)

    def _walk_backward(self, source: Source, compensate: bool) -> None:
        node, graph, refusals = source.node, source.node.graph, []
        for split in get_args(Split):
            walk = Walk(self._view, graph, self._dead_ends)
            try:
                plan = walk.backward(source, split, compensate)
                _require_cheaper(node, plan)
                break
            except Refusal as refusal:
                refusals.append(refusal.again())
                if not walk.split_a_shift or len(refusals) == len(get_args(Split)):
                    raise refusals[0].again() from None
        graph.remove(node)
        plan.apply(keep_name=source.data)
        graph.rename(source.data, node.output)
        self._record(node, "compensated" if walk.compensated else "backward", plan, graph.producers[node.output])

    def _fold_forward_or_compensated(self, node: Node) -> None:
        source = self._source(node)
        try:
            plan = Walk(self._view, node.graph, self._dead_ends).forward(node.output, source.affine)
            gates.check_cancellation(source.affine, self._view.shapes.elem_type(node.graph, source.data))
            _require_cheaper(node, plan)
        except Refusal as after:
            try:
                self._walk_backward(source, compensate=True)
            except Refusal as before:
                raise _either(before, after) from None
        else:
            plan.apply()
            node.graph.remove(node)
            node.graph.redirect(node.output, source.data)
            self._record(node, "forward", plan)

    def _merge_branches(self, root: Node) -> None:
        if branches.is_outermost_sum(self._view, root):
            for merge in branches.merges(self._view, root):
                merge.apply()
                for guest in merge.guests:
                    self._record(guest, "branches", merge.plan, merge.host)

    def _suggest_merging(self) -> None:
        summed = {
            node for node in self._refusals if (r := node.graph.sole_reader(node.output)) and r.op in ("Add", "Sum")
        }
        for root in self._index.nodes() if summed else ():
            for merge in branches.merges(self._view, root) if branches.is_outermost_sum(self._view, root) else ():
                for guest in summed.intersection(merge.guests):
                    self._refusals[guest] = Refusal("branches", f"it is a branch in parallel with {merge.host}")

    def _move_layer_norm(self, node: Node) -> None:
        if move := layer_norm.plan_move(self._view, node):
            move.apply()
            self._record(node, "layer-norm", move.plan)

    def _rewrite_leftover(self, node: Node) -> None:
        nodes = lower.rewrite_leftover(self._view, node, as_conv=self._options.leftover == "conv")
        self._records.append(_Record(node, "leftover", nodes, nodes[-1]))

    def _lowered(self) -> list[Folded]:
        tails = dict.fromkeys(record.tail for record in self._records if record.tail and not record.tail.removed)
        operators = {layer: layer.op for record in self._records for layer in record.layers}
        activations = {tail: lower.activation_after(self._view, tail) for tail in tails}
        merged = {
            tail for tail in tails if self._options.target == "onnxruntime" and lower.merge_activation(self._view, tail)
        }
        return [
            Folded(
                record.node.label,
                record.node.op,
                record.kind,
                tuple(layer.label for layer in record.layers),
                tuple(operators[layer] for layer in record.layers),
                activations.get(record.tail) if record.tail else None,
                record.tail in merged,
            )
            for record in self._records
        ]

    def _kept(self) -> Iterator[Kept]:
        for node in self._index.nodes():
            if node.op == BATCH_NORM and node in self._view.excluded:
                yield Kept(node.label, node.op, "excluded", "it matches --exclude")
            elif refusal := self._refusals.get(node):
                yield Kept(node.label, node.op, refusal.code, refusal.reason, refusal.flag)
        for function in self._index.functions.never_expanded():
            reason = f"the function `{text(function.name)}` is never called, or has other opsets than the model"
            for proto in nested_nodes(function):
                if operator(proto) == BATCH_NORM:
                    yield Kept(label(proto), BATCH_NORM, "function", reason)


def _require_cheaper(node: Node, plan: Plan) -> None:
    # Trading a BatchNormalization for a bias is a gain; trading one Add for another is not.
    if plan.added_nodes > (node.op == BATCH_NORM):
        raise Refusal("cost", f"folding would add {plan.added_nodes} nodes, for biases or quantizers, and remove one")


def _either(before: Refusal, after: Refusal) -> Refusal:
    telling = min(before, after, key=lambda refusal: (not refusal.flag, refusal.code in _COMMONPLACE))
    return Refusal(telling.code, f"before it, {before.reason}; after it, {after.reason}")
