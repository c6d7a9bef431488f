"""Keeps in float the tensors whose range the samples don't show, and those that decide a size.

A range holds only for what calibration saw. A model leaves sizes and branches free, and its users run all of them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bnfold.data.batch import Batch
from bnfold.data.other_sizes import at_other_sizes, dynamic_axes
from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.dtypes import Array
from bnfold.graph.proto import nested_nodes, subgraphs
from bnfold.measuring.ends import depending_on, is_layer
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.method.computed_sizes import deciding_a_size
from bnfold.quantization.method.token_scales import layers_to_scale
from bnfold.quantization.network import Network
from bnfold.quantization.plan import Plan
from bnfold.runtime.limits import memory_limit

# A sum doubles at twice the length, and a norm at four times. A range has less room than this for other samples.
_GROWTH = 1.7
# After such a tensor, an offset may hide most of the growth at the sizes that are tried.
_LATER_GROWTH = 1.2
# Enough that one sample's chance peak doesn't decide.
_SAMPLES = 4


def keep_uncalibrated_in_float(plan: Plan, calibration: Calibration) -> Plan:
    network = plan.network
    if not plan.options.rules.runs_float_nodes:
        return plan
    tensors = dict.fromkeys(_growing(plan, calibration), "its range grows with a size that the model leaves free")
    for step in _with_an_untaken_branch(network, calibration):
        reason = f"it comes after {step}, which has a branch that no calibrating sample takes"
        after = depending_on(network.flow, network.activations.intersection(step.outputs))
        tensors |= dict.fromkeys(after & network.activations, reason)
    computed = network.activations.intersection(network.flow.producers)
    reasons = {name: reason for name, reason in deciding_a_size(network.flow).items() if name in computed}
    for step in network.flow.steps:
        touched = [name for name in (*step.reads, *step.outputs) if name in tensors]
        # Its weights may still be stored as integers.
        computes_in_float = step in network.stored_weights and step not in network.layers
        if touched and not computes_in_float:
            reasons |= dict.fromkeys(step.outputs, tensors[touched[0]])
    return replace(plan, network=network.with_uncalibrated(reasons)) if reasons else plan


def _growing(plan: Plan, calibration: Calibration) -> set[str]:
    """The quantized tensors that reach much further when samples are repeated or cropped to another size."""
    network, split, readers = plan.network, calibration.split, plan.full.readers()
    # A tensor whose rows get scales at run time may grow.
    names = set(plan.full.sources) - {
        name for name, layers in layers_to_scale(plan).items() if len(layers) == len(readers[name])
    }
    if not (names and dynamic_axes(network.flow, network.batch)):
        return set()
    batches = list(split.dataset.batches(split.some("calibrate", _SAMPLES), most_samples=1))
    runner = network.runner()

    def peaks(batch: Batch) -> dict[str, float]:
        runner.engine.over_limit.clear()  # a step that is too large at one size may fit at the next
        with memory_limit(network.model.file_bytes, batch.nbytes):
            found = runner.each_value(batch.feeds, {*names, *network.flow.outputs})
            return {name: _peak(value) for name, value in found if name in names and isinstance(value, np.ndarray)}

    usual, growing = [peaks(batch) for batch in batches], set[str]()
    for resized in at_other_sizes(network.flow, batches, peaks):
        before, after = (
            {name: max(found.get(name, 0) for found in runs) for name in names} for runs in (usual, resized.values())
        )
        growing |= {name for name in names if after[name] > _GROWTH * before[name] > 0}
        later = names & depending_on(network.flow, growing)
        growing |= {name for name in later if after[name] > _LATER_GROWTH * before[name] > 0}
    return growing


def _peak(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _with_an_untaken_branch(network: Network, calibration: Calibration) -> Iterator[Step]:
    """The If nodes, and the Where nodes with one flag as their condition, whose condition never changes."""
    conditions, from_shapes = dict[Step, str](), network.facts.shape_tensors
    for step in network.flow.steps:
        inner = (node for graph in subgraphs(step.proto) for node in nested_nodes(graph) if node.op_type == "If")
        if any(node.input[0] not in from_shapes for node in inner):
            yield step  # a run doesn't show the conditions within a subgraph
        elif step.op in ("If", "Where") and not network.flow.is_constant(condition := step.reads[0]):
            # Exporters test a shape before a Squeeze, and the other branch then only moves values.
            is_choice = condition not in from_shapes or is_layer(network.flow, step)
            if is_choice and np.prod(network.shapes.get(condition, ())) == 1:
                conditions[step] = condition
    seen: dict[str, set[bool]] = {name: set() for name in conditions.values()}
    for found in calibration.observe(network, dict.fromkeys(seen, lambda values, _: set(values.ravel().tolist()))):
        for name, values in found.items():
            seen[name] |= values
    yield from (step for step, name in conditions.items() if len(seen[name]) < 2)
