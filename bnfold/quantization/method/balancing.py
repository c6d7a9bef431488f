"""Rescales channels so that each uses most of its tensor's quantization range, and compensates in adjacent layers.

This is the cross-layer equalization that the `fuse` command offers, but it uses measured statistics, and counts only
the noise of the tensors that the plan quantizes.

SmoothQuant also divides each channel's scale by the channel's largest weight. That gains nothing here.
"""

from collections.abc import Set

import numpy as np

from bnfold.fusion.equalization.limits import element_types, narrowed, within_types
from bnfold.fusion.equalization.matrices import Entries, backward, over_taps
from bnfold.fusion.equalization.network import UNTRACKED, ChannelNetwork, Crossing, LinearStep
from bnfold.fusion.equalization.noise import WEIGHT_STEPS, NoiseTerm, ScaleLimits, activation_term, weight_term
from bnfold.fusion.equalization.rescale import plan_rescale
from bnfold.fusion.equalization.sensitivity import sensitivities
from bnfold.fusion.equalization.solver import Solver
from bnfold.fusion.equalization.statistics import Statistics
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.method.channels import edited_model, measured_statistics, traced_channels
from bnfold.quantization.method.weights import weight_limits
from bnfold.quantization.plan import Plan

# The latency that we accept for each percent of noise removed by adding a Min node, in percent. It is high because this
# applies only with --per-tensor, where accuracy is hard to reach.
_LATENCY_PER_NOISE = 10


def balance_channels(plan: Plan, calibration: Calibration) -> Plan:
    """Solve for the channel scales that minimize quantization noise, and return a plan for the rescaled model."""
    view, channels = traced_channels(plan.network)
    if channels.scale_count == 1 or not plan.all_int8.sources.keys() & channels.tensors.keys():
        return plan
    statistics = measured_statistics(plan.network, channels, calibration)
    solver = _PlanSolver(plan, channels, statistics)
    limits = within_types(view, channels, element_types(view, channels), statistics, solver.entries)
    without_min = {clip: _below_ceiling(clip, statistics) for clip in channels.crossings}
    with_min = set[Crossing]()
    if without_min and plan.options.per_tensor and plan.options.rules.runs_float_nodes:
        costs = plan.elementwise_node_cost(clip.node.output for clip in without_min)
        with_min = solver.worthwhile(limits, without_min, lambda clip: costs[clip.node.output] / _LATENCY_PER_NOISE)
    solver.solve(narrowed(limits, channels, without_min, with_min), with_min, rounds=2)
    try:
        rewrite = plan_rescale(view, channels, np.exp(solver.logs).astype(np.float32)[channels.scale_of], with_min)
    except CannotFold:  # a constant would overflow
        return plan
    rewrite.apply()
    return Plan(plan.network.with_model(edited_model(view)), plan.options, balanced=len(rewrite.plan.layers))


def _below_ceiling(clip: Crossing, statistics: Statistics) -> ScaleLimits:
    """The limits on each channel's rescaling within which a Relu6 gives the same result with its bound unchanged.

    A channel must stay below the bound after rescaling. One that already reaches the bound can't be rescaled.
    """
    reach = statistics.values[clip.channels].max(1)
    return ScaleLimits(np.where(reach < np.float32(clip.ceiling), -np.inf, 0), np.log(clip.ceiling / reach).clip(0))


class _PlanSolver(Solver):
    """The solver of cross-layer equalization, set to minimize the noise of just the tensors that a plan quantizes."""

    def __init__(self, plan: Plan, channels: ChannelNetwork, statistics: Statistics) -> None:
        sensitivity = sensitivities(channels, statistics)
        for step in channels.steps:  # a channel that is rarely active here may matter on other data
            sensitivity[step.outputs] += np.median(sensitivity[step.outputs])
        # Biases are corrected, so an input's mean causes no error.
        super().__init__(channels, statistics._replace(mean=np.zeros(channels.count)), sensitivity)
        limits = weight_limits(plan)
        self._per_tensor = plan.options.per_tensor
        self._limits = {
            step.outputs[0]: limits.get(layer.weight, WEIGHT_STEPS) for step, layer in plan.network.layers.items()
        }
        quantized = (channels.tensors.get(name) for name in dict.fromkeys(plan.all_int8.sources.values()))
        self._activations = [
            activation_term(numbers.ravel(), statistics, sensitivity) for numbers in quantized if numbers is not None
        ]

    def _terms(self, added_nodes: Set[Crossing]) -> list[NoiseTerm]:
        terms = list(self._activations)
        for layer, entries in self.entries.items():
            limit = self._limits.get(layer.node.output)
            is_depthwise = layer.matrix.shape[2] == 1
            if limit and (self._per_tensor or not is_depthwise):
                term = (
                    weight_term(layer, entries, self._statistics, self._sensitivity)
                    if self._per_tensor
                    else self._per_channel_term(layer)
                )
                terms.append(term._replace(energy=term.energy * (WEIGHT_STEPS / limit) ** 2))
        return terms

    def _per_channel_term(self, layer: LinearStep) -> NoiseTerm:
        """Model how the rounding noise of per-channel quantized weights depends on the rescaling of the layer's inputs.

        Each output channel has its own step size, and the noise is a weighted sum of their squares. The solver needs a
        single maximum, so that sum is taken as proportional to the square of the largest input channel's weights.
        """
        groups, _, width, taps = layer.matrix.shape
        scales = np.exp(self.logs[self._network.scale_of[layer.inputs]])
        sensitivity = self._sensitivity[layer.outputs]
        peaks = over_taps(np.maximum, np.abs(layer.matrix.read()))
        columns = np.sqrt(backward(np.square(peaks), sensitivity))
        rows = np.square((peaks / scales.reshape(groups, 1, width)).max(2)).ravel() @ sensitivity
        energy = (
            self._statistics.variance[layer.inputs]
            * taps
            / groups
            * np.nan_to_num(rows / (columns / scales).max() ** 2)
        )
        nothing = np.full(len(columns), UNTRACKED)
        maximum = Entries(nothing, layer.inputs, columns / WEIGHT_STEPS)
        return NoiseTerm([maximum], nothing[None, :1], np.ones((1, 1)), layer.inputs[None], energy[None])
