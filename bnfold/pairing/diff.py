"""Finds the changes: the tensors that both models name but compute differently."""

import hashlib
from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np

from bnfold.analysis.dataflow import Flow, Region, Step, paired_flows
from bnfold.analysis.operators import (
    LAYERS,
)
from bnfold.analysis.traits import Traits, narrowest
from bnfold.model.dtypes import Array
from bnfold.model.proto import AttributeProto, ModelProto, NodeProto, TensorProto, domain_of, stored_tensors, text
from bnfold.model.stored import Model
from bnfold.pairing.rescaled import Rescaling, rescaled_names

_DEEP = 4
_PLAIN = {AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING, AttributeProto.FLOATS, AttributeProto.INTS}


@dataclass(eq=False)
class Change:
    """A shared tensor, and each model's steps from the nearest shared tensors to it."""

    tensor: str
    original: Region
    other: Region

    @cached_property
    def leaves(self) -> list[str]:
        return list(dict.fromkeys((*self.original.leaves, *self.other.leaves)))

    @cached_property
    def operators(self) -> set[str]:
        return {step.proto.op_type for step in (*self.original.steps, *self.other.steps)}

    @cached_property
    def layers(self) -> list[Step]:
        return [step for step in self.other.steps if step.proto.op_type in LAYERS]

    @property
    def culprit(self) -> Step:
        """The step to name in a report: the region's one layer or, failing that, its last step."""
        return self.layers[0] if len(self.layers) == 1 else self.other.steps[-1]

    @cached_property
    def is_deep(self) -> bool:
        """Whether its errors add up over layer after layer, as a whole model's do."""
        depths: dict[str, int] = {}
        for step in self.other.steps:
            own = _DEEP if step.op in ("Loop", "Scan") else step.proto.op_type in LAYERS
            depths |= dict.fromkeys(step.outputs, own + max((depths.get(name, 0) for name in step.reads), default=0))
        return depths[self.tensor] >= _DEEP

    @property
    def channel_axis(self) -> int:
        """Where the channels most likely lie."""
        return -1 if self.operators & {"MatMul", "LayerNormalization"} and "Conv" not in self.operators else 1


