"""Removes the per-row scales of method/token_scales.py from layers that stay in float, where they only cost time."""

from collections.abc import Iterator

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.operators import DENSE_LAYERS
from bnfold.graph.proto import NodeProto, copied
from bnfold.quantization.plan import Plan


def layers_without_row_scales(plan: Plan) -> Iterator[tuple[Step, NodeProto]]:
    """Simplify ((x * (1 / m)) @ W) * m to x @ W in each layer that stays in float.

    Yields pairs: the final Mul by m, and the node x @ W that replaces it.
    """
    network = plan.network
    for step, layer in network.layers.items():
        if step.op not in DENSE_LAYERS or step in plan.placement.bits or layer.bias:
            continue
        scaling = network.row_scaling(layer.data)
        readers = network.readers(step.outputs[0])
        if scaling and len(readers) == 1 and readers[0].op == "Mul" and scaling[1] in readers[0].reads:
            node = copied(step.proto)
            node.input[0], node.output[0] = scaling[0], readers[0].outputs[0]
            yield readers[0], node
