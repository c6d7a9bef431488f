"""Keeps in float the tensors whose range can't be calibrated reliably, and those that decide another tensor's size.

A range is valid only for the input sizes and the branches that the calibration samples ran, but users may run others.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bnfold.data.batch import Batch
from bnfold.data.other_sizes import at_other_sizes, dynamic_axes
from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.proto import nested_nodes, subgraphs
from bnfold.measuring.ends import depending_on, is_layer
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.method.computed_sizes import deciding_a_size
from bnfold.quantization.method.ranges import finite_peak
from bnfold.quantization.method.token_scales import layers_to_scale
from bnfold.quantization.network import Network
from bnfold.quantization.plan import Plan
from bnfold.runtime.limits import memory_limit

# A tensor stays in float if its peak grows by this factor at another size, which exceeds a range's headroom. A sum
# doubles at twice the length, and a norm at four times the length.
_GROWTH = 1.7
# A lower threshold for the tensors after a growing one, where an offset may hide most of the growth.
_LATER_GROWTH = 1.2
# Growth is measured on this many samples, so that one sample's random peak doesn't decide.
_SAMPLES = 4


def keep_uncalibrated_in_float(plan: Plan, calibration: Calibration) -> Plan:
    """Mark the nodes that can't be calibrated as float, each with a reason for the report."""
    network = plan.network
    if not plan.options.rules.runs_float_nodes:
        return plan
    tensors = dict.fromkeys(_growing(plan, calibration), "its range grows with a dynamic size of the model")
    for step in _with_an_untaken_branch(network, calibration):
        reason = f"it comes after {step}, which has a branch that no calibration sample takes"
        after = depending_on(network.flow, network.activations.intersection(step.outputs))
        tensors |= dict.fromkeys(after & network.activations, reason)
    computed = network.activations.intersection(network.flow.producers)
    reasons = {name: reason for name, reason in deciding_a_size(network.flow).items() if name in computed}
    for step in network.flow.steps:
        touched = [name for name in (*step.reads, *step.outputs) if name in tensors]
        # A weight-only node computes in float anyway, and can keep its integer weights.
        computes_in_float = step in network.stored_weights and step not in network.layers
        if touched and not computes_in_float:
            reasons |= dict.fromkeys(step.outputs, tensors[touched[0]])
    return replace(plan, network=network.with_uncalibrated(reasons)) if reasons else plan


def _growing(plan: Plan, calibration: Calibration) -> set[str]:
    """The quantized tensors whose peak grows a lot when the inputs are tiled or cropped along their dynamic axes."""
    network = plan.network
    split = calibration.split
    readers = plan.all_int8.readers()
    # A tensor with per-row scales adapts at run time, so its growth is harmless.
    names = set(plan.all_int8.sources) - {
        name for name, layers in layers_to_scale(plan).items() if len(layers) == len(readers[name])
    }
    if not (names and dynamic_axes(network.flow, network.batch)):
        return set()
    batches = list(split.dataset.batches(split.evenly_spaced("calibration", _SAMPLES), most_samples=1))
    runner = network.runner()

    def peaks(batch: Batch) -> dict[str, float]:
        runner.engine.over_limit.clear()  # a step that is too large at one size may fit at the next
        with memory_limit(network.model.file_bytes, batch.nbytes):
            found = runner.each_value(batch.feeds, {*names, *network.flow.outputs})
            return {
                name: finite_peak(value) for name, value in found if name in names and isinstance(value, np.ndarray)
            }

    usual = [peaks(batch) for batch in batches]
    growing = set[str]()
    for resized in at_other_sizes(network.flow, batches, peaks):
        before, after = (
            {name: max(found.get(name, 0) for found in runs) for name in names} for runs in (usual, resized.values())
        )
        growing |= {name for name in names if after[name] > _GROWTH * before[name] > 0}
        later = names & depending_on(network.flow, growing)
        growing |= {name for name in later if after[name] > _LATER_GROWTH * before[name] > 0}
    return growing


def _with_an_untaken_branch(network: Network, calibration: Calibration) -> Iterator[Step]:
    """The If nodes, and Where nodes with a single-value condition, that took only one branch during calibration."""
    conditions: dict[Step, str] = {}
    from_shapes = network.facts.shape_tensors
    for step in network.flow.steps:
        inner = (node for graph in subgraphs(step.proto) for node in nested_nodes(graph) if node.op_type == "If")
        if any(node.input[0] not in from_shapes for node in inner):
            yield step  # conditions inside a subgraph can't be observed
        elif step.op in ("If", "Where") and not network.flow.is_constant(condition := step.reads[0]):
            # Exporters wrap a Squeeze in an If on the shape. Such branches only move values, so they are ignored.
            is_choice = condition not in from_shapes or is_layer(network.flow, step)
            if is_choice and np.prod(network.shapes.get(condition, ())) == 1:
                conditions[step] = condition
    seen: dict[str, set[bool]] = {name: set() for name in conditions.values()}
    for found in calibration.observe(network, dict.fromkeys(seen, lambda values, _: set(values.ravel().tolist()))):
        for name, values in found.items():
            seen[name] |= values
    yield from (step for step, name in conditions.items() if len(seen[name]) < 2)
