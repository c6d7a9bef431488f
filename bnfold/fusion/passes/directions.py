"""The ways to fold a chain, which is a run of nodes that compute one affine transform.

A chain folds backward into the layers before it, or forward into the layers after it. A backward fold "with
compensation" also folds the inverse transform into the other consumers of the tensors that it changes. A
BatchNormalization of a constant is precomputed.
"""

from contextlib import suppress
from typing import get_args

from bnfold.fusion.passes.backward import BackwardWalk
from bnfold.fusion.passes.failures import FailureCache
from bnfold.fusion.passes.forward import plan_forward
from bnfold.fusion.passes.leftover import replace_chain
from bnfold.fusion.passes.standardization import require_harmless
from bnfold.fusion.rewriting import numerics
from bnfold.fusion.rewriting.affine import Affine
from bnfold.fusion.rewriting.chain_values import transform_of
from bnfold.fusion.rewriting.chains import Chain
from bnfold.fusion.rewriting.plan import Fold, FoldPlan, Rewrite
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules.joins import ShiftOperand
from bnfold.fusion.rules.pass_through import PASS_THROUGH
from bnfold.fusion.rules.targets import OUTPUT_SIDE
from bnfold.graph.analysis.operators import ARITHMETIC, BATCH_NORM, CONVOLUTIONS, QUANTIZERS
from bnfold.graph.tensors import Tensor

# These codes say little. If a fold fails in both directions, another code is reported in preference to them.
_GENERIC_CODES = ("no-layer", "nonlinear", "graph-output")


def plan_backward(view: View, chain: Chain, failures: FailureCache) -> Rewrite | None:
    """Plan to fold a chain into the layers before it, or into a constant.

    A failure gives None and is not reported: the forward pass tries again, and reports the reasons for both directions.
    """
    with suppress(CannotFold):
        if chain.head.op == BATCH_NORM and view.is_constant(chain.head, 0):
            return _into_a_constant(view, chain)
        if not chain.is_preprocessing and (chain.is_normalization or _may_fold(view, chain)):
            return _backward(view, chain, _checked_transform(view, chain), failures, compensate=False)
    return None


def plan_forward_or_compensated(view: View, chain: Chain, failures: FailureCache, may_hurt_int8: bool) -> Rewrite:
    """Plan to fold a chain into the layers after it or, failing that, backward with compensation."""
    affine = _checked_transform(view, chain)

    def checked(rewrite: Rewrite, folded: Affine) -> Rewrite:
        if not may_hurt_int8:
            require_harmless(view, chain, folded)
        return rewrite

    try:
        return checked(_forward(view, chain, affine, failures), affine)
    except CannotFold as after:
        if after.code == "hurts-int8":
            raise
        if chain.is_preprocessing and after.code in ("padding", "cancellation") and chain.nodes[1:]:
            with suppress(CannotFold):
                return checked(_scale_forward(view, chain, affine, failures), affine.with_shift_times(0))
        try:
            return _backward(view, chain, affine, failures, compensate=True)
        except CannotFold as before:
            specific = min(before, after, key=lambda obstacle: (not obstacle.flag, obstacle.code in _GENERIC_CODES))
            reason = f"it can't fold backward, because {before.reason}; nor forward, because {after.reason}"
            raise CannotFold(specific.code, reason, *before.blockers, *after.blockers) from None


def _checked_transform(view: View, chain: Chain) -> Affine:
    """The chain's transform. Refuses a chain whose input is quantized or constant."""
    affine = transform_of(view, chain)
    producer = chain.graph.producers.get(chain.data)
    if producer and producer.op in QUANTIZERS:
        raise CannotFold(
            "quantized", f"it reads a quantized activation, from {producer}; {view.quantization_hint}", producer
        )
    if view.is_constant(chain.nodes[0], chain.position):
        raise CannotFold("no-layer", f"its input, `{chain.data}`, is a constant", chain.data)
    return affine


def _may_fold(view: View, chain: Chain) -> bool:
    """Whether it is worth trying to fold a Mul or Add that is not part of a normalization.

    This looks only at the node before it, and rules out folds that could break a pattern that runtimes fuse.
    """
    producer = chain.graph.producers.get(chain.data)
    if producer is None or view.constant(chain.head, 1 - chain.position).size == 1:
        return producer is not None and producer.op in CONVOLUTIONS
    is_bias = chain.head.op == "Add" and producer.op == "MatMul"
    return not is_bias and (
        producer.op in OUTPUT_SIDE or (producer.op in PASS_THROUGH and PASS_THROUGH[producer.op].passes_arithmetic)
    )


