"""Replaces the huge negative values of attention masks by -100, for a target that quantizes them.

A huge mask value would use up the whole quantization range of the scores that it is added to.
"""

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow
from bnfold.graph.analysis.operators import LINEAR
from bnfold.graph.dtypes import FLOAT, Array
from bnfold.graph.index import Index, Node
from bnfold.graph.model import Model
from bnfold.graph.tensors import InMemory

# Values at or below this count as masks. BERT uses -1e4; other exports use -1e9, the lowest float or minus infinity.
_EXPORTED_MASK = -1e4
# Softmax still gives zero for this value, since float32 has no normal number below e^-88.
MILD_MASK = -100.0


def with_mild_masks(model: Model) -> tuple[Model, int]:
    """Raise the mask values in initializers to MILD_MASK. Returns the new model, and how many initializers changed."""
    flow = Dataflow.of(model)
    index = Index(model.editable_copy())
    count = 0
    for name in sorted(_before_a_softmax(flow) & flow.stored.keys()):
        values = _values(flow, name)
        if (is_masked := values <= _EXPORTED_MASK).any():
            mild = InMemory(np.where(is_masked, np.float32(MILD_MASK), values), FLOAT)
            index.root.redirect(name, index.root.add_constant(mild, name, "mild"))
            count += 1
    for node in filter(_replaces_nan, list(index.root.nodes)):
        index.root.redirect(node.output, node.input(2))
    index.root.sweep()
    index.commit()
    return index.model, count


def _replaces_nan(node: Node) -> bool:
    """Whether a node is the Where(IsNaN(x), 0, x) that PyTorch adds after a Softmax, for rows that are all masked.

    An NPU can't run IsNaN on 16 bits, so the node must be removed. That is safe, because integers have no NaN.
    """
    if node.op != "Where":
        return False
    test, source = (node.graph.producers.get(node.input(position)) for position in (0, 2))
    return bool(test and source and (test.op, source.op) == ("IsNaN", "Softmax") and test.input(0) == source.output)


def masked_tensors(flow: Dataflow) -> set[str]:
    """The tensors that carry a MILD_MASK value to a Softmax."""
    on_the_way = _before_a_softmax(flow)
    masked = {name for name in on_the_way & flow.stored.keys() if _values(flow, name).min(initial=0) == MILD_MASK}
    for step in flow.steps:
        if step.op != "Softmax" and step.outputs[0] in on_the_way and not masked.isdisjoint(step.reads):
            masked.update(step.outputs)
    return masked


def _values(flow: Dataflow, name: str) -> Array:
    """An initializer's values, or an empty array if it is not float32."""
    tensor = flow.model.tensor(flow.stored[name])
    return tensor.array() if tensor and tensor.elem_type == FLOAT else np.zeros(0, np.float32)


def _before_a_softmax(flow: Dataflow) -> set[str]:
    """The tensors that reach a Softmax without passing through a layer."""
    softmaxes = [step.outputs[0] for step in flow.steps if step.op == "Softmax"]
    from_layers = {step.outputs[0] for step in flow.steps if step.op in LINEAR}
    return {name for step in flow.region(softmaxes, from_layers).steps for name in step.reads}
