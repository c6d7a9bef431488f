"""Asks the target which layers of a plan's model it runs in integer kernels."""

import re

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.io.write import saved
from bnfold.paths import temporary_folder
from bnfold.quantization.plan import Plan
from bnfold.quantization.writer import written_for_deployment

# Each layer is renamed to a unique tag, so that it can be found in the kernel names. The model's own node names won't
# do: they may be missing, or be substrings of each other.
_TAG, _ANY_TAG = "bnfold_layer_{}_", re.compile(r"bnfold_layer_\d+_")


def steps_in_integer_kernels(plan: Plan) -> set[Step]:
    """Profile the plan's model in the target, and return the layers that ran in integer kernels.

    If the target can't report its kernels, return the layers that the plan expects to run in them.
    """
    network, target = plan.network, plan.options.rules
    if not target.reports_kernels:
        return plan.integer_steps
    tags = {step: _TAG.format(step.position) for step in plan.work}
    with temporary_folder() as folder:
        model = saved(written_for_deployment(plan, tags), folder / "tagged.onnx")
        kernels = target.kernels(model, network.custom_ops, network.batch.feeds, runs=1)
    steps = {tag: step for step, tag in tags.items()}
    is_integer: dict[Step, bool] = {}
    unnamed = 0
    for kernel in kernels:
        if kernel.kind in ("integer layer", "float layer"):
            named = [steps[tag] for tag in _ANY_TAG.findall(kernel.name) if tag in steps]
            is_integer |= {step: kernel.kind == "integer layer" and is_integer.get(step, True) for step in named}
            unnamed += kernel.kind == "integer layer" and not named
    # OpenVINO drops some names. Credit the unnamed integer kernels to the smallest layers that were not found, so that
    # the share is never overstated.
    left = sorted(plan.integer_steps - is_integer.keys(), key=lambda step: (plan.work[step], step.position))
    return {step for step, found in is_integer.items() if found}.union(left[:unnamed])
