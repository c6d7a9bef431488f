"""Finds the tensors that both models name but compute differently."""

import hashlib
from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np

from bnfold.model.dtypes import Array
from bnfold.model.proto import (
    AttributeProto,
    ModelProto,
    NodeProto,
    TensorProto,
    stored_tensors,
)
from bnfold.runtime.flow import Flow, Region, Step

_LAYERS = ("Conv", "ConvTranspose", "FusedConv", "FusedGemm", "Gemm", "MatMul")
_DEEP = 4
_PLAIN = {AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING, AttributeProto.FLOATS, AttributeProto.INTS}


@dataclass(eq=False)
class Change:
    tensor: str
    original: Region
    fused: Region
    # For an If, Loop or Scan whose subgraphs alone differ: its step in each model.
    owners: tuple[Step, Step] | None = None

    @cached_property
    def needs(self) -> set[str]:
        return {self.tensor, *self.original.leaves, *self.fused.leaves}

    @property
    def culprit(self) -> Step:
        """The step to name in a report: the region's one layer or, failing that, its last step."""
        layers = [step for step in self.fused.steps if step.proto.op_type in _LAYERS]
        return layers[0] if len(layers) == 1 else self.fused.steps[-1]

    @cached_property
    def is_deep(self) -> bool:
        """Whether its errors add up over layer after layer, as a whole model's do."""
        depths: dict[str, int] = {}
        for step in self.fused.steps:
            own = _DEEP if step.op in ("Loop", "Scan") else step.proto.op_type in _LAYERS
            depths |= dict.fromkeys(step.outputs, own + max((depths.get(name, 0) for name in step.reads), default=0))
        return depths[self.tensor] >= _DEEP

    @property
    def channel_axis(self) -> int:
        operators = {step.op for step in self.fused.steps}
        return -1 if operators & {"MatMul", "LayerNormalization"} and "Conv" not in operators else 1


class Differences:
    """`reused` lists names that the two models give to different things, and so don't count as shared."""

    def __init__(self, original: Flow, fused: Flow, reused: Set[str]) -> None:
        self.original, self.fused = original, fused
        self.shared = (original.producers.keys() & fused.producers.keys()) - reused
        self._opsets = [
            {each.domain: each.version for each in flow.model.proto.opset_import} for flow in (original, fused)
        ]
        self._same_static: set[str] = set()
        self._same_stored: dict[tuple[str, str], bool] = {}
        for name, step in fused.static.items():
            if name in original.static and self._same_step(original.static[name], step, name):
                self._same_static.add(name)

        self.changes: list[Change] = []
        for step in fused.steps:
            for name in step.outputs:
                if name in self.shared and not self._same_step(original.producers[name], step, name):
                    regions = original.region([name], self.shared), fused.region([name], self.shared)
                    self.changes.append(Change(name, *regions, self._owners(original.producers[name], step)))

    def _same_step(self, old: Step, new: Step, name: str) -> bool:
        return (
            self._same_wiring(old, new)
            and list(old.proto.output).index(name) == list(new.proto.output).index(name)
            and all(self._same_tensor(*pair) for pair in zip_longest(old.reads, new.reads, fillvalue=""))
            and _definition(self.original, old.proto) == _definition(self.fused, new.proto)
        )

    def _same_wiring(self, old: Step, new: Step) -> bool:
        return (
            old.op == new.op
            and len(old.outputs) == len(new.outputs)
            and self._opsets[0].get(old.proto.domain) == self._opsets[1].get(new.proto.domain)
            and all(self._same_tensor(*pair) for pair in zip_longest(old.proto.input, new.proto.input, fillvalue=""))
        )

    def _same_tensor(self, old: str, new: str) -> bool:
        original, fused = self.original, self.fused
        if old in original.stored and new in fused.stored:
            if (old, new) not in self._same_stored:
                self._same_stored[old, new] = _same_values(original, original.stored[old], fused, fused.stored[new])
            return self._same_stored[old, new]
        if old in original.sparse and new in fused.sparse:
            return original.sparse[old] == fused.sparse[new]
        return old == new and (old in self._same_static or self._is_common(old))

    def _is_common(self, name: str) -> bool:
        """Whether both models get this tensor's value from the same place: a shared result, or an input."""
        flows = (self.original, self.fused)
        return name in self.shared or not any(name in flow.producers or flow.is_constant(name) for flow in flows)

    def _owners(self, old: Step, new: Step) -> tuple[Step, Step] | None:
        if old.op not in ("If", "Loop", "Scan") or old.outputs != new.outputs or not self._same_wiring(old, new):
            return None
        sides = ((self.original, old), (self.fused, new))
        if not all(flow.is_constant(name) or self._is_common(name) for flow, step in sides for name in step.reads):
            return None
        outlines = [
            {
                each.name: ([value.name for value in each.g.input], len(each.g.output)) if each.HasField("g") else each
                for each in step.proto.attribute
            }
            for step in (old, new)
        ]
        return (old, new) if outlines[0] == outlines[1] else None


def _definition(flow: Flow, node: NodeProto) -> object:
    """Something that is equal for two nodes whose attributes, subgraphs and functions are."""
    attributes = sorted(node.attribute, key=lambda each: each.name)
    if all(each.type in _PLAIN for each in attributes) and flow.callee(node) is None:
        return attributes
    called = [flow.callee(inner) for inner in flow.nodes_within([node])]
    whole = ModelProto(functions=[function for function in called if function is not None])
    whole.graph.node.add(attribute=attributes)
    for tensor in stored_tensors(whole):
        if tensor.HasField("raw_data"):
            digest = hashlib.sha256()
            for chunk in flow.model.payload(tensor.raw_data).chunks():
                digest.update(chunk.data)
            tensor.raw_data = digest.digest()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return whole


def _same_values(original: Flow, old: TensorProto, fused: Flow, new: TensorProto) -> bool:
    if old.data_type != new.data_type or old.dims != new.dims:
        return False
    if old.HasField("raw_data") and new.HasField("raw_data"):
        return _same_chunks(original.model.payload(old.raw_data).chunks(), fused.model.payload(new.raw_data).chunks())
    first, second = original.model.tensor(old), fused.model.tensor(new)
    return first.array().tobytes() == second.array().tobytes() if first and second else old == new


def _same_chunks(first: Iterable[Array], second: Iterable[Array]) -> bool:
    # Chunks of unequal length count as a change, which only costs a needless check.
    return all(a is not None and b is not None and np.array_equal(a, b) for a, b in zip_longest(first, second))
