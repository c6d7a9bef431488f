"""Finds the changes: the paired tensors that two models compute differently."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np

from bnfold.analysis.dataflow import Dataflow, Region, Step, paired_flows
from bnfold.analysis.facts import ModelFacts, narrowest
from bnfold.analysis.operators import (
    LAYERS,
)
from bnfold.model.dtypes import Array
from bnfold.model.proto import AttributeProto, ModelProto, NodeProto, TensorProto, domain_of, stored_tensors, text
from bnfold.model.stored import Model
from bnfold.pairing.pairs import Pairing, pair_equal_names
from bnfold.pairing.renaming import AS_COMPUTED, with_original_names

_DEEP = 4
_PLAIN = {AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING, AttributeProto.FLOATS, AttributeProto.INTS}


@dataclass(eq=False)
class Change:
    """A paired tensor, and the region of each model that computes it from the nearest other paired tensors."""

    tensor: str
    original: Region
    other: Region
    # Of the second model's layers, the first behind which no values were seen to agree.
    suspect: Step | None = None
    # If the regions have the same operators in the same order: the position of the only step that differs.
    odd_step: int | None = None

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
    def named_step(self) -> Step:
        """The step to name in a report: the only one that differs, the only layer, the suspect, or else the last."""
        if self.odd_step is not None:
            return self.other.steps[self.odd_step]
        return self.layers[0] if len(self.layers) == 1 else self.suspect or _last_of_its_own(self.other.steps)

    @property
    def named_in_original(self) -> Step:
        if self.odd_step is not None:
            return self.original.steps[self.odd_step]
        layers = [step for step in self.original.steps if step.proto.op_type in LAYERS]
        if self.named_step in self.layers and len(layers) == len(self.layers):
            return layers[self.layers.index(self.named_step)]
        return self.original.steps[-1]

    @cached_property
    def is_deep(self) -> bool:
        """Whether it has so many layers that rounding errors add up, as in a whole model."""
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

    def __init__(
        self, flows: list[Dataflow], facts: list[ModelFacts], pairing: Pairing, written: Mapping[str, str]
    ) -> None:
        """Both flows must call each paired tensor by the original's name. `written` gives the second file's names."""
        self.flows, self.facts, self.pairing = flows, facts, pairing
        self.original, self.other = flows
        self.written_names = written
        self._opsets = [_opsets(flow) for flow in flows]
        self._same_static: set[str] = set()
        self._same_stored: dict[tuple[str, str], bool] = {}
        self._bodies: dict[Step, list[tuple[str, Diff]]] = {}
        paired = {*pairing.names, *self.other.outputs}
        self.shared = paired & self.original.producers.keys() & self.other.producers.keys()
        for name, step in self.other.static.items():
            if name in self.original.static and self._same_step(self.original.static[name], step, name):
                self._same_static.add(name)
        self.changes = self._changes({})

    @classmethod
    def of(cls, original: Model, other: Model, pairing: Pairing) -> "Diff":
        renamed, written = with_original_names(other, pairing)
        models = [original, renamed]
        flows = paired_flows(models, [model.proto.graph for model in models])
        return cls(flows, [ModelFacts(model) for model in models], pairing, written)

    def without(self, names: Set[str]) -> "Diff":
        """With these tensors unpaired. The changes that read them grow to include the steps that compute them."""
        smaller = copy.copy(self)
        smaller.pairing, smaller.shared = self.pairing.without(names), self.shared - names
        smaller.changes = smaller._changes(
            {each.tensor: each for each in self.changes if names.isdisjoint(each.leaves)}
        )
        return smaller

    @property
    def weight_bytes(self) -> int:
        """The size of the larger model, which the limits of time and memory follow."""
        return max(flow.model.file_bytes for flow in self.flows)

    def change_at(self, name: str) -> Change:
        change = Change(name, self.original.region([name], self.shared), self.other.region([name], self.shared))
        if (cleared := self.pairing.cleared) is not None:
            change.suspect = next(
                (each for each in change.layers if self.written(each.outputs[0]) not in cleared), None
            )
        return change

    def _with_odd_step(self, change: Change) -> Change:
        old, new = change.original.steps, change.other.steps
        if len(new) > 1 and [step.op for step in old] == [step.op for step in new]:
            odd = [at for at, pair in enumerate(zip(old, new, strict=True)) if not self._same_settings(*pair)]
            change.odd_step = odd[0] if len(odd) == 1 else None
        return change

    def _same_settings(self, old: Step, new: Step) -> bool:
        """Whether two steps have the same attributes and stored constants, whatever tensors they read."""
        pairs = zip_longest(old.reads, new.reads, fillvalue="")
        stored = (pair for pair in pairs if pair[0] in self.original.stored or pair[1] in self.other.stored)
        return all(self._same_tensor(*pair) for pair in stored) and _definition(
            self.original, old.proto
        ) == _definition(self.other, new.proto)

    def written(self, name: str) -> str:
        """What the second file calls one of its tensors."""
        return text(self.written_names.get(name, name))

    def label(self, step: Step) -> str:
        return text(step.proto.name) or self.written(step.outputs[0])

    def narrowest_type(self, name: str) -> int | None:
        return narrowest(facts.narrowest_type(flow, name) for flow, facts in zip(self.flows, self.facts, strict=True))

    def bodies(self, change: Change) -> list[tuple[str, "Diff"]]:
        """For an If, Loop or Scan whose subgraphs alone differ: each pair of those, with its attribute's name."""
        old, new = change.original.steps[-1], change.other.steps[-1]
        if not self._differ_only_within(old, new):
            return []
        if new not in self._bodies:
            graphs = [{each.name: each.g for each in step.proto.attribute if each.HasField("g")} for step in (old, new)]
            models = [flow.model for flow in self.flows]
            pairs = {
                name: (graphs[0][name], graphs[1][name]) for name in sorted(graphs[0], reverse=True)
            }  # `then` first
            self._bodies[new] = [
                (name, Diff(paired_flows(models, pair, self.flows), self.facts, pair_equal_names(*pair), {}))
                for name, pair in pairs.items()
            ]
        return self._bodies[new]

    def _changes(self, known: Mapping[str, Change]) -> list[Change]:
        return [
            known.get(name) or self._with_odd_step(self.change_at(name))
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
        # A domain that one model doesn't import matches any version.
        versions = {opsets.get(domain_of(old.proto.domain)) for opsets in self._opsets} - {None}
        return (
            old.op == new.op
            and len(old.outputs) == len(new.outputs)
            and len(versions) < 2
            and self.pairing.rescaled.isdisjoint((*new.reads, *new.outputs))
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


def _last_of_its_own(steps: list[Step]) -> Step:
    """Not one of those that convert the layout."""
    return next((step for step in reversed(steps) if step.outputs[0].endswith(AS_COMPUTED)), steps[-1])


def _opsets(flow: Dataflow) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in flow.model.proto.opset_import}


def _definition(flow: Dataflow, node: NodeProto) -> object:
    """A value that is equal for two nodes with equal attributes, subgraphs and functions."""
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


def _same_values(original: Dataflow, old: TensorProto, other: Dataflow, new: TensorProto) -> bool:
    if old.data_type != new.data_type or old.dims != new.dims:
        return False
    if old.HasField("raw_data") and new.HasField("raw_data"):
        return _same_chunks(original.model.payload(old.raw_data).chunks(), other.model.payload(new.raw_data).chunks())
    first, second = original.model.tensor(old), other.model.tensor(new)
    return first.array().tobytes() == second.array().tobytes() if first and second else old == new


def _same_chunks(first: Iterable[Array], second: Iterable[Array]) -> bool:
    # Chunks of unequal length count as a change, which only costs a needless check.
    return all(a is not None and b is not None and np.array_equal(a, b) for a, b in zip_longest(first, second))