def _into_a_constant(view: View, chain: Chain) -> Rewrite | None:
    """Plan to precompute a BatchNormalization whose input is constant, even if it is in training mode."""
    node, graph = chain.head, chain.graph
    view.require_known_opsets()
    if any(map(graph.is_read, node.outputs[1:])):
        return None
    # Include the Reshape that follows: its target shape would keep the old weights in the file.
    last = node
    while (consumer := graph.sole_consumer(last.output)) and consumer.op == "Reshape" and view.is_constant(consumer, 1):
        view.require_editable(last := consumer)
    values = view.constants.get(graph, last.output)
    consumers = [consumer for consumer, _ in graph.uses(last.output)]
    if last.output in graph.pinned or not isinstance(values, Tensor):
        return None
    for consumer in consumers:
        view.require_editable(consumer)

    def rewire() -> list[Fold]:
        if consumers:
            graph.redirect(last.output, graph.add_constant(values, last.output, "bnfold"))
        graph.remove(last)
        return [Fold.of(chain, "constant", consumers)]

    return Rewrite(FoldPlan(view), rewire, chain.nodes)


def _backward(view: View, chain: Chain, affine: Affine, failures: FailureCache, compensate: bool) -> Rewrite:
    """Plan to fold a chain into the layers before it, or raise CannotFold."""
    walk, plan = _first_successful_walk(view, chain, affine, failures, compensate)
    graph, data, result = chain.graph, chain.data, chain.result
    view.require_free_name(graph, result)
    del plan.changed[graph, data]  # it takes over the result's name

    def rewire() -> list[Fold]:
        for node in chain.nodes:
            graph.remove(node)
        graph.rename(data, result)
        return [Fold.of(chain, "compensated" if walk.inverted else "backward", plan.layers, graph.producers[result])]

    return Rewrite(plan, rewire, chain.nodes)


def _first_successful_walk(
    view: View, chain: Chain, affine: Affine, failures: FailureCache, compensate: bool
) -> tuple[BackwardWalk, FoldPlan]:
    """Try the backward fold with each choice of which operand of a sum gets the shift, until one succeeds."""
    obstacles = []
    for shift_operand in get_args(ShiftOperand):
        walk = BackwardWalk(view, chain, failures, shift_operand, compensate)
        try:
            return walk, _if_cheaper(chain, walk.run(affine))
        except CannotFold as obstacle:
            obstacles.append(obstacle.copy())
            if not walk.split_a_shift:
                break
    raise obstacles[0].copy()


def _forward(view: View, chain: Chain, affine: Affine, failures: FailureCache) -> Rewrite:
    """Plan to fold a chain into the layers after it, or raise CannotFold."""
    graph = chain.graph
    plan = _if_cheaper(chain, plan_forward(view, graph, chain.result, affine, failures))
    numerics.check_cancellation(affine, view.shapes.elem_type(graph, chain.data))
    _require_no_broadcast(view, chain, affine)

    def rewire() -> list[Fold]:
        for node in chain.nodes:
            graph.remove(node)
        graph.redirect(chain.result, chain.data)
        return [Fold.of(chain, "forward", plan.layers)]

    return Rewrite(plan, rewire, chain.nodes)


def _scale_forward(view: View, chain: Chain, affine: Affine, failures: FailureCache) -> Rewrite:
    """Plan to fold only a chain's scale forward, and to replace the chain with a Sub that applies its shift.

    `scale * x + shift` equals `scale * (x - zero)`, where `zero` is the input that gives 0.
    """
    graph = chain.graph
    elem_type = view.shapes.elem_type(chain.graph, chain.data)
    zero = affine.inverse().shift
    numerics.check_overflow(zero, elem_type, chain.head)
    plan = plan_forward(view, graph, chain.result, affine.with_shift_times(0), failures)
    numerics.check_range(zero, affine.std, elem_type)

    def rewire() -> list[Fold]:
        centred = view.index.derived(chain.result, "bnfold")
        replace_chain(view, chain, [("Sub", [zero])], elem_type, centred)
        graph.redirect(chain.result, centred)
        return [Fold.of(chain, "forward", plan.layers)]

    return Rewrite(plan, rewire, chain.nodes)


def _require_no_broadcast(view: View, chain: Chain, affine: Affine) -> None:
    """Refuse a chain that broadcasts its input to a larger shape, since the consumers will read that input directly."""
    if chain.nodes[0].op in ARITHMETIC:
        for axis in affine.varying_axes:
            if view.dim(chain.head, chain.data, axis) != affine.shape[axis]:
                raise CannotFold("axis", f"{chain.head} broadcasts `{chain.data}` over the channels", chain.head)


def _if_cheaper(chain: Chain, plan: FoldPlan) -> FoldPlan:
    """Return the plan, but refuse it if it adds more nodes than the fold is worth."""
    # Trading a normalization for a bias is a gain; trading one Add for another is not.
    removed = len(chain.nodes)
    most_added = removed if chain.is_normalization else removed - 1
    if plan.added_nodes > most_added:
        raise CannotFold(
            "cost", f"folding would add {plan.added_nodes} nodes, for biases or quantizers, and remove {removed}"
        )
    return plan
