"""Asks the target which layers of a plan's model it runs in integer kernels."""

import re

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.io.write import saved
from bnfold.paths import temporary_folder
from bnfold.quantization.plan import Plan
from bnfold.quantization.writer import written_to_ship

# A runtime adds to a node's name as it merges nodes. A model's own names may be missing, or lie within one another.
_TAG, _ANY_TAG = "bnfold_layer_{}_", re.compile(r"bnfold_layer_\d+_")


def steps_in_integer_kernels(plan: Plan) -> set[Step]:
    """Runs the model once in the target. If that can't tell its kernels, these are the planned steps."""
    network, target = plan.network, plan.options.rules
    if not target.reports_kernels:
        return plan.integer_steps
    tags = {step: _TAG.format(step.position) for step in plan.work}
    with temporary_folder() as folder:
        model = saved(written_to_ship(plan, tags), folder / "tagged.onnx")
        kernels = target.kernels(model, network.custom_ops, network.batch.feeds, runs=1)
    steps, is_integer, unnamed = {tag: step for step, tag in tags.items()}, dict[Step, bool](), 0
    for kernel in kernels:
        if kernel.kind in ("integer layer", "float layer"):
            named = [steps[tag] for tag in _ANY_TAG.findall(kernel.name) if tag in steps]
            is_integer |= {step: kernel.kind == "integer layer" and is_integer.get(step, True) for step in named}
            unnamed += kernel.kind == "integer layer" and not named
    # OpenVINO drops some names. If such kernels are too few for the layers left, the smallest layers get them.
    left = sorted(plan.integer_steps - is_integer.keys(), key=lambda step: (plan.work[step], step.position))
    return {step for step, found in is_integer.items() if found}.union(left[:unnamed])