class Diff:
    """Two graphs side by side: the models' own, or a subgraph of each."""

    def __init__(self, flows: list[Flow], traits: list[Traits], rescaling: Rescaling | None = None) -> None:
        self.flows, self.traits = flows, traits
        self.original, self.other = flows
        self.rescaling = rescaling or Rescaling(self.other.model, {})
        self.shared = self.original.producers.keys() & self.other.producers.keys()
        # Names that the two models turned out to give to different things.
        self.moved: set[str] = set()
        self._opsets = [_opsets(flow) for flow in flows]
        self._same_static: set[str] = set()
        self._same_stored: dict[tuple[str, str], bool] = {}
        self._bodies: dict[Step, list[tuple[str, Diff]]] = {}
        for name, step in self.other.static.items():
            if name in self.original.static and self._same_step(self.original.static[name], step, name):
                self._same_static.add(name)
        self.changes: list[Change] = []
        self._find_changes()

    @classmethod
    def of(cls, original: Model, other: Model) -> "Diff":
        rescaling = Rescaling(other, rescaled_names(original.proto, other.proto))
        models = [original, rescaling.model]
        flows = paired_flows(models, [model.proto.graph for model in models])
        return cls(flows, [Traits(model) for model in models], rescaling)

    @property
    def weight_bytes(self) -> int:
        """The size of the larger model, which the limits of time and memory follow."""
        return max(flow.model.file_bytes for flow in self.flows)

    def change_at(self, name: str) -> Change:
        return Change(name, *(flow.region([name], self.shared) for flow in self.flows))

    def written(self, name: str) -> str:
        """What the second file calls one of its tensors."""
        return text(self.rescaling.names.get(name, name))

    def label(self, step: Step) -> str:
        return text(step.proto.name) or self.written(step.outputs[0])

    def unshare(self, names: Set[str]) -> None:
        """Stop pairing these tensors. The changes that read them grow to take in the steps that make them."""
        self.moved |= names
        self.shared -= names
        self._find_changes()

    def narrowest_type(self, name: str) -> int | None:
        return narrowest(
            traits.narrowest_type(flow, name) for flow, traits in zip(self.flows, self.traits, strict=True)
        )

    def bodies(self, change: Change) -> list[tuple[str, "Diff"]]:
        """For an If, Loop or Scan whose subgraphs alone differ: each pair of those, with its attribute's name."""
        old, new = change.original.steps[-1], change.other.steps[-1]
        if not self._differ_only_within(old, new):
            return []
        if new not in self._bodies:
            graphs = [{each.name: each.g for each in step.proto.attribute if each.HasField("g")} for step in (old, new)]
            models = [flow.model for flow in self.flows]
            self._bodies[new] = [
                (name, Diff(paired_flows(models, [graphs[0][name], graphs[1][name]], self.flows), self.traits))
                for name in sorted(graphs[0], reverse=True)  # the then branch first
            ]
        return self._bodies[new]

    def _find_changes(self) -> None:
        known = {change.tensor: change for change in self.changes if self.moved.isdisjoint(change.leaves)}
        self.changes = [
            known.get(name) or self.change_at(name)
            for step in self.other.steps
            for name in step.outputs
            if name in self.shared and not self._same_step(self.original.producers[name], step, name)
        ]

    def _same_step(self, old: Step, new: Step, name: str) -> bool:
        return (
            self._same_wiring(old, new)
            and list(old.proto.output).index(name) == list(new.proto.output).index(name)
            and all(self._same_tensor(*pair) for pair in zip_longest(old.reads, new.reads, fillvalue=""))
            and _definition(self.original, old.proto) == _definition(self.other, new.proto)
        )

    def _same_wiring(self, old: Step, new: Step) -> bool:
        # A domain that a model forgot to import has whichever version there is.
        versions = {opsets.get(domain_of(old.proto.domain)) for opsets in self._opsets} - {None}
        return (
            old.op == new.op
            and len(old.outputs) == len(new.outputs)
            and len(versions) < 2
            and self.rescaling.names.keys().isdisjoint((*new.reads, *new.outputs))
            and all(self._same_tensor(*pair) for pair in zip_longest(old.proto.input, new.proto.input, fillvalue=""))
        )

    def _same_tensor(self, old: str, new: str) -> bool:
        original, other = self.flows
        if old in original.stored and new in other.stored:
            if (old, new) not in self._same_stored:
                self._same_stored[old, new] = _same_values(original, original.stored[old], other, other.stored[new])
            return self._same_stored[old, new]
        if old in original.sparse and new in other.sparse:
            return original.sparse[old] == other.sparse[new]
        return old == new and (old in self._same_static or self._is_common(old))

    def _is_common(self, name: str) -> bool:
        """Whether both models get this tensor's value from the same place: a shared result, or an input."""
        return name in self.shared or not any(name in flow.producers or flow.is_constant(name) for flow in self.flows)

    def _differ_only_within(self, old: Step, new: Step) -> bool:
        if old.op not in ("If", "Loop", "Scan") or old.outputs != new.outputs or not self._same_wiring(old, new):
            return False
        sides = zip(self.flows, (old, new), strict=True)
        if not all(flow.is_constant(name) or self._is_common(name) for flow, step in sides for name in step.reads):
            return False
        outlines = [
            {
                each.name: ([value.name for value in each.g.input], len(each.g.output)) if each.HasField("g") else each
                for each in step.proto.attribute
            }
            for step in (old, new)
        ]
        return outlines[0] == outlines[1]


def _opsets(flow: Flow) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in flow.model.proto.opset_import}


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


def _same_values(original: Flow, old: TensorProto, other: Flow, new: TensorProto) -> bool:
    if old.data_type != new.data_type or old.dims != new.dims:
        return False
    if old.HasField("raw_data") and new.HasField("raw_data"):
        return _same_chunks(original.model.payload(old.raw_data).chunks(), other.model.payload(new.raw_data).chunks())
    first, second = original.model.tensor(old), other.model.tensor(new)
    return first.array().tobytes() == second.array().tobytes() if first and second else old == new


def _same_chunks(first: Iterable[Array], second: Iterable[Array]) -> bool:
    # Chunks of unequal length count as a change, which only costs a needless check.
    return all(a is not None and b is not None and np.array_equal(a, b) for a, b in zip_longest(first, second))
