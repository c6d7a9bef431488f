"""The steps of equalization, in order. docs/int8.md explains the method."""

from collections.abc import Mapping

import numpy as np

from bnfold.equalization import limits
from bnfold.equalization.network import Crossing
from bnfold.equalization.rescale import plan_rescale
from bnfold.equalization.sensitivity import sensitivities
from bnfold.equalization.snap import snapped
from bnfold.equalization.solver import Solver
from bnfold.equalization.statistics import Normal, predict
from bnfold.equalization.ties import find_network
from bnfold.model.dtypes import DOUBLE
from bnfold.options import FoldOptions
from bnfold.rewriting.plan import Rewrite
from bnfold.rewriting.view import View

_FIRST_MIN_THAT_BROADCASTS = 8


def plan_equalization(view: View, recorded: Mapping[str, Normal], options: FoldOptions) -> Rewrite | None:
    """None if every channel is pinned."""
    view.require_known_opsets()

    # 1. Which channels share a scale, what their values will be, and how much noise in each would harm.
    network = find_network(view, options.equalize_activations)
    if network.scale_count == 1:
        return None
    statistics = predict(network, recorded)
    solver = Solver(network, statistics, sensitivities(network, statistics))

    # 2. How far each scale may move. A scale across a Clip can't be verified once FusedConv hides the Clip's input.
    types = limits.element_types(view, network)
    widest = limits.within_types(view, network, types, statistics, solver.entries)
    keeps_clips = options.target == "onnx"
    closed = limits.when_closed(view, network, may_prove=keeps_clips)
    has_min = keeps_clips and view.index.opset >= _FIRST_MIN_THAT_BROADCASTS
    offered = {each: own for each, own in closed.items() if has_min or each.kind != "ceiling"}
    opened = set[Crossing]()
    if options.equalize_activations and offered:
        opened = solver.worthwhile(limits.narrowed(widest, network, closed, offered), offered)
    allowed = limits.narrowed(widest, network, closed, opened)

    # 3. The scales of least predicted noise.
    solver.solve(allowed, opened, rounds=2)
    allowed = limits.below_saturation(network, solver.logs, allowed)
    solver.solve(allowed, opened, rounds=1)

    # 4. Each moves a little: to a power of two, or to where its weights round best.
    binary, log_2 = limits.are_powers_of_two(types), np.log(2)
    exponents = np.rint(solver.logs / log_2).clip(np.ceil(allowed.low / log_2), np.floor(allowed.high / log_2))
    logs = snapped(network, np.where(binary, exponents * log_2, solver.logs), allowed, statistics, binary)
    scales = np.where(binary, 2.0**exponents, np.exp(logs)).astype(np.float64 if types[DOUBLE].any() else np.float32)
    return plan_rescale(view, network, scales[network.scale_of], opened)
