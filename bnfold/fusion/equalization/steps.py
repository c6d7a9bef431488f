"""The steps of equalization, in order. docs/equalizing.md explains the method."""

from collections.abc import Mapping

import numpy as np

from bnfold.fusion.equalization import limits
from bnfold.fusion.equalization.network import Crossing
from bnfold.fusion.equalization.rescale import plan_rescale
from bnfold.fusion.equalization.rounding import with_best_rounding
from bnfold.fusion.equalization.sensitivity import sensitivities
from bnfold.fusion.equalization.solver import Solver
from bnfold.fusion.equalization.statistics import Normal, predict
from bnfold.fusion.equalization.ties import find_network
from bnfold.fusion.options import FoldOptions
from bnfold.fusion.rewriting.hard_swish import hard_swishes
from bnfold.fusion.rewriting.plan import Rewrite
from bnfold.fusion.rewriting.view import View
from bnfold.graph.analysis.ranges import clip_bounds
from bnfold.graph.dtypes import DOUBLE, FLOAT, FLOATS

_FIRST_MIN_THAT_BROADCASTS = 8


def plan_equalization(view: View, recorded: Mapping[str, Normal], options: FoldOptions) -> Rewrite | None:
    """Choose a scale for each channel, and plan the rewrite that applies them. None if every scale must stay 1."""
    view.require_known_opsets()

    # 1. Find which channels share a scale, and predict their values and their sensitivity to noise.
    network = find_network(view, options.equalize_activations)
    if network.scale_count == 1:
        return None
    statistics = predict(network, recorded)
    solver = Solver(network, statistics, sensitivities(network, statistics))

    # 2. Limit the scales. None may cross a Clip that FusedConv will hide, since that couldn't be verified.
    types = limits.element_types(view, network)
    widest = limits.within_types(view, network, types, statistics, solver.entries)
    keeps_clips = options.target == "onnx"
    without_nodes = limits.limits_without_extra_nodes(view, network, may_prove=keeps_clips)
    has_min = keeps_clips and view.index.opset >= _FIRST_MIN_THAT_BROADCASTS
    offered = {crossing: limit for crossing, limit in without_nodes.items() if has_min or crossing.kind != "ceiling"}
    added_nodes = set[Crossing]()
    if options.equalize_activations and offered:
        added_nodes = solver.worthwhile(limits.narrowed(widest, network, without_nodes, offered), offered)
    allowed = limits.narrowed(widest, network, without_nodes, added_nodes)

    # 3. Minimize the predicted noise.
    solver.solve(allowed, added_nodes, rounds=2)
    allowed = limits.below_saturation(network, solver.logs, allowed)
    solver.solve(allowed, added_nodes, rounds=1)

    # 4. Move each scale a little: to a power of two, or to where its weights round best.
    binary = limits.are_powers_of_two(types)
    log_2 = np.log(2)
    exponents = np.rint(solver.logs / log_2).clip(np.ceil(allowed.low / log_2), np.floor(allowed.high / log_2))
    logs = with_best_rounding(network, np.where(binary, exponents * log_2, solver.logs), allowed, statistics, binary)
    scales = np.where(binary, 2.0**exponents, np.exp(logs)).astype(np.float64 if types[DOUBLE].any() else np.float32)
    return plan_rescale(view, network, scales[network.scale_of], added_nodes)


def activations_to_cross(view: View) -> int:
    """Estimate the number of Relu6 or hard-swish activations, which limit the scales without --equalize-activations."""
    clips = (
        clip_bounds(view.constants, node) for node in view.index.root.nodes if node.op == "Clip" and not node.removed
    )
    swishes = hard_swishes(view)
    return max(
        len(swishes), sum(bool(bounds and bounds[0] == 0 < bounds[1] < FLOATS[FLOAT].largest) for bounds in clips)
    )
